"""Compares a .pte with its float model: SQNR, KL, top-1 agreement, perplexity and generated text.

With --requests it also compares their tool calls. Of an embedder it compares the vectors, and of a
reranker the scores.
Several files are set side by side on the same text, with error bars.
Exits with 3 if a threshold is missed.
"""

import argparse
import functools
import json
import math
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TypeVar

import llm.base.exporter_only  # noqa: F401
from llm.artifact.figures import vectors_line
from llm.artifact.manifest import Manifest, read_manifest
from llm.artifact.packs import find_build
from llm.base import cache, cli, console, files, noise
from llm.base.plugins import load_plugins
from llm.device.remote.choice import device_soc
from llm.errors import UserError
from llm.quality.gate import Gate
from llm.quality.measure.requests import read_requests
from llm.quality.options import DECODE_TOKENS, GENERATE, MAX_TOKENS, TOKENS, Options
from llm.session import Session

T = TypeVar("T", Options, Gate)

_MISSED = 3
_READOUT_FLAGS = {"models", "backend", "device", "json", "plugins", "text", "tokens", "min_cosine"}
_READOUT_FLAGS |= {"strict", "checkpoint", "calibration"}


def _count(text: str) -> int:
    return 0 if text == "0" else cli.positive(text)


def _number(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a number")


def _share(text: str) -> float:
    value = _number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"'{text}' is no share: write 0.95 or 95%")
    return value


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError(f"'{text}' is not UTF-8") from None
    return text


def _parser() -> argparse.ArgumentParser:
    parser = cli.parser("eval", __doc__, "smollm2-135m.pte --report report.html")
    add = parser.add_argument
    add("models", nargs="+", metavar="X.pte", help=f"{cli.BUILD}; more are compared with the first")
    add(
        "--backend",
        choices=TOKENS,
        default="sim",
        help="the simulation (default, fast), the HTP emulator (slow), or an attached device",
    )
    cli.add_device(add)
    add("--adapter", metavar="NAME", help="one of the file's; NAME=PATH if its folder has moved")
    add("--json", action="store_true", help="print the result as JSON")
    add("--layers", action="store_true", help="find the tensors where the error arises")
    cli.add_plugins(add, "Python that registers the file's block, rules or op packages")
    add("--report", type=Path, metavar="X.html", help="write it all as one page")

    add = parser.add_argument_group("text").add_argument
    cli.add_files(add, "--text", "default: the kit's held-out text")
    add(
        "--tokens",
        type=cli.positive,
        metavar="N",
        help=f"default: all, {TOKENS['htp']} on the emulator, {TOKENS['device']} on a device",
    )
    add("--window", type=cli.positive, metavar="N", help="tokens in a sequence; default: 512")
    add(
        "--decode-tokens",
        type=_count,
        metavar="N",
        help=f"also fed through the decode graph; default: {DECODE_TOKENS['htp']} on the emulator, "
        f"{DECODE_TOKENS['device']} on a device",
    )
    add(
        "--generate",
        type=_count,
        metavar="N",
        help=f"tokens of a reply; default: {GENERATE['sim']}, and none with --text, with "
        "--requests or on the emulator unless --prompt, --system or --report asks for replies",
    )
    add(
        "--prompt",
        dest="prompts",
        type=_text,
        action="append",
        default=[],
        metavar="TEXT",
        help="to generate from; may be repeated",
    )
    add("--system", type=_text, metavar="TEXT", help="for replies, and chats that have none")

    add = parser.add_argument_group("tool calls").add_argument
    cli.add_files(add, "--requests", "chat requests with tools, in OpenAI's JSON")
    add(
        "--max-tokens",
        type=cli.positive,
        metavar="N",
        help=f"of the reply to a request that sets no limit; default: {MAX_TOKENS}",
    )

    add = parser.add_argument_group("thresholds, which every file must meet").add_argument
    add("--min-sqnr", type=_number, metavar="DB")
    add("--max-kl", type=_number, metavar="NATS")
    add("--min-top1", type=_share, metavar="SHARE", help="as in 0.95")
    add("--max-ppl-ratio", type=_number, metavar="R", help="of the perplexity to float's")
    add("--min-agreement", type=_number, metavar="DB", help="of each graph with the simulation")
    add("--min-same-calls", type=_share, metavar="SHARE", help="of --requests, with float's calls")
    add("--min-cosine", type=_number, metavar="C", help="of an embedder's vectors to float's")
    add("--strict", action="store_true", help="the verdict must be 'sound'")

    add = parser.add_argument_group("if the export's inputs have moved").add_argument
    add("--checkpoint", metavar="PATH")
    cli.add_files(add, "--calibration", "the export's calibration text")
    return parser


def _arguments() -> argparse.Namespace:
    parser = _parser()
    args = parser.parse_args()
    for flag in ("text", "requests", "calibration"):
        if taken := [path for path in getattr(args, flag) if path.suffix.lower() == ".pte"]:
            parser.error(f"--{flag} took {taken[0]} as text: name every .pte before --{flag}")
    if args.backend == "device" and len(args.models) > 1:
        parser.error("--backend device takes one file: compare builds with --backend sim or htp")
    if args.adapter and len(args.models) > 1:
        parser.error("--adapter takes one file")
    if args.device and args.backend != "device":
        parser.error("--device needs --backend device")
    if args.backend == "sim" and (args.decode_tokens or args.min_agreement is not None):
        parser.error("--decode-tokens and --min-agreement need --backend htp or device")
    if not args.requests and (args.max_tokens or args.min_same_calls is not None):
        parser.error("--max-tokens and --min-same-calls need --requests")
    args.given = {name for name, value in vars(args).items() if value != parser.get_default(name)}
    if args.generate is None:
        asked = args.prompts or args.report or args.system is not None
        wanted = asked or not (args.text or args.requests or args.backend == "htp")
        args.generate = GENERATE[args.backend] if wanted else 0
    args.layers |= args.report is not None
    return args


def _filled(kind: type[T], args: argparse.Namespace) -> T:
    return kind(**{field.name: getattr(args, field.name) for field in fields(kind)})


def _require_system_prompt(path: Path, manifest: Manifest) -> None:
    """The float model gets a system prompt only through the template's own place for one."""
    chat = manifest.text.chat
    if chat is None:
        raise UserError(
            f"{path} holds a base model, which takes no system prompt", "leave out --system"
        )
    if not (chat["system"] if "template" in chat else "system" in chat["default"]["turns"]):
        raise UserError(
            f"the chat template of {path} takes no system prompt",
            "leave out --system, and put the instructions into --prompt",
        )


def _find_builds(args: argparse.Namespace) -> list[Path]:
    """Each backend is compared with the simulation, so a pack's weights always come too."""
    device = functools.partial(device_soc, args.device) if args.backend == "device" else None
    return [find_build(source, args.backend, device, weights=True) for source in args.models]


def _evaluate_readout(
    args: argparse.Namespace, builds: list[tuple[Path, Manifest]], simulate: Callable[..., Session]
) -> int:
    """An embedder or a reranker has no logits, and so few of the flags."""
    if len(builds) > 1 or not args.given <= _READOUT_FLAGS:
        raise UserError(
            "an embedder or a reranker is evaluated alone, and on text alone",
            "name one file, with any of --text, --tokens, --backend, --min-cosine and --json",
        )
    with cache.in_use():
        with noise.importing():
            from llm.quality.readout import evaluate
        load_plugins(args.plugins)
        result = evaluate(*builds[0], _filled(Options, args), simulate)
    console.show(json.dumps(result) if args.json else vectors_line(result))
    missed = [f"--strict: {vectors_line(result)}"] if args.strict and not result["passed"] else []
    if args.min_cosine is not None and not result["cosine"] >= args.min_cosine:
        missed.append(f"--min-cosine {args.min_cosine:g}: the cosine is {result['cosine']:.6g}")
    for miss in missed:
        console.say(f"missed {miss}")
    return _MISSED if missed else 0


def main() -> int:
    args = _arguments()
    builds = [(path, read_manifest(path, verify=True)) for path in _find_builds(args)]
    if args.system is not None:
        for build in builds:
            _require_system_prompt(*build)
    if missing := [path for path in (*args.text, *args.calibration) if not path.exists()]:
        raise UserError(f"there is no file {missing[0]}", "check the path")
    files.require_utf8(args.checkpoint or "")
    if args.report:
        files.require_writable(args.report, "--report", ".html", ".htm")
    options = _filled(Options, args)
    inputs = {"checkpoint": args.checkpoint, "calibration": args.calibration}
    adapter = args.adapter and args.adapter.partition("=")[0]
    simulate = functools.partial(Session, backend="sim", adapter=adapter, **inputs)
    if args.min_cosine is not None and builds[0][1].recipe.task != "embed":
        raise UserError("--min-cosine is for an embedder", "leave it out")
    if not all(manifest.recipe.generates for _, manifest in builds):
        return _evaluate_readout(args, builds, simulate)
    requests = read_requests(builds, options)
    with cache.in_use():
        with noise.importing():
            from llm.quality.evaluate import evaluate
            from llm.quality.measure.calls import CallCheck
            from llm.quality.report.page import render
            from llm.quality.report.side_summary import side_summary
            from llm.quality.report.summary import summary
        load_plugins(args.plugins)
        result = evaluate(builds, options, _filled(Gate, args), CallCheck(requests, simulate))
    if args.report:
        with files.whole(args.report) as partial:
            partial.write_text(render(result), encoding="utf-8", errors="replace")
        console.say(f"wrote      {args.report}")
    describe = side_summary if len(builds) > 1 else summary
    console.show(json.dumps(result) if args.json else describe(result))
    for miss in result["missed"]:
        console.say(f"missed {miss}")
    return _MISSED if result["missed"] else 0


if __name__ == "__main__":
    cli.run(main)
