"""Error bars: half the width of a 95% confidence interval.

Neighbouring tokens err together, so the text is cut into a few long blocks, which count as the
independent samples (batch means: Schmeiser, "Batch Size Effects in the Analysis of Simulation
Output", 1982). SQNR is no mean, so the standard error is the jackknife's, which leaves out a block
at a time. For a mean it equals that of batch means.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit
from torch import Tensor

from llm.quality.measure.metrics import Tally

Estimates = dict[str, dict[str, float | None]]  # figure -> "value" and "margin"

FIGURES = ("kl", "top1", "sqnr_db", "log_ppl")
_FEWEST_BLOCKS = 4


def estimates(blocks: Tensor, baseline: Tensor | None = None) -> Estimates:
    """From a `Tally`'s sums for each block. With `baseline`, of the differences from its figures.

    Both lose the same block at a time, so what a passage does to both builds cancels.
    """
    rows = _jackknife(blocks) - (0 if baseline is None else _jackknife(baseline))
    margins = np.full(len(FIGURES), math.nan)
    if count := len(rows) - 1:
        student = stdtrit(count - 1, 0.975)
        margins = student * math.sqrt(count - 1) * rows[1:].std(0)
    return {
        name: {"value": _known(value), "margin": _known(margin)}
        for name, value, margin in zip(FIGURES, rows[0], margins, strict=True)
    }


def _jackknife(blocks: Tensor) -> NDArray[np.float64]:
    """`FIGURES` of the whole text, then without each block if there are enough. NaN is none."""
    whole = blocks.sum(0, keepdim=True)
    rests = whole - blocks if len(blocks) >= _FEWEST_BLOCKS else blocks[:0]
    parts = [Tally(sums).figures() for sums in (*whole, *rests)]
    return np.array(
        [[f["kl"], f["top1"], f["sqnr_db"], math.log(f["ppl"] or math.nan)] for f in parts]
    )


def _known(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
