"""Matrix products, where nearly all of an export's time goes."""

from collections.abc import Callable

import torch
from torch import Tensor

Product = Callable[[Tensor, Tensor], Tensor]

_SMALL = 32  # below this many rows a product waits for memory, whichever library runs it
_ONEDNN = torch.backends.mkldnn.is_available()
_BFLOAT16 = _ONEDNN and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def exact(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in float32. On AMD CPUs oneDNN is nearly twice as fast as torch's default."""
    if x.numel() < _SMALL * x.shape[-1] or x.requires_grad or not _ONEDNN:
        return x @ weight.T
    return _onednn(x, weight)


class Rough:
    """`x @ weight.T` for statistics: in bfloat16, three times as fast, where the CPU has it.

    It keeps each weight's converted copy, so make one for each layer.
    """

    def __init__(self) -> None:
        self._converted: dict[Tensor, Tensor] = {}

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        if not _BFLOAT16 or x.numel() < _SMALL * x.shape[-1]:
            return exact(x, weight)
        if weight not in self._converted:
            self._converted[weight] = torch.ops.mkldnn._reorder_linear_weight(
                weight.bfloat16(), 256
            )
        return _onednn(x.bfloat16(), self._converted[weight]).float()


def _onednn(x: Tensor, weight: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    product = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return product.reshape(*x.shape[:-1], -1)
