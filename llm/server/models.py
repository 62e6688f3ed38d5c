"""The files that a server holds, and which of them answers a request."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm.artifact.manifest import Manifest
from llm.errors import UserError
from llm.server.backends import Backend
from llm.server.errors import ApiError
from llm.server.options import Options
from llm.server.queue import Queue
from llm.server.runner import Runner

_TASKS = {"embeddings": "embed", "rerank": "rerank"}  # by endpoint; the others write text
# Clients know the context by the name that vLLM, OpenRouter or Groq gives it.
_CONTEXT_KEYS = ("max_model_len", "context_length", "context_window")


@dataclass(frozen=True)
class File:
    path: Path
    manifest: Manifest
    backend: Backend


class Served:
    """A file with its own runner and queue, so that an embedding never waits for a long reply."""

    def __init__(self, file: File, name: str, options: Options) -> None:
        self.file, self.name, self.task = file, name, file.manifest.recipe.task
        self.names = [name, *(adapter.name for adapter in file.manifest.program.adapters)]
        self.runner = Runner(file.backend, options.heartbeat_ms)
        self.queue = Queue(self.runner, options.queue)

    def cards(self, created: int) -> list[dict[str, Any]]:
        shared = {"object": "model", "created": created, "owned_by": "qnn-llm", "task": self.task}
        shared |= dict.fromkeys(_CONTEXT_KEYS, self.runner.context)
        return [
            {"id": name, **shared, **({} if name == self.name else {"parent": self.name})}
            for name in self.names
        ]

    def runners_name(self, asked: object) -> str | None:
        """For a base model beside adapters, if the runner knows it by another name than `asked`."""
        own = self.file.manifest.model.name
        return own if asked == self.name != own and len(self.names) > 1 else None

    def with_served_name(self, line: dict[str, Any]) -> dict[str, Any]:
        """A line of the runner's, which knows the base model only by the name in its file."""
        named = line.get("response", line)
        if named.get("model") == self.file.manifest.model.name:
            named["model"] = self.name
        return line


def served_files(files: Sequence[File], options: Options) -> list[Served]:
    """A file goes by its model's name or, if another has that too, by its own."""
    counts = Counter(file.manifest.model.name for file in files)
    served = [
        Served(file, file.path.stem if counts[name] > 1 else name, options)
        for file in files
        for name in [file.manifest.model.name]
    ]
    for name, count in Counter(name for own in served for name in own.names).items():
        if count > 1:
            raise UserError(
                f"{count} of the files' models and adapters would be named '{name}'",
                "rename a file or an adapter, or serve them on different ports",
            )
    return served


def choose(served: Sequence[Served], endpoint: str, asked: object) -> Served:
    """Clients often send a name of OpenAI's. That is no error while only one file can be meant."""
    if named := [own for own in served if asked in own.names]:
        return named[0]
    able = [own for own in served if own.task == _TASKS.get(endpoint, "generate")]
    if asked is None or len(able) < 2:
        return (able or served)[0]  # one that is not able says why
    raise unknown_model(able)


def unknown_model(served: Sequence[Served]) -> ApiError:
    names = [f"'{name}'" for own in served for name in own.names]
    message = f"this server has only the model{'s' * (len(names) > 1)} {', '.join(names)}"
    return ApiError(404, message, "model_not_found")
