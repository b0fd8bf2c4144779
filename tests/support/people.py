"""Replicas of a chat service, and models that let a test act in the middle of a call."""

import asyncio

from engines import Host
from engines.testing import ScriptedModel
from tests.support.agents import run
from tests.support.messages import reply
from tests.support.stores import stored, until
from transcript import Store
from transcript.db import schema


class Paused:
    """A model whose first call emits, then waits for `go`. Later ones answer at once."""

    def __init__(self, *replies, emits=()):
        self.script, self.emits = ScriptedModel(*replies), emits
        self.called, self.go, self.cancelled = asyncio.Event(), asyncio.Event(), False

    async def __call__(self, context):
        if not self.called.is_set():
            self.context = context
            for text in self.emits:
                context.emit(text)
            self.called.set()
            try:
                await self.go.wait()
            except asyncio.CancelledError:
                self.cancelled = True
                raise
        return await self.script(context)


async def begun(host, key, model, **options):
    """A turn that has reached its model. Its input is its key."""
    task = asyncio.create_task(run(host, key, key, model, **options))
    called = asyncio.create_task(model.called.wait())
    await asyncio.wait([task, called], return_when=asyncio.FIRST_COMPLETED)
    assert called.done(), task.result()
    return task


async def queued(host, key, model=None, **options):
    """A turn that has taken its place in line."""
    task = asyncio.create_task(run(host, key, key, model or ScriptedModel("ok"), **options))

    async def placed():
        return task.done() or key in await places(host.store)

    await until(placed)
    return task


async def places(store):
    queue = schema.queue
    keys = queue.select().with_only_columns(queue.c.advancement_key).order_by(queue.c.number)
    keys = keys.where(queue.c.body.is_(None), queue.c.seq.is_(None))
    return await store.backend.read(lambda connection: [*connection.scalars(keys)])


async def said(store, role="user"):
    return [each["content"] for each in await stored(store) if each["role"] == role]


async def shows(store, text):
    async def is_shown():
        return (await store.drafts.get("chat")).partial == text

    await until(is_shown)


async def stream_for_ever(pipe, location, lease):
    """A process to kill in mid-reply."""

    async def model(context):
        context.emit("Half a ")
        pipe.send("streaming")
        await asyncio.Event().wait()
        return reply("never")

    async with Store.open(location) as store, Host(store, lease=lease) as host:
        await run(host, "A", "A", model)


async def wait_in_line(pipe, location, lease):
    async with Store.open(location) as store, Host(store, lease=lease) as host:
        task = await queued(host, "lost")
        pipe.send("queued")
        await task
