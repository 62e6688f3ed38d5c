"""A model's parts as the cache holds them: the embedding, each block and the head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import safetensors.torch
from torch import Tensor

from llm.base.cache import Entry

T = TypeVar("T")
Tensors = dict[str, Tensor]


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
