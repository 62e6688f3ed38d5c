"""Checks that a recurrent state does not drift, which only a long text with real weights shows.

It takes the layer that forgets most slowly. The emulator reads the text in chunks, and the host
rounds the state after every token, as decoding does. Both are compared with the state in float.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import softplus

from llm.base.console import busy
from llm.errors import UserError
from llm.model.adapters import factors
from llm.model.delta_rule import DeltaRule, apply_changes
from llm.model.graph import Node
from llm.model.positions import chain, taps_of
from llm.model.walk import Weights, run_block
from llm.qnn.lowering.emit import cut
from llm.quality.diagnose.trial import Trial, run_trials
from llm.quality.measure.metrics import decibels
from llm.simulation.layerwise import Simulation
from llm.spec.layers import DELTA_RULE, factor_buffer
from llm.spec.socs import Soc
from llm.stages.lower import lower_step, step_inputs

TOKENS = 1024
_CHUNK = 128
_LEAST_DB = 20.0  # in any head


def check_state(simulation: Simulation, soc: Soc, ids: Sequence[int]) -> float:
    """Returns the SQNR of the worst head's state after the text, or raises if that is too low."""
    quantized, model = simulation.quantized, simulation.quantized.model
    layer = min(model.config.recurrent_layers, key=lambda i: _slowest_decay(simulation.stored(i)))
    graph, weights = model.graphs.block(layer), quantized.weights(layer)
    (node,) = graph.of("delta_rule")
    given: dict[Node, list[Tensor]] = {source: [] for source in node.sources()[:3]}
    simulate = simulation.simulator(layer)

    def visit(own: Node, value: Tensor) -> Tensor:
        given.get(own, []).append(value := simulate(own, value))
        return value

    with busy("state"):
        text = [model.prefix_id, *itertools.islice(itertools.cycle(ids), TOKENS)]
        (x,) = simulation.hidden([text], layers=layer)
        window, start = quantized.prefix_cache(layer)
        run_block(graph, weights, x, (window, start), visit)
        mixed, a, b = (torch.cat(parts, dim=2) for parts in given.values())
        rows = torch.cat([window, mixed], dim=2)
        assert isinstance(node.module, DeltaRule)
        rule, own = node.module, node.module.own(node.name, weights)
        _, ideal = rule.compute(
            own, mixed, a, b, chain(TOKENS, TOKENS // _CHUNK), None, window, start
        )
        states = {"decoding": _token_by_token(rule, own, rows, a, b, start)}
    states["the emulator"] = _on_the_emulator(simulation, soc, layer, x, rows, start)
    found = {how: _worst_head(ideal, state) for how, state in states.items()}
    how = min(found, key=found.__getitem__)
    if not found[how] >= _LEAST_DB:
        raise UserError(
            f"the state of layer {layer} drifts with {how}: after {TOKENS:,} tokens, its worst "
            f"head has {found[how]:.1f} dB, and a sound one has {_LEAST_DB:g} or more",
            "report it, with the model's name. --no-check writes the file all the same",
        )
    return found[how]


def _slowest_decay(weights: Weights) -> float:
    rates, biases = (weights[f"{DELTA_RULE}.decay.{name}"] for name in ("weight", "bias"))
    return (-rates * softplus(biases)).min().item()


def _token_by_token(
    rule: DeltaRule, weights: Weights, rows: Tensor, a: Tensor, b: Tensor, state: Tensor
) -> Tensor:
    """`rows` has the convolution's inputs: the window, and then a row for each token."""
    earlier = rule.sizes.taps - 1
    lineage = chain(1), taps_of(chain(1), earlier)
    for t in range(a.shape[2]):
        window, mixed = rows[:, :, t : t + earlier + 1].split([earlier, 1], dim=2)
        gates = a[:, :, t : t + 1], b[:, :, t : t + 1]
        _, change = rule.compute(weights, mixed, *gates, *lineage, window, state)
        state = apply_changes(rule.sizes, state[0].float(), change[0, 0].half())[None].half()
    return state.float()


def _on_the_emulator(
    simulation: Simulation, soc: Soc, layer: int, x: Tensor, rows: Tensor, start: Tensor
) -> Tensor:
    """One graph, cut down to what gives the state, runs on each chunk with buffers of its own."""
    model = simulation.quantized.model
    kind, context = model.graphs.block(layer).kind, 2 * _CHUNK
    step = lower_step(simulation, [range(layer, layer + 1)], _CHUNK, context, soc)
    (whole,), (window, state) = step.segments, kind.state
    (segment,) = cut("state", whole.ops, {whole.outputs[state.update(layer)]: "next"})
    ancestors = step_inputs(kind, model.settings, _CHUNK, context)["ancestors"]
    buffers, segments = {f"{state.buffer(layer)}@0": start}, []
    adapter = factors(model.graphs.block(layer), simulation.quantized.factors(layer))
    for first in range(0, TOKENS, _CHUNK):
        own = {
            **{factor_buffer(layer, name): value for name, value in adapter.items()},
            step.embedded.name: x[first : first + _CHUNK],
            "ancestors": ancestors,
            window.buffer(layer): rows[:, :, first : first + window.shape(0)[2]],
        }
        buffers |= {f"{name}@{first}": value for name, value in own.items()}
        inputs = {f"{name}@{first}": value for name, value in segment.inputs.items()}
        outputs = {f"{state.buffer(layer)}@{first + _CHUNK}": segment.outputs["next"]}
        segments.append(replace(segment, inputs=inputs, outputs=outputs))
    run_trials(model.name, soc, [Trial(segments, buffers)])
    return buffers[f"{state.buffer(layer)}@{TOKENS}"].reshape(start.shape)


def _worst_head(ideal: Tensor, state: Tensor) -> float:
    """A head that has died holds too little for fp16, and so counts as a faint one."""
    energies, errors = (x.square().sum((0, 2, 3)) for x in (ideal, state - ideal))
    energies = energies.clamp(min=energies.median() / 1000)
    return min(map(decibels, energies.tolist(), errors.nan_to_num(torch.inf).tolist()))
