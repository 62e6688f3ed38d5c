"""Takes each adapter through the transforms that the base model's weights have had.

Those are all linear in a layer's weight. So an adapter's product B @ A goes through the very same
code in the weight's place, and is then split into factors again.
"""

import functools
from dataclasses import replace
from pathlib import Path

import torch

from llm.base.cache import CacheDir
from llm.base.sources import kit_code
from llm.checkpoint.formats.lora import LoraCheckpoint
from llm.model.walk import run_block
from llm.planning.adapters import block_ranks
from llm.quant.factors import factorize
from llm.simulation.adapter import Adapter
from llm.simulation.model import Model
from llm.simulation.parts import Parts, Tensors, load, save
from llm.simulation.quantized import Quantized, prefix_tensors
from llm.stages.quantize_head import by_rows, head_inputs
from llm.stages.sweep import Work, sweep

_CODE = kit_code(__name__)


def add_adapters(quantized: Quantized) -> Quantized:
    """With those that its model names."""
    added = {name: _transform(quantized, own) for name, own in quantized.model.adapters.items()}
    return replace(quantized, adapters={**quantized.adapters, **added})


def _transform(quantized: Quantized, lora: LoraCheckpoint) -> Adapter:
    model = quantized.model
    inputs = {
        "weights": [entry.digest for entry in quantized.entries],
        "code": [_CODE, model.code_key],
        "adapter": [lora.fingerprint(), model.settings.adapter_ranks],
    }
    adapted = set(block_ranks(lora))
    work = Parts[Work](
        functools.partial(_embedding, model),
        [
            functools.partial(_block, quantized, lora, adapted, layer)
            for layer in range(model.config.layers)
        ],
        functools.partial(_head, model),
    )
    entries = sweep(CacheDir.of("adapter", model.name, inputs), "adapters", work)
    blocks, logits = [*map(load, entries.blocks)], load(entries.head)["logits"]
    return Adapter(lora.source, lora.fingerprint(), blocks, logits)


def _embedding(model: Model, _: Tensors, path: Path) -> Tensors:
    save({}, path)
    return {"prefix": model.prepared.embed(torch.tensor([model.prefix_id]))}


def _block(
    quantized: Quantized,
    lora: LoraCheckpoint,
    adapted: set[str],
    layer: int,
    state: Tensors,
    path: Path,
) -> Tensors:
    model = quantized.model
    updates = model.prepared.transformed(layer, lora.layer_updates(layer))
    weights = model.prepared.block_weights(layer)
    model.apply_scaling(layer, weights, quantized.channels(layer), updates)
    own: Tensors = {}
    for name, rank in model.settings.ranks(layer).items():
        if f"layers.{layer}.{name}" in adapted:
            own |= factorize(name, updates[f"{name}.weight"], rank)
    graph = model.graphs.block(layer)
    prefix, cache = run_block(graph, weights | own, state["prefix"])
    save(own | prefix_tensors(graph.kind, cache), path)
    return {"prefix": prefix}


def _head(model: Model, state: Tensors, path: Path) -> Tensors:
    normed = head_inputs(model, state)["prefix"][0]
    save(by_rows(model, lambda rows: {"logits": model.prepared.head_rows(rows) @ normed}), path)
    return {}
