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
from llm.quality.check import check_windows
from llm.quality.diagnose.lowering import check_lowering
from llm.quality.evaluate import open_build, open_htp
from llm.quality.measure.vectors import float_results, read_passages, vector_figures
from llm.quality.options import TOKENS, Options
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
_MOST_TEXTS = 1024  # in a request


def measure(simulation: Simulation, soc: Soc) -> VectorFigures:
    model = simulation.quantized.model
    readout, passages = model.readout, _passages(model, Options(tokens=_TOKENS))
    sequences = [readout.ids(text, query=query_of(passages[0])) for text in passages]
    with console.busy("check"):
        states = pooled_states(simulation, sequences)
    real = readout.finish(torch.nn.functional.linear(states, *projection(simulation)))
    figures = _judged(
        model, vector_figures(model.settings.task, float_results(model, sequences), real)
    )
    console.say(f"accuracy   {vectors_line(figures)} of held-out text, simulated")
    agreement = check_lowering(simulation, soc, check_windows(model)[-1].ids)
    console.say(
        f"lowering   the extreme layers follow the simulation, to {agreement:.1f} dB or more"
    )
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
    model, passages = opened.model, _passages(opened.model, options)
    query = query_of(passages[0])
    sequences = [model.readout.ids(text, query=query) for text in passages]
    requests = [
        {"query": query, "documents": texts}
        if model.settings.task == "rerank"
        else {"input": texts}
        for texts in (passages[i : i + _MOST_TEXTS] for i in range(0, len(passages), _MOST_TEXTS))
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
    return _judged(
        model, vector_figures(model.settings.task, float_results(model, sequences), real)
    )


def _rows(reply: dict[str, Any]) -> list[list[float]]:
    if "data" in reply:
        return [item["embedding"] for item in reply["data"]]
    return [[own["relevance_score"]] for own in sorted(reply["results"], key=lambda r: r["index"])]


def _passages(model: Model, options: Options) -> list[str]:
    if passages := read_passages(model, options.text, options.tokens or TOKENS[options.backend]):
        return passages
    raise UserError("no passage of the text fits the context", "export with a larger --context")


def _judged(model: Model, figures: VectorFigures) -> VectorFigures:
    cosine, error = _LIMITS[model.settings.scheme]
    figures["passed"] = (
        figures.get("cosine", 1) >= cosine and figures.get("score_error", 0) <= error
    )
    return figures
