"""A relay between a store and one of the tests' servers, which can lose answers or go silent."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit

from tests.support import postgres

_IDLE = b"Z\0\0\0\x05I"  # the server's last word on a transaction, which follows its commit


async def carry(reader, writer):
    """One direction of a connection, unchanged, until it ends."""
    with suppress(ConnectionError):
        while data := await reader.read(65536):
            writer.write(data)
    writer.close()


class Relay:
    """`lose(statements, answer)` is asked as each transaction ends. True hangs up instead."""

    def __init__(self, url):
        self._url, self._server = url, urlsplit(url)
        self._links = {}
        self.lose = lambda statements, answer: False
        self.stall = lambda kind, statement: False  # True withholds this message and all after it
        self.deaf = False  # whether new connections meet with silence
        self.round_trips = 0

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.port = self._listener.sockets[0].getsockname()[1]
        parts = urlsplit(postgres.at_port(self._url, self.port))
        self.url = parts._replace(query=f"sslmode=disable&{parts.query}".rstrip("&")).geturl()
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        tasks = list(self._links.values())
        for link in self._links:
            link.hang_up()
        await asyncio.gather(*tasks)

    def go_silent(self):
        """The connections that are open now carry nothing more, not even their own closing."""
        for link in self._links:
            link.silent = True

    async def _connect(self, reader, writer):
        link = _Link(self, writer)
        self._links[link] = asyncio.current_task()
        with suppress(OSError):
            back, link.server = await asyncio.open_connection(
                self._server.hostname, self._server.port or 5432
            )
            await asyncio.gather(link.ask(reader), link.answer(back))
        link.hang_up()
        del self._links[link]


class _Link:
    def __init__(self, relay, client):
        self.relay, self.client, self.server = relay, client, client
        self.silent, self.answered = relay.deaf, True
        self.prepared, self.statements = {}, []

    def hang_up(self):
        self.client.transport.abort()
        self.server.transport.abort()

    async def ask(self, reader):
        with suppress(OSError, asyncio.IncompleteReadError):
            kind = b""  # the first message has none
            while True:
                size = await reader.readexactly(4)
                body = await reader.readexactly(int.from_bytes(size) - 4)
                self.silent |= self.relay.stall(kind, self._note(kind, body))
                if not self.silent:
                    self.relay.round_trips += self.answered
                    self.answered = False
                    self.server.write(kind + size + body)
                kind = await reader.readexactly(1)
        if not self.silent:
            self.hang_up()

    async def answer(self, reader):
        with suppress(OSError):
            while data := await reader.read(1 << 20):
                self.answered = True
                if data.endswith(_IDLE):
                    statements, self.statements = self.statements, []
                    if self.relay.lose(statements, data):
                        return self.hang_up()
                if not self.silent:
                    self.client.write(data)
        return None if self.silent else self.client.close()

    def _note(self, kind, body):
        """The SQL that a message runs, if any."""
        fields = body.split(b"\0", 2)
        if kind == b"P":
            self.prepared[fields[0]] = fields[1].decode()
        if kind not in (b"Q", b"B"):
            return ""
        self.statements.append(fields[0].decode() if kind == b"Q" else self.prepared[fields[1]])
        return self.statements[-1]


def stored_turns(statements, answer):
    """How a transaction committed turns, if it did: by one `statement` or as a `transaction`."""
    if not any("INSERT INTO transcript_turns" in each for each in statements):
        return None
    if len(statements) == 1:
        return "statement" if b"SELECT " in answer and b"SELECT 0\0" not in answer else None
    return "transaction" if b"COMMIT\0" in answer else None
