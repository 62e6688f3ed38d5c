"""Marks that a block puts on its tensors. In float they do nothing; tracing reads them."""

import torch.fx
from torch import Tensor


def named(x: Tensor, name: str) -> Tensor:
    """Gives `x` the name by which encodings and reports know it, within its module."""
    if isinstance(x, torch.fx.Proxy):
        return x.tracer.create_proxy("call_function", named, (x, name), {})
    return x


def cached(x: Tensor) -> Tensor:
    """Brings keys or values to the cache's width."""
    if isinstance(x, torch.fx.Proxy):
        return x.tracer.create_proxy("call_function", cached, (x,), {})
    return x
