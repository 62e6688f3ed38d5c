"""What tells a block where its tokens are: RoPE rows and the attention mask."""

import functools
import math

import torch
from torch import Tensor

from llm.checkpoint.config import ModelConfig


@functools.cache
def _frequencies(config: ModelConfig) -> Tensor:
    # In float32, as transformers has them: the weights were trained on these roundings.
    exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
    plain = 1.0 / config.rope_theta**exponents
    scaling = config.rope_scaling
    if scaling is None:
        return plain
    # Llama 3 slows down the pairs that turn too few times within the original context.
    turns = scaling.original_max_positions / (2 * math.pi / plain)
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    kept = kept.clamp(0, 1)
    return (1 - kept) * plain / scaling.factor + kept * plain


def rope_rows(config: ModelConfig, start: int, tokens: int) -> tuple[Tensor, Tensor]:
    angles = torch.arange(start, start + tokens).float()[:, None] * _frequencies(config)
    cos, sin = angles.cos()[None, None], angles.sin()[None, None]
    return torch.cat([cos, cos], dim=3), torch.cat([-sin, sin], dim=3)


def causal_mask(past: int, tokens: int) -> Tensor:
    """For a cache with no empty slot."""
    return torch.full((tokens, past + tokens), -math.inf).triu(past + 1)[None, None]
