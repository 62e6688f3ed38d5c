"""The gated delta rule in fp16. `llm.model.delta_rule` says what it computes.

An int16 state would drift into noise within 1,500 steps, since HTP's integer products round down.

The layout decides the speed. Tokens fill HTP's tiles, and the heads lie side by side in the
channels, so splitting and joining heads or pieces moves nothing. Elementwise ops take all heads at
once. Products and changes of layout take one head, since HTP runs each such op on one thread.
"""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from llm.model.delta_rule import KEY_EPS, DeltaRule
from llm.qnn.ir import Value
from llm.qnn.lowering.builder import Builder
from llm.qnn.lowering.halves import Halves, tiled_shape
from llm.qnn.lowering.rules import TILE_ROWS
from llm.spec.config import Recurrence

# log(1 + x) / x from 0 to 1, to within 0.01%. The highest power comes first.
_LOG1P = (0.04155, -0.15784, 0.30656, -0.49703, 0.99994)


def lower_delta_rule(
    builder: Builder,
    rule: DeltaRule,
    weights: Mapping[str, Tensor],
    mixed: Value,
    a: Value,
    b: Value,
    ancestors: Value,
    taps: Value | None,
    window: Value,
    state: Value,
) -> tuple[Value, Value]:
    h, n = Halves(builder), rule.sizes
    pieces, tokens = ancestors.shape[1:3]
    a, b = (h.convert(h.tiled(x)) for x in (a, b))
    g = h.multiply(_softplus(h, h.add(a, weights["decay.bias"])), weights["decay.weight"])
    b = h.sigmoid(b)

    widths = [n.key_dim] * 2 * n.key_heads + [n.value_dim] * n.heads
    inputs = h.split(window, widths, 3), h.split(mixed, widths, 3)
    by_head = zip(weights["conv.weight"].split(widths, 1), *inputs, strict=True)
    if taps is None:
        qkv = [_convolve_chain(h, *own) for own in by_head]
    else:
        itself = h.constant(torch.eye(taps.shape[3])[None, None, -tokens:])
        picks = h.join([h.tiled(x) for x in (*h.split(taps, n.taps - 1, 2), itself)], 2)
        qkv = [_convolve_tree(h, *own, picks) for own in by_head]

    solver, states, reads = _Solver(h, n, tokens), h.split(state, n.heads, 1), []
    by_piece = zip(*(h.split(x, pieces, 1) for x in (ancestors, g, b, *qkv)), strict=True)
    for visible, own_g, own_b, *own in by_piece:
        qk = [h.rms_norm(x, n.key_dim**-0.5, KEY_EPS / n.key_dim) for x in own[: -n.heads]]
        q, k, v = qk[: n.key_heads], qk[n.key_heads :], h.join(own[-n.heads :], 3)
        read, w, after = solver.solve(visible, states, q, k, v, own_g, own_b)
        states = solver.heads(h.flat(after))
        reads.append(read)

    if taps is None:
        # The compiler would put off the last state, which no op reads, until the end of the shard,
        # and spill its inputs meanwhile. It puts off a reshape too, and the bytes need none.
        reads[-1], update = h.delayed(read, until=after), h.join(solver.heads(after), 1)
    else:
        update = h.join([h.flat(x) for x in (*k, w, g, b)], 3)

    heads = []
    for parts in zip(*map(solver.heads, reads), strict=True):
        # The queries lack their factor, which only changes what the norm's epsilon is worth.
        normed = [h.rms_norm(x, 1.0, rule.eps * n.key_dim) for x in parts]
        heads.append(h.reshape(h.join(normed, 1), *mixed.shape[:3], -1))
    return h.join(heads, 3), update


def _convolve_chain(h: Halves, weight: Tensor, window: Value, x: Value) -> Value:
    x = h.flat(h.convert(x))  # a chunk converts several times as fast while it is still in tiles
    rows = h.join([h.convert(window), x], 2)
    shifted = [*(h.part(rows, i, x.shape[2], 2) for i in range(len(weight) - 1)), x]
    total = functools.reduce(h.add, map(h.multiply, shifted, weight))
    return h.tiled(h.slow_silu(total) if x.shape[2] % TILE_ROWS else h.silu(total))


def _convolve_tree(h: Halves, weight: Tensor, window: Value, x: Value, picks: Value) -> Value:
    """A product with `picks` fetches each token's own path, with the taps side by side."""
    paths = h.matmul(picks, h.join([h.convert(window), h.flat(h.convert(x))], 2))
    _, height, width, channels = paths.shape
    apart = width // len(weight)
    inputs = paths, weight[None, :, None], torch.zeros(channels)
    params = {"stride": [1, 1], "dilation": [1, apart], "pad_amount": [[0, 0], [0, 0]]}
    total = h.op("DepthWiseConv2d", inputs, (1, height, apart, channels), **params)
    return h.silu(total) if apart > 1 else h.slow_silu(total)


def _softplus(h: Halves, x: Value) -> Value:
    """HTP's own is off by up to 0.015, which is more than all of a slow decay."""
    small = h.exp(h.minimum(x, h.multiply(x, -1.0)))
    log = h.multiply(small, _LOG1P[0])
    for coefficient in _LOG1P[1:]:
        log = h.multiply(h.add(log, coefficient), small)
    return h.add(h.maximum(x, 0.0), log)


class _Solver:
    """Solves pieces of so many tokens. A matrix of tokens by tokens has a block for each head."""

    def __init__(self, h: Halves, sizes: Recurrence, tokens: int) -> None:
        self.h, self.sizes = h, sizes

        def for_all_heads(matrix: Tensor) -> Value:
            blocks = matrix.float().repeat(1, sizes.heads)
            return h.constant(blocks.reshape(*tiled_shape(tokens), -1))

        def widening(width: int) -> Value:
            """HTP is slow to broadcast a column, so a product repeats each head's."""
            return h.constant(torch.eye(sizes.heads).repeat_interleave(width, 1)[None, None])

        self._to_tokens, self._to_values = widening(tokens), widening(sizes.value_dim)
        places = torch.arange(tokens)
        self._below = for_all_heads(places[:, None] > places)
        self._minus_identity = for_all_heads(-torch.eye(tokens))
        # For blocks of 2, 4, 8... tokens along the diagonal, the lower left quarter of each.
        halves = (places >> level for level in range((tokens - 1).bit_length()))
        self._corners = [for_all_heads((x[:, None] == x + 1) & (x % 2 == 0)) for x in halves]

    def heads(self, x: Value) -> tuple[Value, ...]:
        return self.h.split(x, self.sizes.heads, 3)

    def solve(
        self,
        ancestors: Value,
        states: Sequence[Value],
        q: Sequence[Value],
        k: Sequence[Value],
        v: Value,
        g: Value,
        b: Value,
    ) -> tuple[Value, Value, Value]:
        """The output, w, and the state after the last row's path."""
        h = self.h
        shares, kept = self._decays(ancestors, g, b)
        # One above the other, they would take two products, and the queries' would be put off.
        both = [h.join(pair, 2) for pair in zip(q, k, strict=True)]
        keys = [h.transpose(x) for x in k]
        of_states = self._products(self._for_each_head(both), states)
        of_q, of_k = (h.multiply(x, kept) for x in h.split(of_states, 2, 2))
        overlaps = h.join(self._for_each_head([*map(h.matmul, both, keys)]), 3)
        seen, written = (h.multiply(x, shares) for x in h.split(overlaps, 2, 2))
        w = h.subtract(v, of_k)
        if self._corners:
            w = self._times(self._inverse(written), w)
        output = h.add(of_q, self._times(seen, w))

        all_keys = h.join(self._for_each_head([*map(h.across, keys)]), 3)
        added = self._times(h.multiply(all_keys, h.last_row(shares)), w)
        left = h.multiply(h.join([*map(h.across, states)], 3), h.last_row(kept))
        return output, w, h.add(left, added)

    def _decays(self, ancestors: Value, g: Value, b: Value) -> tuple[Value, Value]:
        """How much each token sees of another's change, and of the state before the piece."""
        h, heads = self.h, self.sizes.heads
        visible = h.tiled(ancestors)
        # The decay between two tokens is summed as such: a difference of long sums would be coarse.
        later = h.join([h.tiled(h.subtract(1.0, h.transpose(ancestors)))] * heads, 3)
        between = h.matmul(visible, h.flat(h.multiply(h.matmul(g, self._to_tokens), later)))
        rates = h.reshape(h.transpose(b), 1, 1, 1, -1)
        shares = h.multiply(h.multiply(h.exp(between), h.join([visible] * heads, 3)), rates)
        return shares, h.matmul(h.exp(h.matmul(visible, h.flat(g))), self._to_values)

    def _inverse(self, lower: Value) -> Value:
        """Of the identity plus what `lower` has below its diagonal.

        This is Gauss-Jordan elimination in place, by blocks that double in size, so that a level
        takes one product. Its entries stay within 1. A product of powers explodes on like keys.
        """
        h = self.h
        x = h.subtract(h.multiply(lower, self._below), self._minus_identity)
        for mask in self._corners:
            corners = h.multiply(x, mask)
            x = h.subtract(h.subtract(x, corners), self._times(corners, x))
        return x

    def _times(self, x: Value, y: Value) -> Value:
        """Each head's block of `x`, times its block of `y`."""
        return self._products(self.heads(x), self.heads(self.h.flat(y)))

    def _products(self, left: Sequence[Value], right: Sequence[Value]) -> Value:
        return self.h.join([*map(self.h.matmul, left, right)], 3)

    def _for_each_head(self, of_keys: Sequence[Value]) -> list[Value]:
        """Neighbouring heads share their queries and keys."""
        return [x for x in of_keys for _ in range(self.sizes.heads // len(of_keys))]
