"""Takes a model through a stage one part at a time, and resumes after the last finished part."""

from collections.abc import Callable, Sequence
from pathlib import Path

import safetensors.torch
from torch import Tensor

from llm import console
from llm.pipeline.cache import Entry, Shelf

Tensors = dict[str, Tensor]
Part = Callable[[Tensors, Path], Tensors]  # takes a state, writes its result, gives the next state


def save(tensors: Tensors, path: Path) -> None:
    # Written by Python, so that a full disk is an OSError like any other.
    path.write_bytes(safetensors.torch.save({n: t.contiguous() for n, t in tensors.items()}))


def load(entry: Entry) -> Tensors:
    return safetensors.torch.load_file(entry.path)


def sweep(shelf: Shelf, stage: str, parts: Sequence[Part]) -> list[Entry]:
    """Each part's result. Only the newest state is kept, since states are large."""
    with shelf.locked():
        entries: list[Entry] = []
        while len(entries) < len(parts) and (entry := shelf.find(f"{len(entries):03}")):
            entries.append(entry)
        if len(entries) == len(parts):
            console.say(f"{stage:<10} cached")
            return entries

        saved = ((i, shelf.find(f"state{i:03}")) for i in range(len(entries), 0, -1))
        start, state = next(((i, load(entry)) for i, entry in saved if entry), (0, {}))
        if start:
            console.say(f"{stage:<10} resuming after {start} of {len(parts)} parts")
        del entries[start:]
        for i in range(start, len(parts)):
            shelf.drop(f"{i:03}")

        def advance(path: Path) -> None:
            nonlocal state
            state = parts[len(entries)](state, path)

        for i in console.progress(range(start, len(parts)), stage):
            entries.append(shelf.put(f"{i:03}", advance))
            if i + 1 < len(parts):
                shelf.put(f"state{i + 1:03}", lambda path: save(state, path))
            shelf.drop(f"state{i:03}")
        return entries
