"""Improves on GPTQ's rounding by simulated annealing, one row at a time.

GPTQ never returns to a column, so nothing makes up for its last errors, or for the weights that it
clips. Here any weight may move by one step whenever that lowers the row's error `eᵀHe`, as in
CDQuant (Nair and Suggala, arXiv 2406.17542). At first a move may also raise it a little.

A few directions often hold most of the inputs' energy. Any single move disturbs them, and so is
refused, although a few more moves would mend them cheaply. So the first stage caps their
eigenvalues, and later stages lift the cap. That doubles the gain.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from llm.model import gemm
from llm.quant.weights import Grid, dequantize

_CORRELATED = 0.3  # below this, as in most of down_proj, caps gain nothing and heat little
_CAPPED = 1 / 12  # the share of directions that the first stage caps
_STAGES = 4
_SWEEPS = 80  # 25 times as many leave only 2% less error
_HOT, _COLD = 0.27, 0.2  # temperatures, in a row's error for each weight
_QUENCH = 6  # sweeps at the end that only go downhill
_DRAWS = 2**12  # random numbers beyond a row's width: few enough to stay in the CPU's cache


class Annealer:
    def __init__(self, hessian: Tensor, correlation: float) -> None:
        """`correlation` is the share of an input's energy that the other inputs explain."""
        self._hessian, width = hessian, len(hessian)
        self._draws = np.random.default_rng(0).standard_exponential(width + _DRAWS, np.float32)
        heat = np.linspace(_HOT, _COLD, _SWEEPS, dtype=np.float32)
        if correlation < _CORRELATED:
            heat = heat[::8] * np.float32(correlation)
            self._directions, self._excesses = torch.empty(width, 0), [torch.empty(0)]
        else:
            with torch.random.fork_rng():
                torch.manual_seed(0)
                self._directions, energies, _ = torch.svd_lowrank(hessian, 2 + int(_CAPPED * width))
            caps = np.geomspace(energies[-1].item(), energies[0].item(), _STAGES)
            # For each stage, by how much the main directions' energies pass its cap.
            self._excesses = [energies[energies > cap] - cap for cap in caps]
        self._temperatures = np.array_split(heat, len(self._excesses))
        self._temperatures[-1] = np.pad(self._temperatures[-1], (0, _QUENCH))

    def improve(self, weight: Tensor, grid: Grid, given: Tensor) -> Tensor:
        """Integers of `weight` on `grid`. No row has more error than it has with those `given`."""
        values = given.clone()

        def errors() -> Tensor:
            return dequantize(values, grid.scales, grid.multipliers).neg_().add_(weight)

        pulls = gemm.exact(errors(), self._hessian)
        losses = errors().mul_(pulls).mean(1)
        for excess, temperatures in zip(self._excesses, self._temperatures, strict=True):
            hessian, main = self._hessian, self._directions[:, : len(excess)]
            if len(excess):
                hessian = hessian.addmm(main * excess, main.T, alpha=-1)
            pulls.addmm_((errors() @ main) * excess, main.T, alpha=-1)
            self._sweep(hessian, temperatures, grid, values, pulls, losses)
            pulls.addmm_((errors() @ main) * excess, main.T)
        return torch.where((errors().mul_(pulls).mean(1) < losses)[:, None], values, given)

    def _sweep(self, hessian: Tensor, temperatures: np.ndarray, grid: Grid, *rows: Tensor) -> None:
        from llm.quant.anneal_kernel import sweep_rows  # Numba is slow to load

        shared = hessian.numpy(), temperatures, self._draws, *grid.format.limits
        threads = torch.get_num_threads()
        parts = (np.array_split(part.numpy(), threads) for part in (grid.steps(), *rows))
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(functools.partial(sweep_rows, *shared), *parts))
