"""The delta rule alone, in fp16 on the emulator, against its float form."""

import pytest
import torch
from runner_support import sqnr

from llm.model.delta_rule import DeltaRule
from llm.model.positions import chain, taps_of
from llm.qnn.compiling.compiler import compile_binary
from llm.qnn.compiling.options import Options
from llm.qnn.emulator import emulate
from llm.qnn.ir import Value
from llm.qnn.lowering.builder import Builder
from llm.qnn.lowering.delta_rule import lower_delta_rule
from llm.qnn.lowering.emit import cut
from llm.quant.encoding import HALF, Encoding
from llm.spec.config import Recurrence
from llm.spec.socs import Target, find_soc

pytestmark = pytest.mark.slow

REAL = Recurrence(heads=2, key_heads=1, key_dim=128, value_dim=128, taps=4)
ODD = Recurrence(heads=3, key_heads=3, key_dim=20, value_dim=24, taps=2)
PROJECTED = Encoding.covering(-8, 8, 16)


def tree(tokens):
    ancestors = torch.eye(tokens)
    for row in range(1, tokens):
        ancestors[row] += ancestors[torch.randint(max(row - 3, 0), row, [])]
    return ancestors[None, None]


def case(sizes, tokens, pieces, spread):
    """With no `pieces` it is a tree. With little `spread`, all keys are nearly the same."""
    ancestors, rows = chain(tokens, pieces) if pieces else tree(tokens), 1 if tokens % 32 else 8

    def projected(width, *shape):
        x = torch.randn(width) + spread * torch.randn(1, *shape, width)
        return PROJECTED.from_bytes(PROJECTED.to_bytes(x)).reshape(x.shape), PROJECTED

    widths = sizes.channels, sizes.heads, sizes.heads
    return [
        *(projected(width, rows, tokens // rows) for width in widths),
        (ancestors, HALF),
        (None if pieces else taps_of(ancestors, sizes.taps - 1), HALF),
        projected(sizes.channels, 1, sizes.taps - 1),
        (0.1 * torch.randn(1, sizes.heads, sizes.key_dim, sizes.value_dim), HALF),
    ]


def figures(folder, soc, sizes, steps, spread=1.0):
    """For each step, the worse SQNR of its two results."""
    torch.manual_seed(0)
    rule = DeltaRule(sizes, 1e-6)
    weights = {
        "conv.weight": 0.5 * torch.randn(sizes.taps, sizes.channels),
        "decay.weight": -torch.logspace(-2, 1.2, sizes.heads),
        "decay.bias": torch.linspace(-5, 1, sizes.heads),
    }
    segments, given, expected = [], {}, {}
    for tokens, pieces in steps:
        name, inputs = f"step_{tokens}_{pieces}", case(sizes, tokens, pieces, spread)
        values = [
            None if x is None else Value(f"x{i}", tuple(x.shape), encoding)
            for i, (x, encoding) in enumerate(inputs)
        ]
        builder = Builder("rule", None, HALF)
        output, update = lower_delta_rule(builder, rule, weights, *values)
        (segment,) = cut(name, builder.ops, {output: "output", update: "update"})
        segments.append(segment)
        given[name] = [
            x.encoding.to_bytes(inputs[int(n[1:])][0]) for n, x in segment.inputs.items()
        ]
        ideal = rule.compute(weights, *(x for x, _ in inputs))
        expected[name] = [ideal[n == "update"].flatten().numpy() for n in segment.outputs]
    compile_binary(Options(Target(find_soc(soc), True)), segments, folder / "work", folder / "bin")
    return {
        name: min(map(sqnr, expected[name], (HALF.from_bytes(y).numpy() for y in results)))
        for name, results in emulate(folder / "bin", given).items()
    }


@pytest.mark.parametrize("soc", ["SM8450", "SA8255", "SM8650", "SM8750", "SM8850"])
def test_each_generation_of_htp_follows_float(tmp_path, soc):
    """A SiLU that the compiler fuses into the convolution gives less than 48 dB."""
    found = figures(tmp_path, soc, REAL, [(1, 0), (16, 0), (32, 0), (64, 2)])
    assert len(found) == 4 and min(found.values()) > 50, found


def test_sizes_that_fill_no_tile(tmp_path):
    found = figures(tmp_path, "SM8650", ODD, [(1, 0), (2, 0), (7, 0), (12, 0), (33, 1), (40, 1)])
    assert len(found) == 6 and min(found.values()) > 50, found


def test_keys_that_are_alike_do_not_explode(tmp_path):
    found = figures(tmp_path, "SM8650", REAL, [(16, 0), (128, 4)], spread=0.02)
    assert len(found) == 2 and min(found.values()) > 40, found
