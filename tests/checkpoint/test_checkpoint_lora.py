"""LoRA adapters, against peft running them unmerged."""

import json
import re
import shutil

import pytest
import torch
from checkpoint_files import assert_same_logits, edit_json
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import END_OF_TEXT, END_OF_TURN, TOKENS, tiny_checkpoint, tiny_tokenizer
from transformers import AutoModelForCausalLM, GenerationConfig

from llm.checkpoint import open_checkpoint
from llm.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*alpha_pattern")


def make_adapter(root, vocab=None, seed=0, saving=None, family="qwen2", **settings):
    """Writes root/base and root/adapter, and returns peft's model."""
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(root / "base", family))
    torch.manual_seed(seed)
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    model = get_peft_model(model, LoraConfig(**defaults | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(root / "adapter", **saving or {})
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True, "saving": {"safe_serialization": False}},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"^model\.layers\.1\..*": 20, "proj": 1}},
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1], "bias": "all"},
        {"target_modules": ["v_proj"], "bias": "lora_only"},
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"target_modules": ["lm_head"]},
        {"modules_to_save": ["lm_head", "input_layernorm"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "vocab": 520},
        {"vocab": 520},
        {"family": "granitemoehybrid"},  # its MLP is fused
    ],
    ids=str,
)
def test_merged_weights_match_peft(tmp_path, settings):
    model = make_adapter(tmp_path, **settings)
    assert_same_logits(open_checkpoint(str(tmp_path / "adapter")), model, tolerance=2e-4)


def test_fingerprint_follows_adapter_scale_and_base(tmp_path):
    def fingerprint(name="adapter"):
        return open_checkpoint(str(tmp_path / name)).fingerprint()

    make_adapter(tmp_path)
    seen = [fingerprint("base"), fingerprint()]
    make_adapter(tmp_path, seed=1)
    seen.append(fingerprint())
    edit_json(tmp_path / "adapter/adapter_config.json", lora_alpha=7)
    seen.append(fingerprint())
    tiny_checkpoint(tmp_path / "base", "qwen2", seed=1)
    seen.append(fingerprint())
    assert len(set(seen)) == 5


def test_tokenizer_is_the_adapters_else_the_bases(tmp_path):
    make_adapter(tmp_path)
    assert open_checkpoint(str(tmp_path / "adapter")).stop_ids() == [END_OF_TURN]
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert open_checkpoint(str(tmp_path / "adapter")).stop_ids() == [END_OF_TURN, TOKENS]


def test_base_beside_the_adapter_or_in_its_folder(tmp_path):
    model, adapter = make_adapter(tmp_path), tmp_path / "adapter"
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="../base")
    assert_same_logits(open_checkpoint(str(adapter)), model, tolerance=2e-4)
    shutil.copytree(tmp_path / "base", adapter, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=".")
    assert_same_logits(open_checkpoint(str(adapter)), model, tolerance=2e-4)


def test_an_adapter_beside_its_merged_weights_is_never_applied_twice(tmp_path):
    merged, folder = make_adapter(tmp_path).merge_and_unload(), tmp_path / "adapter"
    merged.save_pretrained(folder)
    with pytest.raises(UserError, match="which is meant") as error:
        open_checkpoint(str(folder))
    for name in ("model.safetensors", "adapter_config.json"):
        assert str(folder / name) in error.value.fix
        assert_same_logits(open_checkpoint(str(folder / name)), merged, tolerance=2e-4)


def test_an_adapters_settings_count_without_a_vocabulary(tmp_path):
    make_adapter(tmp_path, vocab=520)
    tiny_checkpoint(tmp_path / "base", "qwen2", chat=False)
    adapter, trained = tmp_path / "adapter", tiny_tokenizer()
    trained.add_tokens(["<city>"])
    trained.save_pretrained(adapter)
    (adapter / "tokenizer.json").unlink()
    (adapter / "added_tokens.json").write_text(json.dumps({"<city>": TOKENS}))
    GenerationConfig(eos_token_id=7, do_sample=True, temperature=0.3).save_pretrained(adapter)
    checkpoint, chat = open_checkpoint(str(adapter)), [{"role": "user", "content": "a <city>"}]
    assert checkpoint.tokenizer().apply_chat_template(chat) == trained.apply_chat_template(chat)
    assert checkpoint.stop_ids() == [END_OF_TEXT, 7, END_OF_TURN]
    assert checkpoint.sampling() == {"temperature": 0.3, "top_k": 50}


def test_leftovers_in_an_adapter(tmp_path, capsys):
    model, adapter = make_adapter(tmp_path), tmp_path / "adapter"
    stale = {"loftq_config": {"loftq_bits": 4}, "fan_in_fan_out": True, "revision": "unsloth"}
    edit_json(adapter / "adapter_config.json", **stale, trainer_note="run 3")
    file = adapter / "adapter_model.safetensors"
    state = {
        "_orig_mod." + name.replace(".weight", ".default.weight"): tensor
        for name, tensor in load_file(file).items()
    }
    save_file(state | {"v_head.summary.bias": torch.ones(1)}, adapter / "new")
    (adapter / "new").replace(file)
    assert_same_logits(open_checkpoint(str(adapter)), model, tolerance=2e-4)
    assert re.search(r"(?s)trainer_note.*value head", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"lora_parameters": {"rank": 4}, "batch_size": 4}, r"(?s)MLX.*mlx_lm\.fuse"),
        ({"task_type": "SEQ_CLS"}, "classifier"),
        ({"use_dora": True}, "DoRA"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"lora_bias": True}, "lora_bias"),
        ({"r": 8}, r"should be \[\d+, 8\]"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "../gone"}, "base model cannot be opened"),
        ({"base_model_name_or_path": "../adapter"}, "an adapter too"),
    ],
)
def test_refused_adapters(tmp_path, changes, message):
    make_adapter(tmp_path)
    edit_json(tmp_path / "adapter/adapter_config.json", **changes)
    with pytest.raises(UserError, match=message):
        open_checkpoint(str(tmp_path / "adapter")).fetch()


def test_adapter_of_a_deeper_model(tmp_path):
    make_adapter(tmp_path)
    tiny_checkpoint(tmp_path / "base", "qwen2", num_hidden_layers=1)
    with pytest.raises(UserError, match=r"adapts model\.layers\.1"):
        open_checkpoint(str(tmp_path / "adapter")).fetch()
