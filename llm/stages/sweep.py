"""Takes a model through a stage one part at a time, and resumes after the last finished part."""

from collections.abc import Callable
from pathlib import Path

from llm.base import console
from llm.base.cache import CacheDir, Entry
from llm.simulation.parts import Parts, Tensors, load, save

Work = Callable[[Tensors, Path], Tensors]  # takes a state, writes its result, gives the next state
Check = Callable[[int, Entry], None]  # sees each part's result, and may raise to end the stage


def sweep(
    cached: CacheDir, stage: str, work: Parts[Work], check: Check | None = None
) -> Parts[Entry]:
    """Each part's result. Only the newest state is kept, since states are large."""
    parts = list(work)
    with cached.locked():
        entries: list[Entry] = []
        while len(entries) < len(parts) and (entry := cached.find(f"{len(entries):03}")):
            if check:
                check(len(entries), entry)
            entries.append(entry)
        if len(entries) == len(parts):
            console.say(f"{stage:<10} cached")
            return Parts.split(entries)

        saved = ((i, cached.find(f"state{i:03}")) for i in range(len(entries), 0, -1))
        start, state = next(((i, load(entry)) for i, entry in saved if entry), (0, {}))
        if start:
            console.say(f"{stage:<10} resuming after {start} of {len(parts)} parts")
        del entries[start:]
        for i in range(start, len(parts)):
            cached.drop(f"{i:03}")

        def advance(path: Path) -> None:
            nonlocal state
            state = parts[len(entries)](state, path)

        for i in console.progress(range(start, len(parts)), stage):
            entries.append(cached.put(f"{i:03}", advance))
            if i + 1 < len(parts):
                cached.put(f"state{i + 1:03}", lambda path: save(state, path))
            cached.drop(f"state{i:03}")
            if check:
                check(i, entries[i])
        return Parts.split(entries)
