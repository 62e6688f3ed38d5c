"""The check and the evaluation of an embedder or a reranker."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from llm.artifact.figures import vectors_line
from llm.artifact.manifest import Manifest, VectorFigures
from llm.base import console
from llm.errors import UserError
from llm.quality.check import against_htp, check_windows
from llm.quality.evaluate import open_build, open_htp
from llm.quality.measure.vectors import float_results, read_passages, vector_figures
from llm.quality.options import TOKENS, Options
from llm.runtime.c_api import batches
from llm.simulation.layerwise import Simulation
from llm.simulation.model import Model
from llm.spec.socs import Soc
from llm.stages.assembly.readout import pooled_states, projection
from llm.text.readout import query_of

_TOKENS = 3072  # of the check: enough texts to have ten nearest
# A build beyond these is broken. The first is a mean cosine, and the second a score's mean error.
_LIMITS = {
    "16a16w": (0.999, 0.01),
    "16a8w": (0.995, 0.02),
    "8a8w": (0.95, 0.1),
    "16a4w": (0.9, 0.15),
}


def measure(simulation: Simulation, soc: Soc) -> VectorFigures:
    model = simulation.quantized.model
    _, _, sequences = _texts(model, Options(tokens=_TOKENS))
    with console.busy("check"):
        states = pooled_states(simulation, sequences)
    real = model.readout.finish(torch.nn.functional.linear(states, *projection(simulation)))
    figures = _against_float(model, sequences, real)
    console.say(f"accuracy   {vectors_line(figures)} of held-out text, simulated")
    against_htp(simulation, soc, check_windows(model))
    return figures


def require_passed(figures: VectorFigures, path: Path) -> None:
    if not figures["passed"]:
        raise UserError(
            f"{path} was written, but fails the accuracy check: {vectors_line(figures)}",
            "use a wider --scheme, or --calibration with texts like yours\n"
            "   or: skip the check with --no-check",
        )


def evaluate(
    path: Path,
    manifest: Manifest,
    options: Options,
    simulate: Callable[[Path], AbstractContextManager[Any]],
) -> VectorFigures:
    """The texts go through the runner, packed as in use. The caller keeps the cache in use."""
    opened = open_build(path, manifest, options)
    model = opened.model
    query, passages, sequences = _texts(model, options)
    requests = [
        {"query": query, "documents": texts}
        if model.settings.task == "rerank"
        else {"input": texts}
        for texts in batches(passages)
    ]
    with open_htp(opened, options, max(map(len, sequences))) as htp, console.busy("texts"):
        if htp:
            replies = []
            for request in requests:
                (file := htp.folder / "request.json").write_text(json.dumps(request))
                replies.append(json.loads(htp.run(["--request", file.name], [file])))
        else:
            with simulate(path) as session:
                replies = [session.request(request) for request in requests]
    real = torch.tensor([row for reply in replies for row in _rows(reply)])
    return _against_float(model, sequences, real)


def _rows(reply: dict[str, Any]) -> list[list[float]]:
    if "data" in reply:
        return [item["embedding"] for item in reply["data"]]
    return [[own["relevance_score"]] for own in sorted(reply["results"], key=lambda r: r["index"])]


def _texts(model: Model, options: Options) -> tuple[str, list[str], list[list[int]]]:
    """A query for a reranker, the passages, and the runner's sequence for each."""
    passages = read_passages(model, options.text, options.tokens or TOKENS[options.backend])
    if not passages:
        raise UserError("no passage of the text fits the context", "export with a larger --context")
    query = query_of(passages[0])
    return query, passages, [model.readout.ids(text, query=query) for text in passages]


def _against_float(model: Model, sequences: list[list[int]], real: torch.Tensor) -> VectorFigures:
    figures = vector_figures(model.settings.task, float_results(model, sequences), real)
    cosine, error = _LIMITS[model.settings.scheme]
    figures["passed"] = (
        figures.get("cosine", 1) >= cosine and figures.get("score_error", 0) <= error
    )
    return figures
