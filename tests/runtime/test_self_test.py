"""The self-test of sound and damaged files. tests/doctor/test_paths.py plants faults in graphs."""

import ctypes
import json
import re
import subprocess
import sys

import pytest
from paths import GOLDEN
from runner_support import read_section, refusal, rewritten, run, turns

from llm.runtime.c_api import Callback
from llm.runtime.native import library_path

STEPS = ["step of 1 at context 128", "step of 32 at context 128"]


def names(results, verdict="ok"):
    return [result["name"] for result in results if result["verdict"] == verdict]


def altered(pte, path, change):
    expected = json.loads(read_section(pte, "self_test"))
    change(expected)
    return rewritten(pte, path, {"self_test": json.dumps(expected).encode()})


def test_every_graph_is_checked_and_timed(tiny_pte):
    results = turns(tiny_pte(context=(64, 128), verify=4), "--self-test")
    steps = [f"step of {tokens} at context {size}" for tokens in (4, 32) for size in (64, 128)]
    trees = [f"tree of 4 at context {size}" for size in (64, 128)]
    assert names(results) == ["load", "head of 1", "head of 4", *steps, "opening step", *trees]
    assert all(result["ms"] > 0 for result in results)


@pytest.mark.parametrize(
    ("family", "scheme"), [("llama", "16a8w"), ("qwen3", "16a4w"), ("qwen2", "8a8w")]
)
def test_a_sound_build_stays_far_within_its_limit(tiny_pte, family, scheme):
    _, *results = turns(tiny_pte(family, scheme), "--self-test")
    assert names(results) == ["head of 1", "head of 32", *STEPS, "opening step"]
    assert all(result["distance"] < result["limit"] / 3 for result in results), results


def test_a_build_for_chats_alone_has_no_opening_step_to_check(tiny_pte):
    done = run(tiny_pte(raw_text=False), "--self-test")
    figures = r" +[\d.]+ ms   logits off by 0\.0\d\d, limit 0\.\d{3}"
    lines = re.findall(rf"^ok    (.*?){figures}$", done.stdout, re.MULTILINE)
    assert lines == ["head of 1", "head of 32", *STEPS] and not done.stderr


@pytest.mark.slow
def test_the_simulation_gives_what_was_stored(tiny_pte):
    flags = [tiny_pte(emulator=False, shards=2), "--self-test", "--json"]
    stdout = subprocess.check_output([sys.executable, "-m", "llm.run", *flags], text=True)
    _, *results = map(json.loads, stdout.splitlines())
    assert "tree of 16 at context 128" in names(results)
    assert max(result["distance"] for result in results) < 0.02


def test_one_wrong_row_fails_the_step_that_has_it(tiny_pte, tmp_path):
    def change(expected):
        expected["prompt"][31]["top_logits"][3] += 1

    pte = altered(tiny_pte(), tmp_path / "x.pte", change)
    done = run(pte, "--self-test", status=1)
    assert re.findall("^FAIL  (.*?)  ", done.stdout, re.MULTILINE) == STEPS[1:]
    assert done.stderr.startswith(f"error: the self-test fails for the {STEPS[1]}\n  fix: run ")


@pytest.mark.parametrize(
    "change",
    [
        lambda expected: expected.update(limit=0),
        lambda expected: expected.update(opening=[]),
        lambda expected: expected["prompt"].pop(),
        lambda expected: expected["prompt"][0].update(id=512),
        lambda expected: expected["prompt"][0].update(top_ids=[-1] * 8),
        lambda expected: expected["prompt"][0]["top_logits"].pop(),
    ],
)
def test_a_damaged_self_test_is_refused(tiny_pte, tmp_path, change):
    pte = altered(tiny_pte(), tmp_path / "x.pte", change)
    assert "the self-test cannot be read" in refusal(pte, "--self-test")


@pytest.mark.parametrize("size", [127, 128 * 41])
def test_hidden_rows_that_do_not_fit_are_refused(tiny_pte, tmp_path, size):
    pte = rewritten(tiny_pte(), tmp_path / "x.pte", {"self_test_hidden": bytes(size)})
    assert "does not match the heads" in refusal(pte, "--self-test")


@pytest.mark.parametrize("name", ["format1.pte", "format2.pte"])
def test_an_older_file_says_that_it_has_none(name):
    assert "has no self-test, since an earlier release" in refusal(GOLDEN / name, "--self-test")


@pytest.mark.parametrize("flag", ["--prompt=a", "--chat", "--output=a", "--step-tokens=1"])
def test_flags_that_it_would_ignore_are_refused(tiny_pte, flag):
    assert "--self-test " in refusal(tiny_pte(), "--self-test", flag, status=2)


def test_the_c_api_needs_no_callback_and_a_callback_may_cancel(tiny_pte):
    self_test = ctypes.CDLL(str(library_path())).qnn_llama_self_test_sized
    seen = []

    def stop_at_the_second(_, text, size):
        seen.append(json.loads(ctypes.string_at(text, size)))
        return len(seen) == 2

    arguments = ctypes.c_size_t(0), bytes(tiny_pte()), None
    assert self_test(*arguments, None, None) == 0
    assert self_test(*arguments, Callback(stop_at_the_second), None) == 1
    assert names(seen) == ["load", "head of 1"]
