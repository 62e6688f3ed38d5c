"""Levels the channels of the keys, and gives the queries the inverse.

RoPE turns channels j and j + head_dim / 2 into each other, so the two share a factor.
"""

import torch
from torch import Tensor

from llm.checkpoint.config import ModelConfig
from llm.quant.transforms.channels import Channels, levelling, scale_outputs

_STRENGTH = 0.75  # more than half, since queries always have 16 bits and keys often 8


def scale_keys(weights: dict[str, Tensor], channels: Channels, config: ModelConfig) -> None:
    # A QK norm would undo a change to the projections, so its gains, shared by all heads, take it.
    q, k = (f"self_attn.{x}_{'norm' if config.qk_norm else 'proj'}" for x in "qk")
    pairs = channels.peaks(k).reshape(-1, 2, config.head_dim // 2).norm(dim=1)
    divisors = torch.cat([levelling(pairs, _STRENGTH)] * 2, dim=1)
    scale_outputs(weights, k, 1 / divisors)
    group = 1 if config.qk_norm else config.heads // config.kv_heads
    scale_outputs(weights, q, divisors.repeat_interleave(group, dim=0))
