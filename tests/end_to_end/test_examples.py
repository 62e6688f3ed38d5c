"""Every example runs on a tiny model. test_runner_build.py has the C one, test_tools.py the
assistant, and test_embeddings.py the one that reads documents."""

import json
import runpy
import sys

import pytest
from paths import ROOT
from runner_support import turns
from tiny import tiny_text

from llm.artifact.fallbacks import cpu_ops
from llm.artifact.manifest import read_manifest

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Checks that an example prints what the runner does with its file. Returns the manifest."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--prompt", "hello"])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        path = tmp_path / f"{name}.pte"
        (turn,) = turns(path, "--prompt", "hello", "--max-tokens", 8, "--temperature", 0)
        assert turn["text"] and capsys.readouterr().out == f"{turn['text']}\n"
        manifest = read_manifest(path)
        assert manifest.accuracy["passed"]
        return manifest

    return run


def test_no_example_is_left_out():
    names = {path.stem for path in EXAMPLES.iterdir()} - {"__pycache__"}
    assert names == {"assistant", "c_api", "custom_op", "documents", "fine_tuned", "quick_start"}


def test_quick_start(run_example, tiny_model):
    assert run_example("quick_start", tiny_model()).target.emulator


def test_fine_tuned(run_example, tiny_model, tmp_path):
    chats = tmp_path / "chats.jsonl"
    pairs = zip(tiny_text(60, seed=1), tiny_text(60, seed=2), strict=True)
    chats.write_text("\n".join(json.dumps({"prompt": q, "response": a}) for q, a in pairs))
    checkpoint = tiny_model(seed=1)
    manifest = run_example("fine_tuned", checkpoint, chats, "--recipe", tiny_model())
    assert manifest.model.source == str(checkpoint)
    assert manifest.origin.calibration == [str(chats)]


def test_custom_op(run_example, tiny_model):
    manifest = run_example("custom_op", tiny_model())
    assert manifest.recipe.block == "tripled"
    assert cpu_ops(manifest) == {"ops": [], "crossings": 0}
