"""`llm.eval` on the emulator, and how it tells a lowering fault from a quantization fault."""

import numpy as np
import pytest
from eval_support import altered, evaluated, reopened
from quant_support import simulated_logits
from tiny import TOKENS

from llm.errors import UserError
from llm.export import export
from llm.quality.measure import host
from llm.quality.measure.generation import make_prompts


def on_htp(capfd, path, *arguments, **options):
    return evaluated(capfd, path, "--backend", "htp", "--tokens", 40, *arguments, **options)


def test_both_graphs_and_generation_follow_the_simulation(tiny_pte, capfd):
    result = on_htp(capfd, tiny_pte(), "--generate", 4, "--min-agreement", 45, "--strict")

    prefill, decode = result["graphs"]["prefill"], result["graphs"]["decode"]
    assert (prefill["sim_htp"]["tokens"], decode["sim_htp"]["tokens"]) == (40, 4)
    assert result["sqnr_db"] == prefill["float_htp"]["sqnr_db"] != prefill["float_sim"]["sqnr_db"]
    (turn,) = result["generation"]
    # Each of HTP's tokens is the simulation's best after those before it, or a near-tie.
    simulation, reply = reopened(tiny_pte()), turn["replies"]["htp"]["ids"]
    (prompt,) = make_prompts(simulation.quantized.model, True, [turn["prompt"]], 4)
    rows = simulated_logits(simulation, prompt.ids + reply)[len(prompt.ids) - 1 : -1, :TOKENS]
    assert reply and (rows.max(1) - rows[range(len(reply)), reply]).max() < 0.02
    assert not result["twin"]


@pytest.mark.parametrize(("family", "scheme"), [("qwen2", "8a8w"), ("qwen3", "16a4w")])
def test_narrow_tensors_are_no_lowering_fault(tiny_pte, capfd, family, scheme):
    assert on_htp(capfd, tiny_pte(family, scheme))["verdict"]["faults"] == []


def test_a_file_that_computes_something_else_has_a_lowering_fault(tiny_pte, tmp_path, capfd):
    def backwards(sines):
        return (~np.frombuffer(sines, np.uint16)).tobytes()

    broken = altered(tiny_pte(), tmp_path / "x.pte", "sin", backwards)
    result = on_htp(capfd, broken, "--min-agreement", 45, "--strict", status=3)

    assert result["verdict"]["faults"] == ["lowering"]
    assert [miss.split()[0] for miss in result["missed"]] == ["--min-agreement"] * 2 + ["--strict:"]


def test_a_device_build_runs_as_its_emulator_twin(tiny_model, capfd, tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_CACHE_DIR", str(cache := tmp_path / "cache"))
    options = {"context": (64, 128), "prefill": 32, "calibration_tokens": 2048, "check": False}
    build = export(tiny_model(), tmp_path / "x.pte", soc="SA8255", scheme="16a8w", **options)
    result = on_htp(capfd, build, "--min-agreement", 45)

    assert result["twin"] and "emulator twin" in result["stderr"] + result["title"]
    assert "at context 64" in result["stderr"]
    assert not list(cache.glob("scratch-*"))


def test_the_runners_error_is_passed_on(tiny_pte):
    with pytest.raises(UserError, match="no step of 7"):
        host.HostRunner(tiny_pte()).run(["--prompt", "hello", "--step-tokens", "7"])
