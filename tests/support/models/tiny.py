"""Tiny random checkpoints, written by transformers itself."""

import functools
import random
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TOKENS = 507  # the model has 512 rows: the last five ids are padding
END_OF_TEXT, START_OF_TURN, END_OF_TURN = range(TOKENS - 3, TOKENS)
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# Qwen's rule, which transformers applies to a Qwen model whatever its tokenizer.json says.
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORDS = """system user assistant the of and to in is that it for on with as was be by at this have
from or one had not but what all were when we there can an your which their said if will each about
how up out them then she many some so these would other into has more her two like him see time
could no make than first been its who now people my made over did down only way find use may water
long little very after words called just where most know once upon story hello world question
answer because through between another around number small large place again""".split()  # noqa: SIM905

SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
FAMILIES = {
    "granite": MULTIPLIERS,
    "granitemoehybrid": {
        **MULTIPLIERS,
        "layer_types": ["attention", "attention"],
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "shared_intermediate_size": 96,
    },
    "llama": {
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 10000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,  # short, so that short texts feel the scaling
        },
    },
    "qwen2": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "qwen3": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "head_dim": 32},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
    },
    "ministral3": {"head_dim": 16},
    "mistral": {"sliding_window": None},
    "smollm3": {"no_rope_layers": [1, 0], "pad_token_id": None, "eos_token_id": None},
}


def tiny_checkpoint(folder, family="llama", seed=0, chat=True, **config_overrides) -> Path:
    """Writes a model and its tokenizer to `folder`. Overrides are transformers config arguments."""
    stop = END_OF_TURN if chat else END_OF_TEXT
    model = tiny_model(family, seed, **{"eos_token_id": stop, **config_overrides})
    model.save_pretrained(folder)
    tiny_tokenizer(chat).save_pretrained(folder)
    return Path(folder)


def tiny_model(family="llama", seed=0, **config_overrides):
    """Unlike a freshly initialised model, this one's logits depend on every one of its tensors."""
    settings = {**SHAPE, **FAMILIES[family], "bos_token_id": None, **config_overrides}
    if settings.get("rope_parameters"):
        settings["rope_parameters"] = dict(settings["rope_parameters"])  # transformers edits it
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            less = family == "qwen3_5_text" and "linear_attn" not in name
            parameter.data.copy_((0.2 * noise).exp() - float(less))
        elif name.endswith("A_log"):  # from a slow decay to a fast one
            parameter.data.copy_(torch.linspace(-6, 2, len(noise)))
        elif name.endswith("conv1d.weight") or name.endswith("bias"):
            parameter.data.copy_(0.5 * noise)
        elif "embed_tokens" in name or "lm_head" in name:
            parameter.data.copy_(2 * noise / parameter.shape[1] ** 0.5)
        else:
            parameter.data.copy_(1.2 * noise / parameter.shape[1] ** 0.5)
    return model.eval()


def tiny_tokenizer(chat=True):
    """Byte-level BPE with no BOS, and ChatML's control tokens as its last ids."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_tokenizer()),
        eos_token="<|im_end|>" if chat else "<|endoftext|>",
        pad_token="<|endoftext|>",
        chat_template=CHATML if chat else None,
    )


def tiny_text(lines=100, seed=0):
    """Lines of common English words in random order."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=12)) + "." for _ in range(lines)]


@functools.cache
def _trained_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=END_OF_TEXT,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(tiny_text(), trainer)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    assert tokenizer.get_vocab_size() == TOKENS
    return tokenizer.to_str()
