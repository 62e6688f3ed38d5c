"""Transforms leave the float model as it is, and make hard models easy to quantize."""

from dataclasses import fields

import pytest
import torch
from quant_support import IDS, float_logits, planted, simulated_logits, simulation_of
from runner_support import sqnr
from tiny import START_OF_TURN

import llm
from llm.export import export
from llm.model.block import load_block
from llm.model.walk import run_block
from llm.quant.hadamard import rotate
from llm.quant.transforms.rotate_residual import Rotation
from llm.spec.methods import Methods

NONE = {field.name: False for field in fields(Methods)}
ODD = {"hidden_size": 72, "head_dim": 12, "attention_bias": True, "mlp_bias": True}
TRANSFORMS = Methods(**dict.fromkeys(NONE, True)).transforms


@pytest.mark.parametrize("size", [1, 2, 9, 64, 72, 576, 896, 960, 2048])
def test_a_rotation_is_orthogonal_and_flat(size):
    matrix = rotate(torch.eye(size))
    assert torch.allclose(matrix @ matrix.T, torch.eye(size), atol=1e-5)
    assert matrix.abs().max() <= (2 / size) ** 0.5 + 1e-6


@pytest.mark.parametrize("sink", [torch.eye(72)[5] * -26000 + 3, torch.zeros(72)])
def test_the_residuals_rotation_levels_a_sink(sink):
    rotation = Rotation(sink)
    matrix = rotation(torch.eye(72))
    assert torch.allclose(matrix @ matrix.T, torch.eye(72), atol=1e-5)
    assert torch.allclose(rotation(sink), torch.full([72], sink.norm() / 72**0.5), rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "overrides", "transform"),
    [
        (family, overrides, transform)
        for family, overrides in [("llama", ODD), ("qwen2", {}), ("qwen3", {})]
        for transform in [*TRANSFORMS, "all"]
        if (family, transform) != ("qwen3", "centre_keys")  # it has no biases
    ],
)
def test_a_transform_changes_weights_and_not_logits(tiny_model, family, overrides, transform):
    folder = tiny_model(family, **overrides)
    on = TRANSFORMS if transform == "all" else [transform]
    methods = NONE | dict.fromkeys(on, True)
    methods["fold_norms"] |= methods["rotate_residual"]
    # With a narrow product, scaling the MLP is sure to pay.
    widths = {"scheme": "16a8w", "inputs": {"16a8w": {"*.down_proj": 8}}}
    quantized = simulation_of(folder, methods=methods, calibration_tokens=256, **widths).quantized
    model, everything = quantized.model, slice(None)
    prepared = model.prepared

    x = prepared.embedding_rows(everything)[IDS]
    for layer in range(2):
        weights, cache = quantized.float_weights(layer), quantized.prefix_cache(layer)
        x, _ = run_block(graph := model.graphs.block(layer), weights, x, cache)
        plain = load_block(model.checkpoint.layer(layer), graph.kind)
        assert any(not torch.allclose(weights[name], plain[name]) for name in plain)
    x = torch.rms_norm(x, x.shape[1:], prepared.head_gain(), model.config.norm_eps)
    logits = x @ prepared.head_rows(everything).T
    assert sqnr(float_logits(folder, START_OF_TURN), logits.numpy()) > 80


@pytest.mark.parametrize("width", [256, 192, 172, 131])
def test_the_hadamard_product_runs_on_htp_at_any_width(tiny_model, tmp_path, width):
    folder, recipe = tiny_model(intermediate_size=width), tmp_path / "x.toml"
    recipe.write_text(f"source = '{folder}'\nscheme = '16a8w'\n[methods]\nrotate_mlp = true\n")
    options = {"context": 64, "calibration_tokens": 1024, "check": False, "strict": True}
    with llm.Session(export(recipe, tmp_path / "x.pte", **options)) as session:
        logits = session.logits([START_OF_TURN, *IDS[:32]])
    assert sqnr(float_logits(folder, START_OF_TURN, IDS[:32]), logits) > 30


def test_the_hadamard_product_tames_huge_weights_in_down_proj(tmp_path):
    def huge_weights(model):
        for layer in model.model.layers:
            rows = torch.arange(len(weight := layer.mlp.down_proj.weight))
            weight[rows, rows * 2] = 12 * weight.std()

    folder = planted(tmp_path, "llama", huge_weights)
    widths = {"16a4w": {"*": "int8", "*.down_proj": "int4"}}
    expected, plain = float_logits(folder, START_OF_TURN), {"rotate_residual": False}
    with_it, without = (
        simulation_of(folder, scheme="16a4w", weights=widths, methods=plain | {"rotate_mlp": on})
        for on in (True, False)
    )
    assert sqnr(expected, simulated_logits(with_it)) > sqnr(expected, simulated_logits(without)) + 3


def key_biases(model):
    """One RoPE pair of the keys, with its bias, is 400 times larger; the queries undo that."""
    for layer in model.model.layers:
        for projection, factor in (
            (layer.self_attn.k_proj, 400),
            (layer.self_attn.q_proj, 1 / 400),
        ):
            projection.weight[7::8] *= factor
            projection.bias[7::8] *= factor
    assert model.model.layers[0].self_attn.k_proj.bias.abs().max() > 100


def outlier_channels(model):
    for layer in model.model.layers:
        layer.mlp.up_proj.weight[3] *= 3000
        layer.mlp.down_proj.weight[:, 3] /= 3000
        layer.self_attn.v_proj.weight[5::16] *= 200
        layer.self_attn.o_proj.weight[:, 5::16] /= 200
        layer.post_attention_layernorm.weight[9] *= 200
        for projection in (layer.mlp.gate_proj, layer.mlp.up_proj):
            projection.weight[:, 9] /= 200


def uneven_gains(model):
    factors = torch.logspace(-1.5, 1.5, 16).repeat(2)
    for layer in model.model.layers:
        layer.self_attn.k_norm.weight *= factors
        layer.self_attn.q_norm.weight /= factors


@pytest.mark.parametrize(
    ("family", "hazard"),
    [("qwen2", key_biases), ("llama", outlier_channels), ("qwen3", uneven_gains)],
)
def test_a_planted_hazard_costs_little(tiny_model, tmp_path, family, hazard):
    healthy, hard = tiny_model(family), planted(tmp_path, family, hazard)
    expected = float_logits(healthy, START_OF_TURN)
    assert sqnr(expected, float_logits(hard, START_OF_TURN)) > 80

    def quality(folder, **settings):
        simulation = simulation_of(folder, scheme="16a8w", kv_bits=8, **settings)
        return sqnr(expected, simulated_logits(simulation))

    assert quality(hard) > quality(healthy) - 3
    assert quality(hard, methods=NONE) < quality(healthy) - 10


@pytest.mark.parametrize("scheme", ["16a8w", "8a8w"])
def test_htp_adds_key_biases_in_the_hundreds(tmp_path, scheme):
    """As in Qwen2.5, they dwarf what the weights give, in the pair that RoPE turns slowest."""

    def huge_biases(model):
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias[7::8] = 300
            layer.self_attn.k_proj.weight[7::8] /= 100
            layer.self_attn.q_proj.weight[7::8] /= 100
            layer.self_attn.q_proj.bias[7::8] /= 100

    folder = planted(tmp_path / "model", "qwen2", huge_biases)
    options = {"context": 128, "prefill": 32, "calibration_tokens": 2048, "check": False}
    pte = export(folder, tmp_path / "x.pte", soc="SA8255", emulator=True, scheme=scheme, **options)
    with llm.Session(pte) as session:
        logits = session.logits([START_OF_TURN, *IDS[:32]])
    assert (
        sqnr(float_logits(folder, START_OF_TURN, IDS[:32]), logits)
        > {"16a8w": 28, "8a8w": 20}[scheme]
    )
