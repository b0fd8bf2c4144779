"""The code in the README and the manual runs, and so does the demo."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text(encoding="utf-8"))
]

# A page's blocks share a namespace and an event loop, and may await at the top level.
RUNNER = """
import ast, asyncio, inspect, sys
names = {"__name__": "__main__"}
with asyncio.Runner() as runner:
    for block in sys.argv[1:]:
        code = compile(block, "<block>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        result = eval(code, names)
        if inspect.iscoroutine(result):
            runner.run(result)
"""


def run(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readme_has_code():
    assert ROOT / "README.md" in PAGES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    run("-c", RUNNER, *BLOCK.findall(page.read_text(encoding="utf-8")), cwd=tmp_path)


def test_every_link_between_pages_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for link in re.findall(r"\]\(([^):#]+)[#)]", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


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
