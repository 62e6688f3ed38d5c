"""Puts the binaries, the tables and the manifest into one file."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from executorch.exir import schema

from llm import __version__
from llm.artifact import manifest as records
from llm.artifact.container import FORMAT_VERSION
from llm.artifact.costs import add_up
from llm.artifact.manifest import (
    Accuracy,
    FinishRecord,
    Manifest,
    SegmentRecord,
    StepRecord,
    TextRecord,
    VectorFigures,
)
from llm.base import console, noise
from llm.base.plugins import blamed
from llm.guessing.drafter import Packed
from llm.model.positions import rope_rows
from llm.planning.fit import accept_or_refuse
from llm.planning.job import Job
from llm.qnn import sdk
from llm.qnn.compiling.estimate import Estimates
from llm.qnn.compiling.options import SLOW_TILE
from llm.qnn.delegate import run_options
from llm.qnn.ir import Segment
from llm.qnn.program import Program
from llm.quant.encoding import SIGNED_UNIT, UNIT
from llm.quant.tuning.budget import CostModel
from llm.simulation.layerwise import Simulation
from llm.simulation.model import Model
from llm.simulation.opening import pack
from llm.simulation.parts import load
from llm.spec.layers import layer_kinds
from llm.spec.scheme import EMBEDDING, HEAD
from llm.stages.assembly.adapters import adapter_records, factor_records, variant_sections
from llm.stages.assembly.readback import check_binaries
from llm.stages.assembly.readout import readout_parts
from llm.stages.assembly.self_test import expected_logits
from llm.stages.calibrate import to_json
from llm.stages.compile import Binary
from llm.stages.lower import Lowered, LoweredStep
from llm.text.chat import chat_format, chat_traits
from llm.text.controls import own_special_ids, with_turn_ends
from llm.text.tokenizer import pack_tokenizer

OnCpu = dict[str, SegmentRecord]  # by the name of a segment


def text_parts(model: Model) -> tuple[TextRecord, bytes]:
    """The manifest's `text`, and the tokenizer's section."""
    checkpoint, tokenizer = model.checkpoint, model.checkpoint.tokenizer()
    traits = chat_traits(tokenizer) if model.settings.generates else None
    stop_ids = with_turn_ends(checkpoint.stop_ids(), traits)
    if own := own_special_ids(tokenizer, traits, [model.prefix_id, *stop_ids]):
        some = " ".join([*own.values()][:8]) + " …" * (len(own) > 8)
        console.say(f"tokens     the model's own, read in messages and shown in replies: {some}")
    tables = pack_tokenizer(tokenizer, own)
    chat = chat_format(traits, tables) if traits else None
    sampling = checkpoint.sampling()
    record = TextRecord(model.prefix_id, stop_ids, model.vocab_size, sampling, chat, model.bos_id)
    return record, tables


def assemble(
    job: Job,
    simulation: Simulation,
    lowered: Lowered,
    binaries: Sequence[Binary],
    text: tuple[TextRecord, bytes],
    accuracy: Accuracy | VectorFigures | None = None,
    guesses: bytes = b"",
    drafter: Packed | None = None,
) -> Manifest:
    model, target, weights = simulation.quantized.model, job.target, simulation.quantized.entries
    spill_fill = max(binary.info.spill_fill_bytes for binary in binaries)
    device_bytes = sum(binary.info.device_bytes for binary in binaries) + spill_fill
    memory = replace(job.plan.device, qnn=device_bytes)
    if not target.emulator and job.plan.device.fits and not memory.fits:
        accept_or_refuse(memory, model.settings, target)

    # These are simulated before the binaries are in memory.
    generates = model.settings.generates
    readout, self_test = (
        (None, expected_logits(simulation)) if generates else readout_parts(simulation)
    )
    base, on_cpu, sections = _cpu_part(lowered.steps)
    program = Program(base)
    bits = model.settings.format(EMBEDDING).bits
    for tokens, output in {step.tokens: step.embedded for step in lowered.steps}.items():
        program.add_embedding(f"embed_{tokens}", model.config.vocab, bits, output)
    options = run_options(target.soc, target.emulator, spill_fill, lowered.packages)
    for binary in binaries:
        program.add_binary(binary.path.read_bytes(), options, binary.segments)

    packages = [
        records.PackageRecord(p.name, p.interface, {k: str(v) for k, v in p.libraries.items()})
        for p in lowered.packages
    ]
    build = target.soc.name, target.soc.htp, sdk.version(), not target.shared_weights
    source = model.name, model.checkpoint.source, model.checkpoint.fingerprint()
    files, weights_key = list(map(str, model.calibration_files)), weights.head.path.parent.name
    block_bits = CostModel(model.config, model.settings).of(model.settings.weights).bits
    rescoring, exact_rows = _rescoring(simulation)
    manifest = Manifest(
        target=records.TargetRecord(*build, target.shared_weights, packages, device_bytes),
        text=text[0],
        program=_program_record(simulation, lowered, binaries, on_cpu, rescoring, drafter),
        model=records.ModelRecord(*source, model.config, block_bits),
        recipe=model.settings,
        origin=records.OriginRecord(
            __version__, files, weights_key, [entry.digest for entry in weights]
        ),
        accuracy=cast(Accuracy, accuracy) if generates else None,
        readout_accuracy=None if generates else cast(VectorFigures, accuracy),
        format_version=FORMAT_VERSION,
    )
    manifest.program.readout = readout
    check_binaries(binaries, manifest)
    tables = {"tokenizer": text[1], **_tables(simulation), **exact_rows, **sections, **self_test}
    for adapter in (None, *simulation.quantized.adapters):
        tables |= variant_sections(simulation, adapter)
    tables |= {"guesses": guesses} if guesses else {}
    tables |= {"drafter": drafter.section} if drafter else {}
    tables |= {"opening": pack(simulation.opening)} if simulation.opening else {}
    records.write_pte(job.output, program.write, tables, manifest)
    return manifest


def _cpu_part(steps: list[LoweredStep]) -> tuple[schema.Program | None, OnCpu, dict[str, bytes]]:
    """The methods, records and sections of the segments that run on the CPU."""
    if not (segments := [s for step in steps for s in step.segments if s.on_cpu]):
        return None, {}, {}
    with noise.logged(), blamed("the CPU's ops cannot be traced", "see docs/custom-ops.md"):
        from llm.qnn.cpu_methods import CpuMethods  # slow to import, and seldom needed

        methods = CpuMethods()
        on_cpu = {segment.method: methods.add(segment) for segment in segments}
        return methods.program(), on_cpu, methods.sections


def _tables(simulation: Simulation) -> dict[str, bytes | memoryview]:
    quantized, model = simulation.quantized, simulation.quantized.model
    embedding = load(quantized.entries.embedding)
    cos, sin = rope_rows(model.config, 0, max(model.settings.context))
    return {
        "embedding": embedding["values"].numpy().data,
        "embedding_scales": embedding["scales"].numpy().data,
        "cos": SIGNED_UNIT.to_bytes(cos),
        "sin": SIGNED_UNIT.to_bytes(sin),
        "encodings": json.dumps([to_json(part) for part in simulation.encodings]).encode(),
    }


def _rescoring(
    simulation: Simulation,
) -> tuple[records.RescoringRecord | None, dict[str, memoryview]]:
    """The manifest's `rescoring`, and the sections that it adds."""
    if not simulation.rescored:
        return None, {}
    own, shared = simulation.rescorer, simulation.rescored.shares_embedding
    rows, scales = ("embedding", "embedding_scales") if shared else ("head_rows", "head_scales")
    tables = {"head_offsets": own.offsets} | (
        {} if shared else {rows: own.rows, scales: own.scales}
    )
    record = records.RescoringRecord(
        own.candidates, own.rows.shape[1], own.factor, rows, scales, "head_offsets"
    )
    return record, {name: table.numpy().data for name, table in tables.items()}


def _program_record(
    simulation: Simulation,
    lowered: Lowered,
    binaries: Sequence[Binary],
    on_cpu: OnCpu,
    rescoring: records.RescoringRecord | None,
    drafter: Packed | None,
) -> records.ProgramRecord:
    config, logits = simulation.quantized.model.config, simulation.encodings.head.get(HEAD, UNIT)
    costs = {method: cost for binary in binaries for method, cost in binary.costs.items()}
    cache = [
        records.CacheRecord(
            name=state.buffer(layer),
            update=state.update(layer),
            outer=math.prod(state.outer),
            inner=math.prod(state.inner),
            bytes=encoding.bits // 8,
            fill=encoding.zero_point,
        )
        for layer, kind in enumerate(layer_kinds(config))
        for state, encoding in zip(kind.state, simulation.cache_encodings(layer), strict=True)
        if state.grows
    ]
    heads = ((head.inputs["hidden"].shape[-2], head.method) for head in lowered.heads)
    sizes = ((b.name, b.path.stat().st_size, b.tile == SLOW_TILE) for b in binaries)
    steps = [_step_record(step, costs, on_cpu) for step in lowered.steps]
    return records.ProgramRecord(
        cache=cache,
        mask=records.MaskRecord(visible=simulation.mask_encoding().zero_point, hidden=0),
        logits=records.LogitsRecord(config.vocab, config.vocab, logits.scale, logits.zero_point),
        steps=[step for step in steps if step.slots],
        opening=next((step for step in steps if not step.slots), None),
        heads=[records.HeadRecord(tokens, method, **costs[method]) for tokens, method in heads],
        binaries=[records.BinaryRecord(*size) for size in sizes],
        rescoring=rescoring,
        drafter=drafter.record if drafter else None,
        recurrent=_recurrent_records(simulation),
        factors=factor_records(simulation),
        adapters=adapter_records(simulation),
    )


def _recurrent_records(simulation: Simulation) -> list[records.RecurrentRecord]:
    found = []
    for layer, kind in enumerate(layer_kinds(simulation.quantized.model.config)):
        if sizes := kind.config.recurrence:
            window, state = ((own.buffer(layer), own.update(layer)) for own in kind.state)
            fill = simulation.cache_encodings(layer)[0].zero_point
            found.append(records.RecurrentRecord(*state, *window, fill, **vars(sizes)))
    return found


def _step_record(step: LoweredStep, costs: dict[str, Estimates], on_cpu: OnCpu) -> StepRecord:
    tables = ["section:embedding", "section:embedding_scales"]
    segments = [SegmentRecord(f"embed_{step.tokens}", [*tables, "ids"], [step.embedded.name])]
    for s in step.segments:
        segments.append(on_cpu.get(s.method) or SegmentRecord(s.method, [*s.inputs], [*s.outputs]))

    def total(part: Sequence[Segment]) -> dict[str, Any]:
        return add_up([costs[s.method] for s in part if not s.on_cpu])

    end = len(step.segments) - step.finish
    finish = FinishRecord(step.finish, **total(step.segments[end:])) if step.finish else None
    shape = step.tokens, step.context, step.slots
    return StepRecord(
        *shape, step.output, segments, finish, step.whole_state, **total(step.segments[:end])
    )
