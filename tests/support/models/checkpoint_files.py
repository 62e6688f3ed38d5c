"""Writers for the formats that transformers does not write, and a check against its logits."""

import base64
import io
import json
import struct
from dataclasses import replace

import sentencepiece
import torch
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tiny import END_OF_TEXT, tiny_text, tiny_tokenizer
from transformers import AutoModelForCausalLM
from transformers.convert_slow_tokenizer import bytes_to_unicode

from llm.spec.config import Multipliers

PARTS = {  # Meta's names and Hugging Face's
    "attention_norm": "input_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}


def rebuild(checkpoint):
    """A transformers model made from nothing but what the checkpoint's interface gives."""
    checkpoint.fetch()
    config = checkpoint.config
    halves = (slice(0, 100), slice(100, None))
    state = {
        "model.embed_tokens.weight": torch.cat([checkpoint.embedding(rows) for rows in halves]),
        "model.norm.weight": checkpoint.final_norm(),
        "lm_head.weight": torch.cat([checkpoint.head(rows) for rows in halves]),
    }
    for index in range(config.layers):
        layer = checkpoint.stored_layer(index)
        state |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    if config.multipliers != Multipliers():  # two of them are in those tensors already
        rest = replace(config.multipliers, embedding=1.0, logits=1.0)
        config = replace(config, multipliers=rest, tied=False)
    assert {tensor.dtype for tensor in state.values()} == {torch.float32}
    model = AutoModelForCausalLM.from_config(checkpoint.family.to_transformers(config))
    model.load_state_dict(state)
    return model.eval()


@torch.no_grad()
def assert_same_logits(checkpoint, reference, tolerance=0.0):
    ids = torch.randint(512, (1, 96), generator=torch.Generator().manual_seed(0))
    actual, expected = rebuild(checkpoint)(ids).logits, reference.eval()(ids).logits
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def edit_json(path, **changes):
    """A value of `...` removes the key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in content.items() if v is not ...}))


def meta_state(model):
    """Meta rotates neighbouring channels, where transformers pairs channel i with i + half."""
    source, size = model.state_dict(), model.config.head_dim
    state = {
        "tok_embeddings.weight": source["model.embed_tokens.weight"],
        "norm.weight": source["model.norm.weight"],
        "output.weight": source["lm_head.weight"],
    }
    for layer in range(model.config.num_hidden_layers):
        for name, theirs in PARTS.items():
            tensor = source[f"model.layers.{layer}.{theirs}.weight"]
            if name in ("attention.wq", "attention.wk"):
                heads = range(0, len(tensor), size)
                tensor = tensor[
                    [h + i // 2 + i % 2 * size // 2 for h in heads for i in range(size)]
                ]
            state[f"layers.{layer}.{name}.weight"] = tensor
    return state


def llama2c_bytes(model, version):
    config, state = model.config, meta_state(model)
    layers, tied = range(config.num_hidden_layers), config.tie_word_embeddings
    shape = [config.hidden_size, config.intermediate_size, len(layers)]
    shape += [config.num_attention_heads, config.num_key_value_heads]
    vocab, positions = config.vocab_size, config.max_position_embeddings
    state["rope.weight"] = torch.zeros(2, positions, config.head_dim // 2)
    if version == 0:
        header = struct.pack("<7i", *shape, vocab if tied else -vocab, positions)
        order = ["tok_embeddings", *PARTS, "norm", "rope"]
    else:
        header = struct.pack("<I8iB", 0x616B3432, version, *shape, vocab, positions, tied)
        header = header.ljust(256, b"\0")
        order = ["attention_norm", "ffn_norm", "norm", "tok_embeddings"]
        order += [part for part in PARTS if "norm" not in part]
    names = []
    for part in order + ["output"] * (not tied):
        names += [f"layers.{layer}.{part}" for layer in layers] if part in PARTS else [part]
    return header + b"".join(state[f"{name}.weight"].numpy().tobytes() for name in names)


def sentencepiece_bytes(**overrides):
    """512 pieces, trained with Llama 2's settings, and with its equally scored runs of spaces."""
    settings = {
        "model_type": "bpe",
        "vocab_size": 512 - 15,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "minloglevel": 2,
        "num_threads": 1,
    }
    output = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny_text()), model_writer=output, **settings | overrides
    )
    proto = ModelProto.FromString(output.getvalue())
    for length in range(2, 17):
        proto.pieces.add(piece="▁" * length, score=-1e9)
    return proto.SerializeToString()


def llama2c_tokenizer_bytes(processor):
    data = struct.pack("<I", 16)
    for id in range(processor.vocab_size()):
        piece = processor.id_to_piece(id).replace("▁", " ")
        text = (f"\n{piece}\n" if processor.is_control(id) else piece).encode()
        data += struct.pack("<fI", processor.get_score(id), len(text)) + text
    return data


def tiktoken_ranks():
    values = {letter: value for value, letter in bytes_to_unicode().items()}
    vocab = tiny_tokenizer().get_vocab()
    return {bytes(map(values.get, text)): id for text, id in vocab.items() if id < END_OF_TEXT}


def tiktoken_bytes():
    ranks = sorted(tiktoken_ranks().items(), key=lambda item: item[1])
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks)
