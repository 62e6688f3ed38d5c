"""Checks what QnnSystem reads from the compiled binaries against what the file says of them.

The runner trusts the manifest: it fills buffers by its names, sizes and encodings. A binary that
differs, from a stale cache or a compiler that reorders tensors, would run and give noise.
"""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from llm.artifact.manifest import Manifest, ProgramRecord
from llm.errors import UserError
from llm.qnn.ir import Segment, Value
from llm.qnn.system import GraphInfo, TensorInfo
from llm.quant.encoding import HALF
from llm.spec.socs import find_soc
from llm.stages.compile import Binary


def check_binaries(binaries: Sequence[Binary], manifest: Manifest) -> None:
    for fault in _faults(binaries, manifest):
        raise UserError(
            f"the compiled graphs are not what the export asked for: {fault}",
            "run python -m llm.export --clear-cache and export again; if it repeats, report it",
        )


def _faults(binaries: Sequence[Binary], manifest: Manifest) -> Iterator[str]:
    target = manifest.target
    for binary in binaries:
        info = binary.info
        if (info.soc_model, info.htp) != (find_soc(target.soc).model, target.htp):
            yield f"{binary.name} is for SoC {info.soc_model} (V{info.htp}), not {target.soc}"
        if not info.build.startswith(f"v{target.qnn_version}."):
            yield f"{binary.name} is from QNN {info.build}, not {target.qnn_version}"
        if set(info.graphs) != {segment.method for segment in binary.segments}:
            yield f"{binary.name} has the graphs {', '.join(info.graphs)}"
        for segment in binary.segments:
            yield from _against_segment(info.graphs[segment.method], segment)
    graphs = {name: graph for binary in binaries for name, graph in binary.info.graphs.items()}
    yield from _against_program(graphs, manifest.program)


def _ordered(graph: GraphInfo) -> list[TensorInfo]:
    """As the runner binds them: inputs by the number in their names, then outputs."""
    return [*sorted(graph.inputs, key=lambda x: int(re.findall(r"\d+", x.name)[0])), *graph.outputs]


def _against_segment(graph: GraphInfo, segment: Segment) -> Iterator[str]:
    values = [*segment.inputs.values(), *segment.outputs.values()]
    if (len(graph.inputs), len(graph.outputs)) != (len(segment.inputs), len(segment.outputs)):
        yield f"{segment.method} has {len(graph.inputs)} inputs and {len(graph.outputs)} outputs"
    for tensor, value in zip(_ordered(graph), values, strict=True):
        if not _is(tensor, value):
            yield f"{segment.method} has {tensor} in the place of {value}"


def _is(tensor: TensorInfo, value: Value) -> bool:
    # QNN may append a number to an output's name.
    named = re.fullmatch(rf"(input_\d+|output)_{re.escape(value.name)}(_\d+)*", tensor.name)
    wanted = value.encoding
    found = tensor.bits, tensor.scale, tensor.zero_point
    encoded = (
        not wanted
        or wanted == HALF
        or found == (wanted.bits, np.float32(wanted.scale), wanted.zero_point)
    )
    return bool(named) and tensor.shape == value.shape and encoded


def _against_program(graphs: dict[str, GraphInfo], program: ProgramRecord) -> Iterator[str]:
    for step in filter(None, [*program.steps, program.opening]):
        tokens, slots = step.tokens, step.slots
        wanted = {"mask": (tokens * (slots + tokens), program.mask.visible)}
        for entry in program.cache:
            width = entry.outer * entry.inner
            wanted[entry.name] = width * slots, entry.fill
            wanted[entry.update] = width * tokens, entry.fill
        for segment in (segment for segment in step.segments if segment.method in graphs):
            names = [*segment.inputs, *segment.outputs]
            for name, tensor in zip(names, _ordered(graphs[segment.method]), strict=True):
                found = math.prod(tensor.shape), tensor.zero_point
                if found != wanted.get(name, found):
                    yield f"{segment.method} has {tensor}, which is not the manifest's {name}"
    logits = program.logits
    for head in program.heads:
        tensor, *queries = graphs[head.method].outputs
        described = (
            head.tokens * logits.size,
            np.float32(logits.scale),
            logits.zero_point,
        )
        if (math.prod(tensor.shape), tensor.scale, tensor.zero_point) != described:
            yield f"{head.method} gives {tensor}, which is not the manifest's logits"
        expected = [(head.tokens * own.width, 2**15)] if (own := program.rescoring) else []
        if [(math.prod(query.shape), query.zero_point) for query in queries] != expected:
            yield f"{head.method} gives {queries}, which is not the manifest's query"
