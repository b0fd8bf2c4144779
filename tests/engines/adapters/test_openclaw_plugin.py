"""The plugin's calls to its child, in Node and without a gateway."""

import pytest

from tests.support.plugin_pipe import LIMIT, plugin_pipe


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    with plugin_pipe(tmp_path_factory.mktemp("plugin")) as call:
        yield call


@pytest.mark.parametrize(("repeatable", "runs"), [(False, "x"), (True, "xx")])
def test_only_a_repeatable_call_is_made_again_after_a_death(call, tmp_path, repeatable, runs):
    tally = tmp_path / "tally"
    assert call("die", tally=str(tally), repeatable=repeatable)["error"] == "ChildExited"
    assert tally.read_text() == runs
    assert call("serve")["result"] == "served"


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (b'{"id": "ID", "resu', "InvalidFrame"),
        (b'{"id": "ID"}', "InvalidFrame"),
        (b'{"id": "ID", "error": {"type": {"toString": 1}}}', "InvalidFrame"),
        (b'{"id": null, "error": {"type": "LimitExceeded", "message": ""}}', "LimitExceeded"),
    ],
)
def test_a_call_whose_frame_is_lost_fails_without_waiting(call, line, error):
    assert call("write", hex=(line + b"\n").hex(), answer=False)["error"] == error
    assert call("serve")["result"] == "served"


def test_a_services_long_error_does_not_end_the_gateway(call):
    line = b'{"id": 1, "within": "ID", "method": "fail", "params": {"length": %d}}' % (2 * LIMIT)
    assert call("write", hex=line.hex())["result"] == "served"
    assert call("serve")["result"] == "served"


def test_a_call_over_the_limit_is_not_sent(call):
    assert call("serve", text="x" * LIMIT)["error"] == "LimitExceeded"
    assert call("serve")["result"] == "served"
