"""Adds LoRA adapters to a .pte that was exported with --adapter, or replaces those of their names.

It compiles nothing, so an adapter must fit the file's ranks and ranges. It quantizes again only if
the file's weights are neither in its pack nor in the cache.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import llm.base.exporter_only  # noqa: F401
from llm.artifact import replacing
from llm.artifact.container import read_identity
from llm.artifact.manifest import Manifest, read_manifest
from llm.base import cache, cli, console, files, noise
from llm.base.files import StrPath, as_paths
from llm.base.plugins import load_plugins
from llm.errors import UserError


def adapt(
    pte: StrPath,
    adapters: Mapping[str, StrPath],
    output: StrPath | None = None,
    *,
    checkpoint: StrPath | None = None,
    calibration: StrPath | Sequence[StrPath] = (),
    plugins: StrPath | Sequence[StrPath] = (),
) -> Path:
    """Does what the command does, and returns the file's path. The default `output` is `pte`."""
    path, output = Path(pte), Path(output or pte)
    identity, manifest = read_identity(path), read_manifest(path, verify=True)
    files.require_writable(output, "-o", ".pte")
    if not manifest.recipe.adapter_ranks:
        raise UserError(
            f"the graphs of {path} take no adapter",
            "export the model with --adapter NAME=PATH; further ones can then be added"
            if manifest.recipe.generates
            else "export with the adapter as the model, which merges it",
        )
    build = _build(manifest, adapters)
    other = replacing.announce(output, build, named=True)
    with cache.in_use():
        with noise.importing():
            from llm.planning.adapters import open_adapters
            from llm.quality.adapter_fit import require_fit, require_ranks
            from llm.stages.adapters import add_adapters
            from llm.stages.assembly.adapters import write_with_adapters
            from llm.stages.reopen import exported_model, simulate
        load_plugins([*map(os.path.abspath, as_paths(plugins))])
        model = exported_model(
            manifest, os.fspath(checkpoint) if checkpoint else None, as_paths(calibration)
        )
        sources = {name: os.fspath(source) for name, source in adapters.items()}
        model = model.with_adapters(open_adapters(sources, model.checkpoint, model.name))
        require_ranks(model)
        simulation = simulate(path, manifest, model)
        simulation = simulation.with_weights(add_adapters(simulation.quantized))
        figures = require_fit(simulation)
        with console.busy("assemble"), replacing.writing(output, build, other):
            if read_identity(path) != identity:
                raise UserError(
                    f"{path} was written again while this command ran",
                    "run it again; finished work is kept",
                )
            write_with_adapters(path, manifest, simulation, figures, output)
    console.say(
        f"wrote      {output}, with the adapters {', '.join(simulation.quantized.adapters)}"
    )
    return output


def _build(manifest: Manifest, added: Iterable[str]) -> replacing.Build:
    kept = {own.name: own.fingerprint for own in manifest.program.adapters}
    settings, soc = manifest.recipe, (manifest.target.soc, manifest.target.shared_weights)
    adapters = kept | dict.fromkeys(added)
    return replacing.Build(manifest.model.source, settings.task, *soc, adapters, settings)


def main() -> int:
    parser = cli.parser("adapt", __doc__, "x.pte --adapter sql=./sql-lora")
    add = parser.add_argument
    add("pte", metavar="X.pte")
    cli.add_adapters(add, required=True)
    add("-o", "--output", metavar="Y.pte", help="default: the same file")
    cli.add_plugins(add, "Python that registers the file's block, rules or op packages")
    add = parser.add_argument_group("if the export's inputs have moved").add_argument
    add("--checkpoint", metavar="PATH")
    cli.add_files(add, "--calibration", "the export's calibration text")
    console.show(adapt(**vars(parser.parse_args())))
    return 0


if __name__ == "__main__":
    cli.run(main)
