"""The first stage: transforms and rounds the weights. It depends on no SoC and no context length.

Its state holds the calibration text's residual stream in the float model ("ideal") and, for GPTQ,
in the quantized one ("real"), and the prefix's, which is always float.
"""

import functools
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from llm import corpus
from llm.model import gemm
from llm.model.walk import Walk, block_inputs, empty_cache, run_block
from llm.pipeline.cache import Entry, Shelf
from llm.pipeline.model import Model
from llm.pipeline.sweep import Part, Tensors, save, sweep
from llm.quant import prepare
from llm.quant.gptq import Rounder
from llm.quant.rounding import prefixed, round_gptq, round_matrix, round_nearest
from llm.quant.scheme import EMBEDDING, HEAD
from llm.quant.transforms.channels import Channels
from llm.quant.weights import dequantize

_LENGTH = 512  # of a sequence; what a weight sees hardly changes further on


def quantize(model: Model) -> list[Entry]:
    """The entries of the embedding, each block and the head."""
    settings = model.settings
    sequences = model.sequences(_LENGTH, settings.calibration_tokens)
    corpus.warn_if_short(sequences)
    inputs = {
        "checkpoint": model.checkpoint.fingerprint(),
        "block": model.block.describe(),
        "methods": asdict(settings.methods),
        "widths": [settings.weights, settings.inputs],
        "text": [model.prefix_id, sequences],
    }
    lengths = [len(sequence) for sequence in sequences]
    ids = torch.tensor([model.prefix_id, *(i for sequence in sequences for i in sequence)])
    parts: list[Part] = [
        functools.partial(_embedding, model, ids),
        *(functools.partial(_block, model, i, lengths) for i in range(model.config.layers)),
        functools.partial(_head, model),
    ]
    return sweep(Shelf("weights", model.name, inputs), "quantize", parts)


def _by_rows(model: Model, round_rows: Callable[[slice], Tensors]) -> Tensors:
    parts = [round_rows(rows) for rows in model.vocabulary_parts()]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _embedding(model: Model, ids: Tensor, _: Tensors, path: Path) -> Tensors:
    ideal = torch.empty(len(ids), model.config.hidden)

    def round_rows(rows: slice) -> Tensors:
        table = prepare.embedding_rows(model.checkpoint, model.settings.methods, rows)
        here = (ids >= rows.start) & (ids < rows.stop)
        ideal[here] = table[ids[here] - rows.start]
        return round_matrix(table, model.settings.format(EMBEDDING))

    stored = _by_rows(model, round_rows)
    save(stored, path)
    state = {"prefix": ideal[:1].clone(), "ideal": ideal[1:]}
    if model.settings.methods.gptq:
        state["real"] = dequantize(stored["values"][ids[1:]], stored["scales"][ids[1:]])
    return state


def _block(model: Model, layer: int, lengths: list[int], state: Tensors, path: Path) -> Tensors:
    config, methods, graph = model.config, model.settings.methods, model.block
    weights = prepare.block_weights(model.checkpoint, methods, layer)
    run = functools.partial(run_block, graph, config, weights)

    channels = Channels()
    _, cache = run(state["prefix"], empty_cache(config))
    ideal = [run(x, cache, channels, gemm.rough)[0] for x in state["ideal"].split(lengths)]
    model.level(layer, weights, channels)
    prefix, cache = run(state["prefix"], empty_cache(config))
    after = {"prefix": prefix, "ideal": torch.cat(ideal)}
    del ideal

    def walks(stream: Tensor) -> list[Walk]:
        inputs = (block_inputs(config, x, cache) for x in stream.split(lengths))
        return [Walk(graph, weights, x, product=gemm.rough) for x in inputs]

    if methods.gptq:
        real = walks(state["real"])
        stored = round_gptq(walks(state["ideal"]), real, model.settings.formats(layer))
        after["real"] = torch.cat([walk.finish()[0].flatten(0, -2) for walk in real])
    else:
        stored = round_nearest(weights, model.settings.formats(layer))
    save(
        stored | prefixed("channels", channels) | {"prefix.k": cache[0], "prefix.v": cache[1]}, path
    )
    return after


def _head(model: Model, state: Tensors, path: Path) -> Tensors:
    methods = model.settings.methods
    gain = prepare.head_gain(model.checkpoint, methods)
    normed = {
        n: torch.rms_norm(x, gain.shape, gain, model.config.norm_eps) for n, x in state.items()
    }
    rounder = Rounder(normed["real"], normed["ideal"]) if methods.gptq else None
    logits = torch.empty(model.config.vocab)

    def round_rows(rows: slice) -> Tensors:
        weight = prepare.head_rows(model.checkpoint, methods, rows)
        logits[rows] = weight @ normed["prefix"][0]
        return round_matrix(weight, model.settings.format(HEAD), rounder)

    stored = prefixed(HEAD, _by_rows(model, round_rows))
    save(stored | {"norm.weight": gain, "prefix.logits": logits}, path)
    return {}
