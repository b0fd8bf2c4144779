"""A file as people save it gives the result of a clean one, or a reason."""

import gzip
import io
import json
import tarfile

import pytest
import zstandard

from tests.exchange.files import HEADER, chain, load, problem_lines, said, window
from transcript import InvalidInput, Store
from transcript.exchange import documents, unpacking

TEXT = "Wyślij 500 рублей\u2028 \U0001f600 \u0a0a"
TREE = [HEADER, *chain("u1", TEXT), said("u2", "u1"), said("u3", TEXT)]  # it goes back to TEXT
LINES = "".join(f"{json.dumps(record, ensure_ascii=False)}\r\n" for record in TREE)
LIST = json.dumps([{"role": "user", "content": text} for text in ("u1", TEXT, "u3")], indent=1)


@pytest.fixture
async def saved(sqlite_path, tmp_path):
    async def imported(data, name="a.jsonl"):
        (tmp_path / name).write_bytes(data)
        result = await load(store, tmp_path / name)
        return result, await window(store)

    async with Store.open(sqlite_path) as store:
        yield imported


def two_frames(data):
    return zstandard.compress(data[:99]) + zstandard.compress(data[99:])


def tar(data):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w:gz") as archive:
        (member := tarfile.TarInfo("a.jsonl")).size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return out.getvalue()


@pytest.mark.parametrize(
    ("text", "name"), [(LINES, "a.jsonl"), (LIST, "a.json")], ids=["lines", "list"]
)
@pytest.mark.parametrize(
    ("encoding", "pack"),
    [
        ("utf-16", bytes),
        ("utf-16-be", bytes),
        ("utf-32", bytes),
        ("utf-8-sig", gzip.compress),
        ("utf-16", two_frames),
    ],
)
async def test_another_encoding_or_a_compression_makes_no_difference(
    saved, text, name, encoding, pack
):
    result, texts = await saved(pack(text.encode(encoding)), name)
    assert (result.problems, texts) == ([], ["u1", TEXT, "u3"])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (LINES.encode("utf-16")[:-1], "UTF-16"),
        (gzip.compress(LINES.encode())[:-9], "damaged gzip"),
        (zstandard.compress(LINES.encode())[:-9], "damaged zstd"),
        (tar(LINES.encode()), "tar archive"),
        (f"```json\n{LIST}\n```".encode(), "Markdown fence"),
        ("\n".join(json.dumps(each, indent=2) for each in TREE).encode(), "pretty-printed"),
        (
            json.dumps([{"role": "user", "content": "é"}], indent=1, ensure_ascii=False).encode(
                "cp1252"
            ),
            "not UTF-8",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_file_that_cannot_be_read_is_refused_by_name(saved, data, cause):
    result, texts = await saved(data)
    assert (result.status, texts) == ("refused", []) and cause in result.reason


async def test_a_line_in_another_encoding_is_reported_and_never_guessed_at(saved):
    line = json.dumps({"role": "user", "content": "one"})
    result, texts = await saved(f"{line}\n".encode() + line.encode("utf-16-le"))
    assert (problem_lines(result), texts) == ([2], ["one"])


async def test_a_file_that_unpacks_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(unpacking, "UNPACKED_BYTES", 100)
    result, texts = await saved(gzip.compress(LINES.encode()))
    assert (result.status, texts) == ("refused", []) and "holds over" in result.reason


@pytest.mark.parametrize("piece", [1, 7, 50])
def test_a_list_reads_the_same_wherever_the_reads_end(monkeypatch, piece):
    monkeypatch.setattr(documents, "_PIECE", piece)
    values = [{"a": ["\ud83d", TEXT * 9, -1.5e-30]}, 10**60, None, "]", [], 2.5] * 9
    text = json.dumps(values, indent=1)
    assert [*documents.items(io.BytesIO(text.encode()))] == values

    damaged = text[:-200] + text[-200:].replace("null", "nul!")
    with pytest.raises(json.JSONDecodeError) as whole:
        json.loads(damaged)
    with pytest.raises(
        InvalidInput, match=f"Line {whole.value.lineno}, column {whole.value.colno} "
    ):
        [*documents.items(io.BytesIO(damaged.encode()))]


def test_the_limit_is_on_each_item_and_not_on_the_list(monkeypatch):
    monkeypatch.setattr(documents, "VALUE_SIZE", 100)
    found = documents.items(io.BytesIO(json.dumps(["x" * 50] * 9 + ["x" * 200]).encode()))
    assert [next(found) for _ in range(9)] == ["x" * 50] * 9
    with pytest.raises(InvalidInput, match="read whole"):
        next(found)
