"""`--layers` and `--report`."""

import pytest
import torch
from eval_support import Page, command, evaluated, reopened, spoiled
from tiny import START_OF_TURN

from llm.quality.diagnose.layers import tensor_errors
from llm.quality.diagnose.verdict import judge
from llm.quality.measure.text import Window
from llm.quality.report.page import render
from llm.quant.encoding import Encoding
from llm.simulation.quantized import Quantized


@pytest.mark.parametrize(
    ("part", "tensor", "factor", "name"),
    [
        (1, "self_attn.v_proj", 0.02, "layers.0.self_attn.v_proj"),
        (2, "mlp.down_proj", 10_000, "layers.1.mlp.down_proj"),
        (-1, "lm_head", 0.1, "lm_head"),
    ],
)
def test_a_spoiled_encoding_is_named_first(tiny_pte, tmp_path, capfd, part, tensor, factor, name):
    path = spoiled(tiny_pte(), tmp_path / "x.pte", part, tensor, factor)
    result = evaluated(capfd, path, "--tokens", 200, "--layers")

    first, second, *_ = result["layers"]
    assert first["name"] == name
    assert first["alone_db"] < 15 and second["alone_db"] > 35
    assert first["clipped"] > 0.1 if factor < 1 else first["clipped"] == 0
    earlier = [error for error in result["layers"] if error["order"] < first["order"]]
    assert min(error["accumulated_db"] for error in earlier) > 25
    assert result["verdict"]["faults"] == ["quantization"]
    assert "--calibration" in result["verdict"]["advice"][0]


def test_the_error_accumulated_in_the_logits_is_the_models(tiny_pte, capfd):
    """With no opening step, whose tokens `--layers` leaves out."""
    result = evaluated(capfd, tiny_pte(raw_text=False), "--tokens", 300, "--layers")
    errors = {error["name"]: error for error in result["layers"]}
    assert errors["lm_head"]["accumulated_db"] == pytest.approx(result["sqnr_db"], abs=0.1)
    assert errors["lm_head"]["alone_db"] > 70 > errors["lm_head.weight"]["alone_db"]
    assert {"embed_tokens.weight", "layers.1.mlp.up_proj.weight"} < errors.keys()


def test_spoiled_weights_are_named_first(tiny_pte, monkeypatch):
    simulation = reopened(tiny_pte())
    sound = Quantized.weights

    def weights(self, layer):
        found = sound(self, layer)
        found["mlp.up_proj.weight"] *= 1.1 if layer == 1 else 1
        return found

    monkeypatch.setattr(Quantized, "weights", weights)
    errors = tensor_errors(simulation, [Window("text", range(100), (START_OF_TURN,))])
    worst = min(errors, key=lambda error: error.alone_db)
    assert worst.name == "layers.1.mlp.up_proj.weight"
    assert worst.alone_db == pytest.approx(20, abs=0.2)


def test_clipping_a_closed_gate_is_no_error(tiny_pte, monkeypatch):
    simulation = reopened(tiny_pte())

    def with_a_closed_gate(sound):
        closed = torch.zeros(simulation.quantized.model.config.mlp)
        closed[0] = -1000
        return lambda self, layer: sound(self, layer) | {"mlp.gate_proj.bias": closed}

    for name in ("weights", "float_weights"):
        monkeypatch.setattr(Quantized, name, with_a_closed_gate(getattr(Quantized, name)))
    for encodings in simulation.encodings.blocks:
        for name in ("mlp.gate_proj", "mlp.gate_proj.output"):
            encodings[name] = Encoding.covering(-20, 20, 16)
    errors = tensor_errors(simulation, [Window("text", range(100), (START_OF_TURN,))])
    gate = next(error for error in errors if error.name == "layers.0.mlp.gate_proj")
    assert gate.alone_db > 60 and gate.clipped == 0


def test_loops_and_replies_that_do_not_stop_are_warned_of(tiny_pte):
    def turn(**sim):
        sound = {"ids": [1, 2], "stopped": True, "repetition": 0.0}
        return {"replies": {"float": sound, "sim": sound | sim}}

    turns = [turn(), turn(repetition=0.8), turn(ids=[1] * 9, stopped=False)]
    settings = reopened(tiny_pte()).quantized.model.settings
    verdict = judge(settings, {"prefill": {"float_sim": {"kl": 0.0}}}, turns)
    loop, run_on = verdict["warnings"]
    assert "2 loops in sim" in loop and "3 runs on in sim" in run_on


def test_the_report_is_self_contained_and_keeps_text_as_text(tiny_pte, tmp_path, capfd):
    markup = '"><img src=x onerror=alert(1)><script>{{7*7}}'
    report = tmp_path / "new" / "report.html"
    arguments = "--tokens", 200, "--generate", 3, "--prompt", markup, "--report", report
    result = evaluated(capfd, tiny_pte(), *arguments)
    written = Page(report.read_text("utf-8"))
    for part in (markup, "sound", f"{result['sqnr_db']:.1f}", "mlp.down_proj.weight", "position"):
        assert part in written.text

    result["title"] = result["generation"][0]["replies"]["sim"]["text"] = markup
    result["layers"][0] |= {"name": markup, "tensor": markup}
    result["files"][markup] = result["files"]["chat"]
    for page in (written, Page(render(result))):
        assert not page.tags & {"img", "script", "link", "iframe"}
        assert not page.attributes & {"src", "href", "onerror"}
        assert "url(" not in page.text and "@import" not in page.text


def test_the_summary_obeys_no_control_characters(tiny_pte, capfd):
    arguments = "--tokens", 200, "--generate", 2, "--prompt", "a\x1b[2J", "--layers"
    assert command(tiny_pte(), *arguments) == 0
    out = capfd.readouterr().out
    assert r"> a\x1b[2J" in out and "\x1b" not in out
    assert "SQNR" in out and "alone dB" in out and "verdict: sound" in out
