"""The last part of the stage `quantize`: rounds the head, and all that rescoring it needs."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from llm.model.query import QUERY_NORM, QUERY_PROJ
from llm.quant.gptq import Hessians
from llm.quant.rounding import prefixed, round_matrix
from llm.simulation.model import Model
from llm.simulation.parts import Tensors, save
from llm.simulation.quantized import ROWS
from llm.spec.scheme import HEAD, WEIGHT_FORMATS

_INT8 = WEIGHT_FORMATS["int8"]
_SAMPLE = 256  # rows of each part of the vocabulary, which suffice for the mean row


def by_rows(model: Model, round_rows: Callable[[slice], Tensors]) -> Tensors:
    parts = [round_rows(rows) for rows in model.config.vocabulary_parts()]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def head_inputs(model: Model, state: Tensors) -> Tensors:
    """Each of the residual streams after the final norm."""
    gain = model.prepared.head_gain()
    return {n: torch.rms_norm(x, gain.shape, gain, model.config.norm_eps) for n, x in state.items()}


def round_head(model: Model, state: Tensors, path: Path) -> Tensors:
    settings, gain = model.settings, model.prepared.head_gain()
    normed = head_inputs(model, state)
    hessians = Hessians()
    if settings.methods.gptq:
        hessians.add(HEAD, normed["x"])
    rounder, mean = hessians.rounder(HEAD), normed["x"].mean(0)
    stored = {"norm.weight": gain}
    if rescored := settings.methods.rescore_head:
        stored |= _query(model, state["x"]) | {"mean_row": _mean_row(model)}

    def round_rows(rows: slice) -> Tensors:
        weight = model.prepared.head_rows(rows)
        part = {"prefix.logits": weight @ normed["prefix"][0]}
        if rescored:
            part["mean_logits"] = weight @ mean
            if not settings.rescores_from_embedding(model.config):
                part |= prefixed(ROWS, round_matrix(weight, _INT8))
            weight = weight - stored["mean_row"]
        return part | prefixed(HEAD, round_matrix(weight, settings.format(HEAD), rounder))

    save(stored | by_rows(model, round_rows), path)
    return {}


def _mean_row(model: Model) -> Tensor:
    """What all rows share ranks no token above another, so the 4 bits need not hold it."""
    parts = model.config.vocabulary_parts()
    samples = (slice(rows.start, min(rows.start + _SAMPLE, rows.stop)) for rows in parts)
    return torch.cat([model.prepared.head_rows(rows) for rows in samples]).mean(0)


def _query(model: Model, x: Tensor) -> Tensors:
    """The weights of `Query`, and its mean result for the hidden states `x`."""
    config, prepared = model.config, model.prepared
    shared = model.settings.rescores_from_embedding(config)
    matrix = prepared.embedding_gain() if shared else prepared.head_gain().diag()
    mean = torch.rms_norm(x, [config.hidden], eps=config.norm_eps).mean(0)
    stored = {f"{QUERY_NORM}.weight": matrix.diag(), "mean_query": matrix @ mean}
    if shared and model.settings.methods.rotate_residual:
        stored |= prefixed(QUERY_PROJ, round_matrix(matrix.fill_diagonal_(0), _INT8))
    return stored
