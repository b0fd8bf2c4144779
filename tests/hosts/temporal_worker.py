"""The example's worker, in a process that dies at a chosen moment."""

import os
import signal

from temporalio.client import Client

from engines import Host, Turn
from examples import with_temporal
from transcript import Store


def _die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


async def work_until_killed(_, location, address, queue, moment, lease):
    real = with_temporal.model

    async def model(context):
        if moment == f"{'first' if len(context.messages) == 1 else 'second'} model call":
            _die()
        return await real(context)

    with_temporal.model = model
    if moment == "tool":
        with_temporal.run_tool = _die
    Turn.reply = property(_die)  # which the activity reads after the commit
    client = await Client.connect(address)
    async with Store.open(location) as store, Host(store, lease=lease) as host:
        await with_temporal.worker(client, host, queue).run()
