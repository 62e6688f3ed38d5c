"""Hugging Face folders, against transformers' own loading of them."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from checkpoint_files import assert_same_logits, edit_json
from paths import ROOT
from safetensors.torch import load_file, save_file
from tiny import END_OF_TEXT, END_OF_TURN, TOKENS, YARN, tiny_checkpoint, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM

from llm.checkpoint import open_checkpoint
from llm.checkpoint.formats import tensors
from llm.errors import UserError

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return tiny_checkpoint(tmp_path / "model")


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def edit_weights(folder, changes):
    state = load_file(folder / "model.safetensors") | changes
    state = {name: tensor.clone() for name, tensor in state.items() if tensor is not None}
    save_file(state, folder / "model.safetensors")


def save_bin_shards(folder, state, count):
    places = {
        name: f"pytorch_model-{i % count + 1:05}-of-{count:05}.bin" for i, name in enumerate(state)
    }
    for file in set(places.values()):
        torch.save({name: state[name] for name in state if places[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("qwen3", {"attention_bias": True, "num_key_value_heads": 1}),
        ("qwen3", {"rope_parameters": YARN}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        ("mistral", {"sliding_window": 96}),
        ("ministral3", {}),
        ("granite", {"attention_bias": True, "mlp_bias": True}),
        ("granitemoehybrid", {"tie_word_embeddings": False}),
        ("smollm3", {"attention_bias": True, "mlp_bias": True}),
    ],
)
def test_families_match_transformers(tmp_path, capsys, family, overrides):
    tiny_checkpoint(tmp_path, family, **overrides)
    assert_same_logits(open_checkpoint(str(tmp_path)), load(tmp_path))
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_layout_gives_the_same_model_and_fingerprint(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(tensors, "_PIECE", 12000)  # the embedding takes several pieces
    model = tiny_model().to(dtype)
    model.save_pretrained(tmp_path / "single")
    model.save_pretrained(tmp_path / "shards", max_shard_size="50kB")
    for name in ("bin", "bins"):
        model.config.save_pretrained(tmp_path / name)
    state = model.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    torch.save(state, tmp_path / "bin/pytorch_model.bin")
    save_bin_shards(tmp_path / "bins", state, 3)
    checkpoints = [open_checkpoint(str(path)) for path in tmp_path.iterdir()]
    reference = load(tmp_path / "single")
    for checkpoint in checkpoints:
        assert_same_logits(checkpoint, reference)
        assert checkpoint.config.tied
    assert len({checkpoint.fingerprint() for checkpoint in checkpoints}) == 1


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_config_of_transformers_4(tmp_path, family):
    config = tiny_checkpoint(tmp_path, family) / "config.json"
    expected = open_checkpoint(str(tmp_path)).config
    rope = json.loads(config.read_text())["rope_parameters"]
    theta = rope.pop("rope_theta")
    edit_json(config, rope_parameters=..., head_dim=..., layer_types=..., dtype=...)
    edit_json(config, rope_theta=int(theta), rope_scaling=rope if family == "llama" else None)
    if family == "qwen2":  # as Qwen2.5 is published
        edit_json(config, sliding_window=32768, use_sliding_window=False, max_window_layers=1)
    assert open_checkpoint(str(tmp_path)).config == expected
    assert_same_logits(open_checkpoint(str(tmp_path)), load(tmp_path))


@pytest.mark.parametrize("rope", [YARN, {"rope_type": "linear", "factor": 2.0}])
def test_an_unknown_key_of_rope_is_passed_over_as_in_transformers(tmp_path, capsys, rope):
    config = tiny_checkpoint(tmp_path, "qwen3") / "config.json"
    edit_json(config, rope_parameters=..., rope_theta=1e6, rope_scaling=rope | {"attn_factor": 0.8})
    assert_same_logits(open_checkpoint(str(tmp_path)), load(tmp_path))
    assert "unknown keys, which have no effect here: attn_factor" in capsys.readouterr().err


def test_tied_matrix_stored_as_the_head(folder):
    reference = load(folder)
    edit_weights(
        folder, {"lm_head.weight": reference.lm_head.weight, "model.embed_tokens.weight": None}
    )
    assert_same_logits(open_checkpoint(str(folder)), reference)


def test_head_that_is_not_tied_after_all(tmp_path, capsys):
    reference = load(tiny_checkpoint(tmp_path, tie_word_embeddings=False))
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_same_logits(open_checkpoint(str(tmp_path)), reference)
    assert "claims a tied head" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["model", "model/config.json", "model/model.safetensors"])
def test_relative_paths_and_files(folder, monkeypatch, source):
    monkeypatch.chdir(folder.parent)
    checkpoint = open_checkpoint(source)
    assert checkpoint.source == str(folder.parent / source)
    assert checkpoint.fingerprint() == open_checkpoint(str(folder)).fingerprint()


def test_reads_are_copies_and_leave_nothing_mapped(folder):
    checkpoint = open_checkpoint(str(folder))
    first = checkpoint.layer(0)
    for tensor in first.values():
        tensor.zero_()
    checkpoint.fingerprint()
    assert all(tensor.any() for tensor in checkpoint.layer(0).values())
    assert not [m for m in psutil.Process().memory_maps() if str(folder) in m.path]
    assert checkpoint.head(slice(500, 600)).equal(checkpoint.embedding()[500:])
    assert pickle.loads(pickle.dumps(checkpoint)).final_norm().equal(checkpoint.final_norm())


def test_opening_imports_neither_torch_nor_transformers(folder):
    code = (
        "import sys; from llm.checkpoint import open_checkpoint;"
        "open_checkpoint(sys.argv[1]).fetch();"
        "print({'torch', 'transformers'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "set()\n"


def test_fingerprint_sees_one_bit_and_the_config(folder):
    seen = {open_checkpoint(str(folder)).fingerprint()}
    weight = load_file(folder / "model.safetensors")[UP].clone()
    weight.view(torch.int32)[77, 13] ^= 1
    edit_weights(folder, {UP: weight})
    seen.add(open_checkpoint(str(folder)).fingerprint())
    edit_json(folder / "config.json", rms_norm_eps=1e-4)
    seen.add(open_checkpoint(str(folder)).fingerprint())
    assert len(seen) == 3


def test_added_tokens(folder):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(folder)
    assert open_checkpoint(str(folder)).tokenizer().encode("<tool>") == [TOKENS]
    tokenizer.add_tokens([f"<extra{index}>" for index in range(5)])
    tokenizer.save_pretrained(folder)
    with pytest.raises(UserError, match=r"'<extra4>' the id 512.*only 512"):
        open_checkpoint(str(folder)).tokenizer()


def test_saved_truncation_and_padding_are_dropped(folder):
    saved = tiny_tokenizer().backend_tokenizer
    expected = saved.encode("once upon a time").ids
    saved.enable_truncation(2)
    saved.enable_padding(length=50)
    saved.save(str(folder / "tokenizer.json"))
    tokenizer = open_checkpoint(str(folder)).tokenizer()
    assert tokenizer.backend_tokenizer.encode("once upon a time").ids == expected


def test_stop_ids_and_sampling(folder):
    checkpoint, generation = open_checkpoint(str(folder)), folder / "generation_config.json"
    assert (checkpoint.stop_ids(), checkpoint.sampling()) == ([END_OF_TURN], {})
    edit_json(generation, eos_token_id=[END_OF_TEXT, 7], do_sample=True, top_k=20, top_p=0.95)
    assert checkpoint.stop_ids() == [END_OF_TEXT, 7, END_OF_TURN]
    assert checkpoint.sampling() == {"temperature": 1.0, "top_k": 20, "top_p": 0.95}
    edit_json(generation, do_sample=False, temperature=0.7, top_k=-1)
    assert checkpoint.sampling() == {"temperature": 0, "top_k": 0, "top_p": 0.95}
    generation.unlink()
    checkpoint = open_checkpoint(str(folder))
    assert (checkpoint.stop_ids(), checkpoint.sampling()) == ([END_OF_TURN], {})


def test_unknown_key_is_named(folder, capsys):
    edit_json(folder / "config.json", logit_softcap=30)
    open_checkpoint(str(folder))
    assert "logit_softcap" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "GELU.*gemma2"),
        ({"model_type": "qwen3_moe"}, "mixture of experts.*qwen3_moe"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "classifier.*SequenceClass"),
        ({"architectures": 5}, "architectures = 5"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "code of its own"),
        ({"rope_scaling": {"type": "longrope", "factor": 4}}, "RoPE type 'longrope'"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [2]}}, "mrope_section"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "no factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "interleaved"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding-window"),
        ({"hidden_act": "gelu"}, "SiLU.*gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, r"pre-quantized weights \(awq\)"),
        ({"hidden_size": ...}, "no hidden_size"),
        ({"num_hidden_layers": "2"}, 'num_hidden_layers = "2"'),
        ({"num_hidden_layers": 10**9}, "number of layers.*limit is 256"),
        ({"vocab_size": 10**12}, "vocabulary size.*limit"),
        ({"hidden_size": 10**400}, "hidden_size"),
        ({"rms_norm_eps": 10**400}, "rms_norm_eps"),
        ({"num_attention_heads": 0}, "num_attention_heads = 0"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
        ({"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2"),
        ({"num_hidden_layers": 1}, r"holds model\.layers\.1.*no place"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head"),
        ({"intermediate_size": 96}, r"gate_proj.*\[128, 64\].*\[96, 64\]"),
    ],
)
def test_refused_configs(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        open_checkpoint(str(folder)).fetch()


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_values_that_are_not_finite(folder, value, dtype):
    weight = torch.ones(128, 64, dtype=dtype)
    weight[77, 13] = value
    edit_weights(folder, {UP: weight})
    checkpoint = open_checkpoint(str(folder))
    for read in (checkpoint.fingerprint, lambda: checkpoint.layer(1)):
        with pytest.raises(UserError, match=f"{UP}.*NaN"):
            read()


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantized_tensors(folder, dtype):
    edit_weights(folder, {UP: torch.ones(128, 64).to(dtype)})
    with pytest.raises(UserError, match=f"pre-quantized.*{UP}"):
        open_checkpoint(str(folder)).fetch()


def test_missing_shard_and_index(tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="200kB")
    for pattern, message in (("*-00002-*", "shard model-00002-of"), ("*index*", "the index")):
        next(tmp_path.glob(pattern)).unlink()
        with pytest.raises(UserError, match=message):
            open_checkpoint(str(tmp_path)).fetch()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (lambda data: data[: len(data) // 2], "not valid JSON|truncated|cannot be read"),
        (lambda data: b'{"a":' + b"[" * 10**5, "at most 200 deep|truncated|cannot be read"),
        (lambda data: b"", "not valid JSON|truncated|cannot be read"),
    ],
)
def test_damaged_files(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        checkpoint = open_checkpoint(str(folder))
        checkpoint.fetch()
        checkpoint.tokenizer()


def test_pickled_code_does_not_run(folder):
    class Trap:
        def __reduce__(self):
            return Path.touch, (folder / "ran",)

    (folder / "model.safetensors").unlink()
    torch.save({UP: Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickled code"):
        open_checkpoint(str(folder)).fetch()
    assert not (folder / "ran").exists()


def test_tokenizer_that_is_missing_or_has_code(folder):
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", None]})
    with pytest.raises(UserError, match="code of its own"):
        open_checkpoint(str(folder)).tokenizer()
    (folder / "tokenizer.json").unlink()
    with pytest.raises(UserError, match="lacks a tokenizer"):
        open_checkpoint(str(folder)).tokenizer()


def test_what_is_no_checkpoint(tmp_path):
    for source, message in (("", "no file"), (tmp_path / "a", "no file"), (tmp_path, "a model")):
        with pytest.raises(UserError, match=message):
            open_checkpoint(str(source))
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for source in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
        with pytest.raises(UserError, match="GGUF"):
            open_checkpoint(str(source))


def test_random_checkpoint_loads_in_transformers(folder):
    script, output = ROOT / "benchmarks/random_checkpoint.py", folder / "new"
    edit_json(folder / "config.json", intermediate_size=2048)
    command = [sys.executable, script, folder / "config.json", folder, output, "--shard-mb", "1"]
    subprocess.run(command, check=True)
    checkpoint = open_checkpoint(str(output))
    assert len(list(output.glob("*.safetensors"))) == 2
    assert checkpoint.stop_ids() == [END_OF_TURN]
    assert_same_logits(checkpoint, load(output))
