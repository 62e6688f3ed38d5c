"""Annealing after GPTQ."""

import itertools

import pytest
import torch

from llm.quant.anneal import Annealer
from llm.quant.gptq import Hessians
from llm.quant.rounding import round_matrix
from llm.quant.weights import choose_grid, dequantize
from llm.spec.scheme import WEIGHT_FORMATS

FOUR_BITS = [name for name, format in WEIGHT_FORMATS.items() if format.bits == 4]
WIDTH = 256
RANKS = torch.arange(1.0, WIDTH + 1)
SPECTRA = {  # the sizes of the inputs' main directions
    "as after a norm": torch.cat([torch.tensor([4.0]), RANKS[1:] ** -0.45]),
    "flat": torch.ones(WIDTH),
    "steep": torch.logspace(0, -2, WIDTH),
    "low rank": (RANKS <= 40).float(),
}


def problem(spectrum):
    """Weights, and inputs to fit on and to judge by."""
    torch.manual_seed(0)
    mixing = SPECTRA[spectrum][:, None] * torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q
    return torch.randn(64, WIDTH), *(torch.randn(2, 4000, WIDTH) @ mixing)


def rounded(weight, x, name, anneal):
    hessians = Hessians()
    hessians.add("x", x)
    return round_matrix(weight, WEIGHT_FORMATS[name], hessians.rounder("x"), anneal)


def row_errors(weight, stored, x):
    return (x @ (dequantize(**stored) - weight).T).square().sum(0)


@pytest.mark.parametrize("name", FOUR_BITS)
def test_it_leaves_a_tenth_less_error_than_gptq_on_new_inputs(name):
    weight, seen, unseen = problem("as after a norm")
    plain, annealed = (rounded(weight, seen, name, anneal) for anneal in (False, True))
    before, after = (row_errors(weight, stored, unseen).sum() for stored in (plain, annealed))
    assert after < 0.9 * before
    assert (annealed["values"].min(), annealed["values"].max()) == (-8, 7)


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("name", ["int4", "lpbq32"])
def test_no_row_gets_worse(name, spectrum):
    weight, x, _ = problem(spectrum)
    hessian = x.T @ x + torch.eye(WIDTH)
    grid, given = choose_grid(weight, WEIGHT_FORMATS[name]), rounded(weight, x, name, True)
    grid = type(grid)(grid.format, given["scales"], given.get("multipliers", grid.multipliers))
    values = Annealer(hessian, 0.9).improve(weight, grid, given["values"])
    errors = (dequantize(**grid.tensors(v)) - weight for v in (given["values"], values))
    before, after = (((e.double() @ hessian.double()) * e).sum(1) for e in errors)
    assert (after <= 1.001 * before).all()


def test_a_small_problem_comes_near_the_best_of_all_roundings():
    torch.manual_seed(0)
    weight, x = torch.randn(200, 10), torch.randn(100, 10) + torch.randn(100, 1)
    hessian, grid = x.T @ x, choose_grid(weight, WEIGHT_FORMATS["int4"])
    exact = weight / grid.steps()

    def loss(values):
        return (((values - exact) @ hessian) * (values - exact)).sum(-1)

    ups = torch.tensor(list(itertools.product((0, 1), repeat=10)))[:, None]
    best = loss((exact.floor() + ups).clamp(-8, 7)).amin(0).sum()
    nearest = grid.nearest(weight)
    assert loss(nearest).sum() > 1.4 * best
    assert loss(Annealer(hessian, 0.5).improve(weight, grid, nearest)).sum() < 1.1 * best


@pytest.mark.parametrize("name", FOUR_BITS)
def test_dead_rows_and_inputs_stay_zero(name):
    weight, seen, _ = problem("as after a norm")
    weight[3], seen[:, 5] = 0, 0
    for x in (seen, seen * 0):
        restored = dequantize(**rounded(weight, x, name, True))
        assert not restored[3].any()
        assert (restored - weight).square().mean() < 0.1


def test_threads_change_nothing(monkeypatch):
    weight, seen, _ = problem("as after a norm")
    results = []
    for threads in (1, 3, 100):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(rounded(weight, seen, "int4", True)["values"])
    assert all(torch.equal(results[0], other) for other in results[1:])
