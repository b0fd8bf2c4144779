import inspect
import json
import pickle

from tests.support.messages import user
from tests.support.names import is_error
from tests.support.stores import fill
from transcript import Replacement, SessionTarget, TranscriptError, errors


async def test_every_result_pickles_and_turns_into_json(store):
    done = await store.commit_turn("chat", [user("\0 \ud83d")], advancement_key="k", pinned=[0])
    entry = done.entries[0]
    await store.drafts.admit("chat", [user("next")], advancement_key="j")
    results = [
        done,
        await store.read("chat"),
        await store.turn("chat", "k"),
        await store.drafts.get("chat"),
        await store.rewrite_transcript_entries("chat", [Replacement(entry.id, user("short"))]),
        *await store.revisions("chat", entry.id),
        await store.create_successor("chat", summary="so far"),
        await store.fork("chat", "child"),
        await store.conversations(),
        await store.delete("chat", dry_run=True),
    ]
    await fill(store, 1)
    window = await store.window("chat")

    for each in [*results, window]:
        copy = pickle.loads(pickle.dumps(each))
        assert json.loads(json.dumps(each.to_json(), allow_nan=False)) == copy.to_json()
    assert pickle.loads(pickle.dumps(results)) == results
    assert pickle.loads(pickle.dumps(window)).messages == window.messages
    assert SessionTarget(**window.to_json()["target"]) == window.target


def test_every_error_pickles_and_says_whether_a_retry_can_help():
    kinds = [kind for kind in vars(errors).values() if is_error(kind)]
    for kind in kinds:
        own = inspect.isfunction(kind.__init__)
        error = kind(*(list(inspect.signature(kind).parameters) if own else ["why"]))

        copy = pickle.loads(pickle.dumps(error))

        assert isinstance(copy, TranscriptError)
        assert (type(copy), str(copy), vars(copy)) == (kind, str(error), vars(error))
    assert errors.Busy.retryable and errors.Unavailable.retryable and errors.DraftBusy.retryable
    assert not any(kind.retryable for kind in kinds if issubclass(kind, errors.InvalidInput))
    assert not errors.KeyConflict.retryable and not errors.TurnConflict.retryable
