import transcript
from tests.support.names import is_error, undescribed
from transcript import Store, errors, exchange, messages


def test_every_public_class_function_and_method_has_a_docstring():
    modules = (transcript, messages, exchange)
    assert undescribed(getattr(each, name) for each in modules for name in each.__all__) == []


async def test_the_parts_of_a_store_have_docstrings_too(sqlite_path):
    async with Store.open(sqlite_path) as store:
        shown = {name: part for name, part in vars(store).items() if name[0] != "_"}
    for name in ("backend", "gate", "token_counter", "location", "database", "read_only"):
        del shown[name]

    assert "drafts" in shown
    assert undescribed(map(type, shown.values())) == []


def test_every_error_can_be_imported_from_the_package():
    names = {name for name, kind in vars(errors).items() if is_error(kind)}
    assert names <= set(transcript.__all__)
