"""`llm.eval` with several files, and its error bars."""

import shutil

import numpy as np
import pytest
import torch
from eval_support import Page, command, evaluated, reopened, spoiled
from paths import GOLDEN
from quant_support import float_model
from runner_support import rewritten
from scipy import signal, stats
from tiny import tiny_text, tiny_tokenizer
from torch.nn import functional

from llm.errors import UserError
from llm.info import info
from llm.quality.measure.margins import estimates
from llm.quality.measure.reference import Reference
from llm.quality.report.side_by_side import _findings
from llm.quality.report.side_summary import with_margin


@pytest.fixture(scope="module")
def worse(tiny_pte, tmp_path_factory):
    """Its simulation has coarse logits."""
    return spoiled(tiny_pte(), tmp_path_factory.mktemp("worse") / "b.pte", -1, "lm_head", 400)


def test_the_error_bars_are_those_of_t_tests_on_blocks(
    tiny_model, tiny_pte, worse, tmp_path, capfd
):
    (text := tmp_path / "text.txt").write_text("\n".join(tiny_text(60, seed=7)))
    result = evaluated(capfd, tiny_pte(), worse, "--text", text, "--tokens", 640, "--window", 64)

    windows = torch.tensor(tiny_tokenizer().encode(text.read_text())[:640]).view(10, 64)
    ideal = float_model(tiny_model())(windows).logits.flatten(0, 1).double()
    following = functional.pad(windows[:, 1:], (0, 1), value=-100).flatten()

    def by_block(path):
        simulation = reopened(path)
        real = simulation.logits(torch.cat(simulation.hidden(windows.tolist()))).double()
        terms = {
            "kl": functional.kl_div(real.log_softmax(1), ideal.softmax(1), reduction="none").sum(1),
            "top1": real.argmax(1) == ideal.argmax(1),
            "signal": ideal.square().sum(1),
            "noise": (ideal - real).square().sum(1),
            "loss": functional.cross_entropy(real, following, reduction="none"),
            "scored": following >= 0,
        }
        means = {key: x.double().view(16, 40).mean(1).numpy() for key, x in terms.items()}
        # The delta method gives each ratio a sample that has its value and, nearly, its variance.
        power, noise, loss, scored = (means[key] for key in ("signal", "noise", "loss", "scored"))
        slope = power / power.mean() - noise / noise.mean()
        means["sqnr_db"] = (np.log(power.mean() / noise.mean()) + slope) * 10 / np.log(10)
        ratio = loss.mean() / scored.mean()
        means["log_ppl"] = ratio + (loss - ratio * scored) / scored.mean()
        return means

    a, b = by_block(tiny_pte()), by_block(worse)
    first, second = result["builds"]
    assert result["blocks"] == 16 and first["difference"] is None
    for key in ("kl", "top1", "sqnr_db", "log_ppl"):
        for found, test in [
            (first["figures"], stats.ttest_1samp(a[key], 0)),
            (second["figures"], stats.ttest_1samp(b[key], 0)),
            (second["difference"], stats.ttest_rel(b[key], a[key])),
        ]:
            low, high = test.confidence_interval(0.95)
            assert found[key]["value"] == pytest.approx((high + low) / 2, rel=1e-3, abs=1e-5), key
            assert found[key]["margin"] == pytest.approx((high - low) / 2, rel=0.01), key
    assert result["findings"][0].startswith(f"b.pte is further from float than {tiny_pte().name}")


def test_the_error_bars_hold_where_neighbouring_tokens_err_together():
    """Each token's KL is 10 and an AR(1) series. Bars from single tokens would cover a third."""
    noise = np.random.default_rng(0).normal(size=(300, 4096))
    covered = []
    for series in 10 + signal.lfilter([1], [1, -0.9], noise):
        blocks = torch.full((16, 8), 256, dtype=torch.float64)
        blocks[:, 3] = torch.tensor(series).view(16, 256).sum(1)
        kl = estimates(blocks)["kl"]
        covered.append(abs(kl["value"] - 10) <= kl["margin"])
    assert 0.91 < np.mean(covered) < 0.98


@pytest.mark.parametrize(
    ("value", "words"), [(-3, "b is closer"), (-1, "b ties"), (1, "b ties"), (3, "b is further")]
)
def test_only_a_difference_beyond_its_bar_ranks_builds(value, words):
    b = {"name": "b", "same_float": True, "difference": {"kl": {"value": value, "margin": 2}}}
    (finding,) = _findings([{"name": "a"}, b])
    assert finding.startswith(words)


def test_each_build_scores_as_alone_and_float_runs_once(tiny_pte, worse, capfd, monkeypatch):
    calls, hidden, logits = [], Reference.hidden, Reference.logits
    monkeypatch.setattr(Reference, "hidden", lambda *all: calls.append(1) or hidden(*all))
    monkeypatch.setattr(Reference, "logits", lambda *all: calls.append(1) or logits(*all))
    flags = "--tokens", 200, "--generate", 2, "--max-kl", 1e-9
    alone = evaluated(capfd, worse, *flags, status=3)
    once = len(calls)

    result = evaluated(capfd, tiny_pte(), worse, tiny_pte(), *flags, status=3)

    assert len(calls) == 2 * once
    first, second, third = result["builds"]
    del alone["stderr"]
    assert {key: second[key] for key in alone} == alone
    assert third["difference"]["kl"] == {"value": 0, "margin": 0}
    assert second["name"] == str(worse)  # two files have the same name, so all go by their paths
    told = info(tiny_pte())
    assert all(first[key] == told[key] for key in ("scheme", "file_bytes", "steps", "soc"))


def test_any_build_may_miss_a_threshold(tiny_pte, worse, capfd):
    result = evaluated(capfd, tiny_pte(), worse, "--tokens", 1)
    between = sum(build["sqnr_db"] for build in result["builds"]) / 2
    assert result["builds"][1]["difference"]["log_ppl"] == {"value": None, "margin": None}
    assert "too short" in result["findings"][0]
    result = evaluated(capfd, tiny_pte(), worse, "--tokens", 1, "--min-sqnr", between, status=3)
    (miss,) = result["missed"]
    assert miss.startswith("--min-sqnr") and miss.endswith("in b.pte")


def test_each_build_runs_its_own_graphs(tiny_pte, capfd):
    other = tiny_pte("qwen2", "8a8w")
    flags = "--backend", "htp", "--tokens", 32, "--decode-tokens", 1, "--min-agreement", 20
    result = evaluated(capfd, tiny_pte(), other, *flags)
    for build in result["builds"]:
        assert build["graphs"]["decode"]["sim_htp"]["tokens"] == 1
        assert build["figures"]["kl"]["value"] == pytest.approx(
            build["graphs"]["prefill"]["float_htp"]["kl"]
        )


def test_another_model_has_its_own_float_and_is_ranked_by_perplexity(tiny_pte, tmp_path, capfd):
    """This one is also of format 1, with a shorter context. Its weights are not in the cache."""
    source = {"source": str(GOLDEN / "format1-checkpoint")}
    other = rewritten(
        GOLDEN / "format1.pte", tmp_path / "x.pte", model=source, recipe={"context": [64]}
    )
    flags = "--tokens", 200, "--system", "be good", "--backend", "htp"
    result = evaluated(capfd, tiny_pte(), other, *flags)
    first, second = result["builds"]
    assert (first["same_float"], second["same_float"]) == (True, False)
    assert first["window"] == second["window"] == 63
    assert second["kl"] < 0.05 and first["ppl_float"] != second["ppl_float"]
    assert "different float models" in result["findings"][0]
    assert "log perplexity" in result["findings"][1]


def test_builds_that_make_different_tokens_are_refused(tiny_model, tiny_pte, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("<|im_end|>", " <|im_end|>"))
    other = rewritten(tiny_pte(), tmp_path / "x.pte", model={"source": str(folder)})
    with pytest.raises(UserError, match=r"x\.pte and .* different tokens of this text"):
        command(tiny_pte(), other)
    (tmp_path / "text.txt").write_text("hello world")
    with pytest.raises(UserError, match="--generate 0"):
        command(tiny_pte(), other, "--text", tmp_path / "text.txt", "--prompt", "hello")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.pte", "--text", "x.txt", "b.pte"], "--text took b.pte as text"),
        (["a.pte", "--calibration", "x.txt", "b.pte"], "--calibration took b.pte"),
        (["a.pte", "b.pte", "--backend", "device"], "--backend device takes one file"),
    ],
)
def test_wrong_flags_are_named(arguments, message, capfd):
    with pytest.raises(SystemExit, match="2"):
        command(*arguments)
    assert message in capfd.readouterr().err


def test_the_terminal_and_the_report_show_the_same(tiny_pte, worse, tmp_path, capfd):
    odd = shutil.copy(worse, tmp_path / "<img src=x>.pte")
    flags = "--tokens", 256, "--generate", 2, "--prompt", "hello"
    _, second = evaluated(capfd, tiny_pte(), odd, *flags)["builds"]
    assert command(tiny_pte(), odd, *flags, "--report", tmp_path / "x.html") == 0

    page = Page((tmp_path / "x.html").read_text("utf-8"))
    assert not page.tags & {"img", "script", "link"}
    decode = next(step for step in second["steps"] if step["kind"] == "decode")
    for text in (page.text.replace("\xa0", " "), capfd.readouterr().out):
        assert with_margin("kl", second["difference"]["kl"], "+") in text
        assert f"{decode['est_cycles']:,}" in text and "mlp.down_proj" in text
        assert "<img src=x>.pte, simulation" in text and "<img src=x>.pte, float" not in text


@pytest.mark.parametrize(
    ("key", "value", "margin", "text"),
    [
        ("kl", 0.0012345, 0.000123, "+0.00123 ± 0.00012"),
        ("top1", -0.02345, 0.012, "-2.3 ± 1.2"),
        ("sqnr_db", 123.4, 156.0, "+123 ± 156"),
        ("kl", 0.0, 0.0, "+0 ± 0"),
        ("kl", 0.012345, None, "+0.0123"),
        ("log_ppl", None, None, "-"),
    ],
)
def test_a_figure_has_the_digits_that_its_margin_allows(key, value, margin, text):
    assert with_margin(key, {"value": value, "margin": margin}, "+") == text
