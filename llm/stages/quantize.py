"""Transforms and rounds the weights. This depends on no SoC and no context length.

Its state is the float residual stream of the calibration text, and that of the prefix.
"""

import functools
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from llm.base.cache import CacheDir
from llm.base.sources import kit_code
from llm.corpus.selection import warn_if_short
from llm.model import gemm
from llm.model.walk import run_block
from llm.quant.gptq import Hessians
from llm.quant.rounding import prefixed, round_block, round_matrix
from llm.quant.transforms.channels import Channels
from llm.simulation.model import Model
from llm.simulation.parts import Parts, Tensors, save
from llm.simulation.quantized import Quantized, prefix_tensors
from llm.spec.scheme import EMBEDDING
from llm.stages.quantize_head import by_rows, round_head
from llm.stages.sweep import Check, Work, sweep
from llm.stages.write import write

_CODE = kit_code(__name__)
_MEASURED = 128  # tokens of each sequence, which suffice to measure the channels' sizes


def quantize(model: Model, check: Check | None = None) -> Quantized:
    settings = model.settings
    warn_if_short(model.calibration.sequences)
    sequences = model.calibration.sequences + write(model)  # which adds nothing at normal effort
    inputs = {
        "checkpoint": model.checkpoint.fingerprint(),
        "code": [_CODE, model.code_key],
        "methods": asdict(settings.methods),
        "widths": [settings.weights, settings.inputs],
        "head": settings.generates,
        "text": [model.prefix_id, sequences],
    }
    lengths = [len(sequence) for sequence in sequences]
    ids = torch.tensor([model.prefix_id, *(i for sequence in sequences for i in sequence)])
    work = Parts[Work](
        functools.partial(_embedding, model, ids),
        [functools.partial(_block, model, i, lengths) for i in range(model.config.layers)],
        functools.partial(round_head if settings.generates else _without_head, model),
    )
    return Quantized(
        model, sweep(CacheDir.of("weights", model.name, inputs), "quantize", work, check)
    )


def _embedding(model: Model, ids: Tensor, _: Tensors, path: Path) -> Tensors:
    def round_rows(rows: slice) -> Tensors:
        return round_matrix(model.prepared.embedding_rows(rows), model.settings.format(EMBEDDING))

    save(by_rows(model, round_rows), path)
    x = model.prepared.embed(ids)
    return {"prefix": x[:1].clone(), "x": x[1:]}


def _without_head(model: Model, state: Tensors, path: Path) -> Tensors:
    hidden = torch.rms_norm(state["prefix"], [model.config.hidden], eps=model.config.norm_eps)
    save({"prefix.hidden": hidden}, path)
    return {}


def _block(model: Model, layer: int, lengths: list[int], state: Tensors, path: Path) -> Tensors:
    settings, graph = model.settings, model.graphs.base(layer)
    weights = model.prepared.block_weights(layer)
    sequences = state["x"].split(lengths)

    channels = Channels()
    run = functools.partial(run_block, model.graphs.unrotated(layer), weights)
    _, cache = run(state["prefix"])
    product = gemm.Rough()
    for x in sequences[: len(model.calibration.sequences)]:
        run(x[:_MEASURED], cache, channels, product)
    model.apply_scaling(layer, weights, channels)

    hessians = Hessians()
    prefix, cache = run_block(graph, weights, state["prefix"])
    visit, product = hessians if settings.methods.gptq else None, gemm.Rough()
    for x in sequences:
        x[:] = run_block(graph, weights, x, cache, visit, product)[0]
    del product
    stored = round_block(graph, weights, settings.formats(layer), hessians)
    stored |= prefixed("channels", channels) | prefix_tensors(graph.kind, cache)
    save(stored, path)
    return state | {"prefix": prefix}
