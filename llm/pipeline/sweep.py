"""Takes a model through a stage one part at a time, and resumes after the last finished part."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import safetensors.torch
from torch import Tensor

from llm.base import console
from llm.base.cache import Entry, Shelf

T = TypeVar("T")
Tensors = dict[str, Tensor]
Work = Callable[[Tensors, Path], Tensors]  # takes a state, writes its result, gives the next state
Check = Callable[[int, Entry], None]  # sees each part's result, and may raise to end the stage


@dataclass(frozen=True)
class Parts(Generic[T]):
    """Something for each part of a model."""

    embedding: T
    blocks: list[T]
    head: T

    @staticmethod
    def split(items: Sequence[T]) -> "Parts[T]":
        return Parts(items[0], list(items[1:-1]), items[-1])

    def __iter__(self) -> Iterator[T]:
        return iter([self.embedding, *self.blocks, self.head])


def save(tensors: Tensors, path: Path) -> None:
    # Written by Python, so that a full disk is an OSError like any other.
    path.write_bytes(safetensors.torch.save({n: t.contiguous() for n, t in tensors.items()}))


def load(entry: Entry) -> Tensors:
    return safetensors.torch.load_file(entry.path)


def sweep(shelf: Shelf, stage: str, work: Parts[Work], check: Check | None = None) -> Parts[Entry]:
    """Each part's result. Only the newest state is kept, since states are large."""
    parts = list(work)
    with shelf.locked():
        entries: list[Entry] = []
        while len(entries) < len(parts) and (entry := shelf.find(f"{len(entries):03}")):
            if check:
                check(len(entries), entry)
            entries.append(entry)
        if len(entries) == len(parts):
            console.say(f"{stage:<10} cached")
            return Parts.split(entries)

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
            if check:
                check(i, entries[i])
        return Parts.split(entries)
