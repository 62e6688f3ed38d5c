"""The accuracy check that ends an export."""

import re
from dataclasses import replace

import pytest
from eval_support import evaluated, reopened
from quant_support import planted, simulation_of
from tiny import tiny_checkpoint

from llm.artifact.container import read_trailer
from llm.errors import UserError
from llm.export import export
from llm.quality.check import measure
from llm.quality.diagnose import advice
from llm.quality.diagnose.layers import TensorError
from llm.quality.diagnose.outlook import outlook
from llm.quality.diagnose.verdict import max_kl
from llm.quality.measure.compare import compare
from llm.quality.measure.reference import Reference
from llm.quality.measure.text import read_windows, window_length
from llm.spec.socs import find_soc

pytestmark = pytest.mark.slow

OPTIONS = {
    "soc": "SA8255",
    "emulator": True,
    "context": 128,
    "prefill": 32,
    "calibration_tokens": 2048,
}


def test_the_check_is_printed_and_stored(tiny_model, tiny_pte, tmp_path, capfd):
    path = export(tiny_model(), tmp_path / "x.pte", scheme="16a8w", **OPTIONS)
    printed = capfd.readouterr().err

    accuracy = read_trailer(path)["accuracy"]
    assert accuracy["passed"] and f"SQNR {accuracy['sqnr_db']:.1f} dB" in printed
    assert accuracy["lowering_db"] > 45
    assert all(line in printed for line in accuracy["outlook"]) and "usual" in printed
    assert re.search("time +a minute or less|time +about", printed)
    again = evaluated(capfd, path, "--tokens", accuracy["tokens"])
    assert again["files"] == accuracy["files"] and again["kl"] == accuracy["kl"]
    assert read_trailer(tiny_pte())["accuracy"] is None


@pytest.mark.parametrize(("family", "scheme"), [("qwen2", "8a8w"), ("qwen3", "16a4w")])
def test_sound_builds_pass(tiny_pte, family, scheme):
    assert measure(reopened(tiny_pte(family, scheme)), find_soc("SA8255"))["passed"]


def test_a_bad_build_is_kept_and_explained(tiny_model, tmp_path):
    recipe, path = tmp_path / "bad.toml", tmp_path / "x.pte"
    start = f'source = "{tiny_model()}"\nscheme = "16a16w"\n[weights.16a16w]\n'
    recipe.write_text(start + '"layers.0.mlp.*" = "int4"\n')

    with pytest.raises(UserError, match="fails the accuracy check") as failure:
        export(recipe, path, **OPTIONS)

    accuracy = read_trailer(path, verify=True)["accuracy"]
    assert not accuracy["passed"] and accuracy["kl"] > accuracy["max_kl"]
    assert all(line.startswith("layers.0.mlp.") for line in accuracy["worst"][:3])
    assert accuracy["worst"][0] in failure.value.cause
    assert "[weights.16a16w]" in failure.value.fix

    recipe.write_text(start + "\n".join(re.findall(r'"\S+" = "int8"', failure.value.fix)))
    assert read_trailer(export(recipe, path, **OPTIONS))["accuracy"]["passed"]


def test_narrow_activations_get_their_own_setting(tiny_pte):
    model = reopened(tiny_pte()).quantized.model
    nodes = {node.name: node for node in model.graphs.block(1).nodes}

    def remedy(node):
        return advice.remedies(model, [TensorError(1, node.name, "activation", 8, 5, 5, 0)])[0]

    inputs = remedy(nodes["mlp.up_proj"].args[0])
    assert "[inputs.16a8w]" in inputs
    assert '"layers.1.mlp.gate_proj" = 16' in inputs and '"layers.1.mlp.up_proj" = 16' in inputs
    assert remedy(nodes["mlp.up_proj"]).endswith('set "layers.1.mlp.up_proj" = 16')
    assert "--kv-bits 16" in remedy(next(model.graphs.block(1).of("cached")))


def test_an_8_bit_cache_widens_only_the_narrow_limits(tiny_pte):
    settings = reopened(tiny_pte()).quantized.model.settings
    narrow = replace(settings, kv_bits=8)
    four_bits = [max_kl(replace(own, scheme="16a4w")) for own in (settings, narrow)]
    assert max_kl(settings) < max_kl(narrow) < four_bits[0] == four_bits[1]


def rounding_to_nearest(folder, faulty):
    def confident(model):
        model.model.norm.weight *= 1.25

    planted(folder, "qwen3", confident)
    options = {"weights": {"16a4w": {"layers.*": "int4"}}, "methods": {"gptq": not faulty}}
    return simulation_of(folder, scheme="16a4w", prefill=32, **options)


def keys_that_do_not_fit_the_cache(folder, faulty):
    planted(folder, "llama", one_huge_key)
    return simulation_of(folder, scheme="16a4w", methods={"scale_keys": not faulty})


def a_range_that_clips(folder, faulty):
    simulation = simulation_of(tiny_checkpoint(folder), scheme="16a4w")
    encodings = simulation.encodings.blocks[0]
    sound = encodings["mlp.down_proj"]
    encodings["mlp.down_proj"] = replace(sound, scale=sound.scale / (12 if faulty else 1))
    return simulation


@pytest.mark.parametrize(
    "build", [rounding_to_nearest, keys_that_do_not_fit_the_cache, a_range_that_clips]
)
def test_a_degraded_16a4w_build_fails(tmp_path, build):
    """Each fault leaves a model that still writes text, with a KL under 1."""
    sound, faulty = (measure(build(tmp_path, on), find_soc("SA8255")) for on in (False, True))
    assert sound["passed"] and not faulty["passed"] and faulty["kl"] < 1


def one_huge_key(model):
    for layer in model.model.layers:
        layer.self_attn.k_proj.weight[7::8] *= 30
        layer.self_attn.q_proj.weight[7::8] /= 30


def test_the_verdict_names_the_setting_that_would_gain_the_most(tiny_model, tmp_path):
    def verdict(folder, **settings):
        simulation = simulation_of(folder, **settings)
        model = simulation.quantized.model
        windows = read_windows(model, (), window_length(model), 512)
        kl = compare(Reference(model), simulation, windows)["kl"]
        return kl, outlook(simulation, find_soc("SM8650"), windows, kl)

    folder, options = planted(tmp_path, "llama", one_huge_key), {"methods": {"scale_keys": False}}
    narrow, (standing, best, *_) = verdict(folder, scheme="16a8w", kv_bits=8, **options)
    assert "worse than usual" in standing and best.startswith("--kv-bits 16 would gain the most")
    wide, _ = verdict(folder, scheme="16a8w", kv_bits=16, **options)
    promised = int(re.search(r"(\d+)% less", best)[1]) / 100
    assert promised == pytest.approx(1 - wide / narrow, abs=0.2)
    # So narrow a model waits for arithmetic, of which int8 needs less than the LPBQ that it got.
    _, (_, best) = verdict(tiny_model(), scheme="16a4w")
    assert best.startswith("--scheme 16a8w") and best.endswith("no more cycles a token")
    _, (_, best, free) = verdict(tiny_model(), scheme="16a4w", weights={"16a4w": {"*": "int4"}})
    assert best.startswith("--scheme 16a8w") and free.startswith("--effort high")
    # There, the output of v_proj has the cache's encoding, and its input has another.
    narrow, (_, best, *_) = verdict(tiny_model(), scheme="8a8w")
    flag, promised = re.match(r"(.*) would .* (\d+)% less", best).groups()
    change = {"--kv-bits 16": ("8a8w", 16), "--scheme 16a8w --kv-bits 8": ("16a8w", 8)}[flag]
    wide, _ = verdict(tiny_model(), scheme=change[0], kv_bits=change[1])
    assert int(promised) / 100 == pytest.approx(1 - wide / narrow, abs=0.2)
