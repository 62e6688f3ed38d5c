"""The README.md of a pack, which the Hugging Face hub shows as its model card."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from llm.artifact.costs import step_costs
from llm.artifact.figures import cells, vectors_line
from llm.artifact.manifest import Manifest
from llm.base import console, hub

_START = "<!-- From here to the next such line, python -m llm.pack writes the text again. -->"
_END = "<!-- The end of the text of python -m llm.pack. -->"
_USE = """\
Install qnn-llm, and give any of its commands this folder, or this repository's id, as `MODEL`. It
picks the build for the chip at hand. On x86-64 Linux it simulates the NPU.

```sh
python -m llm.run MODEL --chat
python -m llm.serve MODEL
python -m llm.deploy MODEL --prompt "Hello"   # on an attached phone or board
```
"""
_PIPELINES = {
    "generate": "text-generation",
    "embed": "feature-extraction",
    "rerank": "text-ranking",
}
_COLUMNS = (
    *("Chip", "File", "Size", "NPU memory", "Scheme", "Context", "Cycles a step"),
    *("Tokens checked", "SQNR, dB", "KL", "Top-1", "Perplexity"),
)
_METHOD = """\
Memory and cycles are estimates of Qualcomm's compiler, and no measurement on a device. It gives
cycles only for some chips; these are of a decode step at the shortest context. The other figures
compare the simulation with the float model, on the held-out text of the export's own check. The
float model's perplexity is in brackets."""


def model_card(earlier: str, builds: Mapping[Path, Manifest], licence: Mapping[str, str]) -> str:
    """All that someone has written around our part of the `earlier` card stays.

    `licence` has the hub's keys for it.
    """
    model, task = next((own.model, own.recipe.task) for own in builds.values())
    base = model.source if re.fullmatch(hub.ID, model.source) else None
    use = _USE if task == "generate" else re.sub(r"python -m llm.(run|deploy) .*\n", "", _USE)
    checked = [
        f"`{p.name}`: {vectors_line(a)}.\n" for p, m in builds.items() if (a := m.readout_accuracy)
    ]
    ours = "\n".join([_START, "", use, *_table(builds), "", *checked, _METHOD, "", _END])
    before, start, rest = earlier.partition(_START)
    if start and _END in rest:
        return before + ours + rest.partition(_END)[2]
    if earlier.strip():
        return f"{earlier.rstrip()}\n\n{ours}\n"
    keys = {
        **licence,
        **({"base_model": base, "base_model_relation": "quantized"} if base else {}),
        "library_name": "qnn-llm",
        "pipeline_tag": _PIPELINES[task],
        "tags": ["qnn", "snapdragon", "npu"],
    }
    header = "".join(f"{key}: {json.dumps(value)}\n" for key, value in keys.items())
    origin = f"[{base}](https://huggingface.co/{base})" if base else model.name
    terms = licence.get("license_name") or licence["license"]
    return (
        f"---\n{header}---\n\n# {model.name} for Snapdragon NPUs\n\n"
        f"This is {origin}, quantized and compiled for Qualcomm's HTP by qnn-llm. "
        f"The model's own licence applies: {terms}.\n\n{ours}\n"
    )


def _table(builds: Mapping[Path, Manifest]) -> list[str]:
    rows = [_COLUMNS, ["---"] * len(_COLUMNS), *(_row(*build) for build in builds.items())]
    return [f"| {' | '.join(row)} |" for row in rows]


def _row(path: Path, manifest: Manifest) -> list[str]:
    target, accuracy = manifest.target, manifest.accuracy
    decoding = (step["est_cycles"] for step in step_costs(manifest) if step["kind"] == "decode")
    cycles = min(filter(None, decoding), default=0)
    figures = ["below" if manifest.readout_accuracy else "not checked", "-", "-", "-", "-"]
    if accuracy:
        *figures, ours, theirs = cells(accuracy)
        figures.append(f"{ours} ({theirs}){'' if accuracy['passed'] else ', FAILED'}")
    return [
        f"{target.soc} (HTP V{target.htp}){', and the emulator' if target.emulator else ''}",
        f"`{path.name}`, QNN {target.qnn_version}",
        console.size(path.stat().st_size),
        console.size(target.device_bytes) if target.device_bytes else "-",
        f"{manifest.recipe.scheme}, {manifest.model.block_bits:.2f} bits a weight",
        f"{max(manifest.recipe.context):,}",
        f"{cycles / 1e6:.3g} M" if cycles else "-",
        *figures,
    ]
