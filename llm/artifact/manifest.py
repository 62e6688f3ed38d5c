"""The manifest as typed records, with its one reader and writer. README.md explains each key.

The reader ignores keys that it does not know. A key that is added later needs a default here, and
that default must say what files without it meant. The same holds for `Settings`, `Methods` and
`ModelConfig`, which are stored whole.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NotRequired, TypedDict

import msgspec
from msgspec import Struct

from llm.artifact import places
from llm.artifact.container import AGAIN, read_trailer, write_container
from llm.errors import UserError
from llm.spec.config import ModelConfig
from llm.spec.settings import Settings


class PackageRecord(Struct):
    name: str
    interface: str
    libraries: dict[str, str]  # "host", "cpu" or "htp" -> its file


class TargetRecord(Struct):
    soc: str
    htp: int
    qnn_version: str
    emulator: bool
    shared_weights: bool
    op_packages: list[PackageRecord]
    device_bytes: int | None = None


class TextRecord(Struct):
    prefix_id: int
    stop_ids: list[int]
    vocab_size: int
    sampling: dict[str, int | float]
    chat: dict[str, Any] | None
    bos_id: int | None = None  # what the tokenizer puts before a text


class Cost(Struct, kw_only=True):
    """The compiler's estimates; `None` where it gives none."""

    ddr_bytes: int | None
    spill_bytes: int | None
    est_cycles: int | None


class SegmentRecord(Struct, omit_defaults=True):
    method: str
    inputs: list[str]
    outputs: list[str]
    cpu_ops: list[str] | None = None


class FinishRecord(Cost):
    """The last segments of a step, if they compute nothing but its output."""

    segments: int


class StepRecord(Cost):
    tokens: int
    context: int
    slots: int
    output: str
    segments: list[SegmentRecord]
    finish: FinishRecord | None = None  # which the step's own cost leaves out
    whole_state: bool = False


class HeadRecord(Cost):
    tokens: int
    method: str


class CacheRecord(Struct):
    name: str
    update: str
    outer: int
    inner: int
    bytes: int
    fill: int


class RecurrentRecord(Struct):
    """One layer's buffers, with the sizes of `Recurrence`."""

    state: str
    update: str
    window: str
    window_update: str
    fill: int  # of the window
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int


class FactorRecord(Struct):
    name: str  # of its buffer
    bytes: int


class AdapterRecord(Struct):
    name: str
    source: str
    fingerprint: str


class MaskRecord(Struct):
    visible: int
    hidden: int


class LogitsRecord(Struct):
    size: int
    count: int
    scale: float
    zero_point: int


class RescoringRecord(Struct):
    candidates: int
    width: int
    factor: float
    rows: str  # these three name sections
    scales: str
    offsets: str


class DrafterRecord(Struct):
    rows: int  # of a tree, for which it runs
    hidden: int
    width: int
    inner: int
    layers: int
    tokens: int
    zero_point: int


class PromptRecord(Struct):
    text: str
    skipped: int = 0  # tokens at the start of a sequence that pooling leaves out


class ReadoutRecord(Struct):
    task: str
    pooling: str
    tanh: bool
    normalize: bool
    max_tokens: int | None
    start_ids: list[int]
    end_ids: list[int]
    prompts: dict[str, PromptRecord]
    # These are known once the model is calibrated.
    size: int = 0
    hidden: int = 0
    zero_point: int = 0
    epsilon: float = 0


class BinaryRecord(Struct):
    name: str
    bytes: int
    slow_tiles: bool


class ProgramRecord(Struct):
    cache: list[CacheRecord]
    mask: MaskRecord
    logits: LogitsRecord
    steps: list[StepRecord]
    heads: list[HeadRecord]
    binaries: list[BinaryRecord] = []
    rescoring: RescoringRecord | None = None
    opening: StepRecord | None = None
    drafter: DrafterRecord | None = None
    recurrent: list[RecurrentRecord] = []
    readout: ReadoutRecord | None = None
    factors: list[FactorRecord] = []
    adapters: list[AdapterRecord] = []
    earlier_files: list[str] = []  # the identities, in hex, that it had before further adapters


class ModelRecord(Struct):
    name: str
    source: str
    fingerprint: str
    config: ModelConfig
    block_bits: float


class OriginRecord(Struct):
    kit_version: str
    calibration: list[str]
    weights_key: str  # the cache's folder of the rounded weights
    weights_digests: list[str]


class Figures(TypedDict):
    """Of two models' logits. These are dictionaries, as the commands' JSON has them."""

    sqnr_db: float
    kl: float
    top1: float
    ppl: float | None  # None if no position has a next token
    ppl_float: float | None  # of the first model of the pair
    tokens: int


class Accuracy(Figures):
    files: dict[str, Figures]
    max_kl: float
    passed: bool
    lowering_db: NotRequired[float]  # the emulator against the simulation, in the extreme layers
    state_db: NotRequired[float]  # the worst head of a recurrent state, after a long text
    adapters: NotRequired[dict[str, Figures]]  # each against the float model with it merged in
    outlook: NotRequired[list[str]]  # after a pass: how it compares, and what would gain the most
    worst: NotRequired[list[str]]  # these two only after a failure
    advice: NotRequired[list[str]]


class VectorFigures(TypedDict):
    """Of an embedder or a reranker against float. `worst` is of the cosine, or of the error."""

    texts: int
    worst: float
    cosine: NotRequired[float]
    neighbours: NotRequired[float]  # the share of each text's ten nearest that float has too
    score_error: NotRequired[float]
    passed: NotRequired[bool]


class SectionRecord(Struct):
    offset: int
    size: int

    def read(self, path: Path) -> bytes:
        with path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


class Manifest(Struct):
    target: TargetRecord
    text: TextRecord
    program: ProgramRecord
    model: ModelRecord
    recipe: Settings
    origin: OriginRecord
    accuracy: Accuracy | None
    readout_accuracy: VectorFigures | None = None
    format_version: int = 1
    sections: dict[str, SectionRecord] = {}  # the container fills it in


def read_manifest(path: Path, verify: bool = False) -> Manifest:
    """Its paths are those of this computer, where they can be found. See `read_trailer`."""
    try:
        manifest = msgspec.convert(read_trailer(path, verify), Manifest)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} has a damaged manifest: {error}", AGAIN) from None
    weights_key, soc = manifest.origin.weights_key, manifest.target.soc
    _change_paths(manifest, lambda name: places.locate(name, path, weights_key, soc))
    return manifest


def write_pte(
    path: Path,
    write_program: Callable[[BinaryIO], object],
    sections: Mapping[str, bytes | memoryview],
    manifest: Manifest,
) -> None:
    shipped = msgspec.convert(msgspec.to_builtins(manifest), Manifest)  # a checked copy
    taken: dict[str, str] = {}
    weights_key, soc = manifest.origin.weights_key, manifest.target.soc
    _change_paths(shipped, lambda name: places.shorten(name, path, weights_key, soc, taken))
    write_container(path, write_program, sections, msgspec.to_builtins(shipped))


def _change_paths(manifest: Manifest, change: Callable[[str], str]) -> None:
    manifest.model.source = change(manifest.model.source)
    manifest.origin.calibration = list(map(change, manifest.origin.calibration))
    manifest.recipe = replace(manifest.recipe, plugins=tuple(map(change, manifest.recipe.plugins)))
    for adapter in manifest.program.adapters:
        adapter.source = change(adapter.source)
    for package in manifest.target.op_packages:
        package.libraries = {kind: change(name) for kind, name in package.libraries.items()}
