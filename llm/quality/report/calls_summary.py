"""The comparison of tool calls as text for a terminal. The report shows the same words."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from llm.errors import printable

Result = Mapping[str, Any]

_LONGEST = 200  # characters of a message or a reply


class Difference(NamedTuple):
    request: str
    sides: dict[str, str]  # what the float model and the build did


def share(figures: Result) -> str:
    if figures["share"] is None:
        return "-"
    return f"{figures['share']:.1%} ({figures['same']:,} of {figures['requests']:,})"


def headline(calls: Result) -> str:
    among = calls["where_float_calls"]
    rest = f"{share(among)} where float calls" if among["requests"] else "float never calls"
    return f"same calls as float: {share(calls)}, and {rest}"


def warnings(calls: Result) -> Iterator[str]:
    if count := calls["cut_off"]:
        yield (
            f"a reply reached its token limit in {count:,} of the requests, so a call may be "
            "missing; raise --max-tokens, or the request's own limit"
        )
    if other := [pair for pair in calls["replies"] if not pair["same_prompt"]]:
        yield (
            f"the runner's prompt differs from that of transformers in {len(other):,} of the "
            f"requests, first in {_place(other[0])}"
        )


def differences(calls: Result) -> Iterator[Difference]:
    for pair in calls["replies"]:
        if not pair["same"]:
            sides = {side: _outcome(pair[side]) for side in ("float", "build")}
            yield Difference(f"{_place(pair)}: {_short(pair['message'])}", sides)


def paragraphs(calls: Result) -> Iterator[list[str]]:
    for request, sides in differences(calls):
        yield [request, *(f"  {side}: {outcome}" for side, outcome in sides.items())]
    yield [headline(calls), *(f"  warning: {warning}" for warning in warnings(calls))]


def table_rows(builds: Sequence[Result]) -> list[list[str]]:
    """For the table of several builds."""
    if not builds[0]["calls"]:
        return []
    return [
        ["same calls", *(share(build["calls"]) for build in builds)],
        ["  where float calls", *(share(build["calls"]["where_float_calls"]) for build in builds)],
    ]


def _place(pair: Result) -> str:
    return printable(f"{pair['file']}, line {pair['line']}")


def _outcome(answer: Result) -> str:
    calls = [
        f"{call['name']} {json.dumps(call['arguments'], ensure_ascii=False)}"
        for call in answer["calls"]
    ]
    outcome = printable("; ".join(calls)) or f"no call: {_short(answer['text'])}"
    return outcome if answer["stopped"] else f"{outcome} (cut off)"


def _short(text: str) -> str:
    line = " ".join(text.split())
    return printable(line if len(line) <= _LONGEST else f"{line[: _LONGEST - 1]}…")
