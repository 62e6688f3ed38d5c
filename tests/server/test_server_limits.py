"""Clients and runners that stall hold up no one. The server runs in a thread, with small limits."""

import asyncio
import contextlib
import http.client
import json
import socket
import sys
import threading

import psutil
import pytest
from devices import wait_until
from paths import GOLDEN

from llm.artifact.manifest import read_manifest
from llm.server import runner
from llm.server.backends import Backend, local_backend, runner_flags
from llm.server.models import File
from llm.server.options import Options
from llm.server.service import Server

PTE = GOLDEN / "format1.pte"
SHORT = {"prompt": "hello", "max_tokens": 1}
LARGE = 24  # MiB, which is more than the kernel's socket buffers take
# A runner whose reply has a MiB for each of `max_tokens`.
WORDY = """
import json, sys
for line in filter(lambda line: line != "cancel\\n", sys.stdin):
    request = json.loads(line)
    choices = [{"text": "x" * 2**20}] * request.get("max_tokens", 0)
    while request.get("stream") and choices:
        print(json.dumps({"choices": [choices.pop()]}))
    print(json.dumps({"choices": choices, "max_model_len": 1, "runner": {}}), flush=True)
"""


class Running:
    def __init__(self, server, address, connections):
        self.server, self.address, self._connections = server, address, connections

    def connect(self):
        connection = http.client.HTTPConnection(*self.address, timeout=120)
        self._connections.callback(connection.close)
        connection.connect()
        return connection

    def send(self, body):
        connection = self.connect()
        connection.request("POST", "/v1/completions", json.dumps(body))
        return connection

    def start_upload(self, body):
        connection = self.connect()
        connection.putrequest("POST", "/v1/completions")
        connection.putheader("Content-Length", 4 << 20)
        connection.endheaders(body)
        return connection

    def health(self):
        with contextlib.closing(self.connect()) as connection:
            connection.request("GET", "/health")
            response = connection.getresponse()
            return response.status, json.load(response)["requests"]

    def wait_for_connections(self, count):
        wait_until(lambda: len(self.server.server_state.connections) == count)


@contextlib.contextmanager
def running(backend=None, heartbeat_ms=60_000, **limits):
    wordy = Backend("htp", lambda: contextlib.nullcontext([sys.executable, "-c", WORDY]))
    options = Options("127.0.0.1", 0, None, [], 2, heartbeat_ms=heartbeat_ms, **limits)
    server = Server([File(PTE, read_manifest(PTE), backend or wordy)], options)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=asyncio.run, args=[server.load_and_serve(listener)])
        thread.start()
        try:
            wait_until(lambda: server.started or not thread.is_alive())
            with contextlib.ExitStack() as connections:
                yield Running(server, listener.getsockname(), connections)
        finally:
            server.should_exit = True
            thread.join()


def letters(response):
    return response.read().count(b"x" * 2**20)


def is_dropped(connection):
    with contextlib.suppress(ConnectionResetError):
        return connection.sock.recv(1) == b""
    return True


def test_streams_that_are_not_read_hold_no_place_and_lose_nothing():
    with running() as server:
        stream = {"prompt": "", "max_tokens": LARGE, "stream": True}
        unread = [server.send(stream).getresponse() for _ in range(2)]
        wait_until(lambda: server.health() == (200, 0))
        assert server.send(SHORT).getresponse().status == 200
        assert list(map(letters, unread)) == [LARGE, LARGE]


@pytest.mark.parametrize("stream", [False, True])
def test_past_the_limit_only_the_latest_unread_reply_is_kept(stream):
    with running(buffer_bytes=1 << 20) as server:
        responses = []
        for _ in range(3):
            request = {"prompt": "", "max_tokens": LARGE, "stream": stream}
            responses.append(server.send(request).getresponse())
            wait_until(lambda: server.health() == (200, 0))
            server.wait_for_connections(1)
        assert letters(responses.pop()) == LARGE
        for response in responses:
            with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
                response.read()


def test_requests_that_are_sent_ahead_do_not_pile_up_replies():
    with running(buffer_bytes=1 << 20) as server:
        body = json.dumps({"prompt": "", "max_tokens": LARGE})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        client = server.connect().sock
        client.sendall(f"{head}\r\n\r\n{body}".encode() * 3)
        with client.makefile("rb") as replies:
            assert replies.read().count(b"200 OK") == 1


def test_unfinished_uploads_hold_no_place_and_bounded_memory():
    with running(buffer_bytes=3 << 20) as server:
        only_headers = [server.start_upload(b"") for _ in range(32)]
        oldest = server.start_upload(b" " * (2 << 20))
        assert server.send(SHORT).getresponse().status == 200
        latest = server.start_upload(b" " * (2 << 20))
        assert is_dropped(oldest)
        for connection, rest in ((latest, 2 << 20), (only_headers[0], 4 << 20)):
            connection.send(json.dumps(SHORT).ljust(rest).encode())
            assert connection.getresponse().status == 200


def test_idle_connections_give_way_to_new_ones():
    with running(idle_connections=3) as server:
        *oldest, _, _, latest = (server.connect() for _ in range(8))
        assert all(map(is_dropped, oldest))
        latest.request("POST", "/v1/completions", json.dumps(SHORT))
        assert latest.getresponse().status == 200


def test_a_stopped_runner_fails_the_health_check_and_is_replaced(monkeypatch):
    """The limit moves only while the runner is stopped, so a busy host cannot trip it."""
    monkeypatch.setattr(runner, "_FATAL_BEATS", 10**9)
    backend = local_backend("htp", PTE, read_manifest(PTE), runner_flags([], 20))
    with running(backend, heartbeat_ms=20) as server:
        (process,) = (p for p in psutil.Process().children() if "--heartbeat=20" in p.cmdline())
        process.suspend()
        wait_until(lambda: server.health()[0] == 503)
        process.resume()
        wait_until(lambda: server.health()[0] == 200)

        process.suspend()
        waiting = server.send(SHORT)
        wait_until(lambda: server.health() == (503, 1))

        def restore_limit(_):
            runner._FATAL_BEATS = 10**9

        monkeypatch.setattr(runner.console, "warn", restore_limit)
        runner._FATAL_BEATS = 5
        assert waiting.getresponse().status == 200 and not process.is_running()
