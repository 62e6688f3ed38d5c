"""Qwen3 drops Qwen2's biases, and norms each head's queries and keys."""

from dataclasses import replace
from typing import Any, ClassVar

from llm.checkpoint.config_file import ConfigFile
from llm.checkpoint.families.qwen2 import Qwen2
from llm.spec.config import ModelConfig


class Qwen3(Qwen2):
    model_type = "qwen3"
    title = "Qwen3"
    defaults: ClassVar = Qwen2.defaults | {"head_dim": 128}

    def read(self, keys: ConfigFile, config: ModelConfig) -> ModelConfig:
        return replace(config, qk_norm=True, mlp_bias=False)

    def transformers_keys(self, config: ModelConfig) -> dict[str, Any]:
        return {"attention_bias": config.qkv_bias}
