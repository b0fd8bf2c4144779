import json
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import pytest
from click.testing import CliRunner

from tests.admin.web.conftest import TOKEN
from tests.support.stores import fill
from transcript import InvalidInput
from transcript_admin.cli import main
from transcript_admin.web import inspector
from transcript_admin.web.app import PAGES

pytestmark = pytest.mark.usefixtures("store")


@pytest.fixture
def location(sqlite_path):
    return sqlite_path


async def test_no_page_answers_without_the_token(web, store):
    await fill(store, 1, key="private")
    del web.headers["Authorization"]

    for path in PAGES:
        for token in ("", "wrong", TOKEN[:-1], "é"):
            response = await web.get(path, params={"key": "private", "at": 1, "token": token})
            assert response.status_code == 403 and "private" not in response.text
    with pytest.raises(InvalidInput):
        inspector(store, "")


async def test_another_site_may_link_here_but_not_probe(web):
    for destination, status in [("document", 200), ("image", 403), ("empty", 403)]:
        headers = {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": destination}
        assert (await web.get("/health", headers=headers)).status_code == status


async def test_only_loopback_names_are_served(web):
    for host, status in [("localhost:9", 200), ("rebound.test", 400), ("localhost.test", 400)]:
        assert (await web.get("/", headers={"Host": host})).status_code == status


async def test_every_answer_bears_the_policy_and_nothing_takes_a_write(web):
    answers = [await web.get(path) for path in ("/", "/nowhere", "/static/icon.svg", "/chat")]
    answers += [await web.post(path) for path in PAGES]

    assert [each.status_code for each in answers] == [200, 404, 200, 400] + [405] * len(PAGES)
    for each in answers:
        policy = each.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy
        assert each.headers["x-content-type-options"] == "nosniff"


async def test_the_command_prints_a_link_that_works_and_ends_quietly(store, location):
    await fill(store, 1, key="served")
    command = [sys.executable, "-m", "transcript_admin", "serve", "--port", "0", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--db", location], **pipes) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            with httpx.Client(follow_redirects=True, trust_env=False, timeout=60) as client:
                assert "served" in client.get(url).text
        finally:
            process.send_signal(signal.SIGINT)
        assert process.communicate() == ("", "") and process.returncode == 0
    assert urlsplit(url).hostname == "127.0.0.1"


def test_the_command_says_why_it_cannot_start(location, tmp_path):
    def failure(*arguments):
        result = CliRunner().invoke(main, ["serve", *map(str, arguments)])
        assert result.exit_code and not result.stdout
        return result.stderr

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port 0" in failure("--db", location, "--port", taken.getsockname()[1])
    assert "absent.db" in failure("--db", tmp_path / "absent.db")
    assert not (tmp_path / "absent.db").exists()
