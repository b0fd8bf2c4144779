"""The manual is true: its code runs, its commands exist, and its links lead somewhere."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path

import click
import pytest
from markdown_it import MarkdownIt

from engines.plugins.config import load_config
from tests.support.providers import Provider, Say
from transcript_admin.cli import main

ROOT = Path(__file__).parents[1]
MANUAL = sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("docs/reference/*.md")])
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]

# A page's blocks run in order, in an empty folder. `python` blocks share a namespace and an event
# loop, and may await at the top level. `sh run` goes to the shell, and `LANG file=PATH` to disk.
RUNNABLE = re.compile(r"python$|sh run$|\w+ file=")
RUNNER = """
import ast, asyncio, importlib, inspect, json, os, pathlib, subprocess, sys
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
names = {"__name__": "__main__"}
with asyncio.Runner() as runner:
    for info, block in json.loads(sys.argv[1]):
        if "file=" in info:
            path = pathlib.Path(info.partition("file=")[2])
            path.parent.mkdir(exist_ok=True)
            path.write_text(block)
            importlib.invalidate_caches()
        elif info == "sh run":
            subprocess.run(["sh", "-ec", block], check=True)
        else:
            result = eval(compile(block, "<block>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
            if inspect.iscoroutine(result):
                runner.run(result)
"""


def run(*arguments, cwd, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


async def run_blocks(found, folder, *script):
    """OpenAI's SDK finds a local server. Returns what was printed, and that server's requests."""
    async with Provider(*script) as server:
        local = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "none"}
        return run("-c", RUNNER, json.dumps(found), cwd=folder, **local), server.requests


@cache
def tokens(page):
    parsed = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [each for token in parsed for each in (token, *(token.children or ()))]


def blocks(page, kind):
    fences = [each for each in tokens(page) if each.type == "fence"]
    return [(each.info, each.content) for each in fences if re.match(kind, each.info)]


def spans(page):
    return [each.content for each in tokens(page) if each.type == "code_inline"]


def links(page):
    found = [each.attrs.get("href") or each.attrs.get("src") for each in tokens(page)]
    return [link for link in found if link and ":" not in link]


def anchors(page):
    """As GitHub makes them from headings."""
    found = tokens(page)
    headings = [found[n + 1].content for n, each in enumerate(found) if each.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.slow
@pytest.mark.parametrize("page", [each for each in MANUAL if blocks(each, RUNNABLE)], ids=name)
async def test_the_code_of_a_page_runs(page, tmp_path):
    await run_blocks(blocks(page, RUNNABLE), tmp_path)


@pytest.mark.slow
async def test_the_readmes_agent_uses_its_tool_and_a_second_run_asks_nothing(tmp_path):
    code = blocks(ROOT / "README.md", RUNNABLE)
    script = Say(calls=[("weather", {"city": "Oslo"})]), Say("It is sunny.")
    printed, requests = await run_blocks(code, tmp_path, *script)

    assert printed == "It is sunny.\n" and "Oslo" in requests[1].messages[-1]["content"]
    assert await run_blocks(code, tmp_path) == (printed, [])


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    linked = {ROOT / link.partition("#")[0] for link in links(readme)}
    assert set(PAGES) - linked == {readme}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    headings = {page: anchors(page) for page in PAGES}
    for page in PAGES:
        for link in links(page):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in headings[target]):
                broken.append((name(page), link))
    assert broken == []


def test_every_path_that_contributors_are_sent_to_exists():
    named = spans(ROOT / "ARCHITECTURE.md") + spans(ROOT / "CONTRIBUTING.md")
    paths = [each for each in named if re.fullmatch(r"[\w.]+/[\w./]*", each)]
    assert paths and [each for each in paths if not (ROOT / each).exists()] == []


def test_every_command_and_option_that_a_page_shows_exists():
    lines = [line for page in PAGES for _, text in blocks(page, "sh") for line in text.splitlines()]
    lines += [span for page in PAGES for span in spans(page)]
    shown = [shlex.split(line, comments=True) for line in lines if line.startswith("transcript ")]
    assert shown
    for _, *words in shown:
        command = main
        while isinstance(command, click.Group) and words and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        known = {"--help", *(each for param in command.params for each in param.opts)}
        assert {word.strip("[]") for word in words if re.match(r"\[?-", word)} <= known, words


def test_every_make_target_that_a_page_names_exists():
    named = {span.split()[1] for page in PAGES for span in spans(page) if span.startswith("make ")}
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert named and named <= set(targets)


def test_every_configuration_that_a_page_shows_is_valid():
    documents = [tomllib.loads(text) for page in PAGES for _, text in blocks(page, "toml")]
    assert [load_config(each) for each in documents if "plugins" in each]


def test_the_reference_gives_every_option_and_setting_a_meaning():
    for page in ("commands.md", "config.md"):
        lines = (ROOT / "docs/reference" / page).read_text(encoding="utf-8").splitlines()
        assert [line for line in lines if line.endswith("|  |")] == []


def test_every_attribute_that_a_page_names_is_public():
    reference = "".join(text for page in MANUAL for _, text in blocks(page, "pyi"))
    public = set(re.findall(r"^ +(?:async )?(?:def )?(\w+)(?:[:(]|$)", reference, re.MULTILINE))
    owners = "store|host|turn|context|window|entry|attempt|params|runtime_context|call|usage"
    for page in PAGES:
        for dotted in re.findall(rf"\b(?<![./])(?:{owners})\.([\w.]+)", " ".join(spans(page))):
            if dotted not in ("py", "jsonl"):
                assert set(dotted.split(".")) <= public, f"{name(page)} names {dotted}"


def test_the_reference_is_what_the_code_says():
    generator = "docs/reference/generate.py"
    for page, text in runpy.run_path(str(ROOT / generator))["pages"]().items():
        assert page.read_text(encoding="utf-8") == text, f"It is stale. Run: python {generator}"


@pytest.mark.slow
def test_the_demo_shows_what_it_promises(location, tmp_path):
    shown = " ".join(run(ROOT / "examples/demo.py", location, cwd=tmp_path).split())

    for expected in (
        "the writer was killed with SIGKILL the retry duplicate messages stored 4",
        "new entry 5 Free some space",
        "revisions kept 2",
        "window 2 messages",
        "the agent was killed with SIGKILL its draft holds 4 messages",
        "resumed 1 more model call, 6 messages stored",
        "prompt is too long",
        "compacted from",
        "You first asked about /var/cache. still in the log 32 messages",
    ):
        assert expected in shown
