"""Reads a compiled binary's description with QnnSystem, which needs no NPU and no emulator.

The structs follow QNN's public API reference, as those of runner_cpp/src/backend/qnn_api.h do.
"""

import ctypes
import math
import mmap
import pickle
import subprocess
import sys
from ctypes import POINTER, byref, c_char_p, c_float, c_int32, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm.errors import UserError
from llm.qnn import sdk
from llm.runtime.native import c_struct

HEADER_BYTES = 256  # which ExecuTorch's delegate puts before a binary


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    bits: int
    scale: float
    zero_point: int

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.bits // 8


@dataclass(frozen=True)
class GraphInfo:
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    own_bytes: int  # on the device: room for its inputs and outputs, its code, weights of its own
    shared_weight_bytes: int
    spill_fill_bytes: int


@dataclass(frozen=True)
class BinaryInfo:
    build: str  # such as "v2.49.40.260810104044"
    soc_model: int
    htp: int
    graphs: dict[str, GraphInfo]

    @property
    def spill_fill_bytes(self) -> int:
        return max(graph.spill_fill_bytes for graph in self.graphs.values())

    @property
    def device_bytes(self) -> int:
        """Without the spill-fill buffer, which all binaries share."""
        graphs = self.graphs.values()
        return sum(g.own_bytes for g in graphs) + max(g.shared_weight_bytes for g in graphs)


def read_binary(path: Path) -> BinaryInfo:
    done = subprocess.run(sdk.in_own_process(_print, str(path)), capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UserError(
            f"QnnSystem cannot read the binary {path}: {reason or 'it crashed'}",
            "run python -m llm.doctor",
        )
    info: BinaryInfo = pickle.loads(done.stdout)
    return info


_Tensor = c_struct(  # Qnn_Tensor_t
    version=c_uint32,
    padding=c_uint32,
    id=c_uint32,
    name=c_char_p,
    role_and_layout=c_uint64,
    type=c_uint32,  # the low byte is the width in bits, as two decimal digits: 0x16 for 16
    kind_of_encoding=c_uint64,
    scale=c_float,
    offset=c_int32,
    other_encodings=c_uint64 * 3,
    rank=c_uint32,
    dimensions=POINTER(c_uint32),
    memory=c_uint32,
    data=c_void_p,
    bytes=c_uint32,
    of_version_2=c_uint64 * 3,
)
_Needs = c_struct(  # QnnHtpSystemContext_GraphBlobInfo_t, and the GraphBlobInfoV2_t that follows it
    version=c_uint32,
    spill_fill=c_uint64,
    compiler_options=c_uint64 * 3,
    second_version=c_uint32,
    cache_layout=c_uint64 * 3,
    io=c_uint64,
    code=c_uint64,
    constants=c_uint64,
    scratch=c_uint64,
    shared_weights=c_uint64,
)
_Graph = c_struct(  # QnnSystemContext_GraphInfo_t
    version=c_uint32,
    name=c_char_p,
    input_count=c_uint32,
    inputs=POINTER(_Tensor),
    output_count=c_uint32,
    outputs=POINTER(_Tensor),
    updatable_tensors=c_uint64 * 2,
    needs_size=c_uint32,
    needs=POINTER(_Needs),
    op_range=c_uint64,
)
_Chip = c_struct(version=c_uint32, htp=c_uint32)  # QnnHtpSystemContext_ContextBlobInfo_t
_Binary = c_struct(  # QnnSystemContext_BinaryInfo_t
    version=c_uint32,
    backend=c_uint64,
    build=c_char_p,
    versions_and_tensors=c_uint64 * 9,
    graph_count=c_uint32,
    graphs=POINTER(_Graph),
    platform=c_void_p,
    chip_size=c_uint32,
    chip=POINTER(_Chip),
    soc_model=c_uint32,
)
_System = c_struct(  # QnnSystemInterface_t
    provider=c_uint64 * 2,
    version=c_uint32,
    minor_and_patch=c_uint32 * 2,
    create=ctypes.CFUNCTYPE(c_uint64, c_void_p),
    unused=c_void_p,
    describe=ctypes.CFUNCTYPE(c_uint64, c_void_p, c_void_p, c_uint64, c_void_p),
)


def describe(path: str | Path) -> tuple[Any, Any]:
    """A binary's bytes and QnnSystem's own description of it. Call it in a process of its own."""
    library = ctypes.CDLL(str(sdk.library_folder() / "libQnnSystem.so"))
    providers = POINTER(POINTER(_System))()
    library.QnnSystemInterface_getProviders(byref(providers), byref(c_uint32()))
    system = _known(providers[0][0], "QnnSystemInterface_t", 1)
    with open(path, "rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    body = (ctypes.c_char * (len(data) - HEADER_BYTES)).from_buffer(data, HEADER_BYTES)
    reader, found = c_void_p(), POINTER(_Binary)()
    status = system.create(byref(reader))
    if status := status or system.describe(reader, body, len(body), byref(found)):
        sys.exit(f"error {status & 0xFFFF}")
    return body, _known(found[0], "QnnSystemContext_BinaryInfo_t", 3)


def _print(path: str) -> None:
    _, binary = describe(path)
    htp = _known(binary.chip[0], "QnnHtpSystemContext_ContextBlobInfo_t", 1).htp
    graphs = dict(_graph(binary.graphs[i]) for i in range(binary.graph_count))
    pickle.dump(BinaryInfo(binary.build.decode(), binary.soc_model, htp, graphs), sys.stdout.buffer)


def _graph(graph: Any) -> tuple[str, GraphInfo]:
    needs = _known(graph, "QnnSystemContext_GraphInfo_t", 3).needs[0]
    if graph.needs_size < ctypes.sizeof(_Needs) or (needs.version, needs.second_version) != (1, 2):
        sys.exit("its QnnHtpSystemContext_GraphBlobInfo_t has a version that we do not know")
    return graph.name.decode(), GraphInfo(
        [tensor_info(graph.inputs[i]) for i in range(graph.input_count)],
        [tensor_info(graph.outputs[i]) for i in range(graph.output_count)],
        needs.io + needs.code + needs.constants + needs.scratch,
        needs.shared_weights,
        needs.spill_fill,
    )


def tensor_info(tensor: Any) -> TensorInfo:
    shape = tuple(_known(tensor, "Qnn_Tensor_t", 1, 2).dimensions[: tensor.rank])
    bits = int(f"{tensor.type & 0xFF:x}")
    return TensorInfo(tensor.name.decode(), shape, bits, tensor.scale, -tensor.offset)


def _known(struct: Any, name: str, *versions: int) -> Any:
    if struct.version not in versions:
        sys.exit(f"it has version {struct.version} of {name}, which we do not know")
    return struct
