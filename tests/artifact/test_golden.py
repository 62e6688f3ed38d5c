"""Files of released formats keep working. Never write them again: add new ones beside them.

The model is tiny.py's Qwen3. The JSON holds what the release that wrote the files generated.
"""

import json

import numpy as np
import pytest
import torch
from eval_support import evaluated
from paths import GOLDEN
from quant_support import float_model
from releases import use_release
from runner_support import rewritten, sqnr, turns

import llm
from llm.checkpoint import open_checkpoint
from llm.info import info
from llm.planning.recipe import read_recipe
from llm.planning.settings import resolve_settings
from llm.spec.socs import find_soc

FLAGS = ["--temperature", 0, "--max-tokens", 8, "--repetition-penalty", 1.5]


@pytest.mark.parametrize(
    ("name", "case", "arguments"),
    [
        ("format1", "fresh", ["--system", "be good", "--prompt", "hello world"]),
        ("format1", "restored", ["--restore", GOLDEN / "format1.chat", "--prompt", "and again"]),
        ("format3", "fresh", ["--raw", "--prompt", "hello world"]),
        (
            "format3",
            "restored",
            ["--raw", "--restore", GOLDEN / "format3.chat", "--prompt", " and again"],
        ),
    ],
)
def test_a_file_and_its_save_give_the_same_tokens(name, case, arguments):
    expected = json.loads((GOLDEN / f"{name}.json").read_text())[case]
    (turn,) = turns(GOLDEN / f"{name}.pte", *arguments, *FLAGS)
    assert {key: turn[key] for key in expected} == expected


def test_format_1_gains_from_the_tree():
    """The first release's runner takes 18 steps for this reply."""
    arguments = ["--prompt", "hello world", "--temperature", 0, "--max-tokens", 40]
    (plain,) = turns(GOLDEN / "format1.pte", *arguments, "--no-guess")
    (guessed,) = turns(GOLDEN / "format1.pte", *arguments)
    assert guessed["output_ids"] == plain["output_ids"]
    assert plain["decode_steps"] == 39 and guessed["decode_steps"] < 18


def test_format_1_describes_itself():
    found = info(GOLDEN / "format1.pte")
    assert (found["format_version"], found["soc"], found["scheme"]) == (1, "SM8650", "16a8w")
    assert [step["kind"] for step in found["steps"]] == ["decode", "verify", "prefill"]
    assert found["accuracy"]["passed"]
    assert sum(found["parts"].values()) == found["file_bytes"] and found["device_bytes_estimated"]


def test_format_1_is_evaluated_against_its_checkpoint(capfd):
    """The cache lacks its weights, so its own graphs run. The fingerprint must match."""
    stored = info(GOLDEN / "format1.pte")["accuracy"]
    flags = ["--checkpoint", GOLDEN / "format1-checkpoint", "--tokens", stored["tokens"]]
    result = evaluated(capfd, GOLDEN / "format1.pte", *flags, "--backend", "htp")
    assert "puts the token <|im_start|> before raw text" in result["stderr"]
    assert result["ppl_float"] == pytest.approx(stored["ppl_float"], rel=1e-4)
    assert result["sqnr_db"] == pytest.approx(stored["sqnr_db"], abs=1)


def test_format_2_gives_the_same_tokens_and_logits(tmp_path, monkeypatch):
    """The checkpoint is that of format 1. The head rescores 64 tokens, and the chat is a tree."""
    expected = json.loads((GOLDEN / "format2.json").read_text())
    flags = ["--prompt", "hello world", "--dump-logits", tmp_path / "x.npy", *FLAGS]
    (turn,) = turns(GOLDEN / "format2.pte", *flags)
    assert turn["output_ids"] == expected["output_ids"]
    use_release("2.49.40", tmp_path, monkeypatch)  # which gave the logits; 2.51 rounds differently
    turns(GOLDEN / "format2.pte", *flags)
    assert np.load(tmp_path / "x.npy")[-1, :32] == pytest.approx(expected["logits"], abs=1e-3)
    found = info(GOLDEN / "format2.pte")
    assert found["format_version"] == 2 and sum(found["parts"].values()) == found["file_bytes"]


def test_format_3_opens_raw_text_as_the_float_model_does():
    """The checkpoint is that of format 1."""
    ids = json.loads((GOLDEN / "format3.json").read_text())["restored"]["prompt_ids"]
    ideal = float_model(GOLDEN / "format1-checkpoint")(torch.tensor([ids])).logits[0]
    with llm.Session(GOLDEN / "format3.pte") as session:
        assert sqnr(ideal.numpy(), session.logits(ids)) > 30
    found = info(GOLDEN / "format3.pte")
    assert found["format_version"] == 3 and found["raw_text"]
    assert sum(found["parts"].values()) == found["file_bytes"]


def test_format_3_passes_its_self_test():
    lines = turns(GOLDEN / "format3-drafter.pte", "--self-test")
    assert [line["verdict"] for line in lines] == ["ok"] * 6


def test_the_drafter_of_format_3_saves_steps(tmp_path):
    """The checkpoint is that of format 1. The drafter is narrow, and the file has no table."""
    path = GOLDEN / "format3-drafter.pte"
    without = rewritten(path, tmp_path / "x.pte", program={"drafter": None})
    flags = ["--prompt", "hello world", "--temperature", 0, "--max-tokens", 6]
    (drafted,), (plain,) = turns(path, *flags), turns(without, *flags)
    assert drafted["output_ids"] == plain["output_ids"] == [198] * 6
    assert drafted["decode_steps"] == 1 < plain["decode_steps"]


def test_the_adapters_of_format_3_and_a_save_from_before_one_was_added():
    """The checkpoint is that of format 1. The save was made with the adapter wide."""
    path = GOLDEN / "format3-adapters.pte"
    expected = json.loads((GOLDEN / "format3-adapters.json").read_text())
    for name in ("wide", "narrow"):
        (turn,) = turns(path, "--adapter", name, "--prompt", "hello world", *FLAGS)
        assert turn["output_ids"] == expected[name]
    (turn,) = turns(path, "--restore", GOLDEN / "format3-adapters.chat", "--prompt", "a", *FLAGS)
    assert turn["output_ids"] == expected["restored"] and turn["cached_tokens"] > 5


def test_the_embedder_of_format_3_gives_the_float_models_states():
    """The checkpoint is that of format 1."""
    model, texts = float_model(GOLDEN / "format1-checkpoint").model, ["hello world", "the end"]
    with llm.Session(GOLDEN / "format3-embedder.pte") as session:
        for text, vector in zip(texts, session.embed(texts), strict=True):
            ideal = model(torch.tensor([session.tokenize(text)])).last_hidden_state[0, -1]
            assert sqnr((ideal / ideal.norm()).numpy(), vector) > 30


def test_a_recipe_of_the_first_release_means_the_same(tiny_model):
    config = open_checkpoint(str(tiny_model())).config
    settings = resolve_settings(
        read_recipe(GOLDEN / "format1.toml"), config, find_soc("SM8650"), False
    )
    assert (settings.kv_bits, settings.context, settings.step_tokens(64)) == (
        16,
        (64, 128),
        [4, 32],
    )
    assert not settings.methods.rotate_residual
    assert settings.weights["layers.1.mlp.down_proj"] == "int8"
    assert settings.inputs["layers.1.self_attn.o_proj"] == 8
