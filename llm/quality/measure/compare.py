"""Feeds the same text to float, simulation and HTP, and compares their logits pairwise."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from llm.base import console
from llm.quality.measure.htp import Htp
from llm.quality.measure.metrics import Tally, row_terms
from llm.quality.measure.reference import Reference
from llm.quality.measure.text import Window
from llm.simulation.layerwise import Simulation

_BATCH = 2048  # tokens that share one reading of the weights
_ROWS = 256  # of logits in memory at once
_BINS = 32  # of positions
_BLOCKS, _SHORTEST_BLOCK = 16, 32  # of the text, for error bars: see margins.py

_Logits = Callable[[slice], Tensor]  # gives those of some rows


@dataclass(frozen=True)
class Build:
    """It has at least one of the two."""

    simulation: Simulation | None
    htp: Htp | None = None


class Scores:
    """One build's sums. Its headline pair is HTP against float, or else the simulation."""

    def __init__(self, build: Build, windows: Sequence[Window]) -> None:
        self._pair = "float_htp" if build.htp else "float_sim"
        self._graphs: dict[str, dict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))
        self._files: dict[str, Tally] = defaultdict(Tally)
        self._bins: dict[int, Tally] = defaultdict(Tally)
        self._longest = max(len(window.ids) for window in windows)
        self._width = -(-self._longest // _BINS)
        self._tokens, self._done = sum(len(window.ids) for window in windows), 0
        count = min(max(self._tokens // _SHORTEST_BLOCK, 1), _BLOCKS)
        self.blocks = Tally().sums.repeat(count, 1)  # the headline's, in like runs of tokens

    def add(self, graph: str, file: str, pairs: Mapping[str, Tensor]) -> None:
        """`pairs` has the `row_terms` of one window."""
        for pair, terms in pairs.items():
            self._graphs[graph][pair].add(terms)
        if graph != "prefill":
            return
        terms = pairs[self._pair]
        self._files[file].add(terms)
        for index, part in enumerate(terms.split(self._width)):
            self._bins[index * self._width].add(part)
        places = self._done + torch.arange(len(terms))
        self.blocks.index_add_(0, places * len(self.blocks) // self._tokens, terms)
        self._done += len(terms)

    def figures(self) -> dict[str, Any]:
        """The headline figures, and their breakdowns."""
        return {
            **self._graphs["prefill"][self._pair].figures(),
            "graphs": {
                graph: {pair: tally.figures() for pair, tally in pairs.items()}
                for graph, pairs in self._graphs.items()
            },
            "files": {name: tally.figures() for name, tally in self._files.items()},
            "positions": [
                {"first": at + 1, "last": min(at + self._width, self._longest), **tally.figures()}
                for at, tally in self._bins.items()
            ],
        }


def compare(
    reference: Reference, simulation: Simulation, windows: Sequence[Window], stage: str = "compare"
) -> dict[str, Any]:
    """The figures of one simulation against float."""
    return score(reference, [Build(simulation)], windows, stage=stage)[0].figures()


def score(
    reference: Reference,
    builds: Sequence[Build],
    windows: Sequence[Window],
    decode_tokens: int = 0,
    stage: str = "compare",
) -> list[Scores]:
    """The builds go through the text in step, so that float runs once for all of them.

    All windows go through the prefill graph, and `decode_tokens` of them through the others too.
    """
    scores = [Scores(build, windows) for build in builds]
    graphs = [build.htp.graphs if build.htp else ["prefill"] for build in builds]
    states = _hidden_states([reference, *(build.simulation for build in builds)], windows)
    for window, (ideal, *reals) in console.progress(states, stage, len(windows)):
        decoded = replace(window, ids=window.ids[:decode_tokens])
        decode_tokens -= len(decoded.ids)
        for graph in dict.fromkeys(itertools.chain(*graphs)):
            fed = window if graph == "prefill" else decoded
            having = [i for i, own in enumerate(graphs) if fed.ids and graph in own]
            sources = [_sources(builds[i], reals[i], fed, graph) for i in having]
            terms = _pairwise(functools.partial(_logits, reference, ideal), sources, fed.ids)
            for i, pairs in zip(having, terms, strict=True):
                scores[i].add(graph, window.file, pairs)
    return scores


def _logits(model: Reference | Simulation, hidden: Tensor, rows: slice) -> Tensor:
    return model.logits(hidden[rows])


def _sources(build: Build, hidden: Tensor, window: Window, graph: str) -> dict[str, _Logits]:
    sources: dict[str, _Logits] = {}
    if build.simulation:
        sources["sim"] = functools.partial(_logits, build.simulation, hidden)
    if build.htp:
        sources["htp"] = build.htp.logits(window.sequence, len(window.ids), graph)
    return sources


def _pairwise(
    ideal: _Logits, builds: Sequence[Mapping[str, _Logits]], ids: Sequence[int]
) -> list[dict[str, Tensor]]:
    """For each build, the `row_terms` of each pair among float and its own sources."""
    following = torch.tensor([*ids[1:], -1])
    terms: list[dict[str, list[Tensor]]] = [defaultdict(list) for _ in builds]
    for start in range(0, len(ids), _ROWS):
        rows = slice(start, min(start + _ROWS, len(ids)))
        shared = ideal(rows)
        for sources, own in zip(builds, terms, strict=True):
            logits = {"float": shared} | {name: read(rows) for name, read in sources.items()}
            for a, b in itertools.combinations(logits, 2):
                own[f"{a}_{b}"].append(row_terms(logits[a], logits[b], following[rows]))
            del logits  # before the next are made
        del shared
    return [{pair: torch.cat(parts) for pair, parts in own.items()} for own in terms]


def _hidden_states(
    models: Sequence[Reference | Simulation | None], windows: Sequence[Window]
) -> Iterator[tuple[Window, tuple[Tensor, ...]]]:
    """Each window, with each model's input to its head at the positions that are compared."""
    count = max(1, _BATCH // max(len(window.ids) for window in windows))
    for start in range(0, len(windows), count):
        batch = windows[start : start + count]
        states = zip(*(window_states(model, batch) for model in models), strict=True)
        yield from zip(batch, states, strict=True)


def window_states(model: Reference | Simulation | None, windows: Sequence[Window]) -> list[Tensor]:
    if model is None:
        return [torch.empty(0)] * len(windows)
    states = model.hidden([window.sequence for window in windows])
    return [x[-len(window.ids) :] for x, window in zip(states, windows, strict=True)]
