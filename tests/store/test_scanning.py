"""The ready redactor, and the search for secrets that are stored. All of these are made up."""

import base64
import json
import string
import sys
from pathlib import Path

import pytest

from tests.store import test_redaction
from tests.support.messages import calls, reply, user
from tests.support.secrets import ANTHROPIC, GITHUB, PRIVATE_KEY, SECRET, made_up
from tests.support.stores import stored
from transcript import InvalidInput, MissingExtra, NotFound, Store, redact_secrets
from transcript.redaction.scanner import load

pytestmark = pytest.mark.usefixtures("scanner")

KEYS = {
    "github": GITHUB,
    "anthropic": ANTHROPIC,
    "openai": f"sk-proj-{made_up(3, 74)}T3BlbkFJ{made_up(4, 74)}",
    "google": "AIza" + made_up(5, 35),
    "hugging face": "hf_" + made_up(6, 34, string.ascii_letters),
    "stripe": "sk_live_" + made_up(7, 24),
    "private key": PRIVATE_KEY,
    "cut private key": PRIVATE_KEY[:500],
    "in base64": base64.b64encode(f"token = {GITHUB} !".encode()).decode(),
}
SETTINGS = ["{}", "Use {}.", "Is it {}?", "({}), or", "**{}**", "密钥是{}。", "\ud800\0é {}: é\n"]


@pytest.mark.parametrize("kind", KEYS)
def test_a_key_is_redacted_wherever_it_stands_in_prose(kind):
    for setting in SETTINGS:
        redacted = redact_secrets(setting.replace("{}", KEYS[kind]))
        assert redacted == setting.replace("{}", "[redacted]") == redact_secrets(redacted)


@pytest.mark.parametrize("kind", [kind for kind in KEYS if " key" not in kind and "64" not in kind])
def test_a_key_is_redacted_beside_colours_escapes_and_marks(kind):
    for setting in [
        "KEY=\x1b[01;31m\x1b[K{}\x1b[m",
        r"'\x1b[32m{}\x1b[0m'",
        r"b'one\n{}\ttwo'",
        "https://corp.net/?h=Bearer%20{}%26x",
        "https://corp.net/{}/x",
        "Use _{}_ now",
        "Use __{}__ now",
        "{}--thanks",
        "KEY={}#live",
    ]:
        assert KEYS[kind][-20:] not in redact_secrets(setting.format(KEYS[kind])), setting


@pytest.mark.parametrize("margin", ["{:6}\t", "{:6}→", "> ", "-", "# ", "id_rsa:{}:"])
def test_the_head_of_a_private_key_is_redacted_whatever_its_margin(margin):
    lines = [margin.format(n) + line for n, line in enumerate(PRIVATE_KEY.split("\n")[:10])]
    assert (
        redact_secrets("\n".join([*lines, "The end."])) == f"{margin.format(0)}[redacted]\nThe end."
    )


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+asyncpg", "mssql", "socks5", "ssh"])
def test_a_password_is_redacted_in_a_url_of_any_scheme(scheme):
    url = scheme + "://app:{}@db.corp.net/shop"
    assert redact_secrets(url.format(made_up(8, 14))) == url.format("[redacted]")
    assert redact_secrets(url.format("${PASSWORD}")) == url.format("${PASSWORD}")


@pytest.mark.parametrize("as_text", [False, True])
async def test_a_private_key_is_redacted_and_found_in_a_list_of_lines(sqlite_path, as_text):
    def cell(lines):
        value = {"source": ["before\n", *lines, "after"]}
        return {"cell": json.dumps(value) if as_text else value}

    lines = PRIVATE_KEY.splitlines(keepends=True)
    async with Store.open(sqlite_path, redact=redact_secrets) as store:
        assert await store.update_metadata("chat", cell(lines)) == cell(["[redacted]"] * len(lines))
    async with Store.open(sqlite_path) as store:
        await store.update_metadata("chat", cell(lines))
        for secret in await store.scan():
            await store.erase(text=secret.text, conversation="chat")
        left = str((await store.conversation("chat")).metadata)
        assert "before" in left and not [line for line in lines[1:-1] if line.strip() in left]


def test_each_of_several_keys_is_redacted():
    assert redact_secrets(f"é {GITHUB}, 密 {ANTHROPIC}; {GITHUB}") == "é #, 密 #; #".replace(
        "#", "[redacted]"
    )


@pytest.mark.parametrize(
    ("setting", "length"),
    [
        ("aws_secret_access_key = {}", 40),
        ("> Authorization: Bearer {}\r\n", 40),
        ("headers={{'authorization': 'Token {}'}}", 40),
    ],
)
def test_a_secret_of_no_shape_is_known_by_what_is_around_it(setting, length):
    redacted = redact_secrets(setting.format(made_up(8, length)))
    assert redacted == setting.format("[redacted]") == redact_secrets(redacted)


def test_code_hashes_and_ids_are_left():
    root = Path(__file__).parents[2] / "transcript"
    texts = [path.read_text() for path in root.rglob("*.py")]
    texts += [f"cache key: {made_up(9, 40, '0123456789abcdef')}", f"toolu_{made_up(10, 24)}"]
    texts += ["Authorization: Bearer YOUR_OAUTH2_ACCESS_TOKEN_HERE", "Authorization: Bearer $TOKEN"]
    assert [text for text in texts if redact_secrets(text) != text] == []


async def test_it_finds_a_secret_by_its_name_in_the_arguments_of_any_family(sqlite_path):
    given = {"aws_secret_access_key": made_up(8, 40), "pem": PRIVATE_KEY}
    use = {"type": "tool_use", "id": "b", "name": "t", "input": given}
    async with Store.open(sqlite_path, redact=redact_secrets) as store:
        turn = [calls("a", arguments=json.dumps(given)), reply([use])]
        await store.commit_turn("chat", turn, advancement_key="k")
        first, second = await stored(store)
    written = json.loads(first["tool_calls"][0]["function"]["arguments"])
    assert written == second["content"][0]["input"] == dict.fromkeys(given, "[redacted]")


async def test_without_the_extra_the_store_says_so_as_it_opens(sqlite_path, monkeypatch):
    load.cache_clear()
    monkeypatch.setitem(sys.modules, "kingfisher_sdk", None)
    with pytest.raises(MissingExtra, match="secrets"):
        await Store.open(sqlite_path, redact=redact_secrets)


@pytest.mark.parametrize("way", test_redaction.WRITES)
async def test_a_scan_finds_a_secret_whichever_way_it_was_written(sqlite_path, way):
    async with Store.open(sqlite_path, redact=lambda text: text.replace(SECRET, GITHUB)) as store:
        await test_redaction.begin(store)
        await test_redaction.WRITES[way](store)
        assert [each.text for each in await store.scan()] == [GITHUB]


async def test_a_scan_names_each_secret_once_and_shows_none(store):
    thinking = {"type": "thinking", "thinking": f"So {GITHUB}", "signature": "s"}
    turn = [user(PRIVATE_KEY), calls("a", arguments=json.dumps({"pem": PRIVATE_KEY}))]
    await store.commit_turn("a/1", [user("word " * 500_000), *turn], advancement_key="k")
    await store.commit_turn(f"b/{GITHUB}", [reply([thinking])], advancement_key="k")

    key, token = found = await store.scan()

    assert (key.kind, key.records, key.text) == ("private-key", {"entries": 2}, PRIVATE_KEY)
    assert (token.masked, token.conversations) == ("ghp_…", ["b/[redacted]"])
    assert GITHUB not in repr(found) + json.dumps(token.to_json())
    assert await store.scan("a/1") == await store.scan(prefix="a/") == [key]
    with pytest.raises(NotFound):
        await store.scan("a/2")
    with pytest.raises(InvalidInput, match="separator"):
        await store.scan(prefix="a")
