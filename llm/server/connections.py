"""Bounds the memory and the sockets that clients hold by not sending or not reading.

A reply never waits for its client: what the client has not read stays in its connection's buffer.
So a request has its place in the queue only for as long as the runner needs.
"""

import asyncio
import time

from uvicorn.protocols.http.h11_impl import H11Protocol

_SMALL = 2**16  # bytes; connections that hold less are bounded by their number


class Connections:
    """Past a limit, it closes the connections whose clients have been inactive for longest."""

    def __init__(self, buffer_bytes: int, idle_connections: int) -> None:
        self.buffer_bytes, self._idle_connections = buffer_bytes, idle_connections
        self.open: set[_Connection] = set()

    def protocol(self) -> type[asyncio.Protocol]:
        """The class that uvicorn makes for each connection."""

        class Connection(_Connection):
            owner = self

        return Connection

    def trim(self) -> None:
        held = {each: size for each in self.open if (size := each.measure()) > _SMALL}
        oldest_first = sorted(self.open, key=lambda connection: connection.active)
        total = sum(held.values())
        # The latest to be active is spared, so that one reply may be larger than the limit.
        for connection in [each for each in oldest_first if each in held][:-1]:
            if total > self.buffer_bytes:
                total -= held[connection]
                connection.drop()
        idle = [each for each in oldest_first if each in self.open and not each.being_answered]
        for connection in idle[: -self._idle_connections]:
            connection.drop()


class _Connection(H11Protocol):
    owner: Connections

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.active = time.monotonic()  # when it last sent, read, or had nothing left to read
        self._uploaded = self._unread = 0
        self.owner.open.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.owner.open.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self.active = time.monotonic()
        self._uploaded += len(data)
        super().data_received(data)

    def pause_writing(self) -> None:
        """uvicorn would make the route wait here, with its place in the queue."""

    def on_response_complete(self) -> None:
        self._uploaded = 0
        # Or a client that sends requests ahead could add reply after reply to the spared buffer.
        if self.transport.get_write_buffer_size() > self.owner.buffer_bytes:
            self.transport.close()  # once the buffer is sent
        super().on_response_complete()

    @property
    def being_answered(self) -> bool:
        """Whether its request is whole, and its reply is not. The queue bounds these."""
        return bool(self.cycle and not (self.cycle.more_body or self.cycle.response_complete))

    def measure(self) -> int:
        """Returns the bytes of its unfinished upload and unread replies, and updates `active`."""
        before, self._unread = self._unread, self.transport.get_write_buffer_size()
        if self._unread < before or (self._unread and not before):
            self.active = time.monotonic()
        uploading = self.cycle and self.cycle.more_body and not self.cycle.response_complete
        return self._unread + (self._uploaded if uploading else 0)

    def drop(self) -> None:
        self.owner.open.discard(self)
        self.transport.abort()
