"""SmoothQuant between the values, whose channels share one encoding, and `o_proj`."""

from torch import Tensor

from llm.quant.transforms.channels import Channels, levelling, scale_outputs
from llm.spec.config import ModelConfig

_STRENGTH = 0.5


def scale_values(
    weights: dict[str, Tensor], channels: Channels, config: ModelConfig, *alike: dict[str, Tensor]
) -> None:
    """`alike` get the same factors."""
    name, heads = "self_attn.o_proj.weight", (config.kv_heads, -1, config.head_dim)
    # [hidden, KV head, its query heads, channel]
    columns = weights[name].unflatten(1, heads).square().sum((0, 2)).sqrt().flatten()
    divisors = levelling(channels.peaks("self_attn.v_proj") / columns.clamp(min=1e-12), _STRENGTH)
    for own in (weights, *alike):
        scale_outputs(own, "self_attn.v_proj", 1 / divisors)
        own[name] = (own[name].unflatten(1, heads) * divisors.reshape(heads)).flatten(1)
