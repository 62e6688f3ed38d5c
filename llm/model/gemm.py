"""Matrix products, where nearly all of an export's time goes."""

from collections.abc import Callable

import torch
from torch import Tensor

Product = Callable[[Tensor, Tensor], Tensor]

_SMALL = 32  # below this many rows a product waits for memory, whichever library runs it
_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def exact(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in float32. On AMD CPUs oneDNN is nearly twice as fast as torch's default."""
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) < _SMALL or x.requires_grad or not torch.backends.mkldnn.is_available():
        return x @ weight.T
    product = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return product.reshape(*x.shape[:-1], -1)


def rough(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` for statistics: in bfloat16, three times as fast, where the CPU has it."""
    if not _BFLOAT16 or x.numel() < _SMALL * x.shape[-1]:
        return exact(x, weight)
    return (x.bfloat16() @ weight.bfloat16().T).float()
