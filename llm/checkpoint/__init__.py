"""Checkpoints as people have them, behind one interface: see docs/models.md."""

from llm.checkpoint.base import Checkpoint
from llm.checkpoint.config import Llama3Scaling, ModelConfig
from llm.checkpoint.formats import open_checkpoint

__all__ = ["Checkpoint", "Llama3Scaling", "ModelConfig", "open_checkpoint"]
