import pytest

from transcript import InvalidInput, Store
from transcript.db.location import backend_for


@pytest.mark.parametrize("location", ["", ":memory:", "sqlite://", "a\0b", "mysql://h/db", None, 1])
async def test_what_names_no_durable_store_is_refused(location):
    with pytest.raises(InvalidInput):
        await Store.open(location)


@pytest.mark.parametrize("scheme", ["", "sqlite:///", "sqlite+aiosqlite:///"])
async def test_a_path_may_be_a_url_and_hold_any_character(tmp_path, scheme):
    path = tmp_path / "new folder" / "é ?mode=ro#50%.db"
    async with Store.open(f"{scheme}{path}") as store:
        await store.add_note("chat", {})
    assert path.stat().st_size


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:secret@host/db",
        "postgres://me:x@secret@host/db",
        "postgresql+asyncpg://me:secret?secret=secret@host/db",
        "postgresql://host/db?password=secret",
        "postgresql://host/db?password=x@secret",
    ],
)
async def test_the_location_that_errors_show_holds_no_password(url):
    location = backend_for(url).location  # nothing connects
    assert location.startswith("postgresql://")
    assert "secret" not in location


@pytest.mark.parametrize(
    "pasted",
    [
        "psql 'postgresql://u:hunter2@h/db'",
        "'postgres://u:hunter2@h/db'",
        "DATABASE_URL=postgresql+asyncpg://u:hunter2@h/db",
        "jdbc:postgresql://h/db?user=u&password=hunter2",
        "host=h password=hunter2 dbname=db",
    ],
)
async def test_a_wrapped_url_is_not_taken_for_a_file(pasted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInput, match="the URL alone") as caught:
        await Store.open(pasted)
    assert "hunter2" not in str(caught.value) and not [*tmp_path.iterdir()]
