"""The server's life: listen, load the models, answer, and end the runners."""

import asyncio
import dataclasses
import ipaddress
import socket
from collections.abc import Sequence
from pathlib import Path

import uvicorn

from llm.base import console
from llm.errors import UserError
from llm.server.access import is_open, warn_if_open
from llm.server.app import make_app
from llm.server.connections import Connections
from llm.server.keys import own_key
from llm.server.models import File, served_files
from llm.server.options import Options

_GRACE_S = 5  # for clients to take their last lines


def serve(files: Sequence[File], options: Options, key_folder: Path | None = None) -> None:
    """Until Ctrl-C or SIGTERM. The port is taken first, since loading can take minutes.

    With a `key_folder`, a server that others can reach is never without a key.
    """
    with _listen(options.host, options.port) as listener:
        # asyncio does this only for its own sockets. Without it, each reply waits for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        address = listener.getsockname()[0]
        if key_folder and is_open(address, options.key):
            options = dataclasses.replace(options, key=own_key(key_folder))
        warn_if_open(address, options.key)
        asyncio.run(Server(files, options).load_and_serve(listener))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (while attempting")[0]
        raise UserError(
            f"cannot listen on port {port} of {host}: {reason}", "choose another --port or --host"
        ) from error


class Server(uvicorn.Server):
    """uvicorn raises its signal again once it has served, so all must end within `shutdown`."""

    def __init__(self, files: Sequence[File], options: Options) -> None:
        self._served = served_files(files, options)
        self._connections = Connections(options.buffer_bytes, options.idle_connections)
        config = uvicorn.Config(
            make_app(self._served, options),
            http=self._connections.protocol(),
            ws="none",
            lifespan="off",
            log_level="warning",
            timeout_graceful_shutdown=_GRACE_S,
        )
        super().__init__(config)

    async def load_and_serve(self, listener: socket.socket) -> None:
        try:
            for own in self._served:  # in turn, since loading takes more memory than running
                await own.runner.start()
            self._working = [asyncio.create_task(own.queue.work()) for own in self._served]
            await self.serve([listener])
        finally:
            await self._stop_runners()

    async def _stop_runners(self) -> None:
        await asyncio.gather(*(own.runner.stop() for own in self._served))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            address, port, *_ = listener.getsockname()
            host = f"[{address}]" if ":" in address else address
            everywhere = ipaddress.ip_address(address).is_unspecified  # which no browser opens
            console.say(f"chat       http://{'localhost' if everywhere else host}:{port}/")
            console.say("ready      Ctrl-C ends the server. Its base URL:")
            console.show(f"http://{host}:{port}/v1")

    async def on_tick(self, counter: int) -> bool:
        self._connections.trim()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._working:  # or uvicorn would wait for every reply in the queues
            task.cancel()
        await super().shutdown(sockets)
        await self._stop_runners()
