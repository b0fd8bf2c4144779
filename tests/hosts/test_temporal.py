"""The Temporal example, on a real server, with workers that are killed."""

import asyncio
import signal
from pathlib import Path
from uuid import uuid4

import pytest
from temporalio.client import Client, WorkflowFailureError
from temporalio.exceptions import CancelledError
from temporalio.testing import WorkflowEnvironment

from engines import Host
from examples import with_temporal
from tests.conftest import unavailable
from tests.hosts.temporal_worker import work_until_killed
from tests.support.children import child
from tests.support.messages import exchange
from tests.support.stores import stored, until
from transcript.messages import role_of

SERVER = Path(__file__).parents[2] / ".hosts-test/temporalio-cli/bin/temporal"
MODEL, TOOL, TOOL_AGAIN = "Calling the model.", "Running the tool.", "Running the tool again."
SNOW = "It snows in Oslo."
WHOLE = ["user", "assistant", "tool", "assistant"]


@pytest.fixture(scope="module")
def address():
    if not SERVER.exists():
        unavailable("no Temporal server: run `make test-hosts`")
    with asyncio.Runner() as runner:
        server = runner.run(WorkflowEnvironment.start_local(dev_server_existing_path=str(SERVER)))
        yield server.client.service_client.config.target_host
        runner.run(server.shutdown())


@pytest.fixture
async def client(address):
    return await Client.connect(address)


@pytest.fixture
def queue():
    return str(uuid4())


@pytest.fixture
def ask(client, queue):
    """The workflow's id, and so the turn's key, is the name of the queue."""
    asked = ["chat", "How is the weather?"]
    return lambda: client.start_workflow("Answer", args=asked, id=queue, task_queue=queue)


@pytest.fixture
def hanging(monkeypatch):
    """The first tool never ends. The event is set once it has begun."""
    begun, real = asyncio.Event(), with_temporal.run_tool

    async def run_tool(call):
        if not begun.is_set():
            begun.set()
            await asyncio.Future()
        return await real(call)

    monkeypatch.setattr(with_temporal, "run_tool", run_tool)
    return begun


async def roles(store):
    return [*map(role_of, await stored(store))]


async def attempts(handle):
    events = (await handle.fetch_history()).events
    return max(event.activity_task_started_event_attributes.attempt for event in events)


async def test_the_example_answers_a_repeated_workflow_from_the_store(location, address, capsys):
    await with_temporal.main(location, address)

    assert capsys.readouterr().out.splitlines() == [MODEL, TOOL, MODEL, SNOW, SNOW]


@pytest.mark.parametrize(
    ("moment", "left_to_do"),
    [
        ("first model call", [MODEL, TOOL, MODEL]),
        ("tool", [TOOL_AGAIN, MODEL]),
        ("second model call", [MODEL]),
        ("after the commit", []),
    ],
)
async def test_another_worker_finishes_the_turn_of_one_that_was_killed(
    store, location, address, client, queue, ask, capsys, moment, left_to_do
):
    # For one of them, the retry has to outwait a lease that is longer than its heartbeat timeout.
    lease = 15 if moment == "tool" else 2
    async with child(work_until_killed, location, address, queue, moment, lease) as first:
        handle = await ask()
        assert await first.exit_code() == -signal.SIGKILL

    async with Host(store) as host, with_temporal.worker(client, host, queue):
        assert await handle.result() == SNOW

    assert capsys.readouterr().out.splitlines() == left_to_do
    assert (await roles(store), await attempts(handle)) == (WHOLE, 2)


async def test_a_worker_that_shuts_down_leaves_its_turn_for_the_next(
    store, client, queue, ask, hanging
):
    async with Host(store) as host:
        async with with_temporal.worker(client, host, queue):
            handle = await ask()
            await hanging.wait()
        assert not (await store.drafts.get("chat")).running

        async with with_temporal.worker(client, host, queue):
            assert await handle.result() == SNOW

    assert await roles(store) == WHOLE


async def test_a_cancelled_workflow_stores_its_turn_as_aborted(store, client, queue, ask, hanging):
    async with Host(store) as host, with_temporal.worker(client, host, queue):
        handle = await ask()
        await hanging.wait()
        await handle.cancel()
        with pytest.raises(WorkflowFailureError) as cancelled:
            await handle.result()
        with pytest.raises(WorkflowFailureError) as repeated:
            await (handle := await ask()).result()

    assert isinstance(cancelled.value.cause, CancelledError)
    assert (repeated.value.cause.cause.type, await attempts(handle)) == ("TurnAborted", 1)
    assert [entry.aborted for entry in (await store.read("chat")).entries] == [True, True]


async def test_an_error_that_no_retry_can_mend_fails_the_workflow_at_once(
    store, client, queue, ask
):
    await store.commit_turn("chat", exchange(1), advancement_key=queue)
    async with Host(store) as host, with_temporal.worker(client, host, queue):
        with pytest.raises(WorkflowFailureError) as failed:
            await (handle := await ask()).result()

    assert (failed.value.cause.cause.type, await attempts(handle)) == ("KeyConflict", 1)


async def test_a_conversation_that_stays_busy_is_tried_again(store, client, queue, ask):
    async with Host(store, busy_timeout=0.01) as host, with_temporal.worker(client, host, queue):
        async with host.turn("chat", "First", advancement_key="first") as turn:
            handle = await ask()

            async def was_refused():
                pending = (await handle.describe()).raw_description.pending_activities
                return pending and pending[0].last_failure.application_failure_info.type

            await until(was_refused)
            assert await was_refused() == "DraftBusy"
            turn.finish()
        assert await handle.result() == SNOW

    assert await roles(store) == ["user", *WHOLE]
