// Themes, keys and live turns. Every page reads and links without this file.
"use strict";

const root = document.documentElement;
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const POLL = 1000; // milliseconds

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

async function catchUp(url) {
  const log = one("#log");
  const draft = one("#draft");
  const position = new URLSearchParams({ after: log.dataset.after, draft: draft.dataset.stamp });
  const response = await fetch(`${url}&${position}`);
  if (response.status === 410) return location.reload(); // deleted, or restored from a backup
  if (!response.ok) throw new Error(response.statusText);
  if (response.status === 204) return;
  const news = new DOMParser().parseFromString(await response.text(), "text/html");
  const [added, newDraft] = [one("#log", news), one("#draft", news)];
  if ("outdates" in added.dataset) return location.reload(); // entries on the page have changed
  const wasAtEnd = innerHeight + scrollY > root.scrollHeight - 80;
  const unfolded = all("details", draft).map((fold) => fold.open);
  all("details", newDraft).forEach((fold, index) => (fold.open = unfolded[index]));
  log.dataset.after = added.dataset.after;
  log.append(...added.children);
  draft.replaceWith(newDraft);
  if (wasAtEnd) toEnd();
}

async function follow(url) {
  const status = one("#status");
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL));
    if (document.hidden) continue;
    const lost = await catchUp(url).then(() => false, () => true);
    if (lost === status.classList.contains("lost")) continue;
    status.classList.toggle("lost", lost);
    status.textContent = lost ? "Not connected; still trying" : "New turns appear here";
  }
}

addEventListener("keydown", onKey);
addEventListener("hashchange", reveal);
addEventListener("DOMContentLoaded", () => {
  one("#theme").addEventListener("click", switchTheme);
  one("#source").addEventListener("click", switchSource);
  const fresh = performance.getEntriesByType("navigation")[0].type === "navigate";
  if (!reveal() && fresh && one("[data-follows]")) toEnd();
  const live = one("[data-live]");
  if (live) follow(live.dataset.live);
});
