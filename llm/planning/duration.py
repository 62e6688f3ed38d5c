"""Foretells how long an export takes, from a trial of a fraction of a second on this computer.

Nearly all the time goes into matrix products, into passes over tensors, and into the compiler. The
trial gives this computer's speed at each, and the config says how much there is of each.
"""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from llm.model import gemm
from llm.planning.effort import Writing, plan_effort
from llm.spec.config import ModelConfig
from llm.spec.layers import layer_kinds
from llm.spec.settings import Settings, matrix_shapes

# docs/benchmarks.md sets the estimates that these give beside the exports' times.
_PASSES_A_CHANNEL = 20  # for a token in a block, over each channel of its stream and its MLP
_PASSES_A_SCORE = 6  # of attention
_PASSES_A_WEIGHT = 300  # to read, transform, round, store and restore it, in all stages
_PASSES_TO_ANNEAL = 1000  # a weight, beside about three products with its Hessian
_PASSES_TO_READ = 1  # a weight again, for each step in which the model writes
_PASSES_TO_ATTEND = 4  # over each cached key and value, in such a step
_COMPILING_A_WEIGHT = 1.0  # in turns of the trial's loop, for each graph
_COMPILING_A_HEAD = 2e6  # of attention, in each layer of each graph
_TRAINING_A_TOKEN = 4e7  # products, for the drafter
_TRIAL = 20_000  # rows of trees in its trial


@dataclass(frozen=True)
class Speeds:
    """In seconds."""

    exact: float  # for a multiplication and an addition in a product
    rough: float
    element: float  # for one in a pass over a tensor
    turn: float  # of a loop in Python, which like the compiler has one thread and no vectors


@functools.cache
def trial() -> Speeds:
    def best(work: Callable[[], object], count: float) -> float:
        times = []
        for _ in range(4):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return min(times) / count

    x, weight, rough = torch.ones(384, 1024), torch.ones(2048, 1024), gemm.Rough()
    return Speeds(
        best(lambda: gemm.exact(x, weight), len(x) * weight.numel()),
        best(lambda: rough(x, weight), len(x) * weight.numel()),
        best(lambda: (weight * weight).sum(1), 2 * weight.numel()),
        best(lambda: sum(i * i for i in range(100_000)), 100_000),
    )


def seconds(
    config: ModelConfig, settings: Settings, workers: int, speeds: Speeds, adapters: int = 0
) -> float:
    """With nothing cached, and without the download. `workers` compilers run at once."""
    kinds = layer_kinds(config)
    matrices = [(linear.outputs, linear.inputs) for kind in kinds for linear in kind.linears]
    blocks, head = sum(map(math.prod, matrices)), config.vocab * config.hidden
    head *= settings.generates
    # Layers that read through one norm share their Hessian.
    shared = ({own.reads_through or own.name: own.inputs for own in kind.linears} for kind in kinds)
    inputs = [width for widths in shared for width in widths.values()]

    def run(tokens: float, length: float, product: float) -> float:
        """Through all blocks, in sequences of that length."""
        scores = config.heads * length * 0.75
        passes = _PASSES_A_CHANNEL * (config.hidden + config.mlp) + _PASSES_A_SCORE * scores
        attention = 2 * scores * config.head_dim * speeds.exact
        return tokens * (blocks * product + config.layers * (attention + passes * speeds.element))

    def write(text: Writing) -> float:
        cached = text.tokens * text.length / 2 * sum(kind.slot_size for kind in kinds)
        read = text.batches * text.length * (blocks + head)
        passes = _PASSES_TO_READ * read + _PASSES_TO_ATTEND * cached
        products = run(text.tokens, text.length, speeds.rough) + text.tokens * head * speeds.rough
        return products + passes * speeds.element

    effort = plan_effort(config, settings)
    tokens = settings.calibration_tokens + effort.tokens
    rounding = _PASSES_A_WEIGHT * (blocks + head) * speeds.element
    if settings.methods.gptq:
        rounding += sum(tokens * n * (n + 256) / 2 for n in inputs) * speeds.rough
        feedback = sum(rows * n * n / 2 for rows, n in matrices)
        products = sum(n**3 for n in inputs) + feedback + head * config.hidden / 2
        rounding += products * speeds.exact
        for name, (rows, n) in matrix_shapes(config).items():
            if name.startswith("layers.") and settings.format(name).bits == 4:
                rounding += rows * n * (3 * n * speeds.exact + _PASSES_TO_ANNEAL * speeds.element)
    sampled = min(tokens, 2048) * bool(settings.open_layers)
    observed = min(settings.calibration_tokens, 8192) + 1024
    graphs = len(settings.steps) + settings.opening
    compiling = _COMPILING_A_WEIGHT * (graphs * blocks + len(settings.head_tokens) * head)
    compiling += _COMPILING_A_HEAD * graphs * config.layers * config.heads
    training = effort.replies.tokens * _TRAINING_A_TOKEN * speeds.exact
    stages = {
        "write": write(effort.calibration),
        "choose": run(3.5 * sampled, 128, speeds.rough) + 2 * sampled * head * speeds.exact,
        "quantize": run(1.3 * tokens, 400, speeds.rough) + rounding,
        "calibrate": run(observed, 400, speeds.rough) + observed * head * speeds.rough,
        "opening": settings.opening * run(2 * 1024, 1, speeds.exact),
        "replies": write(effort.replies),
        "check": run(4000, 170, speeds.exact) + 3000 * head * speeds.exact,
        "compile": compiling * speeds.turn / workers,
        "drafter": settings.drafts
        * (training + run(_TRIAL, 100, speeds.exact) + _TRIAL * head * speeds.exact),
    }
    each_adapter = stages["calibrate"] + stages["opening"] + stages["check"]
    each_adapter += _PASSES_A_WEIGHT * blocks * speeds.element
    return sum(stages.values()) + adapters * each_adapter


def describe(seconds: float) -> str:
    minutes = seconds / 60
    if minutes < 1.5:
        return "a minute or less"
    if minutes < 100:
        return f"about {minutes if minutes < 20 else 5 * round(minutes / 5):.0f} minutes"
    return f"about {minutes / 60:.1f} hours"
