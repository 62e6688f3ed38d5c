"""The windows and prompts that every build of an evaluation is fed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from llm.artifact.manifest import Manifest
from llm.base import console
from llm.errors import UserError
from llm.quality.measure.generation import Prompt, make_prompts
from llm.quality.measure.text import Window, read_windows, window_length
from llm.quality.options import TOKENS, Options
from llm.simulation.layerwise import Simulation
from llm.simulation.model import Model


class Opened(NamedTuple):
    path: Path
    manifest: Manifest
    model: Model
    simulation: Simulation | None  # `None` if the file's weights are gone


@dataclass(frozen=True)
class Inputs:
    window: int  # the most tokens in one
    windows: list[Window]
    prompts: list[Prompt]


def shared_inputs(builds: Sequence[Opened], options: Options) -> Inputs:
    """They fit the shortest context. Each build makes its own, and all must get the same ids."""
    first = builds[0]
    context = min(max(build.manifest.recipe.context) for build in builds)
    opening = all(build.manifest.recipe.opening for build in builds)
    inputs = _inputs(first, context, opening, options)
    for build in builds[1:]:
        own = _inputs(build, context, opening, options)
        if own.windows != inputs.windows:
            raise UserError(
                f"{build.path} and {first.path} make different tokens of this text, so their "
                "figures cannot be compared",
                "evaluate each alone; if only their chat templates differ, give a plain --text",
            )
        if own.prompts != inputs.prompts:
            raise UserError(
                f"{build.path} and {first.path} make different tokens of the prompts",
                "compare them with --generate 0",
            )
    if (count := sum(len(window.ids) for window in inputs.windows)) < (options.tokens or 0):
        console.warn(f"the text has only {count:,} tokens")
    only_in_text = options.system is not None and not (inputs.prompts or options.requests)
    if only_in_text and inputs == _inputs(first, context, opening, replace(options, system=None)):
        console.warn("--system changes nothing: no reply is generated, and no chat lacks one")
    for path, _, model, _ in builds:
        if not model.settings.opening and model.bos_id != model.prefix_id:
            token = model.checkpoint.tokenizer().convert_ids_to_tokens(model.prefix_id)
            console.warn(
                f"{path} puts the token {token} before raw text, and its tokenizer does not. Here "
                "the float model gets it too, so the figures leave out what that costs: export "
                "again, without --no-raw-text"
            )
    return inputs


def _inputs(build: Opened, context: int, opening: bool, options: Options) -> Inputs:
    model, system = build.model, options.system
    model = model.with_settings(replace(model.settings, context=(context,), opening=opening))
    length = window_length(model, options.window)
    tokens = options.tokens or TOKENS[options.backend]
    windows = read_windows(model, options.text, length, tokens, system)
    prompts = []
    if options.generate:
        chat = bool(build.manifest.text.chat)
        prompts = make_prompts(model, chat, options.prompts, options.generate, system)
        if options.backend == "htp" and not options.prompts:
            del prompts[1:]
    return Inputs(length, windows, prompts)
