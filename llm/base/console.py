"""All that commands print. Messages and bars go to stderr, so that stdout holds results alone."""

import contextlib
import shutil
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO, TypeAlias, TypeVar

from tqdm import tqdm

from llm.errors import printable

T = TypeVar("T")
Bar: TypeAlias = "tqdm[Any]"


def show(result: object) -> None:
    print(printable(str(result)), flush=True)


def say(message: str) -> None:
    tqdm.write(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def bar(stage: str, items: Iterable[Any] | None = None, total: int | None = None) -> Bar:
    """A progress bar named `stage`. A log file gets an update every 30 seconds."""
    layout = "{desc} {bar:30} {n_fmt}/{total_fmt} [{elapsed}<{remaining}]"
    return _ticking(items, desc=f"{stage:<10}", total=total, bar_format=layout)


@contextlib.contextmanager
def busy(what: str, terminal: TextIO | None = None) -> Iterator[None]:
    """For work that has no steps to count. A terminal shows its name and time while it lasts."""
    if not sys.stderr.isatty():
        yield
        return
    with _ticking(desc=what, bar_format="{desc} [{elapsed}]", file=terminal, leave=False):
        yield


def _ticking(items: Iterable[Any] | None = None, **options: Any) -> Bar:
    """On a terminal its clock runs on, however long a step takes."""
    columns, lines = shutil.get_terminal_size()  # tqdm's own measure hides the bar if it is 0
    live = sys.stderr.isatty()
    pace: dict[str, Any] = {"mininterval": 0.1 if live else 30, "maxinterval": 60}
    made = tqdm(items, ncols=columns - 1, nrows=lines, **pace, **options)

    if live:
        threading.Thread(target=_tick, args=[weakref.ref(made)], daemon=True).start()
    return made


def _tick(shown: "weakref.ref[Bar]") -> None:
    """It keeps no bar alive, since one that is dropped half way closes itself."""
    while (own := shown()) is not None and not own.disable:
        own.refresh()
        del own
        time.sleep(1)


def progress(items: Iterable[T], stage: str, total: int | None = None) -> Iterable[T]:
    """Yields `items` under a bar."""
    return bar(stage, items, total)


def size(count: float) -> str:
    """A number of bytes in decimal units."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{count:.0f} B"


def table(*rows: Sequence[str]) -> str:
    """The first column is aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
