"""Granite is a Llama with four multipliers. Granite 4 also stores its MLP under other names.

The multipliers are folded into the weights: see `Checkpoint` and `load_block`.
"""

from dataclasses import replace

from llm.checkpoint.config import FUSED_MLP_FAMILY, ModelConfig, Multipliers
from llm.checkpoint.config_file import ConfigFile

_DENSE = "use a Granite with attention in every layer and no experts, such as granite-4.0-350m"

# Settings of training, and of the layers that a dense model lacks.
UNUSED_KEYS = frozenset(
    """init_method mamba_chunk_size mamba_conv_bias mamba_d_conv mamba_d_head mamba_d_state
    mamba_expand mamba_n_groups mamba_n_heads mamba_proj_bias normalization_function
    num_experts_per_tok output_router_logits router_aux_loss_coef
    time_step_limit""".split()  # noqa: SIM905
)


def require_dense(settings: ConfigFile) -> None:
    """Granite 4's `model_type` also covers mixtures of experts and hybrids with Mamba layers. Both
    are what transformers builds when these keys are absent."""
    if settings.get("num_local_experts") != 0:
        raise settings.refusal("num_local_experts", "a mixture of experts", _DENSE)
    kinds = settings.items("layer_types")
    if not kinds or any(kind not in ("attention", "full_attention") for kind in kinds):
        raise settings.refusal("layer_types", "an architecture with recurrent layers", _DENSE)
    if settings.get("position_embedding_type") != "rope":
        raise settings.refusal("position_embedding_type", "a Granite without RoPE", _DENSE)


def with_granite_keys(settings: ConfigFile, config: ModelConfig) -> ModelConfig:
    multipliers = Multipliers(
        embedding=settings.number("embedding_multiplier", 1),
        attention=settings.number("attention_multiplier", 1),
        residual=settings.number("residual_multiplier", 1),
        logits=1 / settings.number("logits_scaling", 1),
    )
    if config.family == FUSED_MLP_FAMILY:
        config = replace(config, mlp=settings.count("shared_intermediate_size", 1024))
    return replace(config, multipliers=multipliers)
