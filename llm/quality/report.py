"""An evaluation as one HTML page, with no script and nothing to fetch."""

import itertools
import math
from importlib import resources
from typing import Any

import jinja2

from llm.quality import summary
from llm.quality.generation import divergence
from llm.quality.summary import Result
from llm.quality.verdict import headline

# From an SQNR that ruins a model to one that does no harm: dark to light, also in greyscale.
_RAMP = ((10, (96, 12, 48)), (20, (204, 58, 50)), (30, (244, 150, 76)), (45, (250, 226, 160)),
         (65, (236, 242, 240)))  # fmt: skip
_DECADES = 2  # at least, on the chart's axis


def render(result: Result) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["colour"] = _colour
    source = (resources.files("llm.quality") / "report.html.jinja").read_text("utf-8")
    return environment.from_string(source).render(
        result=result,
        summary=summary,
        headline=headline(result["verdict"]),
        map=_heat_map(result),
        legend=range(_RAMP[0][0], _RAMP[-1][0] + 1, 5),
        chart=_chart(result),
        turns=[_turn(turn) for turn in result["generation"]],
    )


def _colour(db: float) -> str:
    db = min(max(db, _RAMP[0][0]), _RAMP[-1][0])
    (low, dark), (high, light) = next(p for p in itertools.pairwise(_RAMP) if db <= p[1][0])
    share = (db - low) / (high - low)
    mixed = (round(a + (b - a) * share) for a, b in zip(dark, light, strict=True))
    return f"#{bytes(mixed).hex()}"


def _heat_map(result: Result) -> dict[str, Any]:
    """A row for each tensor of the block, in its order, and a column for each layer."""
    errors = sorted(result["layers"], key=lambda error: error["order"])
    blocks = [error for error in errors if error["layer"] is not None]
    tensors: list[str] = []
    for _, group in itertools.groupby(blocks, lambda error: error["layer"]):
        at = 0
        for error in group:  # mixed precision gives some layers tensors that others lack
            if error["tensor"] not in tensors:
                tensors.insert(at, error["tensor"])
            at = tensors.index(error["tensor"]) + 1
    layers = range(blocks[-1]["layer"] + 1)
    found = {(error["tensor"], error["layer"]): error for error in blocks}
    return {
        "layers": layers,
        "rows": {tensor: [found.get((tensor, layer)) for layer in layers] for tensor in tensors},
        "ends": [error for error in errors if error["layer"] is None],
    }


def _chart(result: Result) -> dict[str, Any]:
    """KL by position on a logarithmic axis. Heights are percentages."""
    logs = [math.log10(max(part["kl"], 1e-9)) for part in result["positions"]]
    top = math.ceil(max(logs))
    bottom = min(math.floor(min(logs) - 0.1), top - _DECADES)

    def height(log: float) -> float:
        return round(100 * (log - bottom) / (top - bottom), 1)

    return {
        "bars": list(zip(result["positions"], map(height, logs), strict=True)),
        "ticks": [(f"{10.0**log:g}", height(log)) for log in range(bottom, top + 1)],
    }


def _turn(turn: Result) -> dict[str, Any]:
    """Each reply cut where it leaves the float one."""
    ideal = turn["replies"]["float"]["text"]
    replies = []
    for backend, reply in turn["replies"].items():
        shared = reply["text"][: len(ideal)][: divergence(ideal, reply["text"])]
        name, notes = summary.BACKENDS[backend], summary.reply_notes(reply)
        replies.append((name, shared, reply["text"][len(shared) :], notes))
    return {"prompt": turn["prompt"], "replies": replies}
