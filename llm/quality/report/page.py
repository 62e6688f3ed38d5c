"""An evaluation as one HTML page, with no script and nothing to fetch."""

import itertools
import math
import re
from typing import Any

import jinja2

from llm.errors import printable
from llm.quality.diagnose.verdict import headline
from llm.quality.measure.generation import divergence
from llm.quality.report import calls_summary, side_summary, summary
from llm.quality.report.summary import Result

# From an SQNR that ruins a model to one that does no harm: dark to light, also in greyscale.
_RAMP = ((10, "600c30"), (20, "cc3a32"), (30, "f4964c"), (45, "fae2a0"), (65, "ecf2f0"))
_DECADES = 2  # at least, on the chart's axis


def render(result: Result) -> str:
    """Of one build, or of several side by side."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("llm.quality.report", "pages"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(colour=_colour, printable=printable)
    environment.globals.update(
        summary=summary,
        side=side_summary,
        calls_summary=calls_summary,
        headline=headline,
        heat_map=_heat_map,
        legend=range(_RAMP[0][0], _RAMP[-1][0] + 1, 5),
        chart=_chart,
        intervals=_intervals,
        shared_start=_shared_start,
    )
    return environment.get_template("report.html.jinja").render(result=result)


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


def _intervals(result: Result, part: str, key: str) -> dict[str, Any]:
    """The builds' error bars on an axis that holds zero. Places on it are percentages."""
    found = [(build["name"], build[part][key]) for build in result["builds"] if build[part]]
    spans = [
        [(estimate["value"] or 0) + side * (estimate["margin"] or 0) for side in (-1, 0, 1)]
        for _, estimate in found
    ]
    low, high = min(0, *itertools.chain(*spans)), max(0, *itertools.chain(*spans))

    def place(value: float) -> float:
        return round(100 * (value - low) / (high - low), 1) if high > low else 50

    rows = [(*row, *map(place, span)) for row, span in zip(found, spans, strict=True)]
    return {"zero": place(0), "rows": rows}


def _shared_start(text: str, ideal: str) -> str:
    """A reply up to where it leaves the float one."""
    return text[: len(ideal)][: divergence(ideal, text)]
