import pytest

from engines import Worker
from engines.builtin.jobs import shrink
from tests.support.agents import words
from tests.support.stores import fill
from transcript.messages import DIALECTS, Call, text_of


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
async def test_the_example_job_shrinks_old_results_in_any_dialect(local, dialect):
    def turn(n):
        result = dialect.result_message(Call("c", "read", {}), words(600, n))
        return [dialect.user_message("go"), result, dialect.assistant_message(words(600))]

    await fill(local, 50, make=turn)
    async with Worker(local, jobs=[shrink]) as worker:
        await worker.run_once()

    entries = (await local.read("chat")).entries
    sizes = [len(text_of(entry.message)) for entry in entries if entry.role == "tool"]
    assert max(sizes[:26]) <= 2000 < min(sizes[-13:])
    assert all(entry.revision == 1 for entry in entries if entry.role != "tool")
    assert (await local.revisions("chat", entries[1].id))[0].message == turn(0)[1]
