"""An evaluation as one HTML page, with no script and nothing to fetch."""

import itertools
import math
import re
from importlib import resources
from typing import Any

import jinja2

from llm.quality import summary
from llm.quality.generation import divergence
from llm.quality.summary import Result
from llm.quality.verdict import headline

# From an SQNR that ruins a model to one that does no harm: dark to light, also in greyscale.
_RAMP = ((10, "600c30"), (20, "cc3a32"), (30, "f4964c"), (45, "fae2a0"), (65, "ecf2f0"))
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
        maps={key: _heat_map(result, key) for key in ("alone_db", "accumulated_db")},
        legend=range(_RAMP[0][0], _RAMP[-1][0] + 1, 5),
        chart=_chart(result),
        turns=[_turn(turn) for turn in result["generation"]],
    )


def _colour(db: float) -> str:
    db = min(max(db, _RAMP[0][0]), _RAMP[-1][0])
    (low, dark), (high, light) = next(p for p in itertools.pairwise(_RAMP) if db <= p[1][0])
    share = (db - low) / (high - low)
    channels = zip(bytes.fromhex(dark), bytes.fromhex(light), strict=True)
    mixed = (round(a + (b - a) * share) for a, b in channels)
    return f"#{bytes(mixed).hex()}"


def _heat_map(result: Result, key: str) -> dict[str, Any]:
    """A column for each layer, and a row for each tensor of the block, in its order.

    Tensors whose names differ only by a number share a row, which shows the worst of them.
    """
    errors = sorted(result["layers"], key=lambda error: error["order"])
    blocks = [error for error in errors if error["layer"] is not None]
    names: list[str] = []
    cells: dict[tuple[str, int], Result] = {}
    at = 0
    for error in blocks:
        name = re.sub(r"_\d+$", "", error["tensor"])
        if name not in names:  # mixed precision gives some layers tensors that others lack
            names.insert(at, name)
        place = name, error["layer"]
        if place not in cells:
            at = names.index(name) + 1
        cells[place] = min(cells.get(place, error), error, key=lambda e: e[key])
    layers = range(blocks[-1]["layer"] + 1)
    return {
        "layers": layers,
        "rows": {name: [cells.get((name, layer)) for layer in layers] for name in names},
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
