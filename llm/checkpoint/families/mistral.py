"""Mistral is a Llama that never has biases, and whose window covers every layer."""

from dataclasses import replace
from typing import Any, ClassVar

from llm.checkpoint.config_file import ConfigFile
from llm.checkpoint.families.family import Family
from llm.spec.config import ModelConfig


class Mistral(Family):
    model_type = "mistral"
    title = "Mistral"
    defaults: ClassVar = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def read(self, keys: ConfigFile, config: ModelConfig) -> ModelConfig:
        return replace(config, qkv_bias=False, o_bias=False, mlp_bias=False)

    def slides(self, keys: ConfigFile, config: ModelConfig) -> bool:
        return True

    def transformers_keys(self, config: ModelConfig) -> dict[str, Any]:
        return {"sliding_window": None}
