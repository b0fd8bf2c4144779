"""Strategies that damage valid input a little, so that it gets past a parser's first check."""

import json
from copy import deepcopy

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.faults.effort import SEED, effort

ODD_TEXT = [
    *(
        "",
        " ",
        "\0",
        "\ud83d",
        "\udcff",
        "\n",
        "\x1b[2J",
        "\u202e",
        "\ufeff",
        "%00",
        "'",
        '"',
        "\\",
    ),
    *("{", "{}", "[]", "../..", "~nobody-at-all", "*", "İß", "٣", "²", "数据", "👩‍👩‍👧", "x" * 600),
    *("0", "-1", "1e999", "nan", str(2**31), "9" * 18, str(2**63), "9" * 5000),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "1969-12-31", "data:;base64,"),
    *('{"a":1e999}', '{"a":"\\ud83d"}', '{"a":' * 200 + "1" + "}" * 200, "[" * 2000),
    '{"a":' + "[" * 900 + "]" * 900 + "}",
]
ODD_NUMBERS = [0, 1, -1, 2, 1.5, 2**31, 2**62, 2**63, -(2**63) - 1, 10**400, 1e308]
ODD_VALUES = [None, True, False, [], {}, [None], [[]], [{}], {"type": {}}, {"": None}, ["a", "a"]]

texts = st.sampled_from(ODD_TEXT) | st.text(st.characters(exclude_categories=()), max_size=12)
values = st.one_of(texts, st.sampled_from(ODD_NUMBERS), st.sampled_from(ODD_VALUES).map(deepcopy))


def fuzz(*, short, long, **strategies):
    """Run a test on that many examples. They share its fixtures."""
    how = settings(
        max_examples=effort(short=short, long=long),
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(SEED)(how(given(**strategies)(test)))


@st.composite
def spliced(draw, valid):
    """Text or bytes, with up to three stretches dropped, doubled, replaced or cut off."""
    whole = draw(valid)
    odd = texts if isinstance(whole, str) else st.binary(max_size=4) | texts.map(raw)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(whole)))
        end = start + draw(st.sampled_from([0, 1, 1, 2, 8, 40, len(whole)]))
        middle = draw(odd | st.sampled_from([whole[:0], whole[start:end] * 2]))
        whole = whole[:start] + middle + whole[end:]
    return whole


def near(*valid):
    """One of these texts, as it is or damaged, or any other text."""
    return st.one_of(st.sampled_from(valid), spliced(st.sampled_from(valid)), texts)


@st.composite
def mangled(draw, valid):
    """A list or dict with up to three of its members, at any depth, changed."""
    whole = json.loads(json.dumps(draw(valid)))
    for _ in range(draw(st.integers(1, 3))):
        if not (places := list(_places(whole))):
            break
        # Hypothesis favours the first of a list, and every place deserves the same chance.
        pick = draw(st.randoms(use_true_random=True)).choice
        holder, key = pick(places)
        old = holder[key]
        match pick(["replace", "replace", "drop", "borrow", "nudge"]), old:
            case "drop", _:
                del holder[key]
            case "borrow", _:  # such as another record's id or type
                source, name = pick([each for each in places if each[1] == key])
                holder[key] = deepcopy(source[name])
            case "nudge", bool():
                holder[key] = not old
            case "nudge", int():
                holder[key] = old + pick([-1, 1])
            case "nudge", str():
                holder[key] = draw(spliced(st.just(old)))
            case "nudge", _ if isinstance(holder, list):
                holder.insert(pick(range(len(holder))), deepcopy(old))
            case "nudge", _:
                holder[key] = [old]
            case _:
                holder[key] = draw(values)
    return whole


def raw(text):
    return text.encode(errors="surrogatepass")


def _places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
