"""Lowers the model to QNN ops: the segments of each step, and the heads."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llm.artifact import fallbacks
from llm.errors import UserError
from llm.model.attention import Arrangement
from llm.model.graph import BlockGraph
from llm.model.positions import chain
from llm.model.query import QUERY_PROJ
from llm.model.walk import block_inputs, empty_cache, examples
from llm.planning.job import Job
from llm.planning.plan import SHARING_LIMIT
from llm.qnn.ir import CpuOp, Op, Segment, Value
from llm.qnn.lowering.emit import Layer, cut, lower
from llm.qnn.lowering.head import fold_logits
from llm.qnn.lowering.rules import TILE_ROWS
from llm.qnn.packages import OpPackage, packages_for
from llm.quant.encoding import Encoding
from llm.quant.ranges import mask_encoding
from llm.simulation.layerwise import Simulation
from llm.spec.layers import LayerKind
from llm.spec.scheme import HEAD
from llm.spec.settings import Settings
from llm.spec.socs import Soc

_FEW = 31  # tokens: too few to fill a tile of 8 rows and 4 columns
_PIECE = 32  # tokens of a chunk that a recurrent layer solves at once


@dataclass(frozen=True)
class LoweredStep:
    tokens: int
    context: int
    slots: int  # 0 in the opening step
    embedded: Value  # what the embedding op writes, and the first segment reads
    shards: list[list[Segment]]  # ops that run on the CPU cut a shard into several
    output: str
    finish: int  # how many of the last segments compute nothing but `output`
    whole_state: bool = False  # recurrent layers return their state, and not each token's change

    @property
    def segments(self) -> list[Segment]:
        return [segment for shard in self.shards for segment in shard]


@dataclass(frozen=True)
class Lowered:
    steps: list[LoweredStep]
    heads: list[Segment]
    groups: list[list[Segment]]  # the graphs of each binary
    packages: list[OpPackage]


def lower_model(simulation: Simulation, job: Job, strict: bool = False) -> Lowered:
    shards, soc, verify = job.plan.shards, job.target.soc, job.settings.verify
    # Builds with a verify step are those made for speed.
    steps = [
        lower_step(simulation, shards, tokens, context, soc, finish_apart=0 < verify < tokens)
        for tokens, context in job.settings.steps
    ]
    if simulation.opening:
        steps.append(lower_opening(simulation, shards, soc))
    heads = [_lower_head(simulation, tokens, soc) for tokens in job.settings.head_tokens]
    # Again, since a rule may decline the encodings that calibration chose.
    count_cpu_ops((step.segments for step in steps), strict)
    groups = []
    for shard in zip(*(step.shards for step in steps), strict=True):
        # A shard is one binary, unless CPU ops cut it into more graphs than can share weights.
        graphs = [[segment for segment in step if not segment.on_cpu] for step in shard]
        count = max(map(len, graphs))
        each = SHARING_LIMIT // len(steps) if job.target.shared_weights else count
        groups += [[g for own in graphs for g in own[i : i + each]] for i in range(0, count, each)]
    groups += [heads] if heads else []
    ops = (op for group in groups for segment in group for op in segment.ops)
    return Lowered(steps, heads, groups, packages_for(ops, job.target.emulator))


def count_cpu_ops(steps: Iterable[Sequence[Segment]], strict: bool) -> dict[str, Any]:
    """What `fallbacks.cpu_ops` will find in a file with these segments. `strict` refuses any."""
    found = fallbacks.tally([[op.type for op in s.ops] for s in step if s.on_cpu] for step in steps)
    if strict and found["ops"]:
        raise UserError(
            f"--strict refuses ops that no rule puts on HTP: {fallbacks.describe(found)}",
            "give them rules (see docs/custom-ops.md), or leave out --strict",
        )
    return found


def arrangement(settings: Settings, tokens: int) -> Arrangement:
    if tokens <= _FEW:
        return "stacked"
    return "by_group" if tokens == settings.verify else "by_head"


def step_inputs(
    kind: LayerKind, settings: Settings, tokens: int, context: int
) -> dict[str, Tensor]:
    """A block's inputs in the shapes of a step."""
    cache = empty_cache(kind, settings.slots(tokens, context))
    inputs = block_inputs(kind, torch.zeros(tokens, kind.config.hidden), cache)
    rows = TILE_ROWS if tokens > _FEW and tokens % TILE_ROWS == 0 else 1
    by_token = ["x"] if kind.config.recurrence else ["x", *kind.positions]
    if kind.config.recurrence and arrangement(settings, tokens) == "by_head":
        inputs["ancestors"] = chain(tokens, 1 if tokens % _PIECE else tokens // _PIECE)
    return inputs | {name: inputs[name].reshape(1, rows, tokens // rows, -1) for name in by_token}


def lower_step(
    simulation: Simulation,
    shards: Sequence[range],
    tokens: int,
    context: int,
    soc: Soc,
    finish_apart: bool = False,
) -> LoweredStep:
    """Most chunks of a prompt need only the last layer's keys and values. With `finish_apart`
    the last shard ends with those, and the whole layer follows as a graph that can be skipped."""
    model, settings = simulation.quantized.model, simulation.quantized.model.settings
    wanted = arrangement(settings, tokens)
    mask = simulation.mask_encoding()
    inputs_of = functools.cache(lambda kind: step_inputs(kind, settings, tokens, context))

    def block(i: int) -> _Block:
        arranged = wanted if soc.stacks_heads or i in model.config.recurrent_layers else "by_head"
        graph, layer = model.graphs.block(i, arranged), _layer(simulation, i, soc)
        inputs = inputs_of(graph.kind)
        return _Block(graph, layer, inputs, _buffers(graph.kind, i, inputs, layer.encodings, mask))

    parts = _lower_shards(shards, block, f"{tokens}_{context}", finish_apart)
    whole_state = bool(model.config.recurrent_layers) and wanted == "by_head"
    return LoweredStep(tokens, context, settings.slots(tokens, context), *parts, whole_state)


def lower_opening(simulation: Simulation, shards: Sequence[range], soc: Soc) -> LoweredStep:
    """The standard block reads no mask and no cache here. One that does finds constants: a cache
    of one slot, which the mask hides. A recurrent layer reads its empty state from the runner."""
    model = simulation.quantized.model
    x = torch.zeros(model.settings.opening_tokens, model.config.hidden)

    def block(i: int) -> _Block:
        graph, own = model.graphs.block(i, "alone"), simulation.opening[i]
        kind, mask = graph.kind, mask_encoding([(graph, own.encodings)])
        inputs = block_inputs(kind, x, empty_cache(kind, 1))
        values, constants = _buffers(kind, i, inputs, own.encodings, mask), []
        if "mask" in inputs:
            inputs["mask"][..., 0] = -torch.inf
            constants = ["mask", *(state.input for state in kind.state)]
        for name in constants:
            encoding = own.encodings.get(name, mask)
            data = encoding.to_bytes(inputs[name])
            values[name] = replace(values[name], name=f"layers.{i}.{name}", data=data)
        layer = replace(_layer(simulation, i, soc), encodings=own.encodings, biases=own.biases)
        return _Block(graph, layer, inputs, values)

    parts = _lower_shards(shards, block, "opening")
    return LoweredStep(len(x), max(model.settings.context), 0, *parts)


class _Block(NamedTuple):
    graph: BlockGraph
    layer: Layer
    examples: dict[str, Tensor]  # of all its inputs
    values: dict[str, Value]  # of all but x


def _buffers(
    kind: LayerKind,
    layer: int,
    inputs: Mapping[str, Tensor],
    encodings: Mapping[str, Encoding],
    mask: Encoding,
) -> dict[str, Value]:
    """What the runner fills for a block. The mask alone has one encoding for all layers."""
    return {
        name: Value(buffer, tuple(inputs[name].shape), mask if name == "mask" else encodings[name])
        for name, buffer in kind.buffers(layer).items()
    }


def _layer(simulation: Simulation, index: int, soc: Soc) -> Layer:
    settings, entry = (
        simulation.quantized.model.settings,
        simulation.quantized.entries.blocks[index],
    )
    bits = {name: format.bits for name, format in settings.formats(index).items()}
    own, rounds = simulation.encodings.blocks[index], settings.methods.round_sums
    return Layer(f"layers.{index}", entry.path, entry.digest, bits, own, rounds, soc.half_scales)


def _lower_shards(
    shards: Sequence[range], block: Callable[[int], _Block], suffix: str, finish_apart: bool = False
) -> tuple[Value, list[list[Segment]], str, int]:
    """The fields of a `LoweredStep`, from its input on."""
    shapes: dict[BlockGraph, Any] = {}

    def layer_ops(index: int, x: Value) -> tuple[list[Op | CpuOp], Value, dict[Value, str]]:
        """With its output, and its new keys and values by the names of their buffers."""
        graph, layer, inputs, values = block(index)
        if graph not in shapes:
            shapes[graph] = examples(graph, inputs.values())
        ops, (y, *new) = lower(graph, shapes[graph], layer, [x, *values.values()])
        return ops, y, dict(zip(new, (s.update(index) for s in graph.kind.state), strict=True))

    first = block(shards[0].start)
    embedded = x = Value("hidden0", tuple(first.examples["x"].shape), first.layer.encodings["x"])
    segments: list[list[Segment]] = []
    finish: list[Segment] = []
    for index, shard in enumerate(shards):
        method, output = f"shard{index}_{suffix}", f"hidden{index + 1}"
        ops: list[Op | CpuOp] = []
        results: dict[Value, str] = {}
        for i in shard:
            last_input = x
            added, x, updates = layer_ops(i, x)
            ops += added
            results |= updates
        if finish_apart and shard is shards[-1]:
            if len(shard) > 1:
                results[last_input] = "last_input"
                last_input = replace(last_input, name="last_input")
            added, x, _ = layer_ops(shard[-1], last_input)
            finish = cut(f"{method}_finish", added, {x: output})
        else:
            results[x] = output
        segments.append(cut(method, ops, results) + finish)
        x = Value(output, x.shape, x.encoding)
    return embedded, segments, x.name, len(finish)


def _lower_head(simulation: Simulation, tokens: int, soc: Soc) -> Segment:
    model, entry = simulation.quantized.model, simulation.quantized.entries.head
    graph, encodings = model.graphs.head, simulation.encodings.head
    x = torch.zeros(1, 1, tokens, model.config.hidden)
    bits = {HEAD: model.settings.format(HEAD).bits}
    layer = Layer("head", entry.path, entry.digest, bits, encodings, half_scales=soc.half_scales)
    hidden = Value("hidden", tuple(x.shape), encodings["x"])
    ops, (logits,) = lower(graph, examples(graph, [x]), layer, [hidden])
    if tokens <= _FEW:
        ops, logits = fold_logits(ops)
    results = {logits: "logits"}
    if head := simulation.rescored:
        layer = replace(layer, name="query", bits={QUERY_PROJ: 8})
        added, (query,) = lower(head.graph, examples(head.graph, [x]), layer, [hidden])
        ops, results = ops + added, results | {query: "query"}
    (segment,) = cut(f"head_{tokens}", ops, results)
    return segment
