"""Qwen2 and Qwen2.5 are a Llama with biases on the queries, keys and values."""

from dataclasses import replace
from typing import Any, ClassVar

from llm.checkpoint.config_file import ConfigFile
from llm.checkpoint.families.family import Family
from llm.spec.config import ModelConfig


class Qwen2(Family):
    model_type = "qwen2"
    title = "Qwen2"
    defaults: ClassVar = {"max_position_embeddings": 32768, "sliding_window": 4096}

    def read(self, keys: ConfigFile, config: ModelConfig) -> ModelConfig:
        return replace(config, qkv_bias=True, o_bias=False, mlp_bias=False)

    def slides(self, keys: ConfigFile, config: ModelConfig) -> bool:
        return keys.flag("use_sliding_window") and super().slides(keys, config)

    def transformers_keys(self, config: ModelConfig) -> dict[str, Any]:
        return {}
