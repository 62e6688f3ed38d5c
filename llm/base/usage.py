"""Measures the time and memory of a command, over all its processes."""

import contextlib
import resource
import sys
import time
from collections.abc import Sequence

import psutil

_INTERVAL = 0.1


def measure(command: Sequence[str]) -> tuple[int, dict[str, float]]:
    """Its exit status, and what it used. Peak memory is the largest sum of resident sets."""

    def cpu_seconds() -> float:
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return used.ru_utime + used.ru_stime

    start, before, peak = time.monotonic(), cpu_seconds(), 0
    with psutil.Popen(command, stdout=sys.stderr) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(_INTERVAL)
    return process.returncode, {
        "wall_seconds": time.monotonic() - start,
        "cpu_seconds": cpu_seconds() - before,
        "peak_bytes": peak,
    }
