"""Granite is a Llama with four multipliers, which are folded into the weights as they are read."""

from dataclasses import replace
from typing import Any, ClassVar

from llm.checkpoint.config_file import ConfigFile
from llm.checkpoint.families.family import Family
from llm.spec.config import ModelConfig, Multipliers

_DENSE = "use a Granite with attention in every layer and no experts, such as granite-4.0-350m"


class Granite(Family):
    model_type = "granite"
    title = "Granite"

    def read(self, keys: ConfigFile, config: ModelConfig) -> ModelConfig:
        multipliers = Multipliers(
            embedding=keys.number("embedding_multiplier", 1),
            attention=keys.number("attention_multiplier", 1),
            residual=keys.number("residual_multiplier", 1),
            logits=1 / keys.number("logits_scaling", 1),
        )
        return replace(config, multipliers=multipliers)

    def slides(self, keys: ConfigFile, config: ModelConfig) -> bool:
        return False

    def transformers_keys(self, config: ModelConfig) -> dict[str, Any]:
        return super().transformers_keys(config) | {
            "embedding_multiplier": config.multipliers.embedding,
            "attention_multiplier": config.multipliers.attention,
            "residual_multiplier": config.multipliers.residual,
            "logits_scaling": 1 / config.multipliers.logits,
        }


class Granite4(Granite):
    """Its `model_type` also covers mixtures of experts and hybrids with Mamba layers."""

    model_type = "granitemoehybrid"
    fused: ClassVar = {
        "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
        "shared_mlp.output_linear": ("mlp.down_proj",),
    }
    unused_keys = frozenset(
        """init_method mamba_chunk_size mamba_conv_bias mamba_d_conv mamba_d_head mamba_d_state
        mamba_expand mamba_n_groups mamba_n_heads mamba_proj_bias normalization_function
        num_experts_per_tok output_router_logits router_aux_loss_coef
        time_step_limit""".split()  # noqa: SIM905
    )

    def check(self, keys: ConfigFile) -> None:
        """Experts and Mamba layers are what transformers builds when these keys are absent."""
        if keys.get("num_local_experts") != 0:
            raise keys.refusal("num_local_experts", "a mixture of experts", _DENSE)
        kinds = keys.items("layer_types")
        if not kinds or any(kind not in ("attention", "full_attention") for kind in kinds):
            raise keys.refusal("layer_types", "an architecture with recurrent layers", _DENSE)
        if keys.get("position_embedding_type") != "rope":
            raise keys.refusal("position_embedding_type", "a Granite without RoPE", _DENSE)

    def read(self, keys: ConfigFile, config: ModelConfig) -> ModelConfig:
        mlp = keys.count("shared_intermediate_size", 1024)
        return replace(super().read(keys, config), mlp=mlp, mlp_bias=False)

    def transformers_keys(self, config: ModelConfig) -> dict[str, Any]:
        return super().transformers_keys(config) | {
            "layer_types": ["full_attention"] * config.layers,
            "mamba_n_heads": 1,  # unused, but it must divide the width
            "num_local_experts": 0,
            "position_embedding_type": "rope",
            "shared_intermediate_size": config.mlp,
        }
