"""Each op rule on the emulator against the simulation, over random shapes and extreme encodings.

python tests/support/op_sweep.py [ROUNDS [SEED [SOC [OP...]]]]    # prints each op's worst cases
"""

import math
import random
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional

from llm.base.files import digest
from llm.model import marks
from llm.qnn.ir import Filter, Value
from llm.qnn.lowering.builder import Builder, Declined
from llm.qnn.lowering.emit import RULES, cut
from llm.quality.diagnose.trial import Trial, run_trials
from llm.quant.encoding import SIGNED_UNIT, UNIT, Encoding
from llm.quant.hadamard import rotate
from llm.quant.ranges import masked
from llm.quant.rounding import prefixed, round_matrix
from llm.quant.simulate import truncate_softmax
from llm.quant.sums import linear_truncation, truncate_product
from llm.quant.weights import dequantize
from llm.spec.scheme import WEIGHT_FORMATS
from llm.spec.socs import find_soc

GRAPHS = 200  # in one binary: the emulator cannot load many more


def rms(x):
    return x.square().mean().sqrt().item()


class Case:
    """One call of a rule. A maker draws its inputs with `tensor`, and ends with `call`."""

    def __init__(self, name, rng, folder, soc="SM8650"):
        self.name, self.rng, self.folder, self.soc = name, rng, folder, find_soc(soc)
        self.inputs, self.real, self.notes, self.slack = {}, {}, [], 0
        self.truncate = lambda y: y
        self.rows = rng.choice([(1, 1), (1, 8), (1, 20), (8, 4), (8, 5)])
        self.width = rng.choice([16, 24, 64, 128, 200, 576])

    def size(self, low=-3, high=4):
        return 10 ** self.rng.uniform(low, high)

    def encoding(self, x, bits=16, symmetric=False):
        """With up to 300 times the room that it needs, as beside an attention sink."""
        room = self.rng.choice([1, 1.5, 3, 30, 300] if bits == 16 else [1, 1.5])
        low, high = x.min().item() * room, x.max().item() * self.rng.choice([1, room, room])
        return Encoding.covering(low, high, bits, symmetric)

    def tensor(self, shape=None, size=None, bits=16, symmetric=False):
        x = torch.randn(shape or (1, *self.rows, self.width)) + self.rng.choice([0, 0, 0, 3, -3])
        x *= size or self.size()
        return self.given(x, self.encoding(x, bits, symmetric))

    def given(self, x, encoding):
        value = Value(f"{self.name}_x{len(self.inputs)}", tuple(x.shape), encoding)
        self.inputs[value.name], self.real[value] = x, encoding.simulate(x)
        return value

    def call(self, op, function, *args, encoding=None, bits=16):
        def result(shaken=0):
            real = {
                x: t + shaken * x.encoding.scale * torch.randn(x.shape)
                for x, t in self.real.items()
            }
            self.values = real
            return function(*(real.get(x, x) if isinstance(x, Value) else x for x in args))

        exact = self.exact = result()
        self.output = encoding or self.encoding(exact, bits)
        # The error allowed: what noise of one step in each input does, and some of the output's.
        self.slack += rms(result(shaken=1) - exact) + 3 * self.output.scale
        self.expected = self.output.simulate(self.truncate(exact))
        b = Builder(self.name, exact, self.output, self.soc.half_scales)
        y = b.convert(RULES[op](b, *args), self.output)
        self.trial = Trial(cut(self.name, b.ops, {y: "y"}), self.inputs)

    def error(self):
        """The RMS of the emulator's difference from the simulation. Up to 1 is allowed."""
        return rms(self.trial.buffers["y"] - self.expected) / self.slack

    def __str__(self):
        tensors = [f"{list(x.shape)} {x.encoding}" for x in self.real]
        return f"{self.name} {' '.join(self.notes)}: {', '.join(tensors)} -> {self.output}"


def unary(op, function, *rest, encoding=None):
    return lambda c: c.call(op, function, c.tensor(), *rest, encoding=encoding)


def binary(op, function):
    return lambda c: c.call(op, function, c.tensor(), c.tensor())


def move(op, function, *rest):
    def make(c):
        x = c.tensor(bits=c.rng.choice([8, 16]))
        c.call(op, function, x, *rest, encoding=x.encoding)

    return make


def linear(c):
    name = c.rng.choice(["int16", "int8", "int4", "lpbq32"])
    if (name == "int16" and not c.soc.wide_matmul) or (name == "lpbq32" and not c.soc.lpbq):
        raise Declined
    bits = c.rng.choice([8, 16]) if name == "int8" else 16
    c.width, outputs, size = c.rng.choice([64, 576, 2048]), c.rng.choice([32, 200]), c.size(-3, 2)
    weight = torch.randn(outputs, c.width) * size * torch.randn(outputs, 1).exp()
    weight[:4] *= torch.tensor([0, 1e-8, 1e-5, 1e-3])[:, None]  # pruned and faint channels
    x, bias = c.tensor(bits=bits), None
    if c.rng.random() < 0.5:
        bias = torch.randn(outputs) * (c.real[x] @ weight.T).std() * c.size(-2, 2)
    call_linear(c, x, weight, bias, name, c.rng.random() < 0.5, bits=bits)


def grouped(c):
    size = c.rng.choice([128, 64, 86, 1])
    c.width = size * c.rng.choice([2, 12])
    weight = rotate(torch.eye(size)).repeat(c.width // size, 1)
    call_linear(c, c.tensor(), weight, None, "int8", c.rng.random() < 0.5)


def call_linear(c, x, weight, bias, name, round_sums, **output):
    format, file = WEIGHT_FORMATS[name], c.folder / c.name
    stored = round_matrix(weight, format)
    weight = dequantize(**stored)
    stored |= {} if bias is None else {"bias": bias}
    save_file(prefixed("w", stored), file)
    c.notes += [name, *stored, f"{round_sums=}"]
    methods = round_sums, c.soc.half_scales
    c.truncate = lambda y: linear_truncation(stored, x.encoding, c.output, *methods)(y)
    place = f"{c.name}.w", file, digest(file), "w", format.bits, range(len(weight))
    filter = Filter(*place, round_sums)

    def product(x, *_):
        return functional.linear(x, torch.block_diag(*weight.chunk(groups)), bias)

    groups = x.shape[-1] // weight.shape[1]
    c.call("linear", product, x, filter, stored["scales"], bias, groups, **output)
    if len(c.trial.segments[0].ops) > 1:  # a huge bias has its own op, which is not simulated
        c.slack += rms(c.truncate(c.exact) - c.exact) * 2


def rms_norm(c):
    gain = c.rng.choice([torch.ones(c.width), torch.randn(c.width) * c.size(-2, 2)])
    eps = c.rng.choice([1e-5, 1e-6])
    c.notes += [f"eps={eps}", f"gain={gain.abs().max():.3g}"]
    c.call(
        "rms_norm", lambda x, *_: torch.rms_norm(x, gain.shape, gain, eps), c.tensor(), gain, eps
    )


def masked_softmax(c):
    c.width = c.rng.choice([64, 128, 135, 1024])
    scores = c.tensor(size=c.size(-1, 4))
    wider = masked(scores.encoding)
    hidden = torch.rand(scores.shape) < c.rng.choice([0.1, 0.9])
    hidden[..., 0] = False
    depth = Encoding.covering(-(wider.high - wider.low) * c.rng.choice([1, 1, 50]), 0, 16)
    mask = c.given(torch.zeros(scores.shape).masked_fill(hidden, -math.inf), depth)
    c.real[mask] = c.inputs[mask.name]

    def function(x, _):
        return marks.masked_softmax(x, c.real[mask])

    c.truncate = truncate_softmax
    c.call("masked_softmax", function, scores, mask, encoding=UNIT)


def softmax(c):
    c.truncate = truncate_softmax
    c.call("softmax", torch.softmax, c.tensor(), -1, encoding=UNIT)


def matmul(c):
    columns, bits = c.rng.choice([16, 128, 1024]), c.rng.choice([8, 16])
    bits = bits if c.soc.wide_matmul else 8
    if c.rng.random() < 0.5:
        x = c.tensor()
    else:
        c.width = c.rng.choice([128, 1024, 4096])
        x = c.given((torch.randn(1, *c.rows, c.width) * c.size(-1, 1)).softmax(-1), UNIT)
        columns = min(columns, 128)
    y = c.tensor((1, 1, c.width, columns), bits=bits, symmetric=True)
    if bits == 16:  # it is summed in parts, each truncated, and the simulation truncates once
        c.slack += x.encoding.scale * y.encoding.scale * 2**16
    c.truncate = lambda product: truncate_product(product, x.encoding, y.encoding)
    c.call("matmul", torch.matmul, x, y)


def convert(c):
    bits = c.rng.choice([(16, 8), (8, 16), (16, 16)])
    c.call("cached", torch.clone, c.tensor(bits=bits[0]), bits=bits[1])


def silu(c):
    x = c.tensor()
    c.slack += rms(c.real[x]) * 3 * UNIT.scale  # the sigmoid is a tensor of its own
    c.call("silu", functional.silu, x)


def gelu(c):
    c.slack += 0.003  # the precision of HTP's table
    c.call("gelu", functional.gelu, c.tensor())


def clamp(c):
    size = c.size()
    c.call("clamp", torch.clamp, c.tensor(size=size), -size * c.rng.random(), size)


def cat(c):
    parts = [c.tensor(), c.tensor()]
    c.call("cat", lambda *_: torch.cat([c.values[x] for x in parts], 3), parts, 3)


MAKERS = {
    **{f.__name__: f for f in (linear, grouped, rms_norm, masked_softmax, matmul, convert)},
    **{f.__name__: f for f in (softmax, silu, gelu, clamp, cat)},
    **{op: binary(op, getattr(torch, op)) for op in ("add", "sub", "mul", "maximum", "minimum")},
    **{op: unary(op, getattr(torch, op)) for op in ("neg", "abs", "square", "relu")},
    "sigmoid": unary("sigmoid", torch.sigmoid, encoding=UNIT),
    "tanh": unary("tanh", torch.tanh, encoding=SIGNED_UNIT),
    "div": unary("div", torch.div, 0.03),
    "mean": unary("mean", torch.mean, -1, True),
    "reshape": move("reshape", torch.reshape, (1, 1, -1, 8)),
    "permute": move("permute", torch.permute, (0, 3, 1, 2)),
    "transpose": move("transpose", torch.transpose, 2, 3),
    "getitem": move("getitem", torch.Tensor.__getitem__, (..., slice(3, 12))),
}


def draw(op, number, seed, soc, folder):
    rng = random.Random(f"{seed} {op} {number}")
    torch.manual_seed(rng.getrandbits(32))
    case = Case(f"{op}{number}", rng, folder, soc)
    MAKERS[op](case)
    return case


def sweep(rounds, seed, soc="SM8650", ops=()):
    """The cases of each op, after they have run. One that gives HTP no work is left out."""
    cases = {op: [] for op in ops or MAKERS}
    with tempfile.TemporaryDirectory() as folder:
        for op, own in cases.items():
            for i in range(rounds):
                try:
                    case = draw(op, i, seed, soc, Path(folder))
                except Declined:
                    continue
                own += [case] if case.trial.segments else []
        trials = [case.trial for own in cases.values() for case in own]
        for start in range(0, len(trials), GRAPHS):
            run_trials("sweep", find_soc(soc), trials[start : start + GRAPHS])
    return cases


if __name__ == "__main__":
    rounds, seed, soc = [*sys.argv[1:4], *["20", "0", "SM8650"][len(sys.argv[1:4]) :]]
    for op, own in sweep(int(rounds), int(seed), soc, sys.argv[4:]).items():
        own.sort(key=Case.error, reverse=True)
        print(f"{op}:", *(f"{case.error():.2g}" for case in own[:12]))
        for case in own:
            if case.error() > 1:
                print(f"    {case.error():.3g} times the error allowed: {case}")
