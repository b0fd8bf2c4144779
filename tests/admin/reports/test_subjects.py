import pytest

from tests.admin.web.support import reply, user
from tests.exchange.files import claude, jsonl, load
from tests.support.stores import run_sql
from transcript_admin.reports.subjects import subjects

OK = reply("Done.")
RULES = user("# House rules for /srv\n\n<RULES>\nBe brief.\n</RULES>")
COMMAND = [user("Notice: a command follows."), user("<command>/clear</command>")]


async def listed(store):
    return await subjects(store, (await store.conversations()).items)


@pytest.mark.parametrize(
    ("messages", "subject"),
    [
        ([user("Fix  the\nbuild"), OK, user("Thanks")], "Fix the build"),
        ([reply("How can I help?"), user("Fix it"), OK], "Fix it"),
        ([RULES, user("Fix it"), OK], "Fix it"),
        ([user("Fix it"), user("Please"), OK], "Fix it"),
        ([user("<out>1</out><err>2</err>"), user("Fix it"), OK], "Fix it"),
        ([user("# Fix it"), user("Please")], "# Fix it"),
        ([RULES, *COMMAND, user("Fix it\n<log>\nFailed\n</log>"), user("Please"), OK], "Fix it"),
        ([*COMMAND * 5, user("Fix it"), OK], "Fix it"),
        ([user("Fix it"), user("<reminder>\nIt is late.\n</reminder>"), OK], "Fix it"),
        ([user('<editor file="a.py">open</editor>\nFix the <b> tag'), OK], "Fix the <b> tag"),
        ([user("<task>Fix it</task>"), OK], "Fix it"),
        ([RULES, user("Fix it")], "Fix it"),
        (COMMAND, "/clear"),
        ([user("<a>\n" * 200_000), OK], ""),
        ([user("word " * 500)], "word " * 40 + "…"),
        ([OK], ""),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
async def test_the_subject_is_what_the_person_first_asked(store, messages, subject):
    await store.commit_turn("chat", messages, advancement_key="t")

    assert await listed(store) == [subject]


async def test_what_a_log_marks_as_its_programs_words_is_no_request(store, tmp_path):
    records = [claude("u0", None, "Hooks ran.", isMeta=True), claude("u1", "u0", "Fix it")]
    records += [claude("u2", "u1", "Please"), claude("a1", "u2")]
    await load(store, jsonl(tmp_path / "s.jsonl", records))

    assert await listed(store) == ["Fix it"]


async def test_a_title_comes_first_and_damage_hides_no_other_conversation(store):
    for key in ("damaged", "titled"):
        await store.commit_turn(key, [user("Fix it")], advancement_key="t")
    await store.update_metadata("titled", {"title": "The build"})
    await run_sql(store, "UPDATE transcript_entries SET body = '{oops'")

    assert await listed(store) == ["The build", ""]
