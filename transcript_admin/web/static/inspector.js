// Themes, keys and live turns. Every page reads and links without this file.
"use strict";

const root = document.documentElement;
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const POLL = 1000; // milliseconds
const PANEL = 5; // polls

if (localStorage.theme) root.dataset.theme = localStorage.theme; // before the first paint

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
  root.dataset.theme = localStorage.theme = next;
}

const switchSource = ({ target }) => (target.ariaPressed = target.ariaPressed === "false");

function reveal() {
  const target = document.getElementById(location.hash.slice(1));
  if (!target) return false;
  const fold = target.closest("details");
  if (fold) fold.open = true;
  target.scrollIntoView();
  target.focus({ preventScroll: true });
  return true;
}

function step(by) {
  const items = all("[data-item]").filter((item) => item.checkVisibility());
  const at = items.indexOf(document.activeElement.closest("[data-item]"));
  const inView = items.find((item) => item.getBoundingClientRect().top > 50);
  (at < 0 ? (inView ?? items.at(-1)) : items[at + by])?.focus();
}

function toggle(folds) {
  const open = folds.some((fold) => !fold.open);
  for (const fold of folds) fold.open = open;
}

function onKey(event) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.matches("input, select")) {
    if (key === "Escape") target.blur();
    return;
  }
  const control = one(`[data-key="${CSS.escape(key)}"]`);
  if (key === "j" || key === "k") step(key === "j" ? 1 : -1);
  else if (key === "e") toggle(all("main details"));
  else if (key === "c") target.closest("article")?.querySelector("[data-call]")?.click();
  else if (key === "Enter" && target.matches("article")) toggle(all("details", target));
  else if ((key === "ArrowLeft" || key === "ArrowRight") && target.matches(".bar")) {
    const bars = all(".bar", target.parentNode);
    bars[bars.indexOf(target) + (key === "ArrowRight" ? 1 : -1)]?.focus();
  } else if (control) control.matches("input") ? control.focus() : control.click();
  else return;
  event.preventDefault();
}

const toEnd = () => scrollTo(0, root.scrollHeight);

// Null if there is nothing new.
async function load(url) {
  const response = await fetch(url);
  if (response.status === 410) location.reload(); // deleted, or restored from a backup
  if (!response.ok) throw new Error(response.statusText);
  if (response.status === 204) return null;
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// The element itself stays, and so do its focus and what the reader unfolded.
function update(fresh) {
  const old = document.getElementById(fresh.id);
  if (!old) return;
  const unfolded = all("details", old).map((fold) => fold.open);
  all("details", fresh).forEach((fold, index) => (fold.open = unfolded[index]));
  if (old.isEqualNode(fresh)) return;
  Object.assign(old, { className: fresh.className, hidden: fresh.hidden });
  Object.assign(old.dataset, fresh.dataset);
  old.replaceChildren(...fresh.childNodes);
}

function keepingToEnd(change) {
  const wasAtEnd = innerHeight + scrollY > root.scrollHeight - 80;
  change();
  if (wasAtEnd) toEnd();
}

// Whether there was anything new.
async function catchUp(chat) {
  const log = one("#log");
  const position = new URLSearchParams({ after: log.dataset.after, draft: one("#draft").dataset.stamp });
  const news = await load(`/live${chat.dataset.live}&${position}`);
  if (news) {
    const added = one("#log", news);
    keepingToEnd(() => {
      Object.assign(log.dataset, added.dataset);
      log.append(...added.children);
      update(one("#draft", news));
    });
  }
  if ("outdates" in log.dataset) await readAgain(log, Number(chat.dataset.first));
  return Boolean(news);
}

// Entries on the page have changed, as by a rewrite or a regenerated reply.
async function readAgain(log, from) {
  const url = new URL(location);
  while (from <= parseInt(log.dataset.after)) {
    url.searchParams.set("from", from);
    const again = one("#log", await load(url));
    keepingToEnd(() => all("[id]", again).forEach(update));
    from = parseInt(again.dataset.after) + 1;
  }
  delete log.dataset.outdates;
}

async function follow(chat) {
  const status = one("#status");
  for (let polls = 1; ; polls++) {
    await new Promise((resolve) => setTimeout(resolve, POLL));
    if (document.hidden) continue;
    let lost = false;
    try {
      // A fork or new metadata adds no entry, so the panel is also read now and then.
      if ((await catchUp(chat)) || polls % PANEL === 0) {
        const about = one("#about", await load(`/about${chat.dataset.live}`));
        keepingToEnd(() => update(about));
      }
    } catch {
      lost = true;
    }
    if (lost === status.classList.contains("lost")) continue;
    status.classList.toggle("lost", lost);
    status.textContent = lost ? "Not connected; still trying" : "New turns appear here";
  }
}

// A bar's tooltip is for the pointer alone, so the caption repeats it for the keyboard.
function readOut({ target }) {
  if (target.matches(".bar")) one(".readout", target.closest("figure")).textContent = target.ariaLabel;
}

addEventListener("keydown", onKey);
document.addEventListener("focusin", readOut);
addEventListener("hashchange", reveal);
// Until the page has loaded, the browser keeps scrolling to the top of the entry.
addEventListener("load", () => one(":target mark.best")?.scrollIntoView({ block: "center" }));
addEventListener("DOMContentLoaded", () => {
  one("#theme").addEventListener("click", switchTheme);
  one("#source").addEventListener("click", switchSource);
  const fresh = performance.getEntriesByType("navigation")[0].type === "navigate";
  if (!reveal() && fresh && one("[data-follows]")) toEnd();
  const live = one("[data-live]");
  if (live) follow(live);
});
