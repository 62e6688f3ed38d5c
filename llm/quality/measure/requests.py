"""The chat requests of `--requests`, read and checked. Importing this does not import torch."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm.artifact.manifest import Manifest
from llm.base import console
from llm.corpus.json_records import json_records
from llm.corpus.reading import read_text
from llm.errors import UserError
from llm.quality.options import MAX_TOKENS, Options
from llm.runtime import native

_GREEDY = {"temperature": 0, "repetition_penalty": 1}
_IGNORED = (
    *("top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "seed", "stop"),
    *("model", "stream", "stream_options", "logprobs", "top_logprobs"),
)


@dataclass(frozen=True)
class Request:
    file: str
    line: int
    body: dict[str, Any]  # greedy, with a `max_tokens` that fits every build
    prompts: dict[Path, list[int]]  # the ids that the runner makes of it, for each build

    @property
    def positions(self) -> int:
        """The most tokens that the prompt and the reply take together."""
        return max(map(len, self.prompts.values())) + int(self.body["max_tokens"])

    @property
    def preamble(self) -> str:
        """Equal for the requests whose prompts start with the same system prompt and tools."""
        first = self.body["messages"][0]
        return json.dumps([self.body["tools"], first if _is_system(first) else None])


def read_requests(builds: Sequence[tuple[Path, Manifest]], options: Options) -> list[Request]:
    """Those that allow a call. Raises UserError for the first that a build would refuse."""
    records = [record for file in dict.fromkeys(options.requests) for record in _records(file)]
    if not records:
        return []
    bodies = [_greedy(body, options.system) for _, _, body in records]
    answers = {path: _tokenize(path, bodies) for path, _ in builds}
    context = min(max(manifest.recipe.context) for _, manifest in builds)
    requests = []
    for i, ((file, line, _), body) in enumerate(zip(records, bodies, strict=True)):
        place = f"{file}, line {line}"
        for path, own in answers.items():
            if "error" in own[i]:
                raise UserError(
                    f"{place}: {path.name} refuses the request: {own[i]['error']['message']}"
                )
        if body.get("tools") and body.get("tool_choice") != "none":
            prompts = {path: own[i]["prompt_ids"] for path, own in answers.items()}
            longest = max(map(len, prompts.values()))
            body = _limited(body, place, options.max_tokens or MAX_TOKENS, longest, context)
            requests.append(Request(file, line, body, prompts))
    if not requests:
        raise UserError(
            "none of the requests allows a tool call",
            "give requests that have 'tools', and a 'tool_choice' other than 'none'",
        )
    if skipped := len(records) - len(requests):
        console.warn(f"leaving out {skipped} of {len(records)} requests, which allow no tool call")
    return requests


def _records(file: Path) -> Iterator[tuple[str, int, dict[str, Any]]]:
    line = 0
    for line, body in json_records(read_text(file), file):
        if not (isinstance(body, dict) and isinstance(body.get("messages"), list)):
            raise UserError(
                f"{file}, line {line}: this is not a chat request",
                'write each as {"messages": [...], "tools": [...]}',
            )
        yield str(file), line, body
    if not line:
        raise UserError(f"{file} holds no request")


def _is_system(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") in ("system", "developer")


def _greedy(body: dict[str, Any], system: str | None) -> dict[str, Any]:
    body = {key: value for key, value in body.items() if value is not None and key not in _IGNORED}
    messages = body["messages"]
    if system is not None and messages and not _is_system(messages[0]):
        body["messages"] = [{"role": "system", "content": system}, *messages]
    return body | _GREEDY


def _tokenize(pte: Path, bodies: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each request the runner's `prompt_ids`, or its `error`. No graph is loaded."""
    command = [str(native.runner_path()), f"--model={pte}", "--tokenize", "--request=-"]
    lines = "".join(f"{json.dumps(body)}\n" for body in bodies)
    done = subprocess.run(command, input=lines.encode(), capture_output=True)
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    if len(answers) != len(bodies):
        said = done.stderr.decode(errors="replace").rpartition("error: ")[2].strip()
        raise UserError(f"the runner could not read the requests for {pte}: {said}")
    return answers


def _limited(
    body: dict[str, Any], place: str, default: int, prompt: int, context: int
) -> dict[str, Any]:
    """The request with one limit on its reply, for the builds and the float model alike."""
    body = dict(body)
    wanted = body.pop("max_completion_tokens", body.get("max_tokens", default))
    if wanted == 0:
        raise UserError(
            f"{place}: the request allows 0 tokens, so it has no reply to compare",
            "raise its limit, or remove it",
        )
    if prompt >= context:
        raise UserError(
            f"{place}: the prompt has {prompt:,} tokens, and the context holds {context:,}",
            "shorten the request, or export with a longer --context",
        )
    return body | {"max_tokens": min(int(wanted), context - prompt)}
