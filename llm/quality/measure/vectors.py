"""An embedder's vectors or a reranker's scores, against those of the float model."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from llm.artifact.manifest import VectorFigures
from llm.base import console
from llm.quality.measure.reference import Reference
from llm.quality.measure.text import read_windows, window_length
from llm.simulation.model import Model

_NEIGHBOURS = 10
_BATCH = 64  # texts that share one reading of the weights


def read_passages(model: Model, files: Sequence[Path], tokens: int | None) -> list[str]:
    """Those that fit the build, in the place of both the query and the document."""
    readout, windows = model.readout, read_windows(model, files, window_length(model), tokens)
    limit = min(max(model.settings.context), readout.record.max_tokens or 2**31)
    passages = readout.passages(window.ids for window in windows)
    return [text for text in passages if len(readout.ids(text, query=text[:100])) <= limit]


def float_results(model: Model, sequences: Sequence[Sequence[int]]) -> Tensor:
    readout, reference, gain = model.readout, Reference(model), model.checkpoint.final_norm()
    pooled = [
        readout.pool(torch.rms_norm(x, gain.shape, gain, model.config.norm_eps))
        for start in console.progress(range(0, len(sequences), _BATCH), "float")
        for x in reference.hidden(sequences[start : start + _BATCH])
    ]
    return readout.finish(torch.nn.functional.linear(torch.stack(pooled), *readout.projection()))


def vector_figures(task: str, ideal: Tensor, real: Tensor) -> VectorFigures:
    if task == "rerank":
        errors = (ideal - real).abs()
        return VectorFigures(
            texts=len(ideal), score_error=errors.mean().item(), worst=errors.max().item()
        )
    cosines = torch.cosine_similarity(ideal.double(), real.double())
    figures = VectorFigures(
        texts=len(ideal), cosine=cosines.mean().item(), worst=cosines.min().item()
    )
    if len(ideal) > 4 * _NEIGHBOURS:
        ours, theirs = _nearest(real), _nearest(ideal)
        figures["neighbours"] = (ours[:, None] == theirs[..., None]).sum().item() / ours.numel()
    return figures


def _nearest(vectors: Tensor) -> Tensor:
    """For each text, the others that are most like it."""
    units = torch.nn.functional.normalize(vectors, dim=1)
    return torch.stack([(units @ unit).topk(_NEIGHBOURS + 1).indices[1:] for unit in units])
