"""Levels the channels of the keys, and gives the queries the inverse, as QServe's SmoothAttention
does (Lin et al., arXiv 2405.04532).

RoPE turns channels j and j + head_dim / 2 into each other, so the two share a factor.
"""

import torch
from torch import Tensor

from llm.quant.transforms.channels import Channels, levelling, scale_outputs
from llm.spec.config import ModelConfig
from llm.spec.layers import KEY_SHIFT


def scale_keys(
    weights: dict[str, Tensor], channels: Channels, config: ModelConfig, query_bits: int
) -> None:
    # A QK norm would undo a change to the projections, so its gains, shared by all heads, take it.
    q, k = (f"self_attn.{x}_{'norm' if config.qk_norm else 'proj'}" for x in "qk")
    group = 1 if config.qk_norm else config.heads // config.kv_heads
    peaks = channels.peaks(k) + (channels.peaks(KEY_SHIFT) if KEY_SHIFT in channels else 0)
    keys = peaks.reshape(-1, 2, config.head_dim // 2).norm(dim=1)
    queries = channels.peaks(q).reshape(len(keys), group, 2, -1).norm(dim=2).amax(1)
    # Keys often have 8 bits, so they get more than half of the levelling unless queries do too.
    share = 0.5 if query_bits == 8 else 0.75
    divisors = torch.cat([levelling(keys, share) / levelling(queries, 1 - share)] * 2, dim=1)
    for layer in (k, KEY_SHIFT):
        scale_outputs(weights, layer, 1 / divisors)
    scale_outputs(weights, q, divisors.repeat_interleave(group, dim=0))
