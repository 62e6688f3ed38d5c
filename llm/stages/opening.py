"""Chooses the opening step's biases and encodings, on tokens that each stand alone.

The weights were rounded for ordinary tokens, and serve a sink badly. But nearly all first tokens
give a layer much the same input, and so the same error, which a bias takes out.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from llm.base import console
from llm.base.cache import CacheDir
from llm.base.sources import kit_code
from llm.errors import UserError
from llm.model.adapters import FACTOR
from llm.model.graph import Node
from llm.model.walk import block_examples, run_alone
from llm.quant.encoding import Encoding
from llm.quant.ranges import Observer
from llm.simulation.layerwise import Simulation
from llm.simulation.model import Model
from llm.simulation.opening import OpeningBlock, pack, unpack
from llm.stages.calibrate import to_json

_CODE = kit_code(__name__)
_COMMON, _SPREAD, _ADDED = 640, 256, 128  # tokens of each kind: see `_first_tokens`


def fit_opening(simulation: Simulation) -> Simulation:
    """The simulation with its opening step, if the build has one. Nothing else changes."""
    quantized, model = simulation.quantized, simulation.quantized.model
    if not model.settings.opening:
        return simulation
    ids = _first_tokens(model)
    inputs = {
        "weights": [entry.digest for entry in quantized.entries],
        "code": [_CODE, model.code_key],
        "encodings": [to_json(part) for part in simulation.encodings],
        "adapters": [adapter.fingerprint for adapter in quantized.adapters.values()],
        "text": ids,
    }
    cached = CacheDir.of("opening", model.name, inputs)
    with cached.locked():
        entry = cached.get("blocks", lambda path: path.write_bytes(pack([*_fit(simulation, ids)])))
    return replace(simulation, opening=unpack(entry.path.read_bytes(), model.config.layers))


def _first_tokens(model: Model) -> list[int]:
    """The calibration text's commonest tokens, some from all over the vocabulary, and the added
    ones. A few of the last, such as an end-of-text token, do not become sinks."""
    counts = Counter(i for sequence in model.calibration.sequences for i in sequence)
    common = [token for token, _ in counts.most_common(_COMMON)]
    spread = [model.vocab_size * i // _SPREAD for i in range(_SPREAD)]
    added = sorted(model.checkpoint.tokenizer().get_added_vocab().values())[:_ADDED]
    return sorted({*common, *spread, *added})


def _fit(simulation: Simulation, ids: list[int]) -> Iterator[OpeningBlock]:
    quantized, model = simulation.quantized, simulation.quantized.model
    config, tokens = model.config, torch.tensor(ids)
    ideal, real = model.prepared.embed(tokens), quantized.embed(tokens)
    adapted = dict.fromkeys(quantized.adapters, real)
    given = simulation.encodings.blocks[0]["x"]
    for layer in console.progress(range(config.layers), "opening"):
        graph = model.graphs.block(layer, "alone")
        bits = dict.fromkeys(model.settings.input_bits(layer), 16)
        observer = Observer(graph, block_examples(graph), given, bits, model.settings.kv_bits)
        fit = _BiasFit(observer)
        ideal, _ = run_alone(graph, quantized.float_weights(layer), ideal, visit=fit.see_ideal)
        weights = quantized.weights(layer)
        real, _ = run_alone(graph, weights, real, visit=fit.see_real)
        biases = {name: shift + weights.get(name, 0) for name, shift in fit.shifts.items()}
        for name, x in adapted.items():
            own = weights | biases | quantized.with_adapter(name).factors(layer)
            adapted[name], _ = run_alone(graph, own, x, visit=observer)
        if not all(x.isfinite().all() for x in (real, *adapted.values())):
            raise UserError(
                f"layer {layer} gives NaN or infinity for a first token",
                "check that the checkpoint works in float",
            )
        shared = [*(s.input for s in graph.kind.state), *(n.name for n in graph.of(FACTOR))]
        fixed = {name: simulation.encodings.blocks[layer][name] for name in shared}
        output = graph.outputs[0].name
        if layer == config.layers - 1:
            needed = observer.encodings(fixed)[output]
            fixed[output] = _stretched(simulation.encodings.head["x"], needed)
        encodings = observer.encodings(fixed)
        given = encodings[output]
        yield OpeningBlock(encodings, biases)


def _stretched(head: Encoding, needed: Encoding) -> Encoding:
    """The head reads the step's integers with its own scale. That shrinks the hidden state by a
    constant factor, which its first op, an RMSNorm, undoes. So only the zero points must agree."""
    return replace(head, scale=head.scale * max(1, needed.low / head.low, needed.high / head.high))


class _BiasFit:
    """Two hooks for one graph: `see_ideal` for a float run, then `see_real` for one with rounded
    weights. That moves each linear layer's mean output to the float one, and goes on from there."""

    def __init__(self, observer: Observer) -> None:
        self.shifts: dict[str, Tensor] = {}
        self._observer = observer
        self._ideal: dict[Node, Tensor] = {}

    def see_ideal(self, node: Node, x: Tensor) -> Tensor:
        if node.op == "linear" and not node.arithmetic:  # which is rounded in float too
            self._ideal[node] = x.flatten(0, -2)
        return x

    def see_real(self, node: Node, x: Tensor) -> Tensor:
        if (ideal := self._ideal.pop(node, None)) is not None:
            shift = _best_shift(ideal, ideal - x.flatten(0, -2))
            self.shifts[f"{node.name}.bias"] = shift
            x = x + shift
        return self._observer(node, x)


def _best_shift(ideal: Tensor, errors: Tensor) -> Tensor:
    """The bias that leaves the least error relative to each token's output, `[tokens, outputs]`.

    The mean error would drown the few tokens that do not become sinks, whose outputs are tiny. The
    least squares of the relative errors spare them. But with 4-bit weights that can leave all the
    sinks wrong, so a token counts as no more than wholly wrong, and the better of the two is taken.
    """
    energies = ideal.double().square().sum(1).clamp(min=1e-30)
    shares = energies.reciprocal()

    def loss(shift: Tensor) -> float:
        return ((errors - shift).square().sum(1) / energies).clamp(max=1).sum().item()

    return min((shares / shares.sum()).float() @ errors, errors.mean(0), key=loss)
