"""Lowers the model to QNN ops: the segments of each step, and the heads."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llm.artifact import fallbacks
from llm.artifact.settings import Settings
from llm.errors import UserError
from llm.model.attention import Arrangement
from llm.model.graph import Graph
from llm.model.query import QUERY_PROJ
from llm.model.walk import block_inputs, empty_cache, examples
from llm.pipeline.model import Model
from llm.pipeline.simulation import Simulation
from llm.planning.job import Job
from llm.planning.plan import SHARING_LIMIT
from llm.qnn.head import fold_logits
from llm.qnn.ir import CpuOp, Op, Segment, Value
from llm.qnn.lower import Layer, cut, lower
from llm.qnn.packages import OpPackage, packages_for
from llm.qnn.rules import TILE_ROWS
from llm.qnn.socs import Soc
from llm.quant.encoding import SIGNED_UNIT
from llm.quant.ranges import mask_encoding
from llm.quant.scheme import HEAD

_FEW = 31  # tokens: too few to fill a tile of 8 rows and 4 columns


@dataclass(frozen=True)
class LoweredStep:
    tokens: int
    context: int
    slots: int  # 0 in the opening step
    embedded: Value  # what the embedding op writes, and the first segment reads
    shards: list[list[Segment]]  # ops that run on the CPU cut a shard into several
    output: str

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
    sizes, shards, soc = job.settings.step_tokens, job.plan.shards, job.target.soc
    steps = [lower_step(simulation, shards, t, c, soc) for c in job.settings.context for t in sizes]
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
    groups.append(heads)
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


def cache_names(layer: int) -> list[tuple[str, str]]:
    """The buffers of a layer's keys and values, and of their updates."""
    return [(f"{kind}{layer}", f"{kind}{layer}_new") for kind in "kv"]


def arrangement(settings: Settings, tokens: int) -> Arrangement:
    if tokens <= _FEW:
        return "stacked"
    return "by_group" if tokens == settings.verify else "by_head"


def step_inputs(model: Model, tokens: int, context: int) -> list[Tensor]:
    """A block's inputs in the shapes of a step."""
    config, slots = model.config, model.settings.slots(tokens, context)
    inputs = block_inputs(config, torch.zeros(tokens, config.hidden), empty_cache(config, slots))
    rows = TILE_ROWS if tokens > _FEW and tokens % TILE_ROWS == 0 else 1
    inputs[:4] = [x.reshape(1, rows, tokens // rows, -1) for x in inputs[:4]]
    return inputs


def lower_step(
    simulation: Simulation, shards: Sequence[range], tokens: int, context: int, soc: Soc
) -> LoweredStep:
    model = simulation.quantized.model
    inputs = step_inputs(model, tokens, context)
    arranged = arrangement(model.settings, tokens) if soc.stacks_heads else "by_head"
    mask = Value("mask", tuple(inputs[3].shape), simulation.mask_encoding())

    def block(i: int) -> _Block:
        names, shapes = (name for name, _ in cache_names(i)), (tuple(x.shape) for x in inputs[4:])
        caches = map(Value, names, shapes, simulation.cache_encodings(i))
        layer = _layer(simulation, i, soc)
        return _Block(model.graphs.block(i, arranged), layer, [mask, *caches])

    parts = _lower_shards(shards, block, inputs, f"{tokens}_{context}")
    return LoweredStep(tokens, context, model.settings.slots(tokens, context), *parts)


def lower_opening(simulation: Simulation, shards: Sequence[range], soc: Soc) -> LoweredStep:
    """The standard block reads no mask and no cache here. One that does finds constants: a cache
    of one slot, which the mask hides."""
    model = simulation.quantized.model
    config = model.config
    inputs = block_inputs(config, torch.zeros(1, config.hidden), empty_cache(config, 1))
    inputs[3][..., 0] = -torch.inf

    def block(i: int) -> _Block:
        graph, own = model.graphs.block(i, "alone"), simulation.opening[i]
        encodings = mask_encoding([(graph, own.encodings)]), *simulation.cache_encodings(i)
        constants = [
            Value(f"layers.{i}.{node.name}", tuple(x.shape), e, e.to_bytes(x))
            for node, x, e in zip(graph.inputs[3:], inputs[3:], encodings, strict=True)
        ]
        layer = replace(_layer(simulation, i, soc), encodings=own.encodings, biases=own.biases)
        return _Block(graph, layer, constants)

    parts = _lower_shards(shards, block, inputs, "opening")
    return LoweredStep(1, max(model.settings.context), 0, *parts)


class _Block(NamedTuple):
    graph: Graph
    layer: Layer
    mask_and_cache: list[Value]


def _layer(simulation: Simulation, index: int, soc: Soc) -> Layer:
    settings, entry = (
        simulation.quantized.model.settings,
        simulation.quantized.entries.blocks[index],
    )
    bits = {name: format.bits for name, format in settings.formats(index).items()}
    own, rounds = simulation.encodings.blocks[index], settings.methods.round_sums
    return Layer(f"layers.{index}", entry.path, entry.digest, bits, own, rounds, soc.half_scales)


def _lower_shards(
    shards: Sequence[range], block: Callable[[int], _Block], inputs: list[Tensor], suffix: str
) -> tuple[Value, list[list[Segment]], str]:
    """A step's input, the segments of each of its shards, and the name of its output."""
    shapes = functools.cache(lambda graph: examples(graph, inputs))
    first = block(shards[0].start).layer.encodings["x"]
    embedded = x = Value("hidden0", tuple(inputs[0].shape), first)
    rope = [Value(f"rows:{name}", tuple(inputs[1].shape), SIGNED_UNIT) for name in ("cos", "sin")]
    segments: list[list[Segment]] = []
    for index, shard in enumerate(shards):
        ops: list[Op | CpuOp] = []
        results: dict[Value, str] = {}
        for i in shard:
            graph, layer, rest = block(i)
            added, (x, *new) = lower(graph, shapes(graph), layer, [x, *rope, *rest])
            ops += added
            results |= zip(new, (update for _, update in cache_names(i)), strict=True)
        results[x] = f"hidden{index + 1}"
        segments.append(cut(f"shard{index}_{suffix}", ops, results))
        x = Value(results[x], x.shape, x.encoding)
    return embedded, segments, x.name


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
