"""Hugging Face's config.json, as transformers 4 or 5 writes it."""

import re
from dataclasses import replace
from typing import Any

from llm.base.console import warn
from llm.checkpoint import granite
from llm.checkpoint.config import FUSED_MLP_FAMILY, ModelConfig
from llm.checkpoint.config_file import PREQUANTIZED, ConfigFile
from llm.checkpoint.hf_rope import parse_rope
from llm.errors import UserError

# The families, with what transformers takes for a key that is absent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "granite": {"positions": 2048},
    FUSED_MLP_FAMILY: {"positions": 2048},
    "llama": {"positions": 2048},
    "mistral": {"positions": 131072, "kv_heads": 8, "window": 4096},
    "qwen2": {"positions": 32768, "window": 4096},
    "qwen3": {"positions": 32768, "window": 4096, "head_dim": 128},
    "smollm3": {"positions": 32768, "kv_heads": 4, "theta": 2e6, "tied": True},
}
_OTHER_MODEL = "use a Granite, Llama, Mistral, Qwen2, Qwen3 or SmolLM3 text model"

# What other families have and the block lacks, by `model_type`. The first match counts.
_MISSING = {
    r".*moe.*|mixtral|gpt_oss|deepseek_v\d+|llama4.*|dbrx": "a mixture of experts",
    r".*(_vl|llava|vlm|_omni|_audio).*|mllama|mistral3": "image or audio inputs",
    r"gemma.*": "GELU and Gemma's norms",
    r"phi3|glm4?": "fused projections",
    r"olmo[23]|exaone4": "norms after attention and the MLP",
    r"lfm2": "convolution layers",
    r".*mamba.*|qwen3_next|qwen3_5.*|falcon_h1|rwkv.*": "recurrent layers",
    r".*bert.*|m?t5|bart": "an encoder",
    r"gpt2|gptj|gpt_neo.*|phi|opt|bloom|falcon|stablelm|starcoder2|cohere2?|olmo": "LayerNorm",
}

# Keys that have no bearing on the logits: provenance, training and generation settings.
_HARMLESS = frozenset(
    """_name_or_path _attn_implementation_autoset attention_dropout bos_token_id do_sample dtype
    eos_token_id gradient_checkpointing id2label initializer_range is_llama_config label2id
    max_length max_sequence_length max_window_layers min_p no_rope_layer_interval pad_token_id
    pretraining_tp repetition_penalty temperature top_k top_p torch_dtype transformers.js_config
    transformers_version unsloth_fixed unsloth_version use_cache""".split()  # noqa: SIM905
)


def parse_config(settings: ConfigFile, downloaded: bool = False) -> ModelConfig:
    """Absent keys mean what they mean to transformers. `downloaded` is said of the weights."""
    family = _family(settings)
    defaults = _DEFAULTS[family]
    _refuse_variants(settings, downloaded)
    if family == FUSED_MLP_FAMILY:
        granite.require_dense(settings)
    hidden, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv_heads = heads if "num_key_value_heads" in settings else defaults.get("kv_heads", heads)
    max_positions = settings.count("max_position_embeddings", defaults["positions"])
    attention_bias = settings.flag("attention_bias") and family != "mistral"
    config = ModelConfig(
        family=family,
        hidden=hidden,
        mlp=settings.count("intermediate_size"),
        layers=settings.count("num_hidden_layers"),
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", kv_heads),
        head_dim=settings.count("head_dim", defaults.get("head_dim", hidden // heads)),
        vocab=settings.count("vocab_size"),
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        max_positions=max_positions,
        qkv_bias=attention_bias or family == "qwen2",
        o_bias=attention_bias and family != "qwen2",
        mlp_bias=settings.flag("mlp_bias") and family in ("granite", "llama", "smollm3"),
        qk_norm=family == "qwen3",
        tied=settings.flag("tie_word_embeddings", defaults.get("tied", False)),
        **parse_rope(settings, defaults.get("theta", 10000.0), max_positions),
    )
    if family == "smollm3":
        config = replace(config, no_rope_layers=_no_rope_layers(settings, config.layers))
    if family in ("granite", FUSED_MLP_FAMILY):
        config = granite.with_granite_keys(settings, config)
    elif (window := _window(settings, config)) and window < max_positions:
        config = replace(config, sliding_window=window, max_positions=window)
    if unknown := settings.unread(_HARMLESS | granite.UNUSED_KEYS):
        warn(f"{settings.where} has unknown keys, which have no effect here: {', '.join(unknown)}")
    return config


def _family(settings: ConfigFile) -> str:
    """`model_type` decides, as in transformers: training leaves its wrappers in class names."""
    family = str(settings.get("model_type"))
    if family not in _DEFAULTS:
        known = (what for pattern, what in _MISSING.items() if re.fullmatch(pattern, family))
        what = next((f"an architecture with {what}" for what in known), "this architecture")
        raise settings.refusal("model_type", what, _OTHER_MODEL)
    for name in settings.items("architectures"):
        if not isinstance(name, str):
            raise settings.invalid("architectures", "a list of class names")
        if re.search("Classification|QuestionAnswering|Reward", name):
            what = "a classifier or reward model, which has no head that writes text,"
            raise settings.refusal("architectures", what, "use the model that it was trained from")
    if re.search(r"AutoModel(ForCausalLM)?\b", str(settings.get("auto_map"))):
        fix = f"if that code computes what transformers' {family} does, remove auto_map"
        raise settings.refusal("auto_map", "a model with code of its own", fix)
    return family


def _refuse_variants(settings: ConfigFile, downloaded: bool) -> None:
    for key in ("quantization_config", "quantization", "compression_config"):
        if found := settings.get(key):
            method = found.get("quant_method", key) if isinstance(found, dict) else found
            # Merging a QLoRA adapter leaves this key beside float weights. Their types will tell.
            if not (downloaded and method == "bitsandbytes"):
                cause = f"{settings.where} describes pre-quantized weights ({method})"
                raise UserError(cause, PREQUANTIZED)
    settings.only("hidden_act", ("silu", "swish"), "an activation other than SiLU")
    settings.only("is_causal", (True,), "bidirectional attention")


def _no_rope_layers(settings: ConfigFile, layers: int) -> tuple[int, ...]:
    """Despite its name, the key has a 1 for each layer that has RoPE."""
    if not (has_rope := settings.items("no_rope_layers")):
        interval = settings.count("no_rope_layer_interval", 4)
        return tuple(range(interval - 1, layers, interval))
    if len(has_rope) < layers or any(flag not in (0, 1) for flag in has_rope):
        raise settings.invalid("no_rope_layers", f"a 0 or 1 for each of the {layers} layers")
    return tuple(layer for layer in range(layers) if not has_rope[layer])


def _window(settings: ConfigFile, config: ModelConfig) -> int | None:
    """The sliding window, if any layer has one."""
    types = settings.items("layer_types")
    if any(kind not in ("full_attention", "sliding_attention") for kind in types):
        raise settings.refusal("layer_types", "attention other than full or sliding-window")
    # Qwen's configs name a window even when it is switched off, or starts beyond the last layer.
    enabled = settings.flag("use_sliding_window", config.family == "llama")
    first = settings.count("max_window_layers") if settings.get("max_window_layers") else 0
    if types:
        used = "sliding_attention" in types
    elif config.family == "smollm3":
        used = enabled and bool(config.no_rope_layers)
    else:
        used = config.family == "mistral" or (enabled and first < config.layers)
    default = None if "sliding_window" in settings else _DEFAULTS[config.family].get("window")
    if settings.get("sliding_window", default) and used:
        return settings.count("sliding_window", default)
    if "sliding_attention" in types:
        raise settings.invalid("sliding_window", "the size of the sliding-window layers' window")
    return None
