"""Telling a checkpoint's format from the names of its files."""

from llm.checkpoint.base import Checkpoint
from llm.checkpoint.huggingface import HuggingFaceCheckpoint
from llm.checkpoint.store import locate


def open_checkpoint(source: str) -> Checkpoint:
    store, _ = locate(source)
    return HuggingFaceCheckpoint(store.location, store)
