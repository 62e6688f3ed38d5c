"""Feeds the same text to float, simulation and HTP, and compares their logits pairwise."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from llm import console
from llm.pipeline.simulation import Simulation
from llm.quality.htp import Htp
from llm.quality.metrics import Tally, row_terms
from llm.quality.reference import Reference
from llm.quality.text import Window

_BATCH = 2048  # tokens that share one reading of the weights
_ROWS = 256  # of logits in memory at once
_BINS = 32  # of positions


def compare(
    reference: Reference,
    simulation: Simulation,
    windows: Sequence[Window],
    htp: Htp | None = None,
    decode_tokens: int = 0,
    stage: str = "compare",
) -> dict[str, Any]:
    """The figures of HTP against float, or else of the simulation, and their breakdowns.

    All windows go through the prefill graph, and `decode_tokens` of them through the others too.
    """
    chosen = "float_htp" if htp else "float_sim"
    graphs: dict[str, dict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))
    files: dict[str, Tally] = defaultdict(Tally)
    bins: dict[int, Tally] = defaultdict(Tally)
    longest = max(len(window.ids) for window in windows)
    width = -(-longest // _BINS)

    def pieces(ids: Sequence[int], graph: str, ideal: Tensor, real: Tensor) -> Iterator[Tensor]:
        """Adds to the pairs of `graph`, and yields the terms of the chosen one."""
        following = torch.tensor([*ids[1:], -1])
        read = htp.logits(ids, graph) if htp else None
        for start in range(0, len(ids), _ROWS):
            rows = slice(start, min(start + _ROWS, len(ids)))
            logits = {"float": reference.logits(ideal[rows]), "sim": simulation.logits(real[rows])}
            if read:
                logits["htp"] = read(rows)
            for a, b in itertools.combinations(logits, 2):
                terms = row_terms(logits[a], logits[b], following[rows])
                graphs[graph][f"{a}_{b}"].add(terms)
                if f"{a}_{b}" == chosen:
                    yield terms

    states = _hidden_states(reference, simulation, windows)
    for window, ideal, real in console.progress(states, stage, len(windows)):
        terms = torch.cat(list(pieces(window.ids, "prefill", ideal, real)))
        files[window.file].add(terms)
        for index, part in enumerate(terms.split(width)):
            bins[index * width].add(part)
        if htp and (ids := window.ids[:decode_tokens]):
            decode_tokens -= len(ids)
            for graph in [name for name in htp.graphs if name != "prefill"]:
                list(pieces(ids, graph, ideal, real))

    return {
        **graphs["prefill"][chosen].figures(),
        "graphs": {
            graph: {pair: tally.figures() for pair, tally in pairs.items()}
            for graph, pairs in graphs.items()
        },
        "files": {name: tally.figures() for name, tally in files.items()},
        "positions": [
            {"first": start + 1, "last": min(start + width, longest), **tally.figures()}
            for start, tally in bins.items()
        ],
    }


def _hidden_states(
    reference: Reference, simulation: Simulation, windows: Sequence[Window]
) -> Iterator[tuple[Window, Tensor, Tensor]]:
    count = max(1, _BATCH // max(len(window.ids) for window in windows))
    for start in range(0, len(windows), count):
        batch = windows[start : start + count]
        ids = [list(window.ids) for window in batch]
        yield from zip(batch, reference.hidden(ids), simulation.hidden(ids), strict=True)
