"""How much each layer's rounding would cost the model, from one backward pass, a block at a time.

To second order, errors `e` in a layer's outputs add `E[(g * e)²] / 2` to the KL from float, where
`g` is the gradient there of the log-likelihood of tokens drawn from the model itself (the Fisher
information, as in SqueezeLLM: Kim et al., arXiv 2306.07629).

No weight has been rounded yet, so `e` is foretold. Rounding to nearest gives an output an error
whose square is that of its row's weights times the energy of the input. GPTQ saves about the part
of that energy which lies in the inputs' few main directions.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from llm.base import console
from llm.model import gemm
from llm.model.graph import BlockGraph, Node
from llm.model.walk import Cache, Walk, block_inputs, run_block
from llm.quant.outliers import token_weights
from llm.quant.prepare import Prepared
from llm.quant.transforms.channels import Channels
from llm.quant.weights import choose_grid, dequantize
from llm.spec.layers import ADDED_LAYERS
from llm.spec.scheme import WEIGHT_FORMATS
from llm.spec.settings import Settings

_DIRECTIONS = 48
_ROWS = 64  # of a matrix: enough to see how well its weights round


def sensitivities(
    prepared: Prepared, settings: Settings, sequences: Sequence[Sequence[int]]
) -> dict[str, float]:
    """The KL, in nats a token, that each linear layer of the blocks would add as `int4`."""
    config, lengths = prepared.checkpoint.config, [len(ids) for ids in sequences]
    x = prepared.embed(torch.tensor([prepared.prefix_id, *(i for ids in sequences for i in ids)]))
    prefix, x = x[:1], x[1:]
    visited = []
    for layer in console.progress(range(config.layers), "choose 1/2"):
        graph, weights = prepared.graphs.unrotated(layer), prepared.block_weights(layer)
        run, channels = functools.partial(run_block, graph, weights), Channels()
        visited.append((prefix, x, channels))
        prefix, cache = run(prefix)
        product = gemm.Rough()
        x = torch.cat([run(part, cache, channels, product)[0] for part in x.split(lengths)])

    gradient = _head_gradient(prepared, x)
    costs: dict[str, float] = {}
    for layer in console.progress(range(config.layers)[::-1], "choose 2/2"):
        prefix, x, channels = visited.pop()
        graph, weights = prepared.graphs.base(layer), prepared.block_weights(layer)
        formats, bits = settings.formats(layer), settings.input_bits(layer)
        prepared.apply_scaling(layer, weights, channels, formats, bits)
        _, cache = run_block(graph, weights, prefix)
        block = _Block(graph, weights, cache, settings.methods.gptq)
        parts = map(block.backward, x.split(lengths), gradient.split(lengths))
        gradient = torch.cat(list(parts))
        costs |= {f"layers.{layer}.{name}": cost for name, cost in block.costs().items()}
    return costs


def _head_gradient(prepared: Prepared, x: Tensor) -> Tensor:
    """At the head's input, the gradient is a drawn token's row less the mean row. Both are kept up
    as the vocabulary passes by in parts, so no more logits than a part's are ever held."""
    config, gain = prepared.checkpoint.config, prepared.head_gain()
    normed = torch.rms_norm(x.requires_grad_(), gain.shape, gain, config.norm_eps)
    draws = torch.Generator().manual_seed(0)
    total, drawn, mean = torch.full((len(x), 1), -torch.inf), *torch.zeros(2, *x.shape)
    for rows in config.vocabulary_parts():
        weight = prepared.head_rows(rows)
        logits = gemm.Rough()(normed.detach(), weight)
        mass = logits.logsumexp(1, keepdim=True)
        total = total.logaddexp(mass)
        share, within = (mass - total).exp(), logits.sub_(mass).exp_()
        mean.lerp_(gemm.exact(within, weight.T), share)
        which, whether = torch.rand(2, len(x), 1, generator=draws)
        token = torch.searchsorted(within.cumsum_(1), which)[:, 0].clamp(max=len(weight) - 1)
        drawn = torch.where(whether < share, weight[token], drawn)
    return torch.autograd.grad(normed, x, drawn - mean)[0]


class _Block:
    """Passes gradients back through one block, and keeps what its linear layers met."""

    def __init__(
        self, graph: BlockGraph, weights: dict[str, Tensor], prefix: Cache, gptq: bool
    ) -> None:
        self._graph, self._weights = graph, weights
        self._prefix, self._gptq, self._product = prefix, gptq, gemm.Rough()
        linears = (node for node in graph.of("linear") if node.name not in ADDED_LAYERS)
        self._errors = {node: _row_errors(weights[f"{node.name}.weight"]) for node in linears}
        self._inputs: dict[Node, list[Tensor]] = defaultdict(list)  # [tokens, inputs]
        self._harms: dict[Node, list[Tensor]] = defaultdict(list)  # [tokens], for a unit of energy

    def backward(self, x: Tensor, gradient: Tensor) -> Tensor:
        seen: dict[Node, Tensor] = {}
        sources = {node.args[0] for node in self._errors}

        def keep(node: Node, value: Tensor) -> Tensor:
            if node in self._errors:
                seen[node] = value
            elif node in sources:
                self._inputs[node].append(value.detach().flatten(0, -2))
            return value

        x = x.detach().requires_grad_()
        inputs = block_inputs(self._graph.kind, x, self._prefix).values()
        y = Walk(self._graph, self._weights, inputs, keep, self._product).run()[0].reshape(x.shape)
        earlier, *at_layers = torch.autograd.grad(y, [x, *seen.values()], gradient)
        for node, g in zip(seen, at_layers, strict=True):
            self._harms[node].append(g.flatten(0, -2).square() @ self._errors[node])
        return earlier

    def costs(self) -> dict[str, float]:
        inputs = {node: torch.cat(parts) for node, parts in self._inputs.items()}
        energies = {
            node: (_beyond_main_directions(x) if self._gptq else x).square().sum(1)
            for node, x in inputs.items()
        }
        return {
            node.name: (torch.cat(harms) * energies[node.args[0]]).mean().item() / 2
            for node, harms in self._harms.items()
        }


def _row_errors(weight: Tensor) -> Tensor:
    """The mean squared error of each row's weights in `int4`."""
    sample = weight[:: max(1, len(weight) // _ROWS)]
    grid = choose_grid(sample, WEIGHT_FORMATS["int4"], torch.ones(weight.shape[1]))
    errors = (dequantize(**grid.tensors(grid.nearest(sample))) - sample).square().mean(1)
    return weight.square().mean(1) * (errors / sample.square().mean(1).clamp(min=1e-30)).mean()


def _beyond_main_directions(x: Tensor) -> Tensor:
    count = max(1, min(_DIRECTIONS, min(x.shape) // 16))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        *_, directions = torch.svd_lowrank(x * token_weights(x.norm(dim=1))[:, None], count)
    return x - x @ directions @ directions.T
