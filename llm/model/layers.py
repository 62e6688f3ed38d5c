"""Layers without storage: one block serves all of a model's layers, each with its own weights."""

from torch import nn

from llm.spec.config import ModelConfig


def linear(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias, device="meta")


def norm(width: int, config: ModelConfig) -> nn.RMSNorm:
    return nn.RMSNorm(width, config.norm_eps, device="meta")
