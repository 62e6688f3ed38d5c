"""What an export will make and need, known from the config alone, before any work starts."""

import functools
import itertools
import math
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
from huggingface_hub.constants import HF_HUB_CACHE

from llm.base import console
from llm.base.cache import listing
from llm.base.console import size
from llm.base.files import cache_folder
from llm.errors import UserError
from llm.planning.effort import plan_effort
from llm.spec.config import ModelConfig
from llm.spec.device_memory import DeviceMemory, estimate
from llm.spec.head_sizes import query_bytes, table_bytes
from llm.spec.layers import layer_kinds
from llm.spec.scheme import EMBEDDING, HEAD
from llm.spec.settings import Settings, matrix_shapes
from llm.spec.socs import Target

_GRAPH_LIMIT = 2 * 2**30  # weights, inputs and outputs of one HTP graph
SHARING_LIMIT = 64  # graphs that can share their weights; the compiler does not enforce it
_HOST_BUDGET = 7.5 * 2**30
_SHARD_BUDGET = 6.25 * 2**30  # fixed, so that a model has the same shards on every computer
_PYTHON = 0.9e9  # with torch, transformers and ExecuTorch
_COMPILER = 0.2e9
# Fitted to the compiler's peaks at widths of 960 and 2,048, with a tenth to spare.
_COMPILER_PER_WEIGHT = 2.0  # bytes, and for each graph of a binary this many more,
_COMPILER_PER_GRAPH = 0.6
_COMPILER_PER_BYTE = 3.0  # and this many for each byte of the graph's stored weights
_COMPILER_PER_SCORE = 4.0  # of attention
_COMPILER_PER_HEAD = 10.0
_COMPILER_PER_RECURRENCE = 30e3  # for each token of a graph, and each head of a recurrent layer


@dataclass(frozen=True)
class Plan:
    shards: list[range]
    workers: int  # compilers that run at once
    block_bits: float  # for each weight of the blocks, scales included
    copies: int  # of the blocks' weights
    file_bytes: float
    cache_bytes: float
    device: DeviceMemory
    host_bytes: float

    def show(self, head: bool = True) -> None:
        copies = f", with {self.copies} copies of the weights" if self.copies > 1 else ""
        console.say(
            f"plan       {len(self.shards)} shard(s), so {len(self.shards) + head} calls to the "
            f"NPU for each step{' with its head' * head}; {self.block_bits:.2f} bits a weight in "
            f"the blocks; estimates:\n"
            f"           file {size(self.file_bytes)}{copies}; device memory "
            f"{size(self.device.qnn)}, and {size(self.device.session)} for each session; host "
            f"memory {size(self.host_bytes)}"
        )
        if self.device.spared:
            console.say(
                f"           the device needs {size(self.device.spared)} more if QNN copies the "
                "inputs and outputs, which only its documents rule out"
            )


def make_plan(config: ModelConfig, settings: Settings, target: Target) -> Plan:
    shards = settings.shards
    shapes = matrix_shapes(config)
    sizes = {name: settings.format(name).size(*shape) for name, shape in shapes.items()}
    layers = [
        sum(n for name, n in sizes.items() if name.startswith(f"layers.{i}."))
        for i in range(config.layers)
    ]
    weights = sum(o * i for name, (o, i) in shapes.items() if name.startswith("layers."))
    kept_bytes = max(settings.context) * settings.kv_bits / 8
    caches = [kind.slot_size * kept_bytes for kind in layer_kinds(config)]
    graphs = len(settings.steps)
    if target.shared_weights and graphs + settings.opening > SHARING_LIMIT:
        kinds = graphs // len(settings.context)
        raise UserError(
            f"{len(settings.context)} context lengths make {graphs + settings.opening} graphs, and "
            f"at most {SHARING_LIMIT} can share their weights",
            f"give --context at most {(SHARING_LIMIT - settings.opening) // kinds} lengths",
        )
    copies, head_copies = (1, 1) if target.shared_weights else (graphs, len(settings.head_tokens))
    if not settings.generates:
        sizes[HEAD], shapes[HEAD] = 0, (0, 0)
    opening = sum(n for name, n in sizes.items() if settings.in_opening(name)) / sum(layers)

    def to_compile(graphs: float) -> list[int]:
        """The compiler's memory for each layer."""
        for_weights = (
            weights / config.layers * (_COMPILER_PER_WEIGHT + graphs * _COMPILER_PER_GRAPH)
        )
        for_scores = config.heads * sum(map(math.prod, settings.steps)) * _COMPILER_PER_SCORE
        costs = [for_weights + for_scores + graphs * n * _COMPILER_PER_BYTE for n in layers]
        if config.recurrence:
            rows = config.recurrence.heads * sum(tokens for tokens, _ in settings.steps)
            for i in config.recurrent_layers:
                costs[i] += rows * _COMPILER_PER_RECURRENCE
        return [*map(int, costs)]

    def compiler_bytes(count: int, graphs: float = graphs) -> float:
        costs = to_compile(graphs)
        return _COMPILER + max(sum(costs[i] for i in shard) for shard in split(count))

    def largest_graph(count: int) -> float:
        return max(sum(layers[i] + caches[i] for i in shard) for shard in split(count))

    split = functools.partial(_split, to_compile(graphs))
    if sizes[HEAD] > _GRAPH_LIMIT or largest_graph(config.layers) > _GRAPH_LIMIT:
        raise UserError(
            f"the head or a single layer is larger than an HTP graph may be ({size(_GRAPH_LIMIT)})",
            "use --scheme 16a4w, or a shorter --context",
        )
    fewest = next(n for n in itertools.count(1) if largest_graph(n) <= _GRAPH_LIMIT)
    if not shards:  # the opening step does not count, since a further shard would slow every chat
        counts = range(fewest, config.layers)
        shards = next((n for n in counts if compiler_bytes(n) <= _SHARD_BUDGET), config.layers)
    elif not fewest <= shards <= config.layers:
        raise UserError(
            f"{shards} shard(s) cannot hold {config.layers} layers in graphs of at most "
            f"{size(_GRAPH_LIMIT)}",
            f"use --shards from {fewest} to {config.layers}, or leave it out",
        )

    on_htp = sum(layers) * (copies if target.shared_weights else copies + opening)
    on_htp += (sizes[HEAD] + query_bytes(config, settings)) * head_copies
    for_head = _COMPILER + math.prod(shapes[HEAD]) * _COMPILER_PER_HEAD
    compiler = max(compiler_bytes(shards, graphs + opening), for_head)
    room = min(_HOST_BUDGET, psutil.virtual_memory().total) - _PYTHON
    workers = max(1, min(len(os.sched_getaffinity(0)), shards, int(room / compiler)))
    effort = plan_effort(config, settings)
    tokens = settings.calibration_tokens + effort.tokens
    # Rounding holds four float32 matrices of the MLP's width at once.
    rounding = 4 * 4 * config.mlp**2 if settings.methods.gptq else 0
    streams = 4 * 4 * tokens * config.hidden + 16 * weights / config.layers
    tables = table_bytes(config, settings)
    file_bytes = on_htp + sizes[EMBEDDING] + tables
    stored = sum(o * i * max(settings.format(n).bits / 8, 1) for n, (o, i) in shapes.items())
    trial = stored * settings.drafts  # the simulation holds all weights
    return Plan(
        shards=split(shards),
        workers=workers,
        block_bits=8 * sum(layers) / weights,
        copies=copies + (settings.opening and not target.shared_weights),
        file_bytes=file_bytes,
        cache_bytes=stored + tables + on_htp + 16 * tokens * config.hidden + effort.disk_bytes,
        device=estimate(config, replace(settings, shards=shards), target),
        host_bytes=_PYTHON
        + max(effort.host_bytes, rounding + streams, workers * compiler, file_bytes + trial),
    )


def check_disk(plan: Plan, model: str, output: Path, download: int) -> None:
    """Work on this model that is already cached counts as done, so that a resumed export runs."""
    done = sum(count for name, _, count in listing() if name == model)
    hub = Path(HF_HUB_CACHE).absolute()
    needs = [
        (output.parent, plan.file_bytes, "-o"),
        (cache_folder(), max(plan.cache_bytes - done, 0), "LLM_CACHE_DIR"),
        (next(p for p in (hub, *hub.parents) if p.exists()), download, "HF_HOME"),
    ]
    for folder, own, setting in needs:
        needed = sum(n for other, n, _ in needs if other.stat().st_dev == folder.stat().st_dev)
        free = shutil.disk_usage(folder).free
        if own and needed > free:
            holds_cache = folder.stat().st_dev == cache_folder().stat().st_dev
            how = " (python -m llm.export --clear-cache)" if holds_cache else " there"
            raise UserError(
                f"the export needs about {size(needed)} on the disk of {folder}, which has "
                f"{size(free)} free",
                f"free some space{how}, or change {setting}",
            )


def _split(costs: list[int], count: int) -> list[range]:
    """Runs of layers that cost about the same. Fragile layers have wider weights, and often follow
    each other."""
    shards, start = [], 0
    for left in range(count, 0, -1):
        stops, rest = range(start + 1, len(costs) - left + 2), sum(costs[start:])
        _, stop = min((abs(left * sum(costs[start:stop]) - rest), stop) for stop in stops)
        shards.append(range(start, stop))
        start = stop
    return shards
