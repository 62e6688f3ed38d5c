"""Several builds side by side, as text for a terminal. The report shows the same rows."""

import math
from collections.abc import Iterator

from llm.artifact.figures import perplexity
from llm.base import console
from llm.quality.diagnose.verdict import headline
from llm.quality.report import calls_summary, summary
from llm.quality.report.summary import Result, Turn

FIGURES = {"kl": "KL", "top1": "top-1 %", "sqnr_db": "SQNR dB", "log_ppl": "log perplexity"}
COST_NOTE = "Cycles and DDR traffic are the compiler's estimates, for one token."


def with_margin(key: str, estimate: Result, sign: str = "") -> str:
    """Rounded to two digits of the margin, or without one to three of the value."""
    if estimate["value"] is None:
        return "-"
    scale = 100 if key == "top1" else 1
    value, margin = scale * estimate["value"], scale * (estimate["margin"] or 0)
    places = min(max(1 - math.floor(math.log10(margin or abs(value) / 10 or 10)), 0), 9)
    bar = "" if estimate["margin"] is None else f" ± {margin:.{places}f}"
    return f"{value:{sign}z.{places}f}{bar}"


def header(result: Result) -> list[str]:
    return ["", *(build["name"] for build in result["builds"])]


def accuracy_rows(result: Result) -> list[list[str]]:
    builds = result["builds"]
    rows = []
    for key, name in FIGURES.items():
        rows.append([name, *(with_margin(key, build["figures"][key]) for build in builds)])
        gaps = (with_margin(key, build["difference"][key], "+") for build in builds[1:])
        rows.append(["  difference", "", *gaps])
    for name, key in (("perplexity", "ppl"), ("  in float", "ppl_float")):
        rows.append([name, *(perplexity(build[key]) for build in builds)])
    rows += calls_summary.table_rows(builds)
    return [*rows, ["verdict", *(headline(build["verdict"]) for build in builds)]]


def accuracy_note(result: Result) -> str:
    first = result["builds"][0]
    note = f"On {first['tokens']:,} tokens. Differences are from {first['name']}"
    if first["figures"]["kl"]["margin"] is None:
        return f"{note}. The text is too short for error bars."
    return f"{note}, and ± gives 95% intervals, from {result['blocks']} blocks of the text."


def cost_rows(result: Result) -> list[list[str]]:
    """Without the estimates that the compiler gave for no build."""
    columns = [_costs(build) for build in result["builds"]]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    return [row for row in rows if set(row[1:]) != {"-"}]


def _costs(build: Result) -> dict[str, str]:
    costs = {
        "model": build["model"],
        "scheme": build["scheme"],
        "cache bits": str(build["kv_bits"]),
        "SoC": build["soc"],
        "loads on emulator": "yes" if build["emulator"] else "no",
        "file": console.size(build["file_bytes"]),
        "at context": f"{build['steps'][0]['context']:,}",
    }
    for kind in ("decode", "prefill"):
        step: Result = next((step for step in build["steps"] if step["kind"] == kind), {})
        cycles, traffic = (step.get(key) for key in ("est_cycles", "ddr_bytes"))
        costs[f"{kind}, est. cycles"] = f"{cycles / step['tokens']:,.0f}" if cycles else "-"
        costs[f"{kind}, est. DDR"] = console.size(traffic / step["tokens"]) if traffic else "-"
    return costs


def file_rows(result: Result) -> list[list[str]]:
    """The KL on each text, if there are several."""
    names, builds = result["builds"][0]["files"], result["builds"]
    rows = [[name, *(f"{build['files'][name]['kl']:#.3g}" for build in builds)] for name in names]
    return rows if len(rows) > 1 else []


def turns(result: Result) -> Iterator[Turn]:
    """Each prompt with every build's replies, and the float one just once where it is shared."""
    builds = result["builds"]
    for i, turn in enumerate(builds[0]["generation"]):
        replies = []
        for build in builds:
            own = build["generation"][i]["replies"]
            for backend, reply in own.items():
                name = f"{build['name']}, {summary.BACKENDS[backend]}"
                if backend == "float" and build["same_float"]:
                    if build is not builds[0]:
                        continue
                    name = "float"
                replies.append((name, reply, own["float"]))
        yield Turn(turn["prompt"], replies)


def side_summary(result: Result) -> str:
    """Each build's own findings come first, so that the comparison stays on the screen."""
    parts = [summary.summary(build | {"files": {}, "generation": []}) for build in result["builds"]]
    parts += ["\n".join(summary.turn_lines(turn)) for turn in turns(result)]
    names = header(result)
    gap = [""] * len(names)
    rows = [names, *cost_rows(result), gap]
    if by_file := file_rows(result):
        rows += [*([f"KL on {name}", *cells] for name, *cells in by_file), gap]
    table = console.table(*rows, *accuracy_rows(result)).splitlines()
    parts += [result["title"], "\n".join(map(str.rstrip, table))]
    parts += [f"{accuracy_note(result)}\n{COST_NOTE}", "\n".join(result["findings"])]
    return "\n\n".join(parts)
