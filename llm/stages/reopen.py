"""From a .pte back to the simulation that it was compiled from, quantizing again if need be."""

import contextlib
import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llm.artifact import packs
from llm.artifact.container import AGAIN
from llm.artifact.manifest import Manifest
from llm.base import console, files
from llm.base.cache import CacheDir, Entry
from llm.base.plugins import blamed
from llm.checkpoint import Checkpoint, open_checkpoint
from llm.checkpoint.formats.detect import open_adapter
from llm.errors import UserError
from llm.model.variants import BLOCKS
from llm.qnn.packages import PACKAGES
from llm.simulation import backend
from llm.simulation.layerwise import Simulation
from llm.simulation.model import Model
from llm.simulation.opening import unpack
from llm.simulation.parts import Parts
from llm.simulation.quantized import Quantized
from llm.spec.config import ModelConfig
from llm.spec.socs import find_soc
from llm.stages.assembly.adapters import read_adapter
from llm.stages.calibrate import from_json
from llm.stages.quantize import quantize

_WITHOUT_WEIGHTS = (
    "name the export's cache with LLM_CACHE_DIR, or export again. The file itself is whole: it "
    "still runs with --backend device and, if it is an emulator build, with --backend htp"
)


class WeightsGoneError(UserError):
    """The cache lacks the file's quantized weights, and the same ones cannot be made again."""


class _ExportedModel(Model):
    """The file describes the model, so its checkpoint is opened only if something reads it."""

    _manifest: Manifest
    _given: str | None

    def __init__(self, manifest: Manifest, given: str | None, texts: tuple[Path, ...]) -> None:
        own = {"name": manifest.model.name, "settings": manifest.recipe, "calibration_files": texts}
        vars(self).update(own, adapters={}, _manifest=manifest, _given=given)  # a Model is frozen

    @property
    def config(self) -> ModelConfig:
        return self._manifest.model.config

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:  # type: ignore[override]
        return _checkpoint(self._manifest, self._given)


def reopen(
    path: Path, manifest: Manifest, checkpoint: str | None = None, calibration: Sequence[Path] = ()
) -> Simulation:
    """With the weights in the file's pack or in the cache, it needs no checkpoint."""
    model = _lazy_model(manifest, checkpoint, calibration)
    return simulate(path, manifest, _opened(model) if checkpoint else model)


def simulated(
    path: Path, checkpoint: str | None = None, calibration: Sequence[Path] = ()
) -> contextlib.AbstractContextManager[object]:
    """Puts the file's simulation behind the runner: see `llm.simulation.backend`."""
    opened = functools.partial(reopen, checkpoint=checkpoint, calibration=calibration)
    return backend.simulated(path, opened)


def exported_model(
    manifest: Manifest, checkpoint: str | None = None, calibration: Sequence[Path] = ()
) -> Model:
    """`checkpoint` and `calibration` stand in for the manifest's, if those have moved."""
    return _opened(_lazy_model(manifest, checkpoint, calibration))


def _lazy_model(manifest: Manifest, checkpoint: str | None, calibration: Sequence[Path]) -> Model:
    _require_plugins(manifest)
    texts = tuple(Path(file).absolute() for file in calibration or manifest.origin.calibration)
    return _ExportedModel(manifest, checkpoint, texts)


def _opened(model: Model) -> Model:
    return Model(model.name, model.checkpoint, model.settings, model.calibration_files)


def simulate(path: Path, manifest: Manifest, model: Model) -> Simulation:
    packed, sections = _packed_weights(path, manifest), manifest.sections
    with blamed(f"{path} is damaged", AGAIN):
        encodings = from_json(json.loads(sections["encodings"].read(path)))
        layers = model.config.layers
        opening = unpack(sections["opening"].read(path), layers) if model.settings.opening else []
    # Encodings go by the names of a block's tensors, and would be ignored under other names.
    for layer, own in enumerate(encodings.blocks):
        if not own.keys() <= {node.name for node in model.graphs.block(layer).nodes}:
            raise UserError(
                f"the block '{model.settings.block}' is not the one that the file was made with",
                f"export again, or use qnn-llm {manifest.origin.kit_version} and its plugins",
            )
    weights = Quantized(model, Parts.split(packed)) if packed else _weights(model, manifest)
    base = Simulation(weights, encodings, find_soc(manifest.target.soc).half_scales, opening)
    with blamed(f"{path} is damaged", AGAIN):
        records = manifest.program.adapters
        adapters = {own.name: read_adapter(path, sections, own, base) for own in records}
    return base.with_weights(replace(weights, model=model, adapters=adapters))


def with_exported_adapter(model: Model, manifest: Manifest, given: str) -> Model:
    """With one of the file's adapters on. `given` is its name, or NAME=PATH if it has moved."""
    name, _, moved = given.partition("=")
    records = {own.name: own for own in manifest.program.adapters}
    if name not in records:
        fix = f"choose from {', '.join(records)}" if records else "leave out --adapter"
        raise UserError(f"the file has no adapter '{name}'", fix)
    source, fix = moved or records[name].source, f"name its folder with --adapter {name}=PATH"
    if source.startswith(("/", "./")) and not Path(source).exists():
        raise UserError(f"the adapter {name} came from {source}, which is gone", fix)
    lora = open_adapter(source, model.checkpoint)
    if lora.fingerprint() != records[name].fingerprint:
        raise UserError(f"{lora.source} is not the adapter that the file holds as {name}", fix)
    return model.with_adapters({name: lora}).with_adapter(name)


def _require_plugins(manifest: Manifest) -> None:
    """A file may come from anyone, so the code that it names runs only if the user names it too."""
    recipe = manifest.recipe
    lacking = [] if recipe.block in BLOCKS else [f"the block '{recipe.block}'"]
    for package in manifest.target.op_packages:
        known, host = PACKAGES.get(package.name), package.libraries["host"]
        if known is None or str(known.libraries["host"]) != host:
            lacking.append(f"the op package {package.name} in {host}")
    if lacking:
        used = f"; the export had {', '.join(recipe.plugins)}" if recipe.plugins else ""
        raise UserError(
            f"the file needs {lacking[0]}, which is not registered",
            f"name the Python file that registers it with --plugin, if you trust it{used}",
        )


def _checkpoint(manifest: Manifest, given: str | None) -> Checkpoint:
    fix, source = "name the checkpoint that was exported with --checkpoint", manifest.model.source
    if not given and source.startswith(("/", "./")) and not Path(source).exists():
        raise UserError(f"the file was exported from {source}, which is gone", fix)
    checkpoint = open_checkpoint(given or source)
    if manifest.recipe.task == "embed":
        checkpoint.drop_head()
    checkpoint.fetch()
    if checkpoint.fingerprint() != manifest.model.fingerprint:
        raise UserError(
            f"{checkpoint.source} does not hold the weights that the file was exported from",
            f"{fix}, or export again",
        )
    return checkpoint


def _packed_weights(path: Path, manifest: Manifest) -> list[Entry]:
    """Nothing for a file outside a pack, or in one whose weights have not been downloaded."""
    paths = [path.parent / name for name in packs.weights_names(manifest)]
    if not all(own.is_file() for own in paths):
        return []
    with console.busy("checking the weights"):
        entries = [Entry(own, files.digest(own)) for own in paths]
    for entry in entries:
        if entry.digest != entry.path.stem:
            raise UserError(f"{entry.path} is damaged", "download or pack it again")
    return entries


def _weights(model: Model, manifest: Manifest) -> Quantized:
    origin = manifest.origin
    cached = CacheDir(origin.weights_key)
    with console.busy("checking the cache"):
        parts = range(len(origin.weights_digests))
        found = [entry for i in parts if (entry := cached.find(f"{i:03}"))]
    if [entry.digest for entry in found] == origin.weights_digests:
        return Quantized(model, Parts.split(found))
    model = _opened(model)
    if missing := [file for file in model.calibration_files if not file.exists()]:
        raise WeightsGoneError(
            f"the cache lacks the quantized weights, and making them again needs {missing[0]}",
            "name the export's calibration files with --calibration, "
            "or the export's cache with LLM_CACHE_DIR",
        )
    console.say("weights    not in the cache: quantizing again")

    def require_same(part: int, entry: Entry) -> None:
        if origin.weights_digests[part : part + 1] == [entry.digest]:
            return
        cause = (
            "this computer rounds differently"
            if entry.path.parent == cached.folder
            else "the calibration text or the kit has changed"
        )
        raise WeightsGoneError(
            f"the cache lacks the quantized weights, and rebuilt ones differ because {cause}",
            _WITHOUT_WEIGHTS,
        )

    return quantize(model, require_same)
