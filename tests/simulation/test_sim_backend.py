"""The simulation behind the runner's session, against the emulator and llm.eval's simulation."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from paths import GOLDEN
from quant_support import IDS, simulated_logits, simulation_of
from tiny import START_OF_TURN, TOKENS
from variant_support import gated, variant

from llm import Session, UserError
from llm.artifact.manifest import read_manifest
from llm.model.positions import rope_rows
from llm.quant.encoding import SIGNED_UNIT
from llm.runtime.native import library_path
from llm.simulation import backend
from llm.simulation.resident import Part, Resident
from llm.stages.reopen import reopen, simulated

GREEDY = {"temperature": 0, "repetition_penalty": 1}


def agree(expected, found, decibels):
    return np.square(found - expected).sum() < np.square(expected).sum() / 10 ** (decibels / 10)


@pytest.fixture(scope="module")
def session(tiny_pte):
    with Session(tiny_pte(), backend="sim") as opened:
        yield opened


def test_greedy_tokens_are_the_emulators(session, tiny_pte):
    """The emulator reads the simulation's reply. It may prefer another token only in a near-tie."""
    reply = session.generate(IDS[:40], max_tokens=24, **GREEDY)
    ids = [*reply.prompt_ids, *reply.output_ids[:-1]]
    with Session(tiny_pte()) as emulator:
        expected = emulator.logits(ids)
    assert agree(expected, session.logits(ids), 45)
    rows = expected[-len(reply.output_ids) :, :TOKENS]
    behind = rows.max(1) - rows[np.arange(len(rows)), reply.output_ids]
    assert len(rows) > 8 and (behind > 0).sum() <= 1 and behind.max() < 0.05


def test_logits_are_those_of_llm_eval(session, tiny_pte):
    simulation = reopen(tiny_pte(), read_manifest(tiny_pte()))
    assert agree(simulated_logits(simulation), session.logits([START_OF_TURN, *IDS]), 55)


def test_weights_that_cannot_be_made_again_are_not_simulated(tmp_path, monkeypatch):
    """The first release rounded them otherwise."""
    monkeypatch.setenv("LLM_CACHE_DIR", str(tmp_path))
    pte, checkpoint = GOLDEN / "format1.pte", GOLDEN / "format1-checkpoint"
    with pytest.raises(UserError, match=r"(?s)rebuilt ones differ.*or export again"):
        Session(pte, backend="sim", checkpoint=checkpoint)


@pytest.mark.parametrize(
    ("family", "scheme", "activation"),
    [("qwen2", "16a4w", None), ("smollm3", "16a16w", None), ("qwen3", "16a8w", torch.tanh)],
)
def test_each_row_of_a_tree_sees_only_its_ancestors(tiny_model, family, scheme, activation):
    """The slots after the prefix and the unused rows hold junk, which must not be read."""
    block = variant(gated(activation)) if activation else "standard"
    simulation = simulation_of(
        tiny_model(family), scheme=scheme, block=block, calibration_tokens=512
    )
    model, config = Resident(simulation), simulation.quantized.model.config
    paths, tokens, slots = [[0], [0, 1], [0, 2], [0, 2, 3], [0, 1, 4]], 8, 6
    ids = torch.tensor([*IDS[:5], -1, -1, -1], dtype=torch.int32)
    mask = torch.zeros(tokens, slots + tokens, dtype=torch.int16)
    for row, path in enumerate(paths):
        mask[row, [0, *(slots + i for i in path)]] = 1
    positions = [*map(len, paths), 0, 0, 0]
    cos, sin = (SIGNED_UNIT.to_bytes(t[:, :, positions]) for t in rope_rows(config, 0, 4))
    given = {"ids": ids.numpy(), "rows:cos": cos, "rows:sin": sin, "mask": mask.numpy()}
    for layer in range(config.layers):
        prefix = simulation.quantized.prefix_cache(layer)
        for name, x, dim, encoding in zip("kv", prefix, (3, 2), model.caches[layer], strict=True):
            cache = encoding.to_bytes(torch.cat([x, *[9 * x] * (slots - 1)], dim))
            given[f"{name}{layer}"] = cache
            given[f"{name}{layer}_new"] = bytes(len(cache) // slots * tokens)
    given["output"] = bytes(2 * tokens * config.hidden)
    data = {name: torch.frombuffer(bytearray(x), dtype=torch.uint8) for name, x in given.items()}
    backend.Backend(model, visible=1).step(backend.Buffers(0, tokens, len(paths), data))

    found = simulation.encodings.head["x"].from_bytes(data["output"].numpy()).view(tokens, -1)
    sequences = simulation.hidden([[START_OF_TURN, *(IDS[i] for i in path)] for path in paths])
    for row, expected in zip(found, sequences, strict=False):
        assert agree(expected[-1].numpy(), row.numpy(), 50)


def test_sessions_share_one_simulation_and_run_at_once(tiny_pte):
    pte, before = tiny_pte(emulator=False, shards=2), len(backend._loaded)
    sessions = [Session(pte, backend="sim", guess=guess) for guess in (True, False, True)]
    assert len(backend._loaded) == before + 1
    with ThreadPoolExecutor() as threads:
        replies = threads.map(lambda s: s.generate(IDS[:4] * 4, max_tokens=16, **GREEDY), sessions)
    assert len({tuple(reply.output_ids) for reply in replies}) == 1
    for opened in sessions:
        opened.close()
    assert len(backend._loaded) == before
    with pytest.raises(UserError, match="emulator"):  # this thread is back on QNN
        Session(pte)


@pytest.mark.parametrize(
    ("failure", "words"), [(MemoryError("full"), "MemoryError: full"), (SystemExit, "interrupted")]
)
def test_a_failure_in_python_ends_only_the_turn(session, monkeypatch, failure, words):
    def fail(*_, **__):
        raise failure

    expected = session.generate(IDS[:8], max_tokens=4, **GREEDY).output_ids
    with monkeypatch.context() as patch, pytest.raises(UserError, match=words):
        patch.setattr(Part, "__call__", fail)
        session.generate(IDS[8:16])
    assert session.generate(IDS[:8], max_tokens=4, **GREEDY).output_ids == expected


def test_bad_arguments_are_refused(session, tiny_pte, tmp_path):
    with pytest.raises(UserError, match="no backend 'gpu'"):
        Session(tiny_pte(), backend="gpu")
    with pytest.raises(UserError, match="only the simulation"):
        Session(tiny_pte(), checkpoint=tmp_path)
    with pytest.raises(UserError, match="cannot open"):
        Session(tmp_path / "x.pte", backend="sim")
    with simulated(tiny_pte()), pytest.raises(UserError, match="not the file that is sim"):
        Session(GOLDEN / "format1.pte")


def test_run_chats_with_the_runners_flags_until_ctrl_c(session, tiny_pte):
    flags = ["--chat", "--json", "--seed", "3", "--temperature", "0.8", "--max-tokens", "6"]
    command = [sys.executable, "-m", "llm.run", tiny_pte(), "--backend", "sim", *flags]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    session.reset()
    with subprocess.Popen(command, text=True, **pipes) as process:
        for line in ("hello world", "and again"):
            print(line, file=process.stdin, flush=True)
            expected = session.generate(line, seed=3, temperature=0.8, max_tokens=6)
            assert json.loads(process.stdout.readline())["output_ids"] == expected.output_ids
        process.send_signal(signal.SIGINT)
        said = process.communicate()[1]
    assert process.returncode == 130 and "Traceback" not in said and "emulator" not in said


def test_run_simulates_beside_another_copy_of_the_library(tiny_pte, tmp_path, monkeypatch):
    shutil.copy(library_path(), tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    flags = ["--backend", "sim", "--prompt", "hello", "--max-tokens", "1"]
    command = [sys.executable, "-m", "llm.run", tiny_pte(), *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "loaded in" in done.stderr and "emulator" not in done.stderr
