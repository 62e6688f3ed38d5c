"""The sections that take the head's place in an embedder or a reranker."""

import itertools
import json
from collections.abc import Sequence

import msgspec
import torch
from torch import Tensor

from llm.artifact.manifest import ReadoutRecord
from llm.simulation.layerwise import Simulation
from llm.simulation.parts import load
from llm.stages.assembly.self_test import FOLLOWING, fixed_words

# Of a pooled state's distance from the simulation's, over its length: as for logits.
_LEAST_LIMIT, _LIMIT_OVER_ROUNDING = 0.05, 4


def pooled_states(simulation: Simulation, sequences: Sequence[Sequence[int]]) -> Tensor:
    """A row for each, as the runner has it before the matrix."""
    model, rows = simulation.quantized.model, []
    prefix = load(simulation.quantized.entries.head)["prefix.hidden"]
    for ids, x in zip(sequences, simulation.hidden(sequences), strict=True):
        normed = torch.rms_norm(x, x.shape[1:], eps=model.config.norm_eps)
        rows.append(model.readout.pool(torch.cat([prefix[: len(ids) - len(x)], normed])))
    return torch.stack(rows)


def projection(simulation: Simulation) -> tuple[Tensor, Tensor]:
    model = simulation.quantized.model
    matrix, bias = model.readout.projection()
    return model.prepared.reading_final_norm(matrix), bias


def readout_parts(simulation: Simulation) -> tuple[ReadoutRecord, dict[str, bytes]]:
    model, hidden = simulation.quantized.model, simulation.encodings.head["x"]
    matrix, bias = projection(simulation)
    record = msgspec.structs.replace(
        model.readout.record,
        size=len(matrix),
        hidden=model.config.hidden,
        zero_point=hidden.zero_point,
        epsilon=model.config.norm_eps / hidden.scale**2,
    )
    return record, {
        "readout": torch.cat([matrix, bias[:, None]], dim=1).numpy().tobytes(),
        "prefix_hidden": load(simulation.quantized.entries.head)["prefix.hidden"].numpy().tobytes(),
        "self_test": _self_test(simulation),
    }


def _self_test(simulation: Simulation) -> bytes:
    """Two short texts share a chunk with the start of a third, which goes on from the cache."""
    model, settings = simulation.quantized.model, simulation.quantized.model.settings
    words = itertools.cycle(fixed_words(model))
    lengths = [min(n, settings.context[0] - 1) for n in (5, 9, settings.prefill + FOLLOWING)]
    start = [] if settings.opening else [model.prefix_id]
    texts = [[*start, *itertools.islice(words, length)] for length in lengths]
    states = pooled_states(simulation, texts)
    unrounded = pooled_states(simulation.unrounded(), texts)
    rounding = ((unrounded - states).norm(dim=1) / states.norm(dim=1).clamp(min=1e-9)).max().item()
    expected = {
        "limit": round(_LEAST_LIMIT + _LIMIT_OVER_ROUNDING * rounding, 3),
        "texts": texts,
        "states": states.double().round(decimals=4).tolist(),
    }
    return json.dumps(expected, separators=(",", ":")).encode()
