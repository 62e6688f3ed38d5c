"""Thresholds that make an evaluation a gate for CI. Importing this does not import torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Gate:
    """The flags of `llm.eval` by the same names."""

    min_sqnr: float | None = None
    max_kl: float | None = None
    min_top1: float | None = None
    max_ppl_ratio: float | None = None
    min_agreement: float | None = None
    min_same_calls: float | None = None
    strict: bool = False

    def misses(self, result: Mapping[str, Any]) -> list[str]:
        misses = []
        for flag, what, value in _figures(result):
            limit = getattr(self, flag)
            if limit is None:
                continue
            spelt = f"--{flag.replace('_', '-')} {limit:g}"
            if value is None:
                misses.append(f"{spelt}: the text is too short to have a {what}")
            elif not (value >= limit if flag.startswith("min") else value <= limit):
                misses.append(f"{spelt}: the {what} is {value:.5g}")
        if self.min_agreement is not None and "sim_htp" not in result["graphs"]["prefill"]:
            misses.append("--min-agreement: there is no simulation to agree with")
        if self.strict:
            misses += [f"--strict: there is a {f} fault" for f in result["verdict"]["faults"]]
        return misses


def _figures(result: Mapping[str, Any]) -> Iterator[tuple[str, str, float | None]]:
    yield "min_sqnr", "SQNR in dB", result["sqnr_db"]
    yield "max_kl", "KL", result["kl"]
    yield "min_top1", "top-1 agreement", result["top1"]
    yield "max_ppl_ratio", "perplexity ratio", result["ppl"] and result["ppl"] / result["ppl_float"]
    if result["calls"]:
        yield "min_same_calls", "share of requests with the same calls", result["calls"]["share"]
    for graph, pairs in result["graphs"].items():
        if "sim_htp" in pairs:
            yield "min_agreement", f"{graph} graph's agreement in dB", pairs["sim_htp"]["sqnr_db"]
