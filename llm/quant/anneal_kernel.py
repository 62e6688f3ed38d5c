"""The inner loop of `llm.quant.anneal`, which Numba compiles for this computer's vector unit."""

import numba
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@numba.njit(nogil=True, fastmath={"contract"})
def sweep_rows(
    hessian: Floats,
    temperatures: Floats,
    draws: Floats,
    low: int,
    high: int,
    steps: Floats,
    values: NDArray[np.int8],
    pulls: Floats,
    losses: Floats,
) -> None:
    """A weight's pull is its element of `He`. A step towards it pays once the pull passes a
    barrier: half the step times the diagonal of `H`, or infinity at the end of the grid."""
    width = len(hessian)
    block, never = width // steps.shape[1], np.float32(np.inf)
    halves = np.empty(width, np.float32)
    for j in range(width):
        halves[j] = hessian[j, j] / 2
    up, down = np.empty_like(halves), np.empty_like(halves)
    ready = np.zeros(-(-width // 8) * 8, np.uint8)
    words = ready.view(np.uint64)
    for row in range(len(values)):
        value, pull, step = values[row], pulls[row], steps[row]
        for j in range(width):
            barrier = halves[j] * step[j // block]
            up[j] = barrier if value[j] < high else never
            down[j] = barrier if value[j] > low else never
        unit = losses[row] / step.mean()
        for sweep in range(len(temperatures)):
            heat = np.float32(temperatures[sweep] * unit)
            chance = draws[sweep * 7919 % (len(draws) - width) :]
            for j in range(width):  # this and the update are vectorized, and take all the time
                ready[j] = max(pull[j] - up[j], -pull[j] - down[j]) + heat * chance[j] > 0
            for word in range(len(words)):
                if not words[word]:
                    continue
                for j in range(8 * word, 8 * word + 8):
                    if not ready[j]:
                        continue
                    rise, fall = pull[j] - up[j], -pull[j] - down[j]
                    if max(rise, fall) + heat * chance[j] <= 0:  # an earlier move changed it
                        continue
                    move = 1 if rise > fall else -1
                    value[j] += move
                    barrier = halves[j] * step[j // block]
                    up[j] = barrier if value[j] < high else never
                    down[j] = barrier if value[j] > low else never
                    shift, column = np.float32(move * step[j // block]), hessian[j]
                    for i in range(width):
                        pull[i] -= shift * column[i]
