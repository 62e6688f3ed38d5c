"""Output-side Hessians, as in YAQA (Tseng et al., arXiv 2505.22988).

GPTQ takes all of a layer's outputs to matter alike. But the KL from float is about `tr(EᵀGEH)` for
errors `E` in the weights, where `H` is GPTQ's Hessian and `G` the covariance of the gradients at
the outputs. So rows are rounded in groups, and later groups make up for earlier ones.

That pays where gradients have few directions. Those of a head's queries and keys do, and those of
the residual stream somewhat. In `gate_proj` and `up_proj`, measured correlations are mostly chance.
Those of `up_proj` can be derived, though, from the gates and from `down_proj`.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from llm.checkpoint.config import HADAMARD
from llm.quant.outliers import token_weights
from llm.quant.weights import dequantize

_BY_HEAD = ("self_attn.q_proj", "self_attn.k_proj")
GATES, UP, DOWN = "mlp.silu", "mlp.up_proj", "mlp.down_proj"
LAYERS = (*_BY_HEAD, "self_attn.o_proj", DOWN)  # whose gradients are measured
_GROUPS = 32  # each runs GPTQ's loop again
# Of each row's own diagonal, and of the mean. Without the latter, rows that seem not to matter,
# such as those of a head that rests on the attention sink, take on errors that wake them.
_OWN_DAMPING, _MEAN_DAMPING = 0.2, 0.3


def output_hessian(name: str, weight: Tensor, gradients: Tensor, head_dim: int) -> Tensor:
    """The blocks on the diagonal of `G`, `[blocks, rows, rows]`: one for each head, or just one.
    `gradients` is `[tokens, outputs]`."""
    g = gradients * token_weights(gradients.norm(dim=1))[:, None] * _units(name, weight)
    blocks = g.T.reshape(-1, head_dim if name in _BY_HEAD else len(weight), len(g))
    return blocks @ blocks.mT


def up_hessian(weights: Mapping[str, Tensor], gates: Tensor, at_down: Tensor) -> Tensor:
    """What `output_hessian` would give for `up_proj` with endless text, if the gates and the
    gradients at `down_proj` were independent. It overwrites `gates`, their sum of `x.T @ x`."""
    down = weights[f"{DOWN}.weight"]
    if (mixing := weights.get(f"{HADAMARD}.weight")) is not None:
        mixing = mixing.unflatten(0, (-1, mixing.shape[1]))
        down = torch.einsum("ogi,gij->ogj", down.unflatten(1, mixing.shape[:2]), mixing).flatten(1)
    down = down * _units(UP, weights[f"{UP}.weight"])
    return gates.mul_(down.T @ (at_down[0] @ down))[None]


def _units(name: str, weight: Tensor) -> Tensor:
    """What errors are measured in. Rows of queries and keys differ widely in size, and `scale_keys`
    changes their sizes after `G` is taken, so theirs count relative to the row. `scale_mlp` makes
    those of `up_proj` differ as widely."""
    relative = name in (*_BY_HEAD, UP)
    return weight.norm(dim=1).clamp(min=1e-12) if relative else torch.ones(len(weight))


def round_in_groups(
    name: str, weight: Tensor, blocks: Tensor, round_rows: Callable[[Tensor], Mapping[str, Tensor]]
) -> dict[str, Tensor]:
    """What `round_rows` would give for `weight`, with less error where `output_hessian` counts it.

    The rows that matter most go first. Each group aims at its own weights plus its share of the
    earlier groups' errors, which a Cholesky factor gives as it does in `Rounder`.
    """
    hessian = torch.block_diag(*blocks)
    diagonal = hessian.diagonal()
    backwards = diagonal.argsort(stable=True)
    diagonal += _OWN_DAMPING * diagonal + _MEAN_DAMPING * diagonal.mean().clamp(min=1e-20)
    factor = torch.linalg.cholesky(hessian[backwards[:, None], backwards]).T.flip(0, 1)
    order = backwards.flip(0)
    rows, units = weight[order], _units(name, weight)[order, None]
    errors, parts = torch.empty_like(rows), []
    size = -(-len(rows) // _GROUPS)
    for start in range(0, len(rows), size):
        group = slice(start, start + size)
        shares = torch.linalg.solve_triangular(
            factor[group, group], factor[group, :start], upper=False
        )
        parts.append(round_rows(rows[group] + units[group] * (shares @ errors[:start])))
        errors[group] = (rows[group] - dequantize(**parts[-1])) / units[group]
    return {key: torch.cat([part[key] for part in parts])[order.argsort()] for key in parts[0]}
