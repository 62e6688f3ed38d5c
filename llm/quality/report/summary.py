"""An evaluation as text for a terminal."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from llm.artifact.figures import cells, one_line
from llm.base import console
from llm.errors import printable
from llm.quality.diagnose.verdict import headline
from llm.quality.report import calls_summary

Result = Mapping[str, Any]

BACKENDS = {"float": "float", "sim": "simulation", "htp": "HTP"}
FILE_COLUMNS = ("text", "tokens", "SQNR dB", "KL", "top-1", "perplexity", "in float")
PAIR_COLUMNS = ("pair", *FILE_COLUMNS[1:5])
TENSOR_COLUMNS = ("tensor", "bits", "alone dB", "accumulated dB", "clipped")
_WORST = 10


class Turn(NamedTuple):
    prompt: str
    replies: list[tuple[str, Result, Result]]  # a name, the reply, and its float model's


def pair_rows(result: Result) -> list[list[str]]:
    """Each pair of backends, for each kind of graph."""
    rows = []
    for graph, pairs in result["graphs"].items():
        for pair, figures in pairs.items():
            name = " / ".join(BACKENDS[backend] for backend in pair.split("_"))
            rows.append(
                [f"{graph}: {name}" if result["backend"] != "sim" else name, *cells(figures)[:4]]
            )
    return rows


def file_rows(result: Result) -> list[list[str]]:
    files = result["files"] if len(result["files"]) > 1 else {}
    return [[name, *cells(figures)] for name, figures in files.items()]


def worst_rows(result: Result) -> list[list[str]]:
    forms = "{name}", "{bits}", "{alone_db:.1f}", "{accumulated_db:.1f}", "{clipped:.3%}"
    return [[form.format(**error) for form in forms] for error in result["layers"][:_WORST]]


def reply_notes(reply: Result) -> str:
    notes = [f"{len(reply['ids'])} tokens", "stops" if reply["stopped"] else "cut off"]
    notes.append(f"{reply['repetition']:.0%} repeated")
    for other, shared in reply["diverges"].items():
        name = BACKENDS[other]
        notes.append(
            f"same as {name}" if shared is None else f"leaves {name} at token {shared + 1}"
        )
    return ", ".join(notes)


def turns(result: Result) -> Iterator[Turn]:
    for turn in result["generation"]:
        own = turn["replies"]
        yield Turn(turn["prompt"], [(BACKENDS[name], own[name], own["float"]) for name in own])


def turn_lines(turn: Turn) -> list[str]:
    lines = [f"> {_quoted(turn.prompt)}"]
    for name, reply, _ in turn.replies:
        lines += [f"  {name} ({reply_notes(reply)})", f"    {_quoted(reply['text'])}"]
    return lines


def summary(result: Result) -> str:
    return "\n\n".join("\n".join(lines) for lines in _paragraphs(result))


def _paragraphs(result: Result) -> Iterator[list[str]]:
    yield [result["title"], one_line(result)]
    if result["backend"] != "sim":
        yield [console.table(PAIR_COLUMNS, *pair_rows(result))]
    if rows := file_rows(result):
        yield [console.table(FILE_COLUMNS, *rows)]
    yield from map(turn_lines, turns(result))
    if result["layers"]:
        yield [console.table(TENSOR_COLUMNS, *worst_rows(result))]
        yield [
            console.table(["layer", "worst tensor", "alone dB", "output dB"], *_layer_rows(result))
        ]
    if result["calls"]:
        yield from calls_summary.paragraphs(result["calls"])
    verdict = result["verdict"]
    yield [
        f"verdict: {headline(verdict)}",
        *(f"  {finding}" for finding in verdict["findings"]),
        *(f"  warning: {warning}" for warning in verdict["warnings"]),
        *(f"  fix: {advice}" for advice in verdict["advice"]),
    ]


def _layer_rows(result: Result) -> Iterator[list[str]]:
    blocks = sorted(
        (e for e in result["layers"] if e["layer"] is not None), key=lambda e: e["order"]
    )
    for layer, group in itertools.groupby(blocks, lambda e: e["layer"]):
        errors = list(group)
        worst = min(errors, key=lambda e: e["alone_db"])
        output = errors[-1]["accumulated_db"]
        yield [str(layer), worst["tensor"], f"{worst['alone_db']:.1f}", f"{output:.1f}"]


def _quoted(text: str) -> str:
    """On one line."""
    return printable(text).replace("\n", r"\n")
