"""Says what a .pte holds, and what each of its steps is estimated to cost."""

import json
from pathlib import Path
from typing import Any

from llm import cli, console
from llm.artifact import fallbacks
from llm.artifact.container import read_manifest
from llm.pipeline.speed import describe, step_costs
from llm.quality.summary import one_line


def info(path: str | Path) -> dict[str, Any]:
    """What `--json` prints."""
    manifest = read_manifest(Path(path), verify=True)
    model, recipe, target = manifest["model"], manifest["recipe"], manifest["target"]
    on_cpu = fallbacks.cpu_ops(manifest)
    return {
        "model": model["name"],
        "source": model["source"],
        "format_version": manifest["format_version"],
        "kit_version": manifest["origin"]["kit_version"],
        "file_bytes": Path(path).stat().st_size,
        **{key: target[key] for key in ("soc", "htp", "qnn_version", "emulator", "shared_weights")},
        **{key: recipe[key] for key in ("scheme", "kv_bits", "context", "prefill", "shards")},
        "block_bits": model["block_bits"],
        "chat": manifest["text"]["chat"] is not None,
        "cpu_ops": on_cpu["ops"],
        "cpu_crossings": on_cpu["crossings"],
        "accuracy": manifest["accuracy"],
        "steps": step_costs(manifest),
    }


def _text(found: dict[str, Any]) -> str:
    accuracy = found["accuracy"]
    verdict = accuracy and ("passed: " if accuracy["passed"] else "FAILED: ") + one_line(accuracy)
    facts = {
        "model": f"{found['model']}, from {found['source']}; {'chat' if found['chat'] else 'base'}",
        "file": f"{console.size(found['file_bytes'])}, format {found['format_version']}, written "
        f"by qnn-llm {found['kit_version']}",
        "target": f"{found['soc']} (HTP V{found['htp']}), QNN {found['qnn_version']}; "
        + ("also loads on the emulator" if found["emulator"] else "device only, shared weights"),
        "scheme": f"{found['scheme']}, {found['block_bits']:.2f} bits a weight in the blocks, "
        f"{found['kv_bits']}-bit cache",
        "shards": found["shards"],
        "CPU ops": fallbacks.describe(
            {"ops": found["cpu_ops"], "crossings": found["cpu_crossings"]}
        ),
        "accuracy": verdict or "not checked",
    }
    lines = [f"{name:<10} {fact}" for name, fact in facts.items()]
    return "\n".join([*lines, "", describe(found["steps"])])


def main() -> int:
    parser = cli.parser("info", __doc__, "smollm2-135m.pte")
    parser.add_argument("model", type=Path, metavar="X.pte")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    args = parser.parse_args()
    found = info(args.model)
    print(json.dumps(found) if args.json else _text(found))
    return 0


if __name__ == "__main__":
    cli.run(main)
