"""Measures an export with an empty cache, and sets its graphs beside the memory floor.

Every flag not named here goes to llm.export. Given a .pte, it skips the export.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import llm.base.exporter_only  # noqa: F401
from llm import device
from llm.artifact.costs import Row, describe, millions
from llm.artifact.manifest import read_manifest
from llm.artifact.packs import build_or_source
from llm.base import cache, cli, console, noise, usage
from llm.device.remote.choice import device_soc
from llm.errors import UserError
from llm.info import info
from llm.quality import guessing
from llm.session import Session

_PROMPT = "Describe how rivers shape the land they flow through. " * 12

_FIGURES = {
    "wall_seconds": ("export, wall time", lambda x: f"{x:,.0f} s"),
    "cpu_seconds": ("export, CPU time", lambda x: f"{x:,.0f} s"),
    "peak_bytes": ("export, peak memory", lambda x: f"{x / 2**30:.2f} GiB"),
    "file_bytes": ("file", console.size),
    "sqnr_db": ("SQNR, simulated", lambda x: f"{x:.1f} dB"),
    "kl": ("KL", lambda x: f"{x:.4f}"),
    "top1": ("top-1 agreement", lambda x: f"{x:.1%}"),
    "ppl": ("perplexity", lambda x: f"{x:.2f}"),
    "ppl_float": ("perplexity in float", lambda x: f"{x:.2f}"),
    "cosine": ("cosine to float", lambda x: f"{x:.5f}"),
    "score_error": ("scores off by", lambda x: f"{x:.4f}"),
    "agreement_db": ("emulator against simulation", lambda x: f"{x:.1f} dB"),
    "first_token_ms": ("device, first token", lambda x: f"{x:,.0f} ms"),
    "tokens_per_second": ("device, tokens a second", lambda x: f"{x:.1f}"),
}


def _arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = cli.parser(
        "bench", __doc__, "smollm2-135m --soc SA8255 --context 1024 --text book.txt"
    )
    add = parser.add_argument
    add("model", help="a .pte, a pack, or whatever llm.export takes; it comes first")
    add("-o", "--output", type=Path, metavar="X.pte", help="keep the exported file")
    add("--warm", action="store_true", help="export with your own cache, not an empty one")
    add(
        "--text",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="also measure accuracy on this text; may be repeated",
    )
    add("--tokens", type=cli.positive, default=2048, metavar="N", help="of that text (2048)")
    add("--htp-tokens", type=cli.positive, metavar="N", help="also run this many on the emulator")
    add(
        "--guessing",
        type=cli.positive,
        nargs="?",
        const=sys.maxsize,
        metavar="N",
        help="also count tokens a step in the simulation, on N prompts of each kind (all)",
    )
    add("--temperature", type=float, default=0, help="of those replies (0)")
    add(
        "--requests",
        type=float,
        metavar="T",
        help="also estimate whole requests beside Qualcomm's format, at T tokens a step",
    )
    add("--backend", choices=["device"], help="also measure tokens a second on an attached device")
    cli.add_device(add)
    add("--json", action="store_true", help="print the result as JSON")
    args, flags = parser.parse_known_args()
    device = functools.partial(device_soc, args.device) if args.backend else None
    args.model = build_or_source(args.model, args.backend, device)
    if flags and args.model.endswith(".pte"):
        parser.error(f"unrecognized arguments for a .pte: {' '.join(flags)}")
    if args.requests is not None and not 1 <= args.requests <= 32:
        parser.error("--requests takes the tokens a step, from 1 to 32, as --guessing counts them")
    if missing := [path for path in args.text if not path.is_file()]:
        raise UserError(f"there is no file {missing[0]}", "check the path")
    return args, flags


def _evaluate(path: Path, *flags: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "llm.eval", str(path), "--json", *map(str, flags)]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if done.returncode:
        raise UserError("the evaluation failed: see above")
    return dict(json.loads(done.stdout))


def _guessing(path: Path, steps: list[Row], count: int, temperature: float) -> list[Row]:
    with Session(path, backend="sim") as session:

        def answer(prompt: str, seed: int) -> tuple[int, int, int]:
            session.reset()
            reply = session.generate(
                prompt, max_tokens=guessing.TOKENS, temperature=temperature, seed=seed
            )
            return len(reply.output_ids), reply.decode_steps, reply.verify_steps

        return guessing.measure(answer, steps, count)


def _requests(path: Path, tokens_a_step: float, scratch: Path) -> list[Row]:
    with noise.importing():
        from llm.quality.speed import qualcomm, requests

    ours = requests.measure(requests.Build(path, tokens_a_step), Session)
    with cache.in_use():
        baseline = qualcomm.export_baseline(read_manifest(path), scratch / "qualcomm.pte")
    return requests.side_by_side(ours, requests.measure(baseline, Session))


def _measure(args: argparse.Namespace, flags: list[str], scratch: Path) -> dict[str, Any]:
    path = Path(args.model)
    result: dict[str, float] = {}
    if path.suffix != ".pte":
        path = args.output or scratch / "bench.pte"
        os.environ |= {} if args.warm else {"LLM_CACHE_DIR": str(scratch)}
        command = [sys.executable, "-m", "llm.export", args.model, "-o", str(path), *flags]
        status, result = usage.measure(command)
        if status:
            raise UserError("the export failed: see above")
    found: dict[str, Any] = info(path) | result
    generating = args.htp_tokens or args.guessing or args.requests or args.backend or args.device
    if generating and found["task"] != "generate":
        raise UserError(f"{path} writes no text", "give only --text, or use python -m llm.eval")
    text = ["--text", *args.text] if args.text else []
    if text:
        figures = _evaluate(path, *text, "--tokens", args.tokens)
        found |= {key: figures[key] for key in _FIGURES if key in figures}
    if args.htp_tokens:
        flags = ["--backend", "htp", "--tokens", str(args.htp_tokens), "--decode-tokens", "0"]
        found["emulator_run"] = figures = _evaluate(path, *text, *flags)
        found["agreement_db"] = figures["graphs"]["prefill"]["sim_htp"]["sqnr_db"]
    if args.guessing:
        found["guessing"] = _guessing(path, found["steps"], args.guessing, args.temperature)
    if args.requests and found["steps"][0]["est_cycles"]:
        found["requests"] = _requests(path, args.requests, scratch)
    elif args.requests:
        console.warn(f"QNN estimates no cycles for {found['soc']}: --requests needs --soc SA8255")
    if args.backend or args.device:
        with device.open_runner(path, args.device) as runner:
            flags = ["--prompt", _PROMPT, "--max-tokens", "64", "--temperature", "0", "--json"]
            turn = json.loads(runner.run(flags))
        found |= {key: turn[key] for key in _FIGURES if key in turn}
    return found


def _describe_requests(rows: list[Row]) -> str:
    heading = "est. cycles to the first token", "to the last", "Qualcomm's format", "to its last"
    return console.table(
        ("tokens in", "out", *heading, "times as fast"),
        *(
            (
                str(row["prompt_tokens"]),
                str(row["reply_tokens"]),
                *map(millions, (*row["est_cycles"].values(), *row["qualcomm_est_cycles"].values())),
                f"{row['times_as_fast']:.2f}",
            )
            for row in rows
        ),
    )


def _text(found: dict[str, Any]) -> str:
    figures = [
        (name, show(found[k])) for k, (name, show) in _FIGURES.items() if found.get(k) is not None
    ]
    floors = [
        (
            f"{step['kind']}, context {step['context']}",
            console.size(step["least_bytes"]),
            f"{step['ddr_bytes'] / step['least_bytes']:.2f}" if step["ddr_bytes"] else "-",
            millions(step["floor_cycles"]),
            f"{step['est_cycles'] / step['floor_cycles']:.2f}" if step["est_cycles"] else "-",
        )
        for step in found["steps"]
    ]
    heading = ("step", "weights + cache", "DDR / that", "SA8255 floor", "cycles / floor")
    tables = [console.table(*figures), describe(found["steps"]), console.table(heading, *floors)]
    if "guessing" in found:
        tables.append(guessing.describe(found["guessing"]))
    elif any(step["kind"] == "verify" for step in found["steps"]):
        tables.append("A verify step gives several tokens: --guessing counts them.")
    if "requests" in found:
        tables.append(_describe_requests(found["requests"]))
    return "\n\n".join(tables)


def main() -> int:
    args, flags = _arguments()
    with cache.scratch() as scratch:
        found = _measure(args, flags, scratch)
    console.show(json.dumps(found) if args.json else _text(found))
    return 0


if __name__ == "__main__":
    cli.run(main)
