"""What a file stores of the prefix and of each adapter, and the way back from it."""

import io
import math
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from torch import Tensor

from llm.artifact.container import read_identity
from llm.artifact.manifest import (
    AdapterRecord,
    FactorRecord,
    Figures,
    Manifest,
    SectionRecord,
    write_pte,
)
from llm.model.adapters import factors
from llm.quant.encoding import Encoding
from llm.simulation.adapter import Adapter
from llm.simulation.layerwise import Simulation
from llm.simulation.quantized import prefix_tensors
from llm.spec.layers import factor_buffer
from llm.spec.scheme import HEAD
from llm.stages.assembly.self_test import expected_logits


def factor_records(simulation: Simulation) -> list[FactorRecord]:
    model = simulation.quantized.model
    return [
        FactorRecord(factor_buffer(layer, name), x.numel())
        for layer in range(model.config.layers)
        for name, x in factors(model.graphs.block(layer), {}).items()
    ]


def adapter_records(simulation: Simulation) -> list[AdapterRecord]:
    adapters = simulation.quantized.adapters
    return [AdapterRecord(name, own.source, own.fingerprint) for name, own in adapters.items()]


def variant_sections(simulation: Simulation, adapter: str | None) -> dict[str, bytes]:
    """Those that differ between the base model, which is `None`, and each adapter."""
    quantized, encodings = simulation.with_adapter(adapter).quantized, simulation.encodings
    model = quantized.model
    parts: dict[str, list[bytes]] = {}
    for layer, own in enumerate(encodings.blocks):
        cache = zip(simulation.cache_encodings(layer), quantized.prefix_cache(layer), strict=True)
        parts.setdefault(_prefix_section(simulation, layer), []).extend(
            encoding.to_bytes(x) for encoding, x in cache
        )
        if adapter:
            found = factors(model.graphs.block(layer), quantized.factors(layer))
            parts.setdefault("factors", []).extend(own[n].to_bytes(x) for n, x in found.items())
    if model.settings.generates:
        parts["prefix_logits"] = [encodings.head[HEAD].to_bytes(quantized.prefix_logits())]
    return {_section(adapter, name): b"".join(data) for name, data in parts.items()}


def write_with_adapters(
    path: Path,
    manifest: Manifest,
    simulation: Simulation,
    added: Mapping[str, Figures],
    output: Path,
) -> None:
    """Copies the file, with these of the simulation's adapters, each of which has its figures.
    They are entered in `manifest`, which is the file's."""
    program, identity = manifest.program, read_identity(path)
    sections = {name: section.read(path) for name, section in manifest.sections.items()}
    # Saves stay valid unless an adapter that they may have used is replaced.
    replaces = any(own.name in added for own in program.adapters)
    program.earlier_files = [] if replaces else [*program.earlier_files, f"{identity:016x}"]
    program.adapters = adapter_records(simulation)
    if manifest.accuracy:
        manifest.accuracy["adapters"] = manifest.accuracy.get("adapters", {}) | dict(added)
    for name in added:
        sections |= variant_sections(simulation, name)
    if simulation.quantized.tested_adapter in added:
        sections |= expected_logits(simulation)
    with path.open("rb") as file:
        graphs = file.read(min(section.offset for section in manifest.sections.values()))
    write_pte(output, lambda file: file.write(graphs), sections, manifest)


def read_adapter(
    path: Path, sections: Mapping[str, SectionRecord], record: AdapterRecord, simulation: Simulation
) -> Adapter:
    streams: dict[str, BinaryIO] = {}

    def take(section: str, encoding: Encoding, shape: tuple[int, ...]) -> Tensor:
        if section not in streams:
            streams[section] = io.BytesIO(sections[_section(record.name, section)].read(path))
        data = streams[section].read(math.prod(shape) * encoding.bits // 8)
        return encoding.from_bytes(data).reshape(shape)

    model, blocks = simulation.quantized.model, []
    for layer, own in enumerate(simulation.encodings.blocks):
        graph, section = model.graphs.block(layer), _prefix_section(simulation, layer)
        found = {n: take("factors", own[n], x.shape) for n, x in factors(graph, {}).items()}
        cache = tuple(take(section, own[s.input], s.shape(1)) for s in graph.kind.state)
        blocks.append(found | prefix_tensors(graph.kind, cache))
    logits = take("prefix_logits", simulation.encodings.head[HEAD], (model.config.vocab,))
    return Adapter(record.source, record.fingerprint, blocks, logits)


def _prefix_section(simulation: Simulation, layer: int) -> str:
    recurrent = layer in simulation.quantized.model.config.recurrent_layers
    return "prefix_state" if recurrent else "prefix_cache"


def _section(adapter: str | None, name: str) -> str:
    return f"adapters/{adapter}/{name}" if adapter else name
