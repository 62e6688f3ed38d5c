"""Turns a function that reports to a callback into an iterator."""

import queue
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def iterate(
    produce: Callable[[Callable[[T], None]], object], interrupt: Callable[[], None]
) -> Generator[T, None, None]:
    """Runs `produce` in a thread, and yields what it passes to its callback, which is never None.

    Once the iterator is closed, the callback raises. Ctrl-C also calls `interrupt`.
    """
    items: queue.SimpleQueue[T | None] = queue.SimpleQueue()
    wanted = True

    def put(item: T) -> None:
        if not wanted:
            raise CancelledError
        items.put(item)

    with ThreadPoolExecutor(1) as thread:
        work = thread.submit(produce, put)
        work.add_done_callback(lambda _: items.put(None))
        try:
            while (item := items.get()) is not None:
                yield item
        except KeyboardInterrupt:
            if not work.done():
                interrupt()
            raise
        finally:
            wanted = False
    work.result()
