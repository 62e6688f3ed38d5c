"""Figures that compare two models' logits, summed as the rows stream by."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from llm.artifact.manifest import Figures

_EXACT_DB = 200.0  # stands for no error at all: JSON has no infinity
_ROWS = 16  # of logits in float64 at once


def decibels(signal: float, noise: float) -> float:
    if noise == 0 or signal == 0:
        return _EXACT_DB if noise == 0 else -_EXACT_DB
    return min(10 * math.log10(signal / noise), _EXACT_DB)


def row_terms(reference: Tensor, output: Tensor, following: Tensor) -> Tensor:
    """What each row of two `[rows, vocabulary]` adds to a `Tally`.

    `following` holds each row's true next token, or -1 where the text ends.
    """
    pieces = zip(reference.split(_ROWS), output.split(_ROWS), following.split(_ROWS), strict=True)
    return torch.cat([_terms(a.double(), b.double(), ids) for a, b, ids in pieces])


def _terms(reference: Tensor, output: Tensor, following: Tensor) -> Tensor:
    log_p, log_q = reference.log_softmax(1), output.log_softmax(1)
    scored, target = following >= 0, following.clamp(min=0)[:, None]
    columns = [
        torch.ones(len(reference)),
        reference.square().sum(1),
        (reference - output).square_().sum(1),
        (log_p - log_q).mul_(log_p.exp()).sum(1),
        reference.argmax(1) == output.argmax(1),
        scored,
        -log_p.gather(1, target)[:, 0] * scored,
        -log_q.gather(1, target)[:, 0] * scored,
    ]
    return torch.stack([column.double() for column in columns], dim=1)


@dataclass
class Tally:
    sums: Tensor = field(default_factory=lambda: torch.zeros(8, dtype=torch.float64))

    def add(self, terms: Tensor) -> None:
        self.sums += terms.sum(0)

    def figures(self) -> Figures:
        rows, signal, noise, kl, agreed, scored, reference_loss, loss = self.sums.tolist()

        def perplexity(total: float) -> float | None:
            return math.exp(min(total / scored, 700)) if scored else None  # exp(710) overflows

        return Figures(
            sqnr_db=decibels(signal, noise),
            kl=max(kl / rows, 0.0),
            top1=agreed / rows,
            ppl=perplexity(loss),
            ppl_float=perplexity(reference_loss),
            tokens=int(rows),
        )
