"""Measures the output-side Hessians of `quant/yaqa.py`, in one backward pass, a block at a time.

The gradient is that of the log-likelihood of tokens drawn from the float model. Each block's input
waits on disk for the way back. The stage's state is the gradient of the residual stream.
"""

import functools
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from llm.base import console
from llm.base.cache import Entry, Shelf, scratch
from llm.base.sources import kit_code
from llm.model import gemm
from llm.model.graph import Node
from llm.model.walk import empty_cache, run_block
from llm.pipeline.model import Model
from llm.pipeline.sweep import Parts, Tensors, Work, save, sweep
from llm.quant import yaqa
from llm.tuning.sensitivity import head_gradient

_CODE = kit_code(__name__)
_TOGETHER = 32  # sequences whose logits, or whose layers' gradients, are held at once
Inputs = Callable[[int], Tensors]  # of a block, or of the head after the last


def output_hessians(model: Model, sequences: list[list[int]]) -> list[Entry]:
    """For each block, or for none. The `sequences` are equally long."""
    if not sequences or not _has_gradients(model):
        return []
    inputs = {
        "checkpoint": model.checkpoint.fingerprint(),
        "code": [_CODE, model.code_key],
        "methods": asdict(model.settings.methods),
        "text": [model.prefix_id, sequences],
    }
    layers = range(model.config.layers)
    with scratch() as folder:
        forward = functools.cache(functools.partial(_forward, model, sequences, folder))

        def inputs_of(layer: int) -> Tensors:
            forward()  # only if a part is missing from the cache
            return load_file(folder / str(layer))

        work = Parts[Work].split(
            [
                functools.partial(_head, model, inputs_of),
                *(functools.partial(_block, model, inputs_of, layer) for layer in layers[::-1]),
            ]
        )
        _, *blocks = sweep(Shelf.of("gradients", model.name, inputs), "gradients", work)
    return blocks[::-1]


def _has_gradients(model: Model) -> bool:
    """A block of the user's own may hold an op that has none."""
    config, graphs = model.config, model.graphs
    for graph, layer in {graphs.unrotated(i): i for i in range(config.layers)}.items():
        x = torch.ones(2, config.hidden, requires_grad=True)
        weights = model.prepared.block_weights(layer)
        try:
            run_block(graph, config, weights, x, empty_cache(config))[0].sum().backward()
        except RuntimeError as error:
            console.warn(
                f"the block '{model.settings.block}' has no gradient, so --effort high only adds "
                f"text: {str(error).splitlines()[0]}"
            )
            return False
    return True


def _forward(model: Model, sequences: list[list[int]], folder: Path) -> None:
    config, prepared = model.config, model.prepared
    x = prepared.embed(torch.tensor([model.prefix_id, *(i for ids in sequences for i in ids)]))
    prefix, x = x[:1], x[1:].unflatten(0, (len(sequences), -1))
    for layer in console.progress(range(config.layers), "forward"):
        graph, weights = model.graphs.unrotated(layer), prepared.block_weights(layer)
        prefix, cache = run_block(graph, config, weights, prefix, empty_cache(config))
        save({"x": x, "k": cache[0], "v": cache[1]}, folder / str(layer))
        product = gemm.Rough()
        x = torch.stack([run_block(graph, config, weights, s, cache, None, product)[0] for s in x])
    save({"x": x}, folder / str(config.layers))


def _head(model: Model, inputs_of: Inputs, _: Tensors, path: Path) -> Tensors:
    x = inputs_of(model.config.layers)["x"]
    save({}, path)
    parts = [
        head_gradient(model.prepared, part.flatten(0, 1), seed)
        for seed, part in enumerate(x.split(_TOGETHER))
    ]
    return {"gradient": torch.cat(parts).reshape(x.shape)}


def _block(model: Model, inputs_of: Inputs, layer: int, state: Tensors, path: Path) -> Tensors:
    config, given = model.config, inputs_of(layer)
    graph, weights = model.graphs.unrotated(layer), model.prepared.block_weights(layer)
    seen: Tensors = {}
    hessians: Tensors = {}

    def keep(node: Node, value: Tensor) -> Tensor:
        if node.name in yaqa.LAYERS and value.requires_grad:
            seen[node.name] = value
        return value

    def backward(x: Tensor, gradient: Tensor) -> list[Tensor]:
        """The gradients at the layers. That at the block's input replaces `gradient`."""
        x = x.clone().requires_grad_()
        y, _ = run_block(graph, config, weights, x, (given["k"], given["v"]), keep)
        gradient[:], *at_layers = torch.autograd.grad(
            y, [x, *seen.values()], gradient.clone(), materialize_grads=True
        )
        return [g.flatten(0, -2) for g in at_layers]

    for batch in zip(given["x"].split(_TOGETHER), state["gradient"].split(_TOGETHER), strict=True):
        found = zip(*map(backward, *batch), strict=True)
        for name, parts in zip(seen, found, strict=True):
            weight = weights[f"{name}.weight"]
            hessian = yaqa.output_hessian(name, weight, torch.cat(parts), config.head_dim)
            hessians[name] = hessian.add_(hessians.get(name, 0))
    save(hessians, path)
    return state
