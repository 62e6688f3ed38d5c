"""SmoothQuant between the values, whose channels share one encoding, and `o_proj`."""

from torch import Tensor

from llm.quant.transforms.channels import Channels, levelling, scale_outputs
from llm.spec.config import ModelConfig

_STRENGTH = 0.5


def scale_values(weights: dict[str, Tensor], channels: Channels, config: ModelConfig) -> None:
    # [hidden, KV head, its query heads, channel]
    out = weights["self_attn.o_proj.weight"].unflatten(1, (config.kv_heads, -1, config.head_dim))
    columns = out.square().sum((0, 2)).sqrt().flatten().clamp(min=1e-12)
    divisors = levelling(channels.peaks("self_attn.v_proj") / columns, _STRENGTH)
    scale_outputs(weights, "self_attn.v_proj", 1 / divisors)
    weights["self_attn.o_proj.weight"] = (out * divisors.reshape(config.kv_heads, 1, -1)).flatten(1)
