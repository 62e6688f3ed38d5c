"""Sets each build's tool calls beside the float model's, for the requests of `--requests`."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from llm.artifact.manifest import Manifest
from llm.base import console
from llm.quality.measure.float_chat import Answer, FloatChat, plain_message
from llm.quality.measure.htp import Htp
from llm.quality.measure.reference import Reference
from llm.quality.measure.requests import Request
from llm.simulation.model import Model

Completion = dict[str, Any]


@dataclass(frozen=True)
class CallCheck:
    requests: Sequence[Request]
    simulate: Callable[[Path], AbstractContextManager[Any]]  # opens an `llm.Session` on a file

    @property
    def positions(self) -> int:
        """The context that the longest request needs."""
        return max((request.positions for request in self.requests), default=0)

    def compare(
        self,
        reference: Reference,
        model: Model,
        builds: Sequence[tuple[Path, Manifest, Htp | None]],
    ) -> list[dict[str, Any] | None]:
        """The result's `calls` for each build of one float model, which runs once for all.

        Builds may share weights and differ in their template or stop ids. Then it runs again.
        """
        if not self.requests:
            return [None] * len(builds)
        results: list[dict[str, Any] | None] = []
        ideals: dict[str, list[Answer]] = {}
        for path, manifest, htp in builds:
            chat = FloatChat(reference, model, manifest.text)
            prompts = [chat.prompt(request) for request in self.requests]
            answers = [_answer(done, chat) for done in self._completions(path, htp)]
            if (key := repr((prompts, manifest.text.stop_ids))) not in ideals:
                ideals[key] = chat.answer(self.requests, [answer.ids for answer in answers])
            rows = zip(self.requests, prompts, ideals[key], answers, strict=True)
            results.append(_figures([_pair(path, *row) for row in rows]))
        return results

    def _completions(self, path: Path, htp: Htp | None) -> list[Completion]:
        """Requests with the same tools run in a row, so that the runner reuses its cache."""
        order = sorted(range(len(self.requests)), key=lambda i: self.requests[i].preamble)
        requests = [self.requests[i] for i in order]
        completions = _on_htp(htp, requests) if htp else self._simulated(path, requests)
        done = dict(zip(order, console.progress(completions, "requests", len(order)), strict=True))
        return [done[i] for i in range(len(order))]

    def _simulated(self, path: Path, requests: Sequence[Request]) -> Iterator[Completion]:
        with self.simulate(path) as session:
            yield from (session.chat(**request.body) for request in requests)


def _on_htp(htp: Htp, requests: Sequence[Request]) -> Iterator[Completion]:
    """One run of the runner answers all requests with the same tools."""
    for _, group in itertools.groupby(requests, lambda request: request.body["tools"]):
        files = []
        for i, request in enumerate(group):
            files.append(htp.folder / f"request-{i}.json")
            files[-1].write_text(json.dumps(request.body))
        output = htp.run(["--json", *(f"--request={file.name}" for file in files)], files)
        yield from map(json.loads, output.strip().split("\n"))


def _answer(completion: Completion, chat: FloatChat) -> Answer:
    choice, ids = completion["choices"][0], completion["runner"]["output_ids"]
    functions = [call["function"] for call in choice["message"].get("tool_calls", [])]
    calls = [{"name": f["name"], "arguments": json.loads(f["arguments"])} for f in functions]
    return Answer(calls, chat.spell(ids), ids, choice["finish_reason"] != "length")


def same_json(a: Any, b: Any) -> bool:
    """Keys may come in any order, and 1 equals 1.0. Unlike in Python, it does not equal true."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same_json(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same_json, a, b))
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)


def _pair(
    path: Path, request: Request, prompt: list[int], ideal: Answer, real: Answer
) -> dict[str, Any]:
    return {
        "file": request.file,
        "line": request.line,
        "message": plain_message(request.body["messages"][-1])["content"],
        "same": same_json(ideal.calls, real.calls),
        "same_prompt": prompt == request.prompts[path],
        "float": asdict(ideal),
        "build": asdict(real),
    }


def _figures(pairs: list[dict[str, Any]]) -> dict[str, Any]:
    def share(among: list[dict[str, Any]]) -> dict[str, Any]:
        same = sum(pair["same"] for pair in among)
        return {"requests": len(among), "same": same, "share": same / len(among) if among else None}

    return share(pairs) | {
        "where_float_calls": share([pair for pair in pairs if pair["float"]["calls"]]),
        "cut_off": sum(
            not (pair["float"]["stopped"] and pair["build"]["stopped"]) for pair in pairs
        ),
        "replies": pairs,
    }
