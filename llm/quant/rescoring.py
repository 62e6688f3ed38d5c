"""The runner's rescoring, bit for bit. llm/artifact/README.md defines it.

A 4-bit head estimates all logits, and the tokens with the largest estimates get theirs from 8-bit
rows. SVD-Softmax (Shim et al., NeurIPS 2017) does the same with estimates of a low rank.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from llm.quant.encoding import Encoding

_ROW_BYTES = 512 * 2**10  # the runner's time goes into fetching the rows from memory


def candidate_count(vocab: int, hidden: int) -> int:
    return min(max(_ROW_BYTES // hidden, 256), 1024, vocab)


@dataclass(frozen=True)
class Rescorer:
    rows: Tensor  # int8 [count, hidden]
    scales: Tensor  # float32 [count]
    offsets: Tensor  # int32 [count], in the logits' steps
    query: Encoding  # symmetric
    logits: Encoding
    vocab_size: int  # ids from here up are padding
    candidates: int

    @property
    def factor(self) -> float:
        return self.query.scale / self.logits.scale

    def rescore(self, estimates: Tensor, queries: Tensor) -> Tensor:
        """Overwrites `estimates`, `[tokens, count]`, given `queries`, `[tokens, hidden]`."""
        pool = max(self.vocab_size, self.candidates)
        order = torch.arange(pool)
        low, high = -self.logits.zero_point, self.logits.largest - self.logits.zero_point
        for row, query in zip(estimates, queries, strict=True):
            steps = (row / self.logits.scale).round_().long()
            ids = (steps[:pool] * pool - order).topk(self.candidates, sorted=False).indices
            exact = self.exact(query[None], ids)[0].clamp_(low, high).long()
            steps += (exact - steps[ids]).sum() // self.candidates
            steps.clamp_(low, high)[ids] = exact
            row.copy_(steps).mul_(self.logits.scale)
        return estimates

    def exact(self, queries: Tensor, ids: Tensor | slice) -> Tensor:
        """The logits of `ids`, in steps. float64 holds the integer sums exactly."""
        sums = (queries / self.query.scale).round().double() @ self.rows[ids].double().T
        return (sums * self.scales[ids] * self.factor).round_() + self.offsets[ids]
