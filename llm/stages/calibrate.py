"""Runs whole sequences through the rounded weights, and chooses the encodings.

One set serves all graphs, and the base model as well as each adapter. The prefix is never run here,
so its huge activations set no range.
"""

import functools
import json
import math
from collections.abc import Iterable
from dataclasses import astuple
from pathlib import Path

import torch
from torch import Tensor

from llm.base.cache import CacheDir
from llm.base.sources import kit_code
from llm.errors import UserError
from llm.model import gemm
from llm.model.query import QUERY_PROJ
from llm.model.walk import block_examples, examples, run_block
from llm.quant.encoding import Encoding
from llm.quant.factors import factor_encodings
from llm.quant.ranges import Encodings, Observer
from llm.simulation.layerwise import Simulation
from llm.simulation.parts import Parts, Tensors, load
from llm.simulation.quantized import Quantized
from llm.simulation.rescoring import RescoredHead
from llm.spec.scheme import HEAD
from llm.stages.sweep import Work, sweep

_CODE = kit_code(__name__)
# One sequence of this length is spread over the longest context, in pieces with gaps between them.
# So keys and scores meet all positions and distances, and a longer context takes no more time.
_LONG, _PIECE = 1024, 128
_TOKENS = 8192  # more tokens hardly change the peaks


def calibrate(quantized: Quantized) -> Simulation:
    model, settings = quantized.model, quantized.model.settings
    share = min(1, _TOKENS / sum(map(len, model.calibration.sequences)))
    share = share if settings.generates else 1  # other tasks read the ends
    sequences = [
        model.calibration.long_sequence(_LONG),
        *(ids[: math.ceil(len(ids) * share)] for ids in model.calibration.sequences),
    ]
    inputs = {
        "weights": [entry.digest for entry in quantized.entries],
        "code": [_CODE, model.code_key],
        "adapters": [settings.adapter_ranks, [a.fingerprint for a in quantized.adapters.values()]],
        "bits": [settings.kv_bits, settings.inputs],
        "text": [sequences, max(_LONG, *settings.context)],
    }
    lengths = [len(sequence) for sequence in sequences]
    ids = torch.tensor([i for sequence in sequences for i in sequence])
    work = Parts[Work](
        functools.partial(_embedding, quantized, ids),
        [functools.partial(_block, quantized, i, lengths) for i in range(model.config.layers)],
        functools.partial(_head, quantized) if settings.generates else _without_head,
    )
    entries = sweep(CacheDir.of("ranges", model.name, inputs), "calibrate", work)
    return Simulation(quantized, from_json(json.loads(e.path.read_text()) for e in entries))


def to_json(encodings: Encodings) -> dict[str, tuple[int, float, int]]:
    return {name: astuple(encoding) for name, encoding in encodings.items()}


def from_json(parts: Iterable[dict[str, tuple[int, float, int]]]) -> Parts[Encodings]:
    return Parts.split([{name: Encoding(*e) for name, e in part.items()} for part in parts])


def _state(x: Tensor, encoding: Encoding) -> Tensors:
    return {"x": x, "encoding": torch.tensor(astuple(encoding), dtype=torch.float64)}


def _given(state: Tensors) -> Encoding:
    bits, scale, zero_point = state["encoding"].tolist()
    return Encoding(int(bits), scale, int(zero_point))


def _embedding(quantized: Quantized, ids: Tensor, _: Tensors, path: Path) -> Tensors:
    scale = load(quantized.entries.embedding)["scales"].max().item()
    peak = scale * quantized.model.settings.format("embed_tokens").limits[1]
    encoding = Encoding.covering(-peak, peak, 16)  # holds every row, seen in calibration or not
    path.write_text(json.dumps(to_json({"output": encoding})))
    return _state(quantized.embed(ids).repeat(len(quantized.variants), 1), encoding)


def _block(
    quantized: Quantized, layer: int, lengths: list[int], state: Tensors, path: Path
) -> Tensors:
    model = quantized.model
    graph, settings = model.graphs.block(layer), model.settings
    shapes = block_examples(graph)
    observer = Observer(graph, shapes, _given(state), settings.input_bits(layer), settings.kv_bits)
    weights, product, variants = quantized.weights(layer), gemm.Rough(), quantized.variants
    gaps, outputs = max(0, max(settings.context) - _LONG), []
    for variant, stream in zip(variants, state["x"].chunk(len(variants)), strict=True):
        run = functools.partial(run_block, graph, weights | variant.factors(layer))
        cache = variant.prefix_cache(layer)
        long, *others = stream.split(lengths)
        parts = [run(x, cache, observer, product)[0] for x in others]
        pieces = long.split(_PIECE)
        for i, piece in enumerate(pieces):
            y, cache = run(piece, cache, observer, product, gaps * i // max(1, len(pieces) - 1))
            parts.insert(i, y)
        outputs += parts
    x = torch.cat(outputs)
    if not x.isfinite().all():
        raise UserError(
            f"layer {layer} gives NaN or infinity on the calibration text",
            "check that the checkpoint works in float",
        )
    factors = factor_encodings(graph, weights, (variant.factors(layer) for variant in variants))
    encodings = observer.encodings(factors)
    path.write_text(json.dumps(to_json(encodings)))
    return _state(x, encodings[graph.outputs[0].name])


def _head(quantized: Quantized, state: Tensors, path: Path) -> Tensors:
    model, x = quantized.model, state["x"]
    graph, settings = model.graphs.head, model.settings
    observer = Observer(
        graph, examples(graph, [x[:1]]), _given(state), settings.inputs, settings.kv_bits
    )
    logits = next(node for node in graph.nodes if node.name == HEAD)
    encodings: Encodings = {}
    lacking = None
    if settings.methods.rescore_head:
        head, gain = RescoredHead(quantized), model.prepared.head_gain()
        encodings = _query(head, state)
        lacking = torch.rms_norm(x, gain.shape, gain, model.config.norm_eps) @ head.mean_row
    for part in quantized.logit_parts(x, observer, gemm.Rough):
        if lacking is not None:  # one encoding holds the estimates and the logits
            observer(logits, part.add_(lacking[:, None]))
    for variant in quantized.variants:
        observer(logits, variant.prefix_logits())
    path.write_text(json.dumps(to_json(encodings | observer.encodings())))
    return {}


def _without_head(state: Tensors, path: Path) -> Tensors:
    path.write_text(json.dumps(to_json({"x": _given(state)})))
    return {}


def _query(head: RescoredHead, state: Tensors) -> Encodings:
    shapes = examples(head.graph, [state["x"][:1]])
    observer = Observer(head.graph, shapes, _given(state), {QUERY_PROJ: 16}, kv_bits=16)
    head.queries(state["x"], observer)
    encodings = observer.encodings()
    query = encodings[head.output]  # which the runner reads as int16
    return encodings | {head.output: Encoding.covering(query.low, query.high, 16, symmetric=True)}
