"""The manifest can grow without breaking a file, and holds no path of the exporting computer."""

import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from eval_support import evaluated
from paths import GOLDEN, ROOT
from runner_support import golden_manifest, rewritten
from tiny import tiny_checkpoint, tiny_text
from variant_support import cpu_op_pte, exported

from llm import UserError
from llm.artifact import places
from llm.artifact.container import read_trailer
from llm.artifact.manifest import read_manifest
from llm.info import info
from llm.spec.config import Llama3Scaling, ModelConfig

RELEASED = GOLDEN / "format1.pte"


def test_unknown_keys_are_ignored_at_any_depth(tmp_path):
    def grown(value):
        if isinstance(value, list):
            return [grown(item) for item in value]
        return (
            {k: grown(v) for k, v in value.items()} | {"new": 1} if type(value) is dict else value
        )

    raw = read_trailer(RELEASED)
    parts = {name: grown(raw[name]) for name in ("target", "program", "model", "origin")}
    parts["recipe"] = {"new": 1, "methods": grown(raw["recipe"]["methods"])}
    later, released = (rewritten(RELEASED, tmp_path / n, **p) for n, p in (("a", parts), ("b", {})))
    assert read_manifest(later) == read_manifest(released)
    assert info(later)["steps"] == info(RELEASED)["steps"]


def test_a_method_that_a_file_does_not_name_is_off(tmp_path):
    path = rewritten(RELEASED, tmp_path / "x.pte", recipe={"methods": {"gptq": True}})
    assert [name for name, on in vars(read_manifest(path).recipe.methods).items() if on] == ["gptq"]


def test_a_wrong_value_is_named(tmp_path):
    with pytest.raises(UserError, match=r"damaged manifest: .*`int`.*target\.htp"):
        info(rewritten(RELEASED, tmp_path / "x.pte", target={"htp": "V75"}))


def test_a_new_field_changes_the_fingerprint_only_where_it_is_used():
    @dataclass(frozen=True)
    class Later(ModelConfig):
        window: int = 0

    config = replace(golden_manifest().model.config, rope_scaling=Llama3Scaling(8.0, 1.0, 4.0, 64))
    assert (
        config.identity()
        == Later(**vars(config)).identity()
        == (
            "ModelConfig(family='qwen3', hidden=64, mlp=128, layers=2, heads=4, kv_heads=2, "
            "head_dim=32, vocab=512, norm_eps=1e-06, rope_theta=1000000.0, "
            "rope_scaling=Llama3Scaling(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, "
            "original_max_positions=64), max_positions=4096, qkv_bias=False, o_bias=False, "
            "mlp_bias=False, qk_norm=True, tied=True)"
        )
    )
    assert Later(**vars(config), window=9).identity() != config.identity()


def test_a_file_names_no_folder_of_ours_and_eval_still_finds_its_inputs(
    tiny_pte, tmp_path, capfd, monkeypatch
):
    monkeypatch.setenv("LLM_CACHE_DIR", str(tmp_path / "cache"))
    source = tiny_checkpoint(tmp_path / "project/model", num_hidden_layers=1)
    text, plugin = tmp_path / "project/text.txt", tmp_path / "project/plugin.py"
    text.write_text("\n".join(tiny_text()))
    plugin.touch()
    pte = exported(source, tmp_path / "project/out", calibration=text, plugins=plugin)
    for path in (pte, cpu_op_pte(tiny_pte)):
        for folder in (tmp_path.parent, sys.prefix, ROOT):
            assert str(folder).encode() not in path.read_bytes()

    alone = Path(shutil.copy(pte, tmp_path))  # the cache remembers where the inputs are
    assert info(alone)["source"] == str(source)
    expected = evaluated(capfd, alone, "--tokens", 20)["kl"]
    shutil.rmtree(tmp_path / "cache")  # and without it, they are found from the file's folder
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    assert evaluated(capfd, moved / "out/x.pte", "--tokens", 20)["kl"] == expected
    with pytest.raises(UserError, match=r"(?s)is gone.*--checkpoint"):
        evaluated(capfd, alone)


@pytest.mark.parametrize(
    ("name", "pte", "stored"),
    [
        ("/home/ann/models/m", "/home/ann/out/x.pte", "./../models/m"),
        ("/home/ann/models/m", "/home/bob/x.pte", "./m"),
        ("/home/ann/models/m", "/data/x.pte", "./m"),
        ("Qwen/Qwen3-0.6B", "/data/x.pte", "Qwen/Qwen3-0.6B"),
    ],
)
def test_a_path_through_the_root_or_the_homes_is_cut_to_its_name(monkeypatch, name, pte, stored):
    monkeypatch.setenv("HOME", "/home/ann")
    assert places.shorten(name, Path(pte), "weights-test", "SM8650", {}) == stored
    assert places.locate(stored, Path(pte), "weights-test", "SM8650") == name


def test_distant_inputs_with_one_name_are_told_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", "/home/ann")
    pte, taken = tmp_path / "x.pte", {}
    (tmp_path / "near.txt").touch()
    names = ["/a/t.txt", "/b/t.txt", "/a/t.txt", "/a/near.txt", str(tmp_path / "near.txt")]
    stored = [places.shorten(name, pte, "weights-test", "SM8650", taken) for name in names]
    assert stored == ["./t.txt", "./2/t.txt", "./t.txt", "./2/near.txt", "./near.txt"]
    assert places.shorten("/c/t.txt", pte, "weights-test", "SM8750", {}) == "./t.txt"
    assert [places.locate(name, pte, "weights-test", "SM8650") for name in stored] == names
