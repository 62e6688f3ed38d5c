"""Meta's own format: consolidated.00.pth, params.json and tokenizer.model."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from llm.base.console import say
from llm.checkpoint.base import Checkpoint
from llm.checkpoint.config_file import PREQUANTIZED, ConfigFile
from llm.checkpoint.families.family import EMBEDDING_WEIGHT, FINAL_NORM_WEIGHT, HEAD_WEIGHT
from llm.checkpoint.formats.tensors import FileTensor, list_pickled
from llm.checkpoint.store import Store
from llm.checkpoint.tokenizer import vocabularies
from llm.errors import UserError
from llm.spec.config import Llama3Scaling, ModelConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_TOKENIZER = "tokenizer.model"
_TEMPLATE = "chat_template.jinja"
_NAMES = {
    "tok_embeddings.weight": EMBEDDING_WEIGHT,
    "norm.weight": FINAL_NORM_WEIGHT,
    "output.weight": HEAD_WEIGHT,
}
_LAYER_NAMES = {
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_BUFFERS = ("rope.freqs", "freqs_cos", "freqs_sin", "freqs_cis", "attention.mask")
_LLAMA_3_2 = {(2048, 16), (3072, 28)}  # width and depth of the 1B and the 3B


class MetaCheckpoint(Checkpoint):
    def __init__(self, source: str, store: Store, file: str) -> None:
        parts = sorted(
            name for name in store.names if re.fullmatch(r"consolidated\.\d+\.pth", name)
        )
        if file in parts and parts != ["consolidated.00.pth"]:
            raise UserError(
                f"{store.location} holds model-parallel parts ({', '.join(parts)}), "
                "which are not supported",
                "use the model's Hugging Face version",
            )
        self._store = store
        self._file = file
        params = store.config_file("params.json")
        # Llama 2 leaves the vocabulary's size to the tokenizer.
        vocab = len(self._read_vocabulary()) if params.get("vocab_size", -1) == -1 else None
        super().__init__(source, parse_params(params, vocab))

    def download_size(self) -> int:
        return self._store.download_size([self._file, _TOKENIZER])

    def stop_ids(self) -> list[int]:
        added = self.tokenizer().get_added_vocab()
        stops = ("</s>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
        return [added[token] for token in stops if token in added]

    def sampling(self) -> dict[str, float]:
        return {"temperature": 0.6, "top_p": 0.9}  # what Meta gives for every Llama since 2

    def _find_weights(self) -> dict[str, FileTensor]:
        return rename(list_pickled(self._store.path(self._file)), self.config)

    def _read_vocabulary(self) -> "PreTrainedTokenizerFast":
        return vocabularies.from_model_file(self._store.path(_TOKENIZER))

    def _load_tokenizer(self) -> "PreTrainedTokenizerFast":
        store, tokenizer = self._store, self._read_vocabulary()
        if len(tokenizer) < self.config.vocab:
            raise UserError(
                f"{store.location}/{_TOKENIZER} has {len(tokenizer)} tokens, "
                f"and the model {self.config.vocab}",
                "use the tokenizer that came with the model",
            )
        llama3 = "<|eot_id|>" in tokenizer.get_added_vocab()
        # Nothing in the files tells an instruct model from its base model.
        if _TEMPLATE in store.names:
            tokenizer.chat_template = store.text(_TEMPLATE)
        elif llama3 and re.search(r"instruct(?![a-z])", store.location, re.IGNORECASE):
            tokenizer.chat_template = vocabularies.LLAMA3_CHAT
            tokenizer.eos_token = "<|eot_id|>"
        else:
            hint = "put 'Instruct' in the folder's name" if llama3 else f"add a {_TEMPLATE} to it"
            say(f"{store.location} is taken for a base model; if it is a chat model, {hint}")
        return tokenizer


def parse_params(params: ConfigFile, vocab: int | None = None, tied: bool = False) -> ModelConfig:
    """Meta's `ModelArgs`, which llama2.c shares."""
    params.only("quantization_args", (), "a pre-quantized model", PREQUANTIZED)
    params.only("moe", (), "a mixture of experts")
    hugging_face = "use the model's Hugging Face version"
    params.only("sliding_window", (), "sliding-window attention in Meta's format", hugging_face)
    hidden, layers, heads = params.count("dim"), params.count("n_layers"), params.count("n_heads")
    multiple = params.count("multiple_of", 256)
    mlp = int(params.number("ffn_dim_multiplier", 1) * (8 * hidden // 3))
    theta = params.number("rope_theta", 10000.0)
    # params.json says only that RoPE is scaled. Meta's Hugging Face configs give the factors.
    factor = params.number("rope_scale_factor", 32 if (hidden, layers) in _LLAMA_3_2 else 8)
    scaled = params.flag("use_scaled_rope")
    trained = 131072 if scaled else 8192 if theta >= 500000 else 4096  # Llama 3.1, 3 and 2
    config = ModelConfig(
        family="llama",
        hidden=hidden,
        mlp=params.count("hidden_dim", -(-mlp // multiple) * multiple),
        layers=layers,
        heads=heads,
        kv_heads=params.count("n_kv_heads", heads),
        head_dim=params.count("head_dim", hidden // heads),
        vocab=vocab or params.count("vocab_size"),
        norm_eps=params.number("norm_eps", 1e-5),
        rope_theta=theta,
        rope_scaling=Llama3Scaling(factor, 1.0, 4.0, 8192) if scaled else None,
        max_positions=params.count("max_seq_len", trained),
        qkv_bias=False,
        o_bias=False,
        mlp_bias=False,
        qk_norm=False,
        tied=tied,
    )
    params.refuse_unread(frozenset({"dropout", "max_batch_size"}))
    return config


def rename(tensors: Mapping[str, FileTensor], config: ModelConfig) -> dict[str, FileTensor]:
    """From Meta's names and RoPE order to Hugging Face's. An unknown name stays, to be refused."""
    rotated = {"attention.wq": config.heads, "attention.wk": config.kv_heads}
    found = {}
    for name, tensor in tensors.items():
        name = name.removeprefix("_orig_mod.")  # left by torch.compile
        match = re.fullmatch(r"(layers\.\d+)\.(.+)\.weight", name)
        if match and match[2] in _LAYER_NAMES:
            name = f"model.{match[1]}.{_LAYER_NAMES[match[2]]}.weight"
            found[name] = replace(tensor, interleaved_heads=rotated.get(match[2], 0))
        elif not name.endswith(_BUFFERS):
            found[_NAMES.get(name, name)] = tensor
    return found
