"""`--effort high`: the text that the model writes, and rounding with output-side Hessians."""

import functools
import json
import shutil
from dataclasses import replace

import pytest
import torch
from quant_support import float_model
from tiny import END_OF_TEXT, START_OF_TURN, tiny_checkpoint, tiny_tokenizer

import llm
from llm.checkpoint import open_checkpoint
from llm.errors import UserError
from llm.pipeline.batch import Batch, Copy
from llm.pipeline.gradients import output_hessians
from llm.pipeline.model import Model
from llm.pipeline.quantize import quantize
from llm.pipeline.sweep import load
from llm.pipeline.write import draw, write
from llm.planning.effort import plan_effort
from llm.planning.plan import Target, make_plan
from llm.planning.recipe import Recipe
from llm.planning.settings import settle
from llm.qnn.socs import find_soc
from llm.quant.rounding import round_matrix
from llm.quant.scheme import WEIGHT_FORMATS
from llm.quant.transforms.rotate_mlp import rotate_mlp
from llm.quant.weights import dequantize
from llm.quant.yaqa import output_hessian, round_in_groups, up_hessian

SOC = find_soc("SA8255")
SHORT = {"max_position_embeddings": 48}  # so that writing takes few steps


def model_of(folder, files=(), **settings):
    checkpoint = open_checkpoint(str(folder))
    defaults = {"scheme": "16a4w", "effort": "high", "calibration_tokens": 256}
    recipe = Recipe("tiny", str(folder)).changed("the test", **defaults | settings)
    return Model("tiny", checkpoint, settle(recipe, checkpoint.config, SOC, False), tuple(files))


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("short"), "qwen2", **SHORT)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "smollm3"])
def test_a_batch_gives_the_logits_of_transformers(tmp_path, monkeypatch, family):
    monkeypatch.setattr("llm.checkpoint.config._ROWS", 200)
    folder = tiny_checkpoint(tmp_path / "model", family)
    model, reference = model_of(folder), float_model(folder)
    for parameter in reference.parameters():
        parameter.copy_(parameter.bfloat16())
    ids = torch.randint(500, (40, 6), generator=torch.Generator().manual_seed(0))
    batch = Batch(model, Copy(model.checkpoint, tmp_path), *ids.shape)
    logits = torch.stack([torch.cat(list(batch.step(column)), 1) for column in ids.T], 1)
    ideal = reference(ids).logits
    assert (logits - ideal).norm() < 0.01 * ideal.norm()  # the cache is bfloat16


def test_tokens_are_drawn_by_their_probability_unless_banned():
    chances, rows = torch.tensor([0.1, 0.3, 0.05, 0.15, 0.4]), 20_000
    logits = chances.log().repeat(rows, 1)
    banned = torch.tensor([(row, 4) for row in range(rows // 2)])
    drawn = draw(logits.split(2, dim=1), banned, torch.Generator().manual_seed(0))
    without, free = (half.bincount(minlength=5) / len(half) for half in drawn.chunk(2))
    assert torch.allclose(free, chances, atol=0.015)
    assert without[4] == 0 and torch.allclose(without[:4], chances[:4] / 0.6, atol=0.015)


@pytest.mark.parametrize("chat", [True, False])
def test_prompts_come_from_the_users_text(tmp_path, chat):
    (text := tmp_path / "a.txt").write_text("One small story. 都江堰位于四川。成都平原。")
    turns = [{"role": "user", "content": "who are you"}, {"role": "assistant", "content": "me"}]
    (chats := tmp_path / "b.json").write_text(json.dumps({"messages": turns}))
    model = model_of(tiny_checkpoint(tmp_path / "model", chat=chat), [text, chats])
    prompts = {tiny_tokenizer().decode(ids) for ids in model.calibration.prompts(20)}
    assert {"都江堰位于四川。成都平原。", "成都平原。"} < prompts
    asked = "user\nwho are you<|im_end|>\n<|im_start|>assistant\n"
    assert (asked if chat else "User: who are you\n\nAssistant: me") in prompts


def test_the_corpus_gives_prompts_in_many_scripts(short):
    text = "".join(map(tiny_tokenizer().decode, model_of(short).calibration.prompts(150)))
    for first, last in ("一鿿", "ぁん", "가힣", "ая"):
        assert any(first <= char <= last for char in text)


def test_writing_continues_the_prompts_and_resumes(short, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LLM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("llm.planning.effort._TOGETHER", 24)
    model = model_of(short, calibration_tokens=1400)
    written, prompts = write(model), model.calibration.prompts(90)
    assert len(written) == 90 and {len(ids) for ids in written} == {47}
    for ids, prompt in zip(written, [p for i in range(4) for p in prompts[i::4]], strict=True):
        assert ids[: len(prompt)] == prompt[:47] and END_OF_TEXT not in ids
        assert START_OF_TURN in prompt or START_OF_TURN not in ids
    next(tmp_path.glob("text-*/001")).unlink()
    assert write(model) == written
    capsys.readouterr()
    assert write(model) == written and "cached" in capsys.readouterr().err


def test_an_empty_cache_gets_the_same_weights_again(short, tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_CACHE_DIR", str(tmp_path / "cache"))
    first = [entry.digest for entry in quantize(model_of(short)).entries]
    shutil.rmtree(tmp_path / "cache")
    assert [entry.digest for entry in quantize(model_of(short)).entries] == first


def gradient_of_a_sum(prepared, x, seed):
    return torch.ones_like(x)


def test_each_batch_draws_its_own_tokens(short, monkeypatch):
    monkeypatch.setattr("llm.pipeline.gradients._TOGETHER", 1)
    ids = torch.randint(500, (1, 20), generator=torch.Generator().manual_seed(0)).tolist()
    once, twice = (load(output_hessians(model_of(short), ids * n)[0]) for n in (1, 2))
    for name, hessian in once.items():
        assert (twice[name] - 2 * hessian).norm() > 0.1 * hessian.norm()


def test_output_hessians_sum_over_all_batches(short, monkeypatch):
    monkeypatch.setattr("llm.pipeline.gradients.head_gradient", gradient_of_a_sum)
    monkeypatch.setattr("llm.pipeline.gradients._TOGETHER", 2)
    ids = torch.randint(500, (3, 20), generator=torch.Generator().manual_seed(0)).tolist()
    whole, first, rest = (
        load(output_hessians(model_of(short), part)[0]) for part in (ids, ids[:2], ids[2:])
    )
    for name, hessian in whole.items():
        assert (first[name] + rest[name] - hessian).norm() < 1e-2 * hessian.norm()


def test_output_hessians_match_the_gradients_of_transformers(short, monkeypatch):
    """With the sum of the last block's outputs in place of drawn tokens' likelihood."""
    monkeypatch.setattr("llm.pipeline.gradients.head_gradient", gradient_of_a_sum)
    model = model_of(short, methods={"rotate_residual": False})
    ids = torch.randint(500, (3, 20), generator=torch.Generator().manual_seed(0))
    found = load(output_hessians(model, ids.tolist())[0])

    reference, seen = float_model(short).requires_grad_().model, {}
    for name in found:
        keep = functools.partial(lambda name, _, __, y: seen.update({name: y}), name)
        reference.layers[0].get_submodule(name).register_forward_hook(keep)
    reference.norm = torch.nn.Identity()
    y = reference(torch.nn.functional.pad(ids, (1, 0), value=START_OF_TURN)).last_hidden_state
    gradients = torch.autograd.grad(y[:, 1:].sum(), list(seen.values()))
    assert len(seen) == 4
    for name, g in zip(seen, gradients, strict=True):
        layer = reference.layers[0]
        weight = layer.get_submodule(name).weight.detach()
        if name.endswith(("q_proj", "k_proj")):
            weight = weight * layer.input_layernorm.weight.detach()
        ideal = output_hessian(name, weight, g[:, 1:].flatten(0, 1), model.config.head_dim)
        assert (found[name] - ideal).norm() < 0.05 * ideal.norm()


@pytest.mark.parametrize("rotated", [False, True])
def test_up_projs_hessian_is_that_of_every_gate_with_every_gradient(rotated):
    noise = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    up, down, gates, at_down = noise(192, 16), noise(16, 192), noise(30, 192), noise(20, 16)
    outputs = torch.zeros(30, 20, 192, requires_grad=True)
    ((gates[:, None] * outputs) @ down.T * at_down).sum().backward()
    relative = outputs.grad.flatten(0, 1) * up.norm(dim=1)
    ideal = relative.T @ relative

    weights = {"mlp.up_proj.weight": up, "mlp.down_proj.weight": down}
    if rotated:
        rotate_mlp(weights)
    (found,) = up_hessian(weights, gates.T @ gates, (at_down.T @ at_down)[None])
    assert (found - ideal).norm() < 1e-4 * ideal.norm()


@pytest.mark.parametrize("format", ["int4", "lpbq32", "int8"])
@pytest.mark.parametrize("name", ["self_attn.k_proj", "mlp.down_proj"])
def test_groups_move_errors_away_from_the_gradients(name, format):
    noise = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    weight, gradients = noise(96, 64), noise(500, 4) @ noise(4, 96) + 0.3 * noise(500, 96)
    weight[5] = 0  # as in a pruned model
    round_rows = functools.partial(round_matrix, format=WEIGHT_FORMATS[format])
    hessian = output_hessian(name, weight, gradients, 32)
    plain, grouped = (
        (gradients @ (dequantize(**stored) - weight)).square().sum()
        for stored in (round_rows(weight), round_in_groups(name, weight, hessian, round_rows))
    )
    assert grouped < 0.5 * plain


@torch.library.custom_op("effort::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


def test_a_block_without_gradients_still_gets_more_text(short, monkeypatch, capsys):
    class Halved(llm.Block):
        def forward(self, x, cos, sin, mask, k_cache, v_cache):
            return super().forward(halved(x), cos, sin, mask, k_cache, v_cache)

    monkeypatch.setitem(llm.model.variants.BLOCKS, "halved", Halved)
    high, normal = (
        quantize(model_of(short, block="halved", effort=effort)) for effort in ("high", "normal")
    )
    assert "only adds text" in capsys.readouterr().err
    assert high.entries.blocks[0].digest != normal.entries.blocks[0].digest


def test_the_plan_counts_it_and_the_cache_stays_bounded(short):
    model = model_of(short, calibration_tokens=16384)
    deep = replace(model.config, layers=64, kv_heads=4, head_dim=256, max_positions=4096)
    settings = settle(Recipe("deep", "", "16a4w", effort="high"), deep, SOC, False)
    assert 1e9 < plan_effort(deep, settings).host_bytes < 2.3e9
    high, normal = (
        make_plan(deep, replace(settings, effort=effort, shards=64), Target(SOC, True))
        for effort in ("high", "normal")
    )
    assert high.cache_bytes > normal.cache_bytes and high.host_bytes > normal.host_bytes


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"effort": "hihg"}, "did you mean high"), ({"scheme": "16a16w"}, "does not use")],
)
def test_an_effort_that_cannot_work_is_refused(short, settings, message):
    with pytest.raises(UserError, match=message):
        model_of(short, **settings)
