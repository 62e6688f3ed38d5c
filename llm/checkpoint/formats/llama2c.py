"""llama2.c's models: a training checkpoint (.pt), or the flat float32 file (.bin) for run.c."""

import struct
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

from llm.base.console import say
from llm.checkpoint.base import Checkpoint
from llm.checkpoint.config_file import PREQUANTIZED, ConfigFile
from llm.checkpoint.formats.meta import parse_params, rename
from llm.checkpoint.formats.tensors import FileTensor, list_pickled, load_pickled, raw_floats
from llm.checkpoint.store import AGAIN, HubStore, Store
from llm.checkpoint.tokenizer import vocabularies
from llm.errors import UserError
from llm.spec.config import ModelConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_MAGIC = b"24ka"  # starts the versioned header; the original one has none
_FIELDS = ("dim", "hidden_dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "max_seq_len")
_LLAMA_2_VOCAB = 32000
_LLAMA_2_TOKENIZER = "TinyLlama/TinyLlama-1.1B-Chat-v1.0"  # has Llama 2's, and is not gated


class Llama2cCheckpoint(Checkpoint):
    def __init__(self, source: str, store: Store, file: str) -> None:
        self._store = store
        path = store.path(file)
        config, self._tensors = _read_pt(path) if file.endswith(".pt") else _read_bin(path)
        super().__init__(source, config)

    def download_size(self) -> int:
        return 0  # opening took the whole file

    def stop_ids(self) -> list[int]:
        """These models are trained on stories that BOS separates, so BOS ends one."""
        tokenizer = self.tokenizer()
        return [tokenizer.bos_token_id, tokenizer.eos_token_id]

    def _find_weights(self) -> dict[str, FileTensor]:
        return rename(self._tensors, self.config)

    def _load_tokenizer(self) -> "PreTrainedTokenizerFast":
        store, vocab = self._store, self.config.vocab
        names = [
            f"{stem}.{kind}" for stem in (f"tok{vocab}", "tokenizer") for kind in ("model", "bin")
        ]
        name = next((name for name in names if name in store.names), None)
        fix = "put the tokenizer that the model was trained with beside it"
        if name:
            path = store.path(name)
        elif vocab == _LLAMA_2_VOCAB and isinstance(store, HubStore):
            # karpathy/tinyllamas leaves out the tokenizer of all but its smallest model.
            say(f"{store.location} has no tokenizer: using Llama 2's, from {_LLAMA_2_TOKENIZER}")
            path = HubStore(_LLAMA_2_TOKENIZER, "").path("tokenizer.model")
        else:
            raise store.lacks(f"a tokenizer (one of {', '.join(names)})", fix)
        flat = path.suffix == ".bin"
        tokenizer = (vocabularies.from_llama2c if flat else vocabularies.from_sentencepiece)(path)
        if len(tokenizer) != vocab:
            raise UserError(f"{path} has {len(tokenizer)} tokens, and the model {vocab}", fix)
        return tokenizer


def model_files(store: Store) -> list[str]:
    """The files that may be llama2.c models. A .bin sorts before the .pt that it was made from."""
    transformers = "config.json" in store.names
    return sorted(
        name
        for name in store.names
        if name.endswith(".pt" if transformers else (".pt", ".bin"))
        and not name.startswith(("tok", "pytorch_model", "adapter_model", "training_args"))
    )


def _read_pt(path: Path) -> tuple[ModelConfig, dict[str, FileTensor]]:
    arguments = ConfigFile(load_pickled(path, "model_args"), f"model_args in {path}")
    return parse_params(arguments, tied=True), list_pickled(path, "model")


def _read_bin(path: Path) -> tuple[ModelConfig, dict[str, FileTensor]]:
    with path.open("rb") as file:
        header = file.read(256).ljust(256, b"\0")
    if header.startswith(b"PK"):
        raise UserError(f"{path} is a PyTorch file with no config.json beside it", AGAIN)
    if header.startswith((b"GGUF", b"tjgg", b"lmgg")):
        raise UserError(f"{path} is GGUF or GGML, which is not supported", PREQUANTIZED)
    versioned = header.startswith(_MAGIC)
    if versioned:
        version, *values, tied = struct.unpack_from("<8i?", header, len(_MAGIC))
        if version == 2:
            raise UserError(f"{path} holds pre-quantized weights (llama2.c's Q8_0)", PREQUANTIZED)
        if version != 1:
            raise UserError(
                f"{path} has llama2.c's format {version}", "export it as version 0 or 1"
            )
    else:
        values = list(struct.unpack_from("<7i", header))
        tied, values[5] = values[5] > 0, abs(values[5])  # a negative vocabulary: a head of its own
    dim, mlp, layers, heads, kv_heads, vocab, positions = values
    if not all(0 < value <= 1 << 20 for value in values):
        raise UserError(f"{path} does not start with a llama2.c model's header", AGAIN)
    arguments = ConfigFile(dict(zip(_FIELDS, values, strict=True)), f"the header of {path}")
    config = parse_params(arguments, tied=tied)

    def each_layer(name: str, *shape: int) -> list[tuple[str, tuple[int, ...]]]:
        return [(f"layers.{index}.{name}.weight", shape) for index in range(layers)]

    kv = kv_heads * (dim // heads)
    embedding, norm = ("tok_embeddings.weight", (vocab, dim)), ("norm.weight", (dim,))
    attention_norms, mlp_norms = each_layer("attention_norm", dim), each_layer("ffn_norm", dim)
    attention = [
        *each_layer("attention.wq", dim, dim),
        *each_layer("attention.wk", kv, dim),
        *each_layer("attention.wv", kv, dim),
        *each_layer("attention.wo", dim, dim),
    ]
    mlps = [
        *each_layer("feed_forward.w1", mlp, dim),
        *each_layer("feed_forward.w2", dim, mlp),
        *each_layer("feed_forward.w3", mlp, dim),
    ]
    if versioned:
        offset, order = 256, [*attention_norms, *mlp_norms, norm, embedding, *attention, *mlps]
    else:
        rope = ("freqs_cis", (positions, dim // heads))
        offset, order = 28, [embedding, *attention_norms, *attention, *mlp_norms, *mlps, norm, rope]
    if not tied:
        order.append(("output.weight", (vocab, dim)))

    tensors = {}
    for name, shape in order:
        tensors[name] = raw_floats(path, name, offset, shape)
        offset += 4 * prod(shape)
    if (size := path.stat().st_size) != offset:
        raise UserError(f"{path} has {size:,} bytes, but its header describes {offset:,}", AGAIN)
    return config, tensors
