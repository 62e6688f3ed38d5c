"""Checks that compiled graphs compute what the simulation does.

The emulator is too slow for a whole model in every export. But all layers run the same ops, and
what HTP gets wrong depends on their shapes and encodings. So the layers with the most extreme
encodings are compiled alone, for each kind of step, and get the inputs that real text gives them.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from llm.base.console import busy
from llm.errors import UserError
from llm.model.adapters import factors
from llm.model.graph import BlockGraph
from llm.model.positions import causal_mask, rope_rows
from llm.model.walk import Visit, Walk, Weights, block_inputs, empty_cache, run_block
from llm.quality.diagnose.trial import Trial, run_trials
from llm.quality.diagnose.verdict import parts_from_simulation
from llm.quality.measure.metrics import decibels
from llm.simulation.layerwise import Simulation
from llm.spec.layers import factor_buffer
from llm.spec.socs import Soc
from llm.stages.lower import LoweredStep, arrangement, lower_opening, lower_step, step_inputs

_PAST = 48  # tokens in the cache


@dataclass(frozen=True)
class _LayerTrial:
    what: str
    trial: Trial
    simulated: dict[str, Tensor]  # the outputs, by buffer
    exact: dict[str, Tensor]  # with the same weights and inputs, and no tensor rounded


def check_lowering(simulation: Simulation, soc: Soc, ids: Sequence[int]) -> float:
    """Returns the least SQNR of the emulator against the simulation, or raises on a fault."""
    model = simulation.quantized.model
    contexts = model.settings.context
    text = [ids[i % len(ids)] for i in range(_PAST + model.settings.prefill)]
    trials: list[tuple[_LayerTrial, _LayerTrial]] = []  # each with the longest of its layer
    with busy("trial"):
        for i, layer in enumerate(extreme_layers(simulation)):
            (x,) = simulation.hidden([[model.prefix_id, *text]], layers=layer)
            context = contexts[-1 - i % len(contexts)]
            steps = model.settings.step_tokens(context)
            own = [_prepare(simulation, layer, x, tokens, context, soc) for tokens in steps]
            trials += [(trial, own[-1]) for trial in own]
        if simulation.opening:
            trials.append((opening := _prepare_opening(simulation, text, soc), opening))
    run_trials(model.name, soc, [own.trial for own, _ in trials])
    return min(_judge(own, longest, name) for own, longest in trials for name in own.simulated)


def extreme_layers(simulation: Simulation) -> list[int]:
    """The layer with the widest scores; the one with the tensor that is most unlike its fellows in
    other layers; and one for each further graph."""
    graphs, blocks = simulation.quantized.model.graphs, simulation.encodings.blocks
    layers = range(len(blocks))

    def scores(layer: int) -> float:
        nodes = graphs.block(layer).of("masked_softmax")
        return max((blocks[layer][node.args[0].name].scale for node in nodes), default=0)

    def oddness(layer: int) -> float:
        usual = {
            name: statistics.median(own[name].scale for own in blocks if name in own)
            for name, encoding in blocks[layer].items()
            if not encoding.is_half
        }
        return max(abs(math.log(blocks[layer][name].scale / usual[name])) for name in usual)

    chosen = [max(layers, key=scores), max(layers, key=oddness)]
    for layer in layers:
        if graphs.block(layer) not in map(graphs.block, chosen):
            chosen.append(layer)
    return list(dict.fromkeys(chosen))


def _prepare(
    simulation: Simulation, layer: int, x: Tensor, tokens: int, context: int, soc: Soc
) -> _LayerTrial:
    quantized, model = simulation.quantized, simulation.quantized.model
    weights, visit = quantized.weights(layer), simulation.simulator(layer)
    graph, slots = model.graphs.block(layer), model.settings.slots(tokens, context)
    cache, past = quantized.prefix_cache(layer), min(_PAST, slots)  # the prefix is one of them
    if past > 1:
        _, cache = run_block(graph, weights, x[: past - 1], cache, visit)
    mask = torch.full((tokens, slots + tokens), -math.inf)
    mask[:, :past], mask[:, slots:] = 0, causal_mask(0, tokens)
    inputs = step_inputs(graph.kind, model.settings, tokens, context)
    cos, sin = rope_rows(model.config, past, tokens)
    given = {"x": x[past - 1 :][:tokens], "cos": cos, "sin": sin, "mask": mask}
    inputs |= {
        name: own.reshape(inputs[name].shape) for name, own in given.items() if name in inputs
    }
    for state, own in zip(graph.kind.state, cache, strict=True):
        room = inputs[state.input]
        (room.narrow(state.axis, 0, past) if state.grows else room).copy_(own)
    if graph.kind.config.recurrence:  # whose results depend on the kind of step
        graph = model.graphs.block(layer, arrangement(model.settings, tokens))

    step = lower_step(simulation, [range(layer, layer + 1)], tokens, context, soc)
    kind = {model.settings.verify: "verify", 1: "decode"}.get(tokens, "prefill")
    what = f"layer {layer} of the {kind} graph, at context {context},"
    return _trial(what, step, layer, (graph, weights, visit), inputs)


def _prepare_opening(simulation: Simulation, ids: Sequence[int], soc: Soc) -> _LayerTrial:
    """Takes the layer in which the residual stream grows the most, which makes the sink."""
    model, blocks = simulation.quantized.model, simulation.opening

    def growth(layer: int) -> float:
        encodings, graph = blocks[layer].encodings, model.graphs.block(layer, "alone")
        return encodings[graph.outputs[0].name].scale / encodings["x"].scale

    layer = max(range(len(blocks)), key=growth)
    tokens = itertools.cycle([i] for i in ids if i != model.prefix_id)
    starts = simulation.start([*itertools.islice(tokens, model.settings.opening_tokens)], layer)
    graph, *_ = block = simulation.opening_block(layer)
    inputs = block_inputs(
        graph.kind, torch.cat([own.hidden for own in starts]), empty_cache(graph.kind)
    )
    step = lower_opening(simulation, [range(layer, layer + 1)], soc)
    what = f"layer {layer} of the opening graph"
    return _trial(what, step, layer, block, inputs)


def _trial(
    what: str,
    step: LoweredStep,
    layer: int,
    block: tuple[BlockGraph, Weights, Visit],
    unrounded: dict[str, Tensor],
) -> _LayerTrial:
    graph, weights, visit = block
    inputs = list(map(visit, graph.inputs, unrounded.values()))
    names = step.embedded.name, *graph.kind.buffers(layer).values()
    updates = [state.update(layer) for state in graph.kind.state]
    segments = [replace(s, method=f"layer{layer}_{s.method}") for s in step.segments]
    simulated, exact = (
        dict(zip((step.output, *updates), Walk(graph, weights, inputs, hook).run(), strict=True))
        for hook in (visit, None)
    )
    buffers = dict(zip(names, inputs, strict=True))
    buffers |= {factor_buffer(layer, name): x for name, x in factors(graph, weights).items()}
    return _LayerTrial(what, Trial(segments, buffers), simulated, exact)


def _judge(own: _LayerTrial, longest: _LayerTrial, name: str) -> float:
    """On one token the simulation may be lucky, so `longest` says what it usually loses."""

    def sqnr(reference: Tensor, output: Tensor) -> float:
        error = output.reshape(reference.shape) - reference
        return decibels(reference.square().sum().item(), error.square().sum().item())

    exact, simulated, emulated = own.exact[name], own.simulated[name], own.trial.buffers[name]
    usual = min(sqnr(exact, simulated), sqnr(longest.exact[name], longest.simulated[name]))
    agreement, loss = sqnr(simulated, emulated), usual - sqnr(exact, emulated)
    if parts_from_simulation(agreement, loss, tokens=1):
        raise UserError(
            f"lowering fault: on the emulator, {own.what} does not compute what the simulation "
            f"does. They agree to {agreement:.1f} dB, and HTP is {loss:.1f} dB further from float",
            "check any op rule of your own and run python -m llm.doctor; else report it. "
            "--no-check writes the file all the same",
        )
    return agreement
