"""Weight formats, GPTQ, activation encodings and the size budget."""

import pytest
import torch
from quant_support import simulation_of
from torchao.quantization import MappingType, choose_qparams_affine, quantize_affine

from llm.quant.encoding import Encoding
from llm.quant.gptq import Hessians
from llm.quant.rounding import round_matrix
from llm.quant.weights import dequantize
from llm.spec.scheme import WEIGHT_FORMATS


def problem(width=640):
    """Weights, and correlated inputs to fit on and to judge by."""
    torch.manual_seed(0)
    mixing = torch.randn(width, width) * torch.logspace(0, -1.5, width)[:, None]
    return torch.randn(48, width), *(torch.randn(2, 3000, width) @ mixing)


def rounder(x):
    hessians = Hessians()
    for part in x.split(700):
        hessians.add("x", part)
    return hessians.rounder("x")


@pytest.mark.parametrize("name", [name for name in WEIGHT_FORMATS if name != "int16"])
def test_gptq_halves_the_error_on_new_inputs_and_stays_in_format(name):
    weight, seen, unseen = problem()
    format = WEIGHT_FORMATS[name]
    nearest, fitted = round_matrix(weight, format), round_matrix(weight, format, rounder(seen))
    errors = [(unseen @ (dequantize(**q) - weight).T).square().sum() for q in (nearest, fitted)]
    assert errors[1] < errors[0] / 2
    for stored in (nearest, fitted):
        assert (
            format.limits[0] <= stored["values"].min() < stored["values"].max() <= format.limits[1]
        )
        if format.block:
            assert stored["multipliers"].shape == (48, 640 // format.block)
            assert 1 <= stored["multipliers"].min() < stored["multipliers"].max() <= 16


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_dead_rows_and_inputs_stay_zero(name):
    weight, seen, _ = problem(128)
    weight[3], seen[:, 5] = 0, 0
    for fit in (None, rounder(seen), rounder(seen * 0)):
        restored = dequantize(**round_matrix(weight, WEIGHT_FORMATS[name], fit))
        assert not restored[3].any()
        assert (restored - weight).square().mean() < 0.1


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_rounding_to_nearest_is_torchaos(name):
    weight, format = problem()[0], WEIGHT_FORMATS[name]
    stored, block = round_matrix(weight, format), (1, format.block or 640)
    # The finest symmetric scales that clip nothing. LPBQ rounds up to sixteenths of the largest.
    kind = MappingType.SYMMETRIC_NO_CLIPPING_ERR
    steps, zeros = choose_qparams_affine(
        weight, kind, block, torch.int32, *format.limits, eps=1e-12
    )
    steps = steps.reshape(48, -1)
    if format.block:
        unit = steps.amax(1, keepdim=True) / 16
        steps = (steps / unit).ceil() * unit
    values = quantize_affine(weight, block, steps, zeros, torch.int32, *format.limits)
    assert (stored["values"] - values).abs().max() <= 1  # near a tie, dividing differs
    assert (stored["values"] != values).float().mean() < 0.002
    real = values * steps.repeat_interleave(block[1], dim=1)
    assert (dequantize(**stored) - real).abs().max() <= 1.01 * steps.max()


def test_a_sink_token_does_not_decide_the_fit():
    weight, seen, unseen = problem()
    with_sink = seen.clone()
    with_sink[0] *= 1000
    fits = [round_matrix(weight, WEIGHT_FORMATS["int8"], rounder(x)) for x in (seen, with_sink)]
    errors = [(unseen @ (dequantize(**q) - weight).T).square().sum() for q in fits]
    assert errors[1] < 1.1 * errors[0]


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(("low", "high"), [(-3.0, 5.0), (2.0, 9.0), (-4.0, -1.0), (0.0, 0.0)])
def test_an_encoding_rounds_as_torch_does(low, high, bits):
    encoding = Encoding.covering(low, high, bits)
    assert encoding.low - encoding.scale <= low and high <= encoding.high + encoding.scale
    x = torch.cat([torch.linspace(-10, 10, 999), torch.zeros(1)])
    expected = torch.fake_quantize_per_tensor_affine(
        x, encoding.scale, encoding.zero_point, 0, encoding.largest
    )
    assert (encoding.simulate(x) != expected).float().mean() < 0.01  # ties may fall either way
    assert encoding.simulate(x)[-1] == 0


def test_little_text_still_calibrates_the_end_of_the_context(tiny_model, tmp_path):
    (tmp_path / "text.txt").write_text("hello world")
    model = simulation_of(tiny_model(), [tmp_path / "text.txt"]).quantized.model
    (text,) = model.calibration.sequences
    assert model.calibration.long_sequence(1024) == (text * 1023)[:1023]


def test_8a8w_narrows_what_it_says_and_no_more(tiny_model):
    encodings = simulation_of(tiny_model(), scheme="8a8w").encodings.blocks[0]
    narrow = ["self_attn.q_proj.input", "self_attn.o_proj.input", "mlp.gate_proj.input"]
    wide = ["x", "residual", "output", "input_layernorm", "self_attn.softmax", "mlp.product"]
    assert {encodings[name].bits for name in (*narrow, "k_cache", "v_cache")} == {8}
    assert {encodings[name].bits for name in wide} == {16}
    assert encodings["k_cache"] == encodings["self_attn.keys"]
    assert encodings["k_cache"].zero_point == encodings["v_cache"].zero_point == 128


def test_few_tokens_are_not_overfitted():
    """With inputs that have no structure, all that GPTQ can learn from little text is chance."""
    torch.manual_seed(0)
    weight, format = torch.randn(48, 512), WEIGHT_FORMATS["int8"]
    fits = (round_matrix(weight, format, fit) for fit in (None, rounder(torch.randn(1024, 512))))
    nearest, fitted = ((dequantize(**q) - weight).square().sum() for q in fits)
    assert fitted < 1.2 * nearest  # a damping of 3% gives 1.3
