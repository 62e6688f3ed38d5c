"""Quantizes a language model, compiles it for a Snapdragon NPU, and writes one .pte."""

import argparse
import ctypes
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import llm.base.exporter_only  # noqa: F401
from llm.artifact.costs import describe, step_costs
from llm.base import cache, cli, console, noise
from llm.base.files import StrPath, as_paths, cache_folder
from llm.planning.lookup import find_recipe
from llm.planning.recipe import EFFORTS, read_recipe, shipped
from llm.session import Session
from llm.spec.scheme import SCHEMES
from llm.spec.settings import TASKS


def export(
    model: StrPath,
    output: StrPath | None = None,
    *,
    soc: str | None = None,
    emulator: bool = False,
    task: str | None = None,
    scheme: str | None = None,
    checkpoint: StrPath | None = None,
    adapters: Mapping[str, StrPath] | None = None,
    context: int | Sequence[int] | None = None,
    prefill: int | None = None,
    verify: int | None = None,
    shards: int | None = None,
    calibration: StrPath | Sequence[StrPath] = (),
    calibration_tokens: int | None = None,
    mix_calibration: bool | None = None,
    effort: str | None = None,
    kv_bits: int | None = None,
    raw_text: bool | None = None,
    block: str | None = None,
    plugins: StrPath | Sequence[StrPath] = (),
    strict: bool = False,
    check: bool = True,
) -> Path:
    """Does what the command does, with its flags as arguments. Returns the file's path."""
    from llm.device.remote.choice import choose_target
    from llm.planning.job import plan_job

    recipe = find_recipe(os.fspath(model)).changed(
        "the export's options",
        source=checkpoint and os.fspath(checkpoint),
        task=task,
        scheme=scheme,
        context=context,
        prefill=prefill,
        verify=verify,
        shards=shards,
        calibration_tokens=calibration_tokens,
        mix_calibration=mix_calibration,
        effort=effort,
        kv_bits=kv_bits,
        raw_text=raw_text,
        block=block,
    )
    named = {name: os.fspath(path) for name, path in (adapters or {}).items()}
    recipe = recipe.changed("the export's options", adapters={**recipe.adapters, **named})
    recipe = replace(recipe, plugins=(*recipe.plugins, *map(os.path.abspath, as_paths(plugins))))
    with cache.in_use():
        path = None if output is None else Path(output)
        job = plan_job(recipe, choose_target(soc, emulator), path, as_paths(calibration))
        with noise.importing():
            from llm.quality import check as logits
            from llm.quality import readout
            from llm.stages.order import run_stages
        measure = logits.measure if job.settings.generates else readout.measure
        manifest = run_stages(job, measure if check else None, strict, Session)
    console.say(describe(step_costs(manifest)))
    if manifest.accuracy:
        logits.require_passed(manifest.accuracy, job.output)
    if manifest.readout_accuracy:
        readout.require_passed(manifest.readout_accuracy, job.output)
    return job.output


def _lengths(text: str) -> list[int]:
    return [cli.positive(part.strip()) for part in text.split(",")]


def _parser() -> argparse.ArgumentParser:
    parser = cli.parser("export", __doc__, 'qwen3-1.7b --soc "8 Gen 3"')
    add = parser.add_argument
    add("model", nargs="?", help="a recipe's name or file, a Hugging Face id, or a folder")
    add("-o", "--output", metavar="X.pte", help="default: the model's name, in this folder")
    add(
        "--soc", metavar="NAME", help="default: the attached device's, else SM8650 for the emulator"
    )
    add("--emulator", action="store_true", help="make a file that also loads on this computer")
    add(
        "--task",
        choices=TASKS,
        help="default: what the checkpoint's modules.json says, or generate",
    )
    add("--scheme", choices=SCHEMES, help="default: 16a8w, and 16a4w from 0.45 B parameters")
    add("--checkpoint", metavar="PATH", help="other weights for the recipe")
    cli.add_adapters(add)
    add("--context", type=_lengths, metavar="N[,N...]", help="context lengths in tokens")
    add("--prefill", type=cli.positive, metavar="N", help="tokens in a chunk of the prompt")
    add("--verify", type=int, metavar="N", help="tokens in a step that checks guesses; 0 for none")
    add("--shards", type=cli.positive, metavar="N", help="default: as few as fit")
    add("--kv-bits", type=int, choices=(8, 16), help="width of the KV cache")
    add(
        "--no-raw-text",
        dest="raw_text",
        action="store_const",
        const=False,
        help="for chats only: leave out the graph for the first token of raw text",
    )
    cli.add_calibration(add)
    add("--calibration-tokens", type=cli.positive, metavar="N", help="how much of the text to use")
    add("--effort", choices=EFFORTS, help="high adds calibration text, and trains a drafter")
    add("--no-check", dest="check", action="store_false", help="skip the accuracy check")
    add = parser.add_argument_group("blocks and ops of your own").add_argument
    add("--block", metavar="NAME", help="a block that a plugin registers")
    cli.add_plugins(add, "Python to run first")
    add("--strict", action="store_true", help="refuse ops that would run on the CPU")
    add = parser.add_argument_group("instead of exporting").add_argument
    add("--list", action="store_true", help="show the recipes")
    add("--list-cache", action="store_true", help="show the cached work")
    add("--clear-cache", action="store_true", help="remove the cached work of MODEL, or all of it")
    return parser


def _list_recipes() -> None:
    for recipe in map(read_recipe, shipped().values()):
        tried = "measured on its real weights" if recipe.measured else "not run on its real weights"
        console.show(f"{recipe.name:<31}{recipe.scheme or '':<8}{recipe.source:<52}{tried}")


def _list_cache() -> None:
    folders = cache.listing()
    for model, folder, size in folders:
        console.show(f"{model:<24}{console.size(size):>10}  {folder.name}")
    console.show(f"{console.size(sum(size for _, _, size in folders))} in {cache_folder()}")


def _keep_freed_memory() -> None:
    """Or malloc would give each large tensor's pages back, and fault them in again for the next."""
    m_trim_threshold, m_mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(m_mmap_threshold, 32 * 2**20)
    ctypes.CDLL(None).mallopt(m_trim_threshold, 512 * 2**20)


def main() -> int:
    parser = _parser()
    options = vars(parser.parse_args())
    recipes, cached, clear = (options.pop(key) for key in ("list", "list_cache", "clear_cache"))
    if recipes:
        _list_recipes()
    elif cached:
        _list_cache()
    elif clear:
        model = options["model"]
        if model and model not in {name for name, _, _ in cache.listing()}:
            model = find_recipe(model).name
        console.say(f"freed {console.size(cache.clear(model))}")
    elif options["model"]:
        _keep_freed_memory()
        console.show(export(**options))
    else:
        parser.error("name a model; --list shows the recipes")
    return 0


if __name__ == "__main__":
    cli.run(main)
