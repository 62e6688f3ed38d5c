"""Takes the constant part of the key biases out of the keys, as SageAttention's smoothing of K does
(Zhang et al., arXiv 2410.02367).

Qwen2's key biases reach the hundreds, in channels that RoPE hardly turns. They add one huge number
to all of a query's scores, which softmax ignores, but which leaves 16 bits too few for the rest.
Subtracting a fixed vector m from every key, after RoPE, changes no attention weight. With R for
RoPE's turn at the key's position,

    R(Wx + b) - m  =  R((Wx + b - m) + (m - R⁻¹m))

so `k_proj` gets the bias b - m, and a small linear layer computes the last term from RoPE's rows.
Both are small, and no tensor ever holds m itself.
"""

import torch
from torch import Tensor

from llm.model.positions import rope_rows
from llm.quant.encoding import SIGNED_UNIT, Encoding
from llm.quant.sums import truncate_product
from llm.spec.config import ModelConfig
from llm.spec.layers import KEY_SHIFT

_POSITIONS = 1024  # m is the mean of Rb over these
_INTEGERS = Encoding(8, 1.0, 0)


def centre_keys(weights: dict[str, Tensor], config: ModelConfig) -> None:
    half = config.head_dim // 2
    bias = weights["self_attn.k_proj.bias"].reshape(config.kv_heads, config.head_dim)
    cos, sin = (rows.mean(2).flatten() for rows in rope_rows(config, 0, _POSITIONS))
    mean = bias * cos + bias.roll(half, 1) * sin
    # The identity needs the very same m everywhere, so m is rounded here as int8 weights will be.
    step = torch.maximum(mean.abs(), mean.roll(half, 1).abs()).clamp(min=1e-9) / 127
    mean = (mean / step).round() * step
    rows = torch.cat([-mean.diag_embed(), mean.roll(half, 1).diag_embed()], dim=2)
    weights["self_attn.k_proj.bias"] = (bias - mean).flatten()
    weights[f"{KEY_SHIFT}.weight"] = rows.flatten(0, 1)  # [kv_heads * head_dim, 2 * head_dim]
    weights[f"{KEY_SHIFT}.bias"] = mean.flatten()


def key_shift(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """That layer gives a small difference of huge numbers, so its rounding errors are large. They
    are nearly the same for every position, and harmless if the prefix's keys have them too. So even
    in float it is computed as on HTP: 16-bit rows, int8 weights, and truncated sums."""
    scales = weight.abs().amax(1).clamp(min=1e-12) / 127
    sums = SIGNED_UNIT.simulate(rows) @ (weight.T / scales).round()
    return (truncate_product(sums, SIGNED_UNIT, _INTEGERS) + (bias / scales).round()) * scales
