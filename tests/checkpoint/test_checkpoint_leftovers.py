"""What training leaves in a Hugging Face folder, and the settings that are read from one."""

import pytest
import torch
from checkpoint_files import assert_same_logits, edit_json
from safetensors.torch import save_file
from tiny import END_OF_TURN, tiny_checkpoint, tiny_model
from transformers import AutoConfig, GenerationConfig

from llm.checkpoint import open_checkpoint
from llm.errors import UserError
from llm.planning.recipe import read_recipe
from llm.planning.settings import resolve_settings
from llm.spec.socs import find_soc


@pytest.fixture
def folder(tmp_path):
    return tiny_checkpoint(tmp_path, "qwen2")


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["FSDPQwen2ForCausalLM"]},
        {"architectures": ["AutoModelForCausalLMWithValueHead"]},
        {"auto_map": {"AutoModelForSequenceClassification": "reward.Model"}},
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "factor": 4.0}},
    ],
    ids=str,
)
def test_stale_settings(folder, changes):
    edit_json(folder / "config.json", **changes)
    assert_same_logits(open_checkpoint(str(folder)), tiny_model("qwen2"))


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("module._orig_mod.", ""),
        ("pretrained_model.", ""),
        ("base_model.model.", ""),
        ("model.", "_fsdp_wrapped_module._checkpoint_wrapped_module."),
    ],
)
def test_wrappers_and_a_value_head(folder, capsys, outer, inner):
    model = tiny_model("qwen2")
    state = model.state_dict() | {"v_head.summary.weight": torch.ones(1, 64)}
    state = {outer + name.replace("mlp.", inner + "mlp."): x.clone() for name, x in state.items()}
    save_file(state, folder / "model.safetensors")
    assert_same_logits(open_checkpoint(str(folder)), model)
    assert "value head, which is left out" in capsys.readouterr().err


def test_unmerged_factors_are_named(folder):
    name = "base_model.model.model.layers.0.mlp.up_proj.lora_A.default.weight"
    save_file({name: torch.ones(4, 64)}, folder / "model.safetensors")
    with pytest.raises(UserError, match="LoRA factors"):
        open_checkpoint(str(folder)).fetch()


@pytest.mark.parametrize(
    ("family", "changes", "window"),
    [
        ("mistral", {"sliding_window": 256}, 256),
        ("mistral", {"sliding_window": None}, None),
        ("mistral", {"sliding_window": ...}, 4096),
        ("qwen2", {"sliding_window": 256, "use_sliding_window": True, "max_window_layers": 1}, 256),
        ("qwen2", {"sliding_window": 256, "use_sliding_window": False}, None),
        ("smollm3", {"sliding_window": 256, "use_sliding_window": True}, 256),
    ],
)
def test_the_context_stays_within_a_sliding_window(tmp_path, family, changes, window):
    tiny_model(family, max_position_embeddings=8192).config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", layer_types=..., **changes)
    assert AutoConfig.from_pretrained(tmp_path).sliding_window == window
    config = open_checkpoint(str(tmp_path)).config

    def contexts(length):
        (tmp_path / "recipe.toml").write_text(f'source = "."\ncontext = {length}')
        recipe = read_recipe(tmp_path / "recipe.toml")
        return resolve_settings(recipe, config, find_soc("SM8650"), False).context

    assert contexts(window or 8192) == (window or 8192,)
    with pytest.raises(UserError, match=f"sliding window of {window}" if window else "'s 8192"):
        contexts(2 * (window or 8192))


def test_smollm3_without_its_list_of_layers(tmp_path):
    tiny_model("smollm3").config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=9, no_rope_layers=..., layer_types=...)
    config = open_checkpoint(str(tmp_path)).config
    has_rope = [config.of_layer(layer).rope for layer in range(9)]
    assert has_rope == AutoConfig.from_pretrained(tmp_path).no_rope_layers


def test_sampling_defaults_are_those_of_transformers(folder):
    usual, file = GenerationConfig._get_default_generation_params(), "generation_config.json"
    edit_json(folder / file, temperature=0.7, top_p=0.9)
    assert not usual["do_sample"]
    assert open_checkpoint(str(folder)).sampling() == {"temperature": 0, "top_p": 0.9}
    (folder / file).unlink()
    edit_json(folder / "config.json", do_sample=True)
    expected = {key: usual[key] for key in ("temperature", "top_k")}
    assert open_checkpoint(str(folder)).sampling() == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_k", 2**31),
        ("top_k", 1.5),
        ("top_p", 1.5),
        ("min_p", "0.1"),
        ("repetition_penalty", 0),
        ("repetition_penalty", 1e-60),
    ],
)
def test_sampling_that_the_runner_would_refuse(folder, key, value):
    edit_json(folder / "generation_config.json", do_sample=True, **{key: value})
    with pytest.raises(UserError, match=f"generation_config.json has {key}"):
        open_checkpoint(str(folder)).sampling()


def test_generation_settings_without_effect_are_left_out(folder, capsys):
    edit_json(folder / "generation_config.json", top_p=95, eos_token_id=[3.0, "x", [1], -1, 512])
    checkpoint = open_checkpoint(str(folder))
    assert (checkpoint.sampling(), checkpoint.stop_ids()) == ({}, [END_OF_TURN])
    assert "top_p = 95" in capsys.readouterr().err
