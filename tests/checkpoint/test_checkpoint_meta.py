"""Meta's and llama2.c's formats, against transformers, sentencepiece and tiktoken."""

import json
import os
import random

import checkpoint_files as files
import pytest
import tiktoken
import torch
from checkpoint_files import assert_same_logits, edit_json, meta_state
from sentencepiece import SentencePieceProcessor
from tiny import END_OF_TEXT, FAMILIES, WORDS, tiny_model

from llm.checkpoint import open_checkpoint
from llm.checkpoint.tokenizer import vocabularies
from llm.errors import UserError

LLAMA3_SPLIT = (  # as Meta publishes it
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

PARAMS = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "multiple_of": 32}
LLAMA_2 = {"intermediate_size": 192, "rope_parameters": None, "max_position_embeddings": 128}
BOS = END_OF_TEXT  # Llama 3's special tokens follow the vocabulary


@pytest.fixture(scope="module")
def pieces():
    return files.sentencepiece_bytes()


@pytest.fixture
def llama3(tmp_path):
    rope = FAMILIES["llama"]["rope_parameters"] | {"original_max_position_embeddings": 8192}
    model = tiny_model(
        intermediate_size=224,
        vocab_size=BOS + 256,
        rope_parameters=rope | {"rope_theta": 5e5},
        tie_word_embeddings=False,
    )
    folder = tmp_path / "Llama-3.1-Instruct/original"
    folder.mkdir(parents=True)
    params = {"vocab_size": BOS + 256, "ffn_dim_multiplier": 1.3, "rope_theta": 5e5}
    (folder / "params.json").write_text(json.dumps(PARAMS | params | {"use_scaled_rope": True}))
    (folder / "tokenizer.model").write_bytes(files.tiktoken_bytes())
    torch.save(meta_state(model), folder / "consolidated.00.pth")
    return folder, model


def texts():
    rng = random.Random(0)
    parts = [
        *WORDS,
        *" " * 60,
        " " * 7,
        " " * 19,
        "\n",
        "\n\n",
        "\t",
        "12345",
        "'s",
        "É",
        "你好",
        "🙂",
        "?!",
    ]
    return ["".join(rng.choices(parts, k=rng.randrange(20))) for _ in range(300)]


def test_llama_3(llama3):
    folder, model = llama3
    for source in (folder, folder / "consolidated.00.pth"):
        assert_same_logits(open_checkpoint(str(source)), model)
    checkpoint = open_checkpoint(str(folder))
    assert checkpoint.stop_ids() == [BOS + 1, BOS + 8, BOS + 9]
    reference = tiktoken.Encoding(
        "tiny",
        pat_str=LLAMA3_SPLIT,
        mergeable_ranks=files.tiktoken_ranks(),
        special_tokens={},
    )
    for text in texts():
        assert checkpoint.tokenizer().encode(text) == [BOS, *reference.encode(text)]


def test_chat_format_of_llama_3(llama3, tmp_path_factory):
    folder, _ = llama3
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Hi\n"}]
    tokenizer = open_checkpoint(str(folder)).tokenizer()
    assert tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) == (
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nBe brief.<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n"
    )
    base = folder.rename(tmp_path_factory.mktemp("instructor") / "Llama-3.1")
    assert open_checkpoint(str(base)).tokenizer().chat_template is None
    (base / "chat_template.jinja").write_text("{{ messages }}")
    assert open_checkpoint(str(base)).tokenizer().chat_template == "{{ messages }}"


def test_llama_2(tmp_path, pieces):
    model = tiny_model(**LLAMA_2, tie_word_embeddings=False)
    (tmp_path / "params.json").write_text(json.dumps(PARAMS | {"vocab_size": -1}))
    (tmp_path / "tokenizer.model").write_bytes(pieces)
    torch.save(meta_state(model) | {"rope.freqs": torch.ones(8)}, tmp_path / "consolidated.00.pth")
    checkpoint = open_checkpoint(str(tmp_path))
    assert_same_logits(checkpoint, model)
    assert checkpoint.stop_ids() == [2]


@pytest.mark.parametrize(
    ("dim", "layers", "heads", "multiplier", "multiple", "mlp", "factor"),
    [
        (2048, 16, 32, 1.5, 256, 8192, 32),  # Llama 3.2 1B
        (3072, 28, 24, 1.0, 256, 8192, 32),  # Llama 3.2 3B
        (4096, 32, 32, 1.3, 1024, 14336, 8),  # Llama 3.1 8B
    ],
)
def test_published_shapes(llama3, dim, layers, heads, multiplier, multiple, mlp, factor):
    folder, _ = llama3
    edit_json(folder / "params.json", dim=dim, n_layers=layers, n_heads=heads, n_kv_heads=8)
    edit_json(folder / "params.json", ffn_dim_multiplier=multiplier, multiple_of=multiple)
    config = open_checkpoint(str(folder)).config
    assert (config.mlp, config.rope_scaling.factor) == (mlp, factor)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("params.json", {"quantization_args": {"group_size": 32}}, "pre-quantized"),
        ("params.json", {"sliding_window": 4096}, "sliding-window"),
        ("params.json", {"vision_chunk_size": 448}, "vision_chunk_size"),
        ("consolidated.01.pth", b"", "model-parallel"),
        ("consolidated.00.pth", b"PK\3\4", "truncated"),
        ("tokenizer.model", b"", "neither"),
        ("tokenizer.model", b"<html>Not found</html>", "neither"),
        ("tokenizer.model", b"IQ== 0\nIg", "damaged tiktoken"),
        ("tokenizer.model", b"IQ== 0\n", "257 tokens"),
    ],
)
def test_refused_meta_files(llama3, name, content, message):
    folder, _ = llama3
    if isinstance(content, dict):
        edit_json(folder / name, **content)
    else:
        (folder / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        checkpoint = open_checkpoint(str(folder))
        checkpoint.fetch()
        checkpoint.tokenizer()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("version", [0, 1])
def test_llama2c_bin(tmp_path, version, tied):
    model = tiny_model(**LLAMA_2, tie_word_embeddings=tied)
    (tmp_path / "stories.bin").write_bytes(files.llama2c_bytes(model, version))
    for source in (tmp_path, tmp_path / "stories.bin"):
        assert_same_logits(open_checkpoint(str(source)), model)


def test_llama2c_pt_equals_its_bin(tmp_path):
    model = tiny_model(**LLAMA_2)
    arguments = PARAMS | {"vocab_size": 512, "max_seq_len": 128, "dropout": 0.1}
    state = {f"_orig_mod.{name}": tensor for name, tensor in meta_state(model).items()}
    torch.save({"model": state, "model_args": arguments, "iter_num": 9}, tmp_path / "stories.pt")
    (tmp_path / "stories.bin").write_bytes(files.llama2c_bytes(model, 0))
    checkpoint = open_checkpoint(str(tmp_path / "stories.pt"))
    assert_same_logits(checkpoint, model)
    assert checkpoint.fingerprint() == open_checkpoint(str(tmp_path)).fingerprint()
    (tmp_path / "other.bin").touch()
    with pytest.raises(UserError, match=r"several models: other\.bin"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize("name", ["tok512.model", "tokenizer.bin"])
def test_llama2c_tokenizers(tmp_path, pieces, name):
    (tmp_path / "stories.bin").write_bytes(files.llama2c_bytes(tiny_model(**LLAMA_2), 0))
    with pytest.raises(UserError, match="lacks a tokenizer"):
        open_checkpoint(str(tmp_path)).tokenizer()
    reference = SentencePieceProcessor(model_proto=pieces)
    flat = files.llama2c_tokenizer_bytes(reference)
    (tmp_path / name).write_bytes(flat if name.endswith(".bin") else pieces)
    checkpoint = open_checkpoint(str(tmp_path))
    assert checkpoint.stop_ids() == [1, 2]
    for text in texts():
        ids = checkpoint.tokenizer().encode(text)
        assert ids == reference.encode(text, add_bos=True)
        assert checkpoint.tokenizer().decode(ids[1:]) == text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-4], "header describes"),
        (lambda data: b"<html>Not found</html>", "header"),
        (lambda data: data[:4] + b"\2" + data[5:], "Q8_0"),
        (lambda data: b"GGUF" + data, "GGUF"),
    ],
)
def test_refused_llama2c_files(tmp_path, damage, message):
    (tmp_path / "stories.bin").write_bytes(damage(files.llama2c_bytes(tiny_model(**LLAMA_2), 1)))
    with pytest.raises(UserError, match=message):
        open_checkpoint(str(tmp_path))


def test_hugging_face_folder_with_only_a_sentencepiece_model(tmp_path, pieces):
    tiny_model().config.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(pieces)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    text = "once upon a time 🙂"
    ids = open_checkpoint(str(tmp_path)).tokenizer().encode(text, add_special_tokens=False)
    assert ids == SentencePieceProcessor(model_proto=pieces).encode(text)


def test_sentencepiece_that_normalizes_is_refused(tmp_path):
    (tmp_path / "a.model").write_bytes(files.sentencepiece_bytes(normalization_rule_name="nfkc"))
    with pytest.raises(UserError, match="normalization"):
        vocabularies.from_sentencepiece(tmp_path / "a.model")


@pytest.mark.real
def test_stories260k_tells_its_story():
    checkpoint = open_checkpoint(os.environ["LLM_TEST_STORIES260K"])
    ids = files.rebuild(checkpoint).generate(torch.tensor([[1]]), max_new_tokens=20)
    text = checkpoint.tokenizer().decode(ids[0, 1:])
    assert text.startswith("Once upon a time, there was a little girl named Lily.")
