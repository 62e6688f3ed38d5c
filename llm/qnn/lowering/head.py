"""Lays out the logits of a few tokens so that HTP writes nothing but them."""

from dataclasses import replace

from llm.qnn.ir import CpuOp, Filter, Op, Value
from llm.qnn.lowering.builder import Builder

_PIECE = 4096
_FOLD = 128


def fold_logits(ops: list[Op | CpuOp]) -> tuple[list[Op | CpuOp], Value]:
    """Rewrites a head, whose last op is its product. The bytes of its output stay the same.

    One row of logits is padded to whole tiles, 32 times its size, on its way to memory. So the
    product runs in pieces, each of which is folded into rows of 128 while it is still on the chip.
    """
    *before, product = ops
    assert isinstance(product, Op)
    (x, weight), (logits,) = product.inputs, product.outputs
    assert isinstance(weight, Filter)
    tokens, count = logits.shape[-2:]
    if count % _FOLD:
        return ops, logits
    b = Builder(logits.name, None, logits.encoding)
    pieces = []
    for start in range(0, count, _PIECE):
        rows = weight.rows[start : start + _PIECE]
        inputs = [x, replace(weight, name=f"{weight.name}.{start}", rows=rows)]
        piece = b.op(product.type, inputs, (1, 1, tokens, len(rows)), **product.params)  # type: ignore[arg-type]
        pieces.append(b.reshape(piece, (1, tokens, len(rows) // _FOLD, _FOLD)))
    shape = (1, tokens, count // _FOLD, _FOLD)
    folded = b.op("Concat", pieces, shape, axis=2) if len(pieces) > 1 else pieces[0]
    return [*before, *b.ops], folded
