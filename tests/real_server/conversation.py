"""What the tests say to a model, and what they require of each turn."""

from contextlib import asynccontextmanager
from itertools import count, cycle

from engines import Host
from tests.real_server.model import REPLY_TOKENS
from tests.real_server.servers import MODEL, WINDOW
from transcript import Store
from transcript.messages import text_of

QUESTION_TOKENS = 60  # at least
TOO_MANY = WINDOW // QUESTION_TOKENS + 1  # turns for the window
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima", "Italy": "Rome"}


@asynccontextmanager
async def misinformed_host(path, dialect):
    """A host as after a restart, which is told of a window far larger than the server's."""
    async with (
        Store.open(path) as store,
        Host(
            store,
            model=MODEL,
            dialect=dialect,
            context_window=16 * WINDOW,
            max_output_tokens=REPLY_TOKENS,
            system_prompt="Name the city.",
            strict=True,
        ) as host,
    ):
        yield host


class Conversation:
    def __init__(self, key):
        self.key = key
        self._keys = (f"turn-{number}" for number in count(1))
        self._stops = enumerate(cycle(CAPITALS), 1)

    def turn(self, host, text):
        return host.turn(self.key, text, advancement_key=next(self._keys))

    async def ask(self, host, model, text=None):
        """Runs a turn, which the model must be sent and must answer."""
        text = text or question(*next(self._stops))
        async with self.turn(host, text) as turn:
            while not turn.done:
                await turn.call_model(model)
        reply = turn.messages[-1]
        assert turn.result.status == "committed"
        assert reply["role"] == "assistant" and text_of(reply).strip()
        assert text in str(model.answers[-1].request)

    async def commit(self, host, *messages):
        await host.store.commit_turn(self.key, messages, advancement_key=next(self._keys))

    async def fill(self, host, turns):
        """Stores answered turns, which costs the server no time."""
        for _ in range(turns):
            number, land = next(self._stops)
            await self.commit(
                host, said("user", question(number, land)), said("assistant", CAPITALS[land])
            )

    async def sessions(self, host):
        """How many sessions its calls were made in. Each compaction starts one."""
        return len({call.session_id for call in await host.store.calls.list(self.key)})


def question(number, land):
    return (
        f"Stop {number} of my journey is {land}. I will arrive by train in the morning, leave my "
        "bags at a small hotel near the station, walk through the old town until the market "
        "opens, and spend the evening by the water with a book and something good to eat. "
        f"What is the capital of {land}?"
    )


def said(role, content):
    return {"role": role, "content": content}
