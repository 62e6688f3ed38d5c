"""Scores a multiple-choice task with lm-evaluation-harness, through the server and in float.

    pip install "lm-eval[api]"
    python benchmarks/task_scores.py x.pte FOLDER [flags of llm.serve]

The task is generated: the 225 sums of two numbers from 5 to 19, each with two wrong answers within
3 of the right one. Nothing is downloaded. FOLDER gets the task and lm-eval's records.
"""

import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
from serving import serving

from llm.artifact.manifest import read_manifest
from llm.base import console


def write_task(folder: Path) -> None:
    rng, items = random.Random(0), []
    for a, b in itertools.product(range(5, 20), repeat=2):
        wrong = [x for x in range(max(a + b - 3, 10), a + b + 4) if x != a + b]
        choices = sorted([a + b, *rng.sample(wrong, 2)])
        item = {"question": f"{a} + {b} =", "choices": [*map(str, choices)]}
        items.append(item | {"label": choices.index(a + b)})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "items.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "sums.yaml").write_text(json.dumps(task))


def score(folder: Path, model: str, arguments: str, *flags: str) -> np.ndarray:
    """A row for each item: whether it was right, and then each choice's log-likelihood."""
    command = [sys.executable, "-m", "lm_eval", "--model", model, "--model_args", arguments]
    command += ["--tasks", str(folder / "sums.yaml"), "--log_samples", "--output_path", model]
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(folder / "cache"),
    }
    subprocess.run([*command, *flags], cwd=folder, env=os.environ | offline, check=True)
    samples = max((folder / model).rglob("samples_*.jsonl"))  # the latest
    items = map(json.loads, samples.read_text().splitlines())
    return np.array([[i["acc"], *(r[0] for r in i["filtered_resps"])] for i in items], float)


def main(pte: Path, folder: Path, flags: list[str]) -> None:
    manifest = read_manifest(pte)
    source, length = manifest.model.source, max(manifest.recipe.context) - 1
    write_task(folder)
    runs = {}
    for name, more in (("hf, its defaults", ""), ("hf, float32", ",dtype=float32")):
        arguments = f"pretrained={source}{more}"
        runs[name] = score(folder, "hf", arguments, "--device=cpu")
    with serving(pte, *flags) as server:
        arguments = f"base_url={server.url}/completions,model={source},max_length={length}"
        served = runs["through the server"] = score(folder, "local-completions", arguments)
    rows = [(f"{len(served)} items", "right", "items unlike the server's", "mean gap, nats")]
    for name, run in runs.items():
        gaps = abs(run - served)
        figures = f"{run[:, 0].mean():.1%}", f"{gaps[:, 0].sum():.0f}", f"{gaps[:, 1:].mean():.3f}"
        rows.append((name, *figures))
    print(console.table(*rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).absolute(), sys.argv[3:])
