"""Several builds' results as one: what each costs, and how it differs from the first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from llm.artifact.costs import step_costs
from llm.artifact.manifest import Manifest
from llm.quality.measure.margins import estimates


@dataclass(frozen=True)
class Evaluated:
    path: Path
    manifest: Manifest
    result: dict[str, Any]
    blocks: Tensor  # the headline figures' sums for each block of the text


def float_model(manifest: Manifest) -> tuple[str, str, int]:
    """Equal for the builds whose float logits are."""
    return manifest.model.fingerprint, manifest.recipe.block, manifest.text.prefix_id


def side_by_side(evaluated: Sequence[Evaluated], subject: str) -> dict[str, Any]:
    """`subject` says what ran, and on which text."""
    first = evaluated[0]
    distinct = len({own.path.name for own in evaluated}) == len(evaluated)
    shared = set.intersection(*(set(own.manifest.recipe.context) for own in evaluated))
    builds = []
    for own in evaluated:
        recipe = own.manifest.recipe
        context = min(shared or recipe.context)
        additions: dict[str, Any] = {
            "name": own.path.name if distinct else str(own.path),
            "model": own.manifest.model.name,
            "same_float": float_model(own.manifest) == float_model(first.manifest),
            "scheme": recipe.scheme,
            "kv_bits": recipe.kv_bits,
            "soc": own.manifest.target.soc,
            "emulator": own.manifest.target.emulator,
            "file_bytes": own.path.stat().st_size,
            "steps": [step for step in step_costs(own.manifest) if step["context"] == context],
            "figures": estimates(own.blocks),
            "difference": None if own is first else estimates(own.blocks, first.blocks),
        }
        builds.append(own.result | additions)
    return {
        "title": f"{len(builds)} builds: {subject}",
        "blocks": len(first.blocks),
        "builds": builds,
        "findings": list(_findings(builds)),
        "missed": [f"{miss}, in {build['name']}" for build in builds for miss in build["missed"]],
    }


def _findings(builds: Sequence[dict[str, Any]]) -> Iterator[str]:
    first = builds[0]["name"]
    for build in builds[1:]:
        name = build["name"]
        if build["same_float"]:
            key, figure, less, more = "kl", "KL", "is closer to float", "is further from float"
        else:
            key, figure = "log_ppl", "log perplexity"
            less, more = "predicts the text better", "predicts the text worse"
            yield (
                f"{name} and {first} come from different float models, and each is compared with "
                "its own: only perplexity ranks them"
            )
        value, margin = (build["difference"][key][part] for part in ("value", "margin"))
        if margin is None:
            yield f"the text is too short to rank {name} and {first}"
        elif value == margin == 0:
            yield f"{name} has the same {figure} as {first}, all through the text"
        elif abs(value) <= margin:
            yield f"{name} ties with {first}: the difference in {figure} is within its error bar"
        else:
            how = less if value < 0 else more
            yield f"{name} {how} than {first}: the difference in {figure} exceeds its error bar"
