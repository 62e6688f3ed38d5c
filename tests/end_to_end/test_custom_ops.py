"""Blocks of the user's own: ops with no rule, rules of one's own, plugins, and what is refused."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from variant_support import agreement, exported, gated, opened, variant

import llm
import llm.eval
from llm import UserError
from llm.artifact.container import read_trailer
from llm.artifact.fallbacks import cpu_ops
from llm.artifact.manifest import read_manifest
from llm.model.graph import op_name
from llm.model.variants import BLOCKS
from llm.qnn.lowering.builder import RULES
from llm.spec.config import ModelConfig

pytestmark = pytest.mark.slow

SOUND_DB = 40


@torch.library.custom_op("tests::bent", mutates_args=())
def bent(x: Tensor) -> Tensor:
    return x + torch.sin(times_three(x)) / 3


@torch.library.custom_op("tests::times_three", mutates_args=())
def times_three(x: Tensor) -> Tensor:
    return x * 3


@torch.library.custom_op("tests::in_numpy", mutates_args=())
def in_numpy(x: Tensor) -> Tensor:
    return torch.from_numpy(np.tanh(x.numpy()))


@pytest.fixture(autouse=True)
def own_tables():
    """What a test registers goes with it."""
    assert llm.register_rule  # brings the kit's rules
    saved = [(table, dict(table)) for table in (RULES, BLOCKS)]
    yield
    for table, content in saved:
        table.clear()
        table.update(content)


def with_fallbacks(mlp, x):
    gate = mlp.gate_proj(x)
    # Continuous, so that a rounding error near a whole number or near zero stays small.
    saw = torch.frac(gate)
    negative = torch.bitwise_not(gate > 0)
    gate = F.silu(gate) + saw * (1 - saw.abs())
    return mlp.down_proj(bent(torch.where(negative, gate * 2, gate)) * mlp.up_proj(x))


def test_ops_with_no_rule_run_on_the_cpu(tiny_model, tmp_path, capfd):
    assert not {op_name(op) for op in (torch.frac, torch.bitwise_not, bent)} & RULES.keys()
    path = exported(tiny_model(), tmp_path, block=variant(with_fallbacks), shards=2)
    names = ["bitwise_not", "frac", "gt", "tests::bent", "where"]
    manifest = read_trailer(path)
    # Two trips in each of two layers.
    assert cpu_ops(read_manifest(path)) == {"ops": names, "crossings": 8}
    assert f"{', '.join(names)}: 8 extra crossings" in capfd.readouterr().err
    for step in manifest["program"]["steps"]:
        segments = step["segments"][1:]
        assert ["cpu_ops" in s for s in segments] == [False, True, False, True, False] * 2
        assert len({s["method"] for s in segments if "cpu_ops" in s}) == 2  # the layers share them
    assert agreement(path, tiny_model(), with_fallbacks) > SOUND_DB


def with_several_results(mlp, x):
    gate = F.rms_norm(mlp.gate_proj(x), (128,))
    return mlp.down_proj(gate / gate.topk(2).values[..., 1:] * mlp.up_proj(x))


def test_ops_with_several_results_or_a_layers_name_fall_back(tiny_model, tmp_path):
    path = exported(tiny_model(), tmp_path, block=variant(with_several_results))
    assert cpu_ops(read_manifest(path))["ops"] == ["div", "functional_rms_norm", "topk"]
    assert agreement(path, tiny_model(), with_several_results) > SOUND_DB


def test_the_cache_notices_a_changed_library_op(tiny_model, tmp_path):
    def key(factor):
        @torch.library.custom_op("tests::scaled", mutates_args=())
        def scaled(x: Tensor) -> Tensor:
            return x * factor

        llm.register_rule(scaled)(lambda b, x: b.op("ElementWiseMultiply", [x, b.constant(factor)]))
        return opened(tiny_model(), tmp_path, variant(gated(scaled))).code_key

    assert key(2) == key(2) != key(3)


def with_rules(mlp, x):
    """Every rule that the standard block leaves unused, and layers on two and three dimensions."""
    gate = mlp.gate_proj(x.reshape(-1, x.shape[-1])).float()
    up = mlp.up_proj(x[0]).reshape(gate.shape)
    parts = [
        F.gelu(F.dropout(gate[:, :16], training=False)),
        F.gelu(gate[..., 16:32], approximate="tanh"),
        F.relu(gate[:, 32:48]) - gate[:, 0, None],
        gate[:, 48:64].abs() * torch.linspace(0, 1, 16),
        gate[:, 64:80].pow(2) / 4 - gate.mean(-1, keepdim=True),
        gate[:, 80:96].clamp(-0.5, 1).clone() + gate[:, :16].clamp(min=0.25),
        torch.maximum(gate[:, 96:112], up[:, :16]) + torch.minimum(gate[:, :16], up[:, 16:32]),
        times_three(F.silu(gate[:, -16:])),
    ]
    return mlp.down_proj(torch.cat(parts, -1) * up).reshape(x.shape)


def test_rules_keep_ops_on_htp(tiny_model, tmp_path):
    @llm.register_rule(times_three)
    def rule(b, x):
        return b.op("ElementWiseMultiply", [x, b.constant(3.0)])

    path = exported(tiny_model(), tmp_path, block=variant(with_rules), strict=True)
    assert cpu_ops(read_manifest(path)) == {"ops": [], "crossings": 0}
    assert agreement(path, tiny_model(), with_rules) > SOUND_DB


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_the_standard_block_has_no_fallback(family, tiny_model, tmp_path, capfd):
    opened(tiny_model(family), tmp_path, strict=True, emulator=False, context=[64, 128])
    assert "cpu ops" not in capfd.readouterr().err


def declines(b, x):
    raise llm.Declined


@pytest.mark.parametrize("rule", [None, declines, lambda b, x, other: x])
def test_strict_refuses_a_fallback_before_any_work(rule, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_CACHE_DIR", str(tmp_path / "cache"))
    if rule:
        llm.register_rule(torch.frac)(rule)
    with pytest.raises(UserError, match=r"--strict.* frac: 4 extra crossings"):
        exported(tiny_model(), tmp_path, block=variant(gated(torch.frac)), strict=True)
    assert not list(tmp_path.glob("cache/weights-*")) and not (tmp_path / "x.pte").exists()


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (gated(in_numpy), "tests::in_numpy has no rule for HTP and no CPU kernel"),
        (gated(torch.lgamma), "lgamma has no rule for HTP and no CPU kernel"),
        (gated(lambda x: x * x[x > 0].sum()), "getitem gives a shape that depends on"),
        (gated(lambda x: x * x.max().item()), "turns a tensor into numbers with item"),
        (gated(lambda x: x.relu_()), "in place with relu_"),
        (gated(lambda x: x if x.sum() > 0 else -x), "cannot be traced"),
        (gated(lambda x: x.fraction()), r"does not run: AttributeError.*fraction"),
        (lambda mlp, x: mlp.missing(x), r"AttributeError.*test_custom_ops.py, line \d+"),
        (lambda mlp, x: mlp.down_proj(mlp.up_proj(x) * mlp.up_proj(-x)), "mlp.up_proj twice"),
        (lambda mlp, x: x @ mlp.up_proj.weight.T, "reads the weight mlp.up_proj.weight"),
        (lambda mlp, x: x[None], "returns the shapes"),
    ],
)
def test_a_block_that_cannot_work_is_refused_by_name(forward, message, tiny_model, tmp_path):
    with pytest.raises(UserError, match=message):
        opened(tiny_model(), tmp_path, variant(forward))


@pytest.mark.parametrize(
    ("name", "layer", "message"),
    [
        ("mlp", nn.Linear(64, 64), "a layer mlp, for which the checkpoint has no weights"),
        ("mlp.up_proj", nn.Linear(64, 128, bias=True), r"mlp.up_proj.bias.*but the checkpoint has"),
        ("input_layernorm", nn.RMSNorm(32), r"\[32\].*but the checkpoint has.*\[64\]"),
    ],
)
def test_layers_must_be_the_checkpoints(name, layer, message, tiny_model, tmp_path):
    @llm.register_block("other")
    def make(config):
        block = llm.Block(config)
        block.set_submodule(name, layer)
        return block

    with pytest.raises(UserError, match=message):
        opened(tiny_model(), tmp_path, "other")


def test_transforms_are_off_for_a_variant_and_need_every_layer(tiny_model, tmp_path):
    block = variant(lambda mlp, x: mlp.down_proj(F.relu(mlp.up_proj(x))))
    assert not opened(tiny_model(), tmp_path, block).settings.methods.scale_mlp
    with pytest.raises(UserError, match=r"(?s)does not use mlp.gate_proj.*switch off scale_mlp"):
        opened(tiny_model(), tmp_path, block, methods={"scale_mlp": True})


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda b, x: {}["key"], r"the rule for frac fails on mlp.frac: KeyError.*, line \d+"),
        (lambda b, x: None, r"the rule for frac gives the shapes \[\]"),
        (lambda b, x: b.op("Relu", [x], shape=[1]), r"shapes \[\[1\]\], where torch gives"),
    ],
)
def test_a_broken_rule_is_named(rule, message, tiny_model, tmp_path):
    llm.register_rule(torch.frac)(rule)
    with pytest.raises(UserError, match=message):
        opened(tiny_model(), tmp_path, variant(gated(torch.frac)))


PLUGIN = """
import pathlib, torch, llm

pathlib.Path(__file__).with_suffix(".ran").touch()

class MLP(llm.MLP):
    def forward(self, x):
        return self.down_proj(torch.relu(self.up_proj(x)))

@llm.register_block("ungated")
class Block(llm.Block):
    def __init__(self, config):
        super().__init__(config)
        self.mlp = MLP(config)
"""


def test_eval_runs_only_the_plugins_that_it_is_given(tiny_model, tmp_path, monkeypatch, capsys):
    plugin = tmp_path / "plugin.py"
    plugin.write_text(PLUGIN)
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(f'source = "{tiny_model()}"\nblock = "ungated"\nplugins = ["plugin.py"]')
    path = exported(recipe, tmp_path)
    del BLOCKS["ungated"]
    plugin.write_text(PLUGIN + "\n")  # as new to this process as to another
    plugin.with_suffix(".ran").unlink()

    command = ["eval", str(path), "--json", "--tokens", "64", "--generate", "0"]
    monkeypatch.setattr(sys, "argv", command)
    with pytest.raises(UserError, match=rf"(?s)the block 'ungated'.*--plugin.*{plugin}"):
        llm.eval.main()
    assert not plugin.with_suffix(".ran").exists()
    monkeypatch.setattr(sys, "argv", [*command, "--plugin", str(plugin)])
    assert llm.eval.main() == 0
    assert json.loads(capsys.readouterr().out)["sqnr_db"] > SOUND_DB


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "there is no plugin"),
        ("import llm\nimport no_such_module", r"ModuleNotFoundError.*plugin.py, line 2"),
        ("def f(:", r"SyntaxError.*plugin.py, line 1"),
        ("", "no block named 'mine' is registered"),
    ],
)
def test_a_bad_plugin_is_named(code, message, tiny_model, tmp_path):
    if code is not None:
        (tmp_path / "plugin.py").write_text(code)
    with pytest.raises(UserError, match=message):
        exported(tiny_model(), tmp_path, block="mine", plugins=[tmp_path / "plugin.py"])


def test_a_layer_chooses_its_graph(tiny_model, tmp_path, monkeypatch):
    """The second layer's config differs, and the block gives such a layer another activation."""

    def of_layer(config, layer):
        return replace(config, max_positions=1) if layer == 1 else config

    @llm.register_block("by layer")
    class ByLayer(llm.Block):
        def __init__(self, config):
            super().__init__(config)
            forward = gated(torch.tanh if config.max_positions == 1 else F.silu)
            self.mlp = type("Chosen", (llm.MLP,), {"forward": forward})(config)

    monkeypatch.setattr(ModelConfig, "of_layer", of_layer)
    path, seen = exported(tiny_model(), tmp_path, block="by layer"), []

    def reference(mlp, x):
        seen.append(mlp)
        return gated(F.silu if mlp is seen[0] else torch.tanh)(mlp, x)

    assert agreement(path, tiny_model(), reference) > SOUND_DB
    assert agreement(path, tiny_model(), gated(F.silu)) < 20
