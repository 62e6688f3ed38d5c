"""The table of guesses that an export stores, and what the runner gains from it."""

import json

import numpy as np
import pytest
import torch
from command_support import llm
from runner_support import turns
from transformers import AutoModelForCausalLM

from llm.artifact.manifest import read_manifest
from llm.checkpoint import open_checkpoint
from llm.corpus.calibration import CalibrationText
from llm.export import export
from llm.stages.guesses import ENTRY, ngram_key, tabulate

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pte(tiny_pte):
    return tiny_pte(context=(64, 128), verify=4)


def table_of(path):
    place = read_manifest(path).sections["guesses"]
    return np.frombuffer(path.read_bytes()[place.offset :][: place.size], ENTRY)


def followers(table, ngram):
    (entry,) = table[table["key"] == ngram_key(ngram)]
    return dict(zip(entry["ids"].tolist(), entry["weights"].tolist(), strict=True))


def test_an_ngram_is_trusted_more_as_it_is_seen_more_often():
    ids = torch.arange(8) + torch.tensor([[10], [20], [30], [10]])
    logits = torch.tensor([0.0] + [-99] * 7).expand(4, 8)
    table = np.frombuffer(tabulate([[1, 2, 3], [1]], ids, logits), ENTRY)
    assert len(table) == 7 and table["key"].tolist() == sorted(table["key"].tolist())
    assert followers(table, [1])[10] == pytest.approx(2 / 3)
    assert followers(table, [1, 2, 3])[30] == pytest.approx(1 / 2)
    assert followers(table, [])[10] == pytest.approx(2 / 5)


def test_the_table_holds_the_float_models_likeliest_tokens(pte, tiny_model):
    prefix, table = read_manifest(pte).text.prefix_id, table_of(pte)
    ids = CalibrationText((), open_checkpoint(str(tiny_model())), prefix, 2048, False).sequences[0]
    model = AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.float32)
    best = model(torch.tensor([[prefix, *ids]])).logits[0, 1:].argmax(1).tolist()
    held = [best[i] in followers(table, ids[i - 2 : i + 1]) for i in range(2, len(ids))]
    assert np.mean(held) > 0.95


def test_nothing_of_the_users_text_is_in_the_table(pte, tiny_model, tmp_path):
    (tmp_path / "secret.txt").write_text("The code of the safe is zq-4471-xv. " * 40)
    options = {"soc": "SA8255", "emulator": True, "context": 64, "prefill": 32, "verify": 4}
    options |= {"calibration": tmp_path / "secret.txt", "calibration_tokens": 2048}
    own = export(tiny_model(), tmp_path / "x.pte", check=False, **options)
    assert table_of(own)["key"].tolist() == table_of(pte)["key"].tolist()


def test_the_runner_finds_the_exporters_ngrams(pte, tmp_path):
    """With a table that knows the reply, every guess holds."""
    arguments = ["--raw", "--prompt", "the of", "--max-tokens", 9, "--temperature", 0]
    (plain,) = turns(pte, *arguments, "--no-guess")
    text = plain["prompt_ids"] + plain["output_ids"]
    ids = torch.tensor([[i, *range(8)][:8] for i in text[1:]])
    logits = torch.tensor([0.0] + [-99] * 7).expand(len(ids), 8)
    table, place = tabulate([text[:-1]], ids, logits), read_manifest(pte).sections["guesses"]
    data = bytearray(pte.read_bytes())
    data[place.offset : place.offset + place.size] = table.ljust(place.size, b"\xff")
    (tmp_path / "x.pte").write_bytes(data)
    (guessed,) = turns(tmp_path / "x.pte", *arguments, "--no-checksum")
    assert guessed["output_ids"] == plain["output_ids"]
    assert (plain["decode_steps"], guessed["decode_steps"]) == (8, 2)


def test_bench_counts_tokens_a_step(tiny_pte):
    path = tiny_pte(context=512, verify=4, emulator=False, calibration_tokens=256)
    found = json.loads(llm("bench", path, "--guessing", 1, "--json").stdout)
    (tree,) = (step["est_cycles"] for step in found["steps"] if step["kind"] == "verify")
    assert [row["kind"] for row in found["guessing"]] == ["free chat", "editing", "summarising"]
    for row in found["guessing"]:
        assert 1 <= row["tokens_per_step"] == row["tokens"] / row["steps"] <= 4
        assert row["est_cycles_per_token"] == pytest.approx(tree / row["tokens_per_step"], rel=0.2)
