"""The figures of an accuracy check, as text."""

from collections.abc import Mapping
from typing import Any


def one_line(figures: Mapping[str, Any]) -> str:
    tokens, sqnr, kl, top1, ppl, ppl_float = cells(figures)
    return (
        f"SQNR {sqnr} dB, KL {kl}, top-1 {top1}, perplexity {ppl} (float {ppl_float}), "
        f"on {tokens} tokens"
    )


def vectors_line(figures: Mapping[str, Any]) -> str:
    if "score_error" in figures:
        found = f"scores off by {figures['score_error']:.4f} (at most {figures['worst']:.4f})"
    else:
        found = f"cosine {figures['cosine']:.5f} (at least {figures['worst']:.5f})"
    if "neighbours" in figures:
        found += f", {figures['neighbours']:.1%} of the ten nearest"
    return f"{found}, on {figures['texts']:,} passages"


def cells(figures: Mapping[str, Any]) -> list[str]:
    """Tokens, SQNR, KL, top-1, perplexity, and that of the float model."""
    return [
        f"{figures['tokens']:,}",
        f"{figures['sqnr_db']:.1f}",
        f"{figures['kl']:#.3g}",
        f"{figures['top1']:.1%}",
        perplexity(figures["ppl"]),
        perplexity(figures["ppl_float"]),
    ]


def perplexity(value: float | None) -> str:
    return "-" if value is None else format(value, ",.2f" if value < 1e6 else ".2e")
