"""Lowers the model to QNN ops: the segments of each step, and the heads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from llm.artifact import fallbacks
from llm.artifact.settings import Settings
from llm.errors import UserError
from llm.model.attention import Arrangement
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
from llm.quant.scheme import HEAD

_FEW = 31  # tokens: too few to fill a tile of 8 rows and 4 columns


@dataclass(frozen=True)
class LoweredStep:
    tokens: int
    context: int
    slots: int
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
    quantized, model, encodings = (
        simulation.quantized,
        simulation.quantized.model,
        simulation.encodings,
    )
    inputs = step_inputs(model, tokens, context)
    arranged = arrangement(model.settings, tokens) if soc.stacks_heads else "by_head"
    graphs = [model.graphs.block(i, arranged) for i in range(model.config.layers)]
    shapes = {graph: examples(graph, inputs) for graph in set(graphs)}
    x_shape, rope_shape, _, mask_shape, *cache_shapes = (tuple(x.shape) for x in inputs)
    embedded = x = Value("hidden0", x_shape, encodings.blocks[shards[0].start]["x"])
    positions = [
        *(Value(f"rows:{name}", rope_shape, SIGNED_UNIT) for name in ("cos", "sin")),
        Value("mask", mask_shape, simulation.mask_encoding()),
    ]
    segments: list[list[Segment]] = []
    for index, shard in enumerate(shards):
        ops: list[Op | CpuOp] = []
        results: dict[Value, str] = {}
        for i in shard:
            entry, own = quantized.entries.blocks[i], encodings.blocks[i]
            bits = {name: format.bits for name, format in model.settings.formats(i).items()}
            names, updates = zip(*cache_names(i), strict=True)
            caches = map(Value, names, cache_shapes, simulation.cache_encodings(i))
            rounds = model.settings.methods.round_sums
            layer = Layer(
                f"layers.{i}", entry.path, entry.digest, bits, own, rounds, soc.half_scales
            )
            added, (x, *new) = lower(graphs[i], shapes[graphs[i]], layer, [x, *positions, *caches])
            ops += added
            results |= zip(new, updates, strict=True)
        results[x] = f"hidden{index + 1}"
        segments.append(cut(f"shard{index}_{tokens}_{context}", ops, results))
        x = Value(results[x], x.shape, x.encoding)
    return LoweredStep(
        tokens, context, model.settings.slots(tokens, context), embedded, segments, x.name
    )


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
