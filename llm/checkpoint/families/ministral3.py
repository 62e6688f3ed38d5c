"""Ministral 3 is a Mistral that scales its queries by their position.

The scale is 1 within the original context, so the longest context is that one.
"""

from dataclasses import replace
from typing import Any, ClassVar

from llm.checkpoint.config_file import ConfigFile
from llm.checkpoint.families.family import rope_parameters
from llm.checkpoint.families.mistral import Mistral
from llm.spec.config import ModelConfig

_SCALING, _ORIGINAL = "llama_4_scaling_beta", "original_max_position_embeddings"
_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _ORIGINAL: 16384,
    _SCALING: 0.1,
}


class Ministral3(Mistral):
    model_type = "ministral3"
    title = "Ministral 3"
    defaults: ClassVar = {
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _ROPE,
    }
    rope_keys = frozenset({_SCALING, "max_position_embeddings"})

    def read(self, keys: ConfigFile, config: ModelConfig) -> ModelConfig:
        rope = keys.rope(_ROPE)
        if rope.get(_SCALING):
            config = replace(config, max_positions=min(config.max_positions, rope.count(_ORIGINAL)))
        return super().read(keys, config)

    def context_limit(self, config: ModelConfig) -> str:
        if config.yarn and config.max_positions == config.yarn.original_max_positions:
            return f"{config.max_positions}: scaling queries past it ({_SCALING}) is not supported"
        return super().context_limit(config)

    def transformers_keys(self, config: ModelConfig) -> dict[str, Any]:
        rope = {_ORIGINAL: config.max_positions, **rope_parameters(config), _SCALING: 0.0}
        stretched = round(rope[_ORIGINAL] * rope.get("factor", 1))  # or transformers warns
        keys = {"rope_parameters": rope, "max_position_embeddings": stretched}
        return super().transformers_keys(config) | keys
