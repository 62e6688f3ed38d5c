"""GPTQ: rounds a layer's inputs one by one, and lets the rest make up for each error.

The layer is fitted to the float model's outputs from the inputs that the quantized model really
gives it, so it also undoes part of the error of the layers before it.
"""

import torch
from torch import Tensor

from llm.model import gemm
from llm.quant.outliers import token_weights
from llm.quant.weights import Grid

# Shares of the Hessian's mean diagonal. They keep the fit from learning the calibration text.
_DAMPING = 0.01
_REFIT_DAMPING = 0.1
_BATCH = 128
REFIT = True


class Rounder:
    """Rounds any rows of the layers that read the same inputs.

    `inputs`, `[tokens, width]`, come from the quantized model, and `ideal` from the float one.
    """

    def __init__(self, inputs: Tensor, ideal: Tensor, weights: Tensor | None = None) -> None:
        """Takes over both tensors. `weights` says how much each token counts."""
        own = token_weights(torch.maximum(inputs.norm(dim=1), ideal.norm(dim=1)))
        self._weights = (own if weights is None else torch.minimum(own, weights))[:, None]
        self._drift = ideal.sub_(inputs).mul_(self._weights).T
        self._inputs = inputs.mul_(self._weights).T
        hessian = _gram(inputs)
        level = hessian.diagonal().mean().clamp(min=1e-12)
        self.importance = hessian.diagonal() + _DAMPING * level
        self._ridge = _cholesky(hessian, _REFIT_DAMPING * level)

        # The inputs that matter most go first, while most others are still free to compensate.
        # A Cholesky factor of the reversed order says how much, with no inverse to compute.
        backwards = self.importance.argsort(stable=True)
        factor = _cholesky(hessian[backwards][:, backwards], _DAMPING * level)
        self._order = backwards.flip(0)
        self._feedback = (factor / factor.diagonal()).flip(0, 1).T.contiguous()

    def refit(self, weight: Tensor, residual_error: Tensor | None = None) -> Tensor:
        """The float weights that best give the float model's outputs from our inputs.

        A layer that adds to the residual stream can also cancel the error already in it.
        """
        if not REFIT:
            return weight
        if len(weight) > weight.shape[1]:
            pull = gemm.rough(weight, gemm.rough(self._inputs, self._drift))
        else:
            pull = gemm.rough(gemm.rough(weight, self._drift.T), self._inputs)
        if residual_error is not None:
            pull += gemm.rough((residual_error * self._weights).T, self._inputs)
        return weight + torch.cholesky_solve(pull.T, self._ridge).T

    def round(self, weight: Tensor, grid: Grid) -> Tensor:
        low, high = grid.format.limits
        width = weight.shape[1]
        steps = grid.steps().T.contiguous()
        blocks = (self._order // (grid.format.block or width)).tolist()
        columns = weight.T[self._order].contiguous()
        values, errors = torch.empty_like(columns), torch.empty_like(columns)
        for start in range(0, width, _BATCH):
            end = min(start + _BATCH, width)
            wanted = columns[start:end] + self._feedback[start:end, :start] @ errors[:start]
            for i in range(start, end):
                step = steps[blocks[i]]
                column = wanted[i - start].addmv_(errors[start:i].T, self._feedback[i, start:i])
                value = torch.div(column, step, out=values[i]).round_().clamp_(low, high)
                torch.addcmul(columns[i], value, step, value=-1, out=errors[i])
        return grid.store(values)[self._order.argsort()].T.contiguous()


def _gram(x: Tensor) -> Tensor:
    """`x.T @ x` in float32, whose small eigenvalues bfloat16 would lose. Computes one half."""
    columns = x.T.contiguous()
    gram = torch.empty(len(columns), len(columns))
    for start in range(0, len(columns), 512):
        band = gemm.exact(columns[start:], columns[start : start + 512])
        gram[start:, start : start + 512] = band
        gram[start : start + 512, start:] = band.T
    return gram


def _cholesky(hessian: Tensor, damping: Tensor) -> Tensor:
    damped = hessian.clone()
    damped.diagonal().add_(damping)
    return torch.linalg.cholesky(damped)
