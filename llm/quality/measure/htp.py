"""The compiled graphs, on the emulator or on a device, reached through the runner command."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from llm.artifact.manifest import Manifest


class Runner(Protocol):
    def run(self, args: list[str], send: Sequence[Path] = (), fetch: Sequence[Path] = ()) -> str:
        """Runs qnn_llama_runner on its model and returns stdout. `args` has files by bare name."""


@dataclass(frozen=True)
class Htp:
    runner: Runner
    manifest: Manifest  # of the file that it runs
    folder: Path  # for ids and logits on their way
    adapter: str | None = None

    @property
    def graphs(self) -> dict[str, int]:
        """The tokens that each kind of graph takes."""
        recipe = self.manifest.recipe
        graphs = {"prefill": recipe.prefill, "decode": 1, "verify": recipe.verify}
        return {name: tokens for name, tokens in graphs.items() if tokens}

    def logits(self, ids: Sequence[int], count: int, graph: str) -> Callable[[slice], Tensor]:
        """Feeds a whole sequence through one kind of graph, and gives the rows of its last `count`
        tokens. They stay on disk until the next call."""
        dump = self.folder / "logits.npy"
        steps = ["--step-tokens", str(self.graphs[graph])]
        self._run(ids, [*steps, "--max-tokens", "0", "--dump-logits", dump.name], [dump])
        return lambda rows: torch.tensor(np.load(dump, mmap_mode="r")[-count:][rows])

    def generate(self, ids: Sequence[int], tokens: int) -> list[int]:
        greedy = ["--temperature", "0", "--repetition-penalty", "1"]
        turn = self._run(ids, [*greedy, "--max-tokens", str(tokens), "--json"], [])
        return list(json.loads(turn)["output_ids"])

    def run(self, args: list[str], send: Sequence[Path] = (), fetch: Sequence[Path] = ()) -> str:
        adapter = ["--adapter", self.adapter] if self.adapter else []
        return self.runner.run([*adapter, *args], send, fetch)

    def _run(self, ids: Sequence[int], args: list[str], fetch: list[Path]) -> str:
        file = self.folder / "ids.txt"
        file.write_text(" ".join(map(str, ids)))
        return self.run(["--ids-file", file.name, *args], [file], fetch)
