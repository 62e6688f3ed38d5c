"""QuaRot's rotation of each head's values, undone in `o_proj`, which spreads their outliers."""

from torch import Tensor

from llm.quant.hadamard import rotate
from llm.spec.config import ModelConfig


def rotate_values(weights: dict[str, Tensor], config: ModelConfig) -> None:
    for name in ("self_attn.v_proj.weight", "self_attn.v_proj.bias"):
        if name in weights:
            heads = weights[name].unflatten(0, (config.kv_heads, config.head_dim))
            weights[name] = rotate(heads, dim=1).flatten(0, 1)
    heads = weights["self_attn.o_proj.weight"].unflatten(1, (config.heads, config.head_dim))
    weights["self_attn.o_proj.weight"] = rotate(heads).flatten(1)
