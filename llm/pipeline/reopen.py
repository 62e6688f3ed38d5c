"""From a .pte back to the simulation that it was compiled from."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llm import console, files
from llm.artifact.container import Manifest, read_section
from llm.checkpoint import Checkpoint, open_checkpoint
from llm.errors import UserError
from llm.model.variants import BLOCKS
from llm.pipeline.cache import Entry
from llm.pipeline.calibrate import from_json
from llm.pipeline.export import build
from llm.pipeline.model import Model
from llm.pipeline.plan import Target, check_disk, make_plan
from llm.pipeline.quantize import quantize
from llm.pipeline.quantized import Quantized
from llm.pipeline.settings import Settings
from llm.pipeline.simulation import Simulation
from llm.qnn.packages import PACKAGES
from llm.qnn.socs import find_soc
from llm.quant.ranges import Encodings


def reopen(
    path: Path, manifest: Manifest, checkpoint: str | None = None, calibration: Sequence[Path] = ()
) -> Simulation:
    """`checkpoint` and `calibration` stand in for the manifest's, if those have moved."""
    origin = manifest["origin"]
    _require_plugins(manifest)
    model = Model(
        manifest["model"]["name"],
        _checkpoint(manifest, checkpoint),
        Settings.from_json(manifest["recipe"]),
        tuple(Path(file).absolute() for file in calibration or origin["calibration"]),
    )
    encodings = [from_json(part) for part in json.loads(read_section(path, "encodings"))]
    _require_same_graph(model, manifest, encodings[1])
    entries = _cached_weights(origin) or _rebuilt_weights(model, origin)
    return Simulation(Quantized(model, entries), encodings)


def build_twin(simulation: Simulation, manifest: Manifest, positions: int, path: Path) -> None:
    """Compiles a device build's weights and encodings into a file that loads on the emulator.

    Every graph of such a file has its own copy of the weights, so it gets only the prefill and the
    decode graph of the shortest context that holds `positions`.
    """
    model = simulation.quantized.model
    lengths = model.settings.context
    context = min((length for length in lengths if length >= positions), default=max(lengths))
    console.say(
        f"twin       a device build does not load on the emulator: compiling an emulator twin "
        f"with its weights and encodings, at context {context}"
    )
    model = replace(model, settings=replace(model.settings, context=(context,), verify=0))
    target = Target(find_soc(manifest["target"]["soc"]), emulator=True)
    plan = make_plan(model.config, model.settings, target, manifest["recipe"]["shards"])
    check_disk(plan, model.name, path, download=0)
    quantized = replace(simulation.quantized, model=model)
    build(replace(simulation, quantized=quantized), target, plan, path)


def _require_plugins(manifest: Manifest) -> None:
    """A file may come from anyone, so the code that it names runs only if the user names it too."""
    recipe = manifest["recipe"]
    lacking = [] if recipe["block"] in BLOCKS else [f"the block '{recipe['block']}'"]
    for package in manifest["target"]["op_packages"]:
        known, host = PACKAGES.get(package["name"]), package["libraries"]["host"]
        if known is None or str(known.libraries["host"]) != host:
            lacking.append(f"the op package {package['name']} in {host}")
    if lacking:
        used = f"; the export had {', '.join(recipe['plugins'])}" if recipe["plugins"] else ""
        raise UserError(
            f"the file needs {lacking[0]}, which is not registered",
            f"name the Python file that registers it with --plugin, if you trust it{used}",
        )


def _checkpoint(manifest: Manifest, given: str | None) -> Checkpoint:
    described = manifest["model"]
    fix = "name the checkpoint that was exported with --checkpoint"
    source = Path(described["source"])
    if not given and source.is_absolute() and not source.exists():
        raise UserError(f"the file was exported from {source}, which is gone", fix)
    checkpoint = open_checkpoint(given or described["source"])
    checkpoint.fetch()
    if checkpoint.fingerprint() != described["fingerprint"]:
        raise UserError(
            f"{checkpoint.source} does not hold the weights that the file was exported from",
            f"{fix}, or export again",
        )
    return checkpoint


def _require_same_graph(model: Model, manifest: Manifest, encodings: Encodings) -> None:
    """Encodings go by the names of the block's tensors, and would be ignored under other names."""
    if not encodings.keys() <= {node.name for node in model.block.nodes}:
        raise UserError(
            f"the block '{model.settings.block}' is not the one that the file was exported with",
            f"export again, or use qnn-llm {manifest['origin']['kit_version']} and its plugins",
        )


def _cached_weights(origin: Manifest) -> list[Entry] | None:
    folder = files.cache_folder() / origin["weights_key"]
    entries = [Entry(folder / f"{i:03}", d) for i, d in enumerate(origin["weights_digests"])]
    intact = all(e.path.is_file() and files.digest(e.path) == e.digest for e in entries)
    return entries if intact else None


def _rebuilt_weights(model: Model, origin: Manifest) -> list[Entry]:
    if missing := [file for file in model.calibration if not file.exists()]:
        raise UserError(
            f"the cache lacks the quantized weights, and making them again needs {missing[0]}",
            "name the export's calibration files with --calibration, "
            "or the export's cache with LLM_CACHE_DIR",
        )
    console.say("weights    not in the cache: quantizing again")
    entries = quantize(model)
    if [entry.digest for entry in entries] != origin["weights_digests"]:
        cause = (
            "this computer rounds differently"
            if entries[0].path.parent.name == origin["weights_key"]
            else f"the calibration text or the kit (it was {origin['kit_version']}) has changed"
        )
        console.warn(
            f"the rebuilt weights differ from the file's, because {cause}: "
            "the simulation shows a similar model, and HTP will agree with it less"
        )
    return entries
