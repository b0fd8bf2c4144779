"""A Temporal workflow whose turn is stored and answered once, wherever its worker dies.

Temporal runs an activity at least once. Each attempt runs the whole turn under the key that the
workflow chose, and so goes on from the last stored step. Start `temporal server start-dev` first.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, is_cancelled_exception
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from engines import Context, Host
    from engines.testing import tool_call
    from transcript import LeaseLost, Message, Store, TranscriptError
    from transcript.messages import Call

SECOND = timedelta(seconds=1)


async def model(context: Context) -> Message:
    print("Calling the model.", flush=True)
    if context.messages[-1]["role"] == "tool":
        return {"role": "assistant", "content": context.messages[-1]["content"]}
    return tool_call("weather", {"city": "Oslo"})


async def run_tool(call: Call) -> str:
    print("Running the tool again." if call.may_have_run else "Running the tool.", flush=True)
    return f"It snows in {call.arguments['city']}."  # type: ignore[index]


@asynccontextmanager
async def heartbeats() -> AsyncIterator[None]:
    """By these Temporal notices a dead worker, and an activity hears that it is cancelled."""

    async def beat() -> None:
        while True:
            activity.heartbeat()
            await asyncio.sleep(1)

    beating = asyncio.create_task(beat())
    try:
        yield
    finally:
        beating.cancel()


class Turns:
    def __init__(self, host: Host) -> None:
        self.host = host

    @activity.defn
    async def answer(self, chat: str, question: str, key: str) -> str | None:
        try:
            # The heartbeats come first, since a retry may wait out a dead worker's lease.
            async with heartbeats(), self.host.turn(chat, question, advancement_key=key) as turn:
                while not turn.done:
                    for call in turn.pending_calls:
                        await turn.add_result(call, await run_tool(call))
                    await turn.call_model(model)
        except TranscriptError as error:
            may_help = error.retryable or isinstance(error, LeaseLost)
            name = type(error).__name__
            raise ApplicationError(str(error), type=name, non_retryable=not may_help) from None
        return turn.reply

    @activity.defn
    async def stop(self, chat: str, key: str) -> None:
        await self.host.stop(chat, advancement_key=key)


@workflow.defn
class Answer:
    @workflow.run
    async def run(self, chat: str, question: str) -> str | None:
        key = workflow.info().workflow_id  # unlike the run's id, it outlasts a retry or a reset
        try:
            return await workflow.execute_activity_method(
                Turns.answer,
                args=[chat, question, key],
                start_to_close_timeout=600 * SECOND,
                heartbeat_timeout=5 * SECOND,
                retry_policy=RetryPolicy(maximum_attempts=10),
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            )
        except ActivityError as error:
            # Not in the activity: that is also cancelled by a timeout or a worker's shutdown,
            # after which the turn must wait for its retry.
            if is_cancelled_exception(error):
                await workflow.execute_activity_method(
                    Turns.stop, args=[chat, key], start_to_close_timeout=60 * SECOND
                )
            raise


def worker(client: Client, host: Host, queue: str) -> Worker:
    turns = Turns(host)
    return Worker(
        client,
        task_queue=queue,
        workflows=[Answer],
        activities=[turns.answer, turns.stop],
        max_heartbeat_throttle_interval=SECOND,  # so that a cancellation arrives soon
    )


async def main(location: str = "temporal.db", address: str = "127.0.0.1:7233") -> None:
    client = await Client.connect(address)
    async with Store.open(location) as store, Host(store) as host, worker(client, host, "turns"):
        for _ in range(2):  # the second request is a retry
            asked = ["chat", "How is the weather?"]
            print(await client.execute_workflow("Answer", args=asked, id="q-1", task_queue="turns"))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:3]))
