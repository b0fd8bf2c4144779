"""A pydantic model, as the SDKs make them, to JSON values: whole, or not at all.

pydantic's own dump can lose data without a word, so each is checked against its object. It leaves
out the fields of a subclass where a parent is declared, and those that a class excludes. Asked to
skip unset fields, it also skips defaults that carry meaning, such as who spoke.
"""

from typing import Any

from transcript.errors import InvalidMessage

_DERIVED = ("parsed_output",)  # by Anthropic's SDK, from the text beside it


def dumped(model: Any, name: str) -> Any:
    """Every field under its alias, except nulls that nobody set. Errors call the model `name`."""
    try:  # the SDKs' parsed replies warn about their own generics
        dump = model.model_dump(mode="json", by_alias=True, warnings=False)
    except (ValueError, TypeError) as error:
        raise InvalidMessage(f"{name} cannot be dumped as JSON: {error}") from error
    return _checked(model, dump, name, own=True)


def _checked(value: Any, dump: Any, name: str, *, own: bool = False) -> Any:
    if value is None or type(value) in (str, int, bool):
        return dump
    if dump is None or hasattr(value, "get_secret_value"):  # NaN becomes null, and a secret stars
        raise _lost(name)
    if isinstance(value, list | tuple) and type(dump) is list and len(value) == len(dump):
        return [_checked(value[n], each, f"{name}[{n}]") for n, each in enumerate(dump)]
    if isinstance(value, dict) and type(dump) is dict:
        return {k: _checked(value.get(k), each, f"{name}[{k!r}]") for k, each in dump.items()}
    if getattr(value, "__pydantic_root_model__", False):
        return _checked(value.root, dump, name)
    if type(dump) is not dict or not hasattr(value, "model_fields_set"):
        return dump
    given = value.model_fields_set
    for field, declared in type(value).model_fields.items():
        key, held = declared.serialization_alias or field, vars(value).get(field)
        if held is None:
            if field not in given:
                dump.pop(key, None)
        elif key in dump:
            dump[key] = _checked(held, dump[key], f"{name}.{field}")
        elif not own:
            return dumped(value, name)
        elif held != declared.default and field not in _DERIVED:
            raise _lost(f"{name}.{field}")
    for key, held in (value.model_extra or {}).items():
        if key in dump:
            dump[key] = _checked(held, dump[key], f"{name}.{key}")
        elif not own:
            return dumped(value, name)
    return dump


def _lost(name: str) -> InvalidMessage:
    return InvalidMessage(
        f"{name} would be lost, since its class does not dump it. Pass a dict of what to keep."
    )
