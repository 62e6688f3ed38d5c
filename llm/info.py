"""Says what a .pte holds, and what each of its steps is estimated to cost."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from llm.artifact import fallbacks
from llm.artifact.costs import describe, step_costs
from llm.artifact.figures import one_line, vectors_line
from llm.artifact.manifest import Manifest, read_manifest
from llm.artifact.packs import find_build
from llm.base import cli, console
from llm.spec.device_memory import estimate
from llm.spec.socs import Target, find_soc

_TARGET = ("soc", "htp", "qnn_version", "emulator", "shared_weights")
_PARTS = {  # by the name of a section
    **dict.fromkeys(("embedding", "embedding_scales"), "embedding"),
    **dict.fromkeys(("head_rows", "head_scales", "head_offsets", "readout"), "head"),
    **dict.fromkeys(("cos", "sin"), "rope"),
    **dict.fromkeys(("prefix_cache", "prefix_logits"), "prefix"),
    "tokenizer": "tokenizer",
    "drafter": "drafter",
    "adapters": "adapters",
}


def info(path: str | Path) -> dict[str, Any]:
    """What `--json` prints."""
    path = find_build(path, "htp")
    manifest = read_manifest(path, verify=True)
    model, recipe, target = manifest.model, manifest.recipe, manifest.target
    on_cpu, size = fallbacks.cpu_ops(manifest), path.stat().st_size
    return {
        "model": model.name,
        "source": model.source,
        "format_version": manifest.format_version,
        "kit_version": manifest.origin.kit_version,
        "file_bytes": size,
        "parts": _parts(manifest, size),
        "device_bytes": target.device_bytes or _estimated_device_bytes(manifest),
        "device_bytes_estimated": not target.device_bytes,
        "slow_tiles": [binary.name for binary in manifest.program.binaries if binary.slow_tiles],
        **{key: getattr(target, key) for key in _TARGET},
        **{key: getattr(recipe, key) for key in ("scheme", "kv_bits", "prefill", "shards")},
        "context": list(recipe.context),
        "block_bits": model.block_bits,
        "task": recipe.task,
        "chat": manifest.text.chat is not None,
        "adapters": [adapter.name for adapter in manifest.program.adapters],
        "adapter_ranks": recipe.adapter_ranks,
        "raw_text": _raw_text(manifest),
        "cpu_ops": on_cpu["ops"],
        "cpu_crossings": on_cpu["crossings"],
        "accuracy": manifest.accuracy or manifest.readout_accuracy,
        "steps": step_costs(manifest),
    }


def _estimated_device_bytes(manifest: Manifest) -> int:
    """For early files, none of which has memory handles."""
    target = Target(find_soc(manifest.target.soc), manifest.target.emulator)
    memory = estimate(manifest.model.config, manifest.recipe, target)
    return round(memory.qnn + memory.spared)


def _raw_text(manifest: Manifest) -> bool:
    """Whether raw text is known to get the ids that its tokenizer gives."""
    return bool(manifest.program.opening) or manifest.text.bos_id == manifest.text.prefix_id


def _parts(manifest: Manifest, file_bytes: int) -> dict[str, int]:
    """The bytes of each part of the file. Early files do not say how large each binary is."""
    parts: Counter[str] = Counter()
    for binary in manifest.program.binaries:
        parts["head" if binary.name == "head" else "blocks"] += binary.bytes
    if not parts:
        parts["graphs"] = min(section.offset for section in manifest.sections.values())
    for name, section in manifest.sections.items():
        parts[_PARTS.get(name.partition("/")[0], "other")] += section.size
    parts["other"] += file_bytes - parts.total()
    return dict(parts)


def _text(found: dict[str, Any]) -> str:
    accuracy, generates = found["accuracy"], found["task"] == "generate"
    line = one_line if generates else vectors_line
    verdict = accuracy and ("passed: " if accuracy["passed"] else "FAILED: ") + line(accuracy)
    kind = found["task"] if not generates else "chat" if found["chat"] else "base"
    slow = ", ".join(found["slow_tiles"])
    facts = {
        "model": f"{found['model']}, from {found['source']}; {kind}",
        "file": f"{console.size(found['file_bytes'])}, format {found['format_version']}, written "
        f"by qnn-llm {found['kit_version']}",
        "parts": ", ".join(f"{name} {console.size(n)}" for name, n in found["parts"].items()),
        "memory": f"{console.size(found['device_bytes'])} on the NPU, "
        + ("estimated" if found["device_bytes_estimated"] else "by QNN's own figures")
        + ", besides each session's cache",
        "target": f"{found['soc']} (HTP V{found['htp']}), QNN {found['qnn_version']}; "
        + ("also loads on the emulator" if found["emulator"] else "device only, shared weights"),
        "scheme": f"{found['scheme']}, {found['block_bits']:.2f} bits a weight in the blocks, "
        f"{found['kv_bits']}-bit cache",
        "shards": f"{found['shards']}{slow and f'; slow tiles of shared weights in {slow}'}",
        "raw text": "gets its tokenizer's ids" if found["raw_text"] else "follows the prefix token",
        "CPU ops": fallbacks.describe(
            {"ops": found["cpu_ops"], "crossings": found["cpu_crossings"]}
        ),
        "accuracy": verdict or "not checked",
    }
    if not generates:
        del facts["raw text"]
    if ranks := found["adapter_ranks"]:
        room = f"up to rank {max(ranks.values())} on {len(ranks)} layers"
        facts["adapters"] = f"{', '.join(found['adapters'])}; {room}"
    lines = [f"{name:<10} {fact}" for name, fact in facts.items()]
    return "\n".join([*lines, "", describe(found["steps"])])


def main() -> int:
    parser = cli.parser("info", __doc__, "smollm2-135m.pte")
    parser.add_argument("model", metavar="X.pte", help=cli.BUILD)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    args = parser.parse_args()
    found = info(args.model)
    console.show(json.dumps(found) if args.json else _text(found))
    return 0


if __name__ == "__main__":
    cli.run(main)
