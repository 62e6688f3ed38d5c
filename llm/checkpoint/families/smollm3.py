"""SmolLM3 is a Llama in which some layers have no RoPE."""

from dataclasses import replace
from typing import Any, ClassVar

from llm.checkpoint.config_file import ConfigFile
from llm.checkpoint.families.family import Family
from llm.spec.config import ModelConfig


class SmolLM3(Family):
    model_type = "smollm3"
    title = "SmolLM3"
    defaults: ClassVar = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    unused_keys = frozenset({"no_rope_layer_interval"})  # where `no_rope_layers` is given

    def read(self, keys: ConfigFile, config: ModelConfig) -> ModelConfig:
        return replace(config, no_rope_layers=_no_rope_layers(keys, config.layers))

    def slides(self, keys: ConfigFile, config: ModelConfig) -> bool:
        return keys.flag("use_sliding_window") and bool(config.no_rope_layers)

    def transformers_keys(self, config: ModelConfig) -> dict[str, Any]:
        has_rope = [int(config.of_layer(layer).rope) for layer in range(config.layers)]
        return super().transformers_keys(config) | {"no_rope_layers": has_rope}


def _no_rope_layers(keys: ConfigFile, layers: int) -> tuple[int, ...]:
    """Despite its name, the key has a 1 for each layer that has RoPE."""
    if not (has_rope := keys.items("no_rope_layers")):
        interval = keys.count("no_rope_layer_interval", 4)
        return tuple(range(interval - 1, layers, interval))
    if len(has_rope) < layers or any(flag not in (0, 1) for flag in has_rope):
        raise keys.invalid("no_rope_layers", f"a 0 or 1 for each of the {layers} layers")
    return tuple(layer for layer in range(layers) if not has_rope[layer])
