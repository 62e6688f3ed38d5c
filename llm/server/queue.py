"""Requests take turns at the one runner, in the order of their arrival."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from llm.base import console
from llm.errors import UserError
from llm.server.errors import ApiError
from llm.server.ignored_keys import IgnoredKeys
from llm.server.runner import PROBE, Runner


class Job:
    """A request, and its reply as it comes."""

    def __init__(self, request: bytes) -> None:
        self.request = request
        self._items: asyncio.Queue[dict[str, Any] | Exception] = asyncio.Queue()
        self.put = self._items.put_nowait
        self.wanted = True

    async def get(self) -> dict[str, Any]:
        item = await self._items.get()
        if isinstance(item, Exception):
            raise item
        return item


class Queue:
    def __init__(self, runner: Runner, limit: int) -> None:
        self._runner, self._limit = runner, limit
        self._admitted: set[Job] = set()
        self._waiting: deque[Job] = deque()
        self._running: Job | None = None
        self._arrival = asyncio.Event()
        self._ignored_keys = IgnoredKeys()

    def __len__(self) -> int:
        return len(self._admitted)

    @contextlib.contextmanager
    def place(self, request: bytes) -> Iterator[Job]:
        """Queues a request. If it is unfinished when the block ends, it is dropped or cancelled."""
        if len(self) >= self._limit:
            message = f"the server has {self._limit} requests already: try again later"
            raise ApiError(429, message, "rate_limit_exceeded")
        job = Job(request)
        self._admitted.add(job)
        self._submit(job)
        try:
            yield job
        finally:
            self._admitted.remove(job)
            job.wanted = False
            if job is self._running:
                self._runner.cancel()
            elif job in self._waiting:
                self._waiting.remove(job)

    def _submit(self, job: Job) -> None:
        self._waiting.append(job)
        self._arrival.set()

    def check(self) -> bool:
        """Whether the runner is answering. One that has ended is started again."""
        if not (self._runner.ready or self._running or self._waiting):
            self._submit(Job(PROBE))
        return self._runner.ready and not self._runner.silent

    async def work(self) -> None:
        """Runs until it is cancelled, and then fails the jobs that are left."""
        try:
            while await self._arrival.wait():
                while self._waiting:
                    self._running = job = self._waiting.popleft()
                    try:
                        await self._run(job)
                    except UserError as error:
                        console.say(f"error: {error}")
                        job.put(ApiError(503, error.cause, "runner_unavailable"))
                    except Exception as error:
                        job.put(error)
                        if not (isinstance(error, ApiError) and error.status == 400):
                            await self._runner.stop()  # it is ending, or out of step with us
                    self._running = None
                self._arrival.clear()
        finally:
            for job in self._admitted:
                job.put(ApiError(503, "the server is shutting down"))

    async def _run(self, job: Job) -> None:
        """A link can drop unnoticed, so a request of which nothing has come is sent once more."""
        answered = False
        for last in (False, True):
            if not self._runner.ready:
                console.say("restart    the runner has ended")
                await self._runner.start()
            if not job.wanted:
                return
            try:
                async for item in self._runner.answer(job.request):
                    answered = True
                    self._ignored_keys.log(item)
                    job.put(item)
                return
            except UserError:
                if answered or last:
                    raise
