"""Decodes many sequences in step with the checkpoint's own weights, one block at a time.

Every step reads all weights again, so it is cheap only when many sequences share it. A block is
traced for one sequence, and `torch.vmap` runs that trace for all of them.
"""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from llm.checkpoint import Checkpoint
from llm.model import gemm
from llm.model.block import load_block
from llm.model.graph import BlockGraph
from llm.model.walk import Cache, Walk, Weights, block_inputs, run_layers
from llm.simulation.model import Model
from llm.simulation.parts import Tensors, save
from llm.spec.layers import layer_kinds


@torch.library.custom_op("qnn_llm::shared_product", mutates_args=())
def _product(x: Tensor, weight: Tensor) -> Tensor:
    """`gemm.exact` as an op, so that `vmap` makes one product of all sequences' rows."""
    return gemm.exact(x, weight)


@_product.register_vmap
def _(_: Any, dims: tuple[int, None], x: Tensor, weight: Tensor) -> tuple[Tensor, int]:
    return gemm.exact(x.movedim(dims[0], 0), weight), 0


class Copy:
    """A checkpoint's weights on disk, in bfloat16 as nearly all are published. The checkpoint's own
    reader checks and converts what it reads, which would take as long as a step's products."""

    def __init__(self, checkpoint: Checkpoint, folder: Path) -> None:
        self._folder, config = folder, checkpoint.config
        for layer in range(config.layers):
            self._put(f"block{layer}", checkpoint.layer(layer))
        for rows in config.vocabulary_parts():
            tables = {"embedding": checkpoint.embedding(rows), "head": checkpoint.head(rows)}
            self._put(f"rows{rows.start}", tables)

    def _put(self, name: str, tensors: Tensors) -> None:
        save({key: tensor.bfloat16() for key, tensor in tensors.items()}, self._folder / name)

    def block(self, layer: int) -> Tensors:
        return {name: w.float() for name, w in load_file(self._folder / f"block{layer}").items()}

    def table(self, name: str, rows: slice) -> Tensor:
        return load_file(self._folder / f"rows{rows.start}")[name]


class Batch:
    def __init__(self, model: Model, weights: Copy, sequences: int, slots: int) -> None:
        self._model, self._weights, self._past = model, weights, 0
        # Joining these to a new token's keys and values widens them to float32.
        self._caches = [
            tuple(torch.empty(sequences, *s.shape(slots), dtype=torch.bfloat16) for s in kind.state)
            for kind in layer_kinds(model.config)
        ]

    def step(self, ids: Tensor) -> Iterator[Tensor]:
        """Takes a token of each sequence. Gives the logits, a part of the vocabulary at a time."""
        config, table = self._model.config, self._weights.table
        x = torch.empty(len(ids), 1, 1, 1, config.hidden)
        for rows in config.vocabulary_parts():
            here = (ids >= rows.start) & (ids < rows.stop)
            x[here, 0, 0, 0] = table("embedding", rows)[ids[here] - rows.start].float()
        (x,) = run_layers(map(self._layer, range(config.layers)), [x], [self._caches])
        self._past += 1
        gain = self._model.checkpoint.final_norm()
        x = torch.rms_norm(x.flatten(1), gain.shape, gain, config.norm_eps)
        return (gemm.exact(x, table("head", rows).float()) for rows in config.vocabulary_parts())

    def _layer(self, layer: int) -> Callable[[Tensor, Cache], tuple[Tensor, Cache]]:
        graph = self._model.graphs.plain(layer, "stacked")
        weights = load_block(self._weights.block(layer), graph.kind)
        axes = [1 + state.axis for state in graph.kind.state]

        def run(x: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
            past = (own.narrow(axis, 0, self._past) for own, axis in zip(cache, axes, strict=True))
            y, *new = torch.vmap(functools.partial(_run_one, graph, weights))(x, *past)
            for own, axis, slot in zip(cache, axes, new, strict=True):
                own.narrow(axis, self._past, 1).copy_(slot)
            return y, cache

        return run


def _run_one(graph: BlockGraph, weights: Weights, x: Tensor, *cache: Tensor) -> list[Tensor]:
    inputs = block_inputs(graph.kind, x[0, 0], cache).values()
    return Walk(graph, weights, inputs, product=_product).run()
