"""Checkpoints as people have them, behind one interface: see docs/models.md."""

from llm.checkpoint.base import Checkpoint
from llm.checkpoint.formats.detect import open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
