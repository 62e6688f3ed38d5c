"""A compiler option that ExecuTorch's binding cannot pass, set through QNN's C interface."""

import ctypes
import re
from collections.abc import Sequence

from llm.qnn import sdk
from llm.qnn.ir import Filter, Segment, Value
from llm.qnn.socs import Soc

_GRAPH_SET_CONFIG, _GRAPH_RETRIEVE = 17, 20  # places in QnnInterface_t
_CUSTOM, _FINALIZE_CONFIG, _INT_32 = 0, 7, 0x32


class _Option(ctypes.Structure):  # QnnHtpGraph_CustomConfig_t
    _fields_ = (
        ("kind", ctypes.c_uint32),
        ("key", ctypes.c_char_p),
        ("type", ctypes.c_uint32),
        ("value", ctypes.c_int64),
        ("rest_of_union", ctypes.c_char * 64),
    )


class _Config(ctypes.Structure):  # QnnGraph_Config_t
    _fields_ = (("kind", ctypes.c_uint32), ("custom", ctypes.POINTER(_Option)))


_OPTION = _Option(_FINALIZE_CONFIG, b"weight_sharing_channel_tile_size", _INT_32, 0)
_CONFIG = _Config(_CUSTOM, ctypes.pointer(_OPTION))


def tile_sizes(soc: Soc, segments: Sequence[Segment]) -> list[int]:
    """How many output channels a tile of shared weights should have, in the order to try them.

    QNN's 64 cost decoding 15% to 60% more cycles than 256, and narrow layers gain 3% more at 512.
    Beyond that, prefill loses more than decoding gains. A tile that takes much more than a fifth of
    the VTCM may not compile.
    """
    widest = max(
        (
            op.inputs[0].shape[-1] * max(weight.bits // 8, 1)
            for op in segments[0].ops
            for weight in op.inputs
            if isinstance(weight, Filter) and isinstance(op.inputs[0], Value)
        ),
        default=1,
    )
    return [512, 256, 64] if 512 * widest <= soc.vtcm_mb * 2**20 / 5 else [256, 64]


def set_tile_size(log: str, graphs: Sequence[str], channels: int) -> bool:
    """For a context that is created but not compiled. Returns whether QNN took the option."""
    found = re.search(r"QnnContext_create done successfully. context = (0x[0-9a-f]+)", log)
    if not found:
        return False
    _OPTION.value = channels
    u64, pointer = ctypes.c_uint64, ctypes.c_void_p
    retrieve = ctypes.CFUNCTYPE(u64, u64, ctypes.c_char_p, pointer)
    configure = ctypes.CFUNCTYPE(u64, u64, pointer)
    configs = (pointer * 2)(ctypes.addressof(_CONFIG), None)
    for name in graphs:
        graph = u64()
        arguments = int(found[1], 16), name.encode(), ctypes.byref(graph)
        if retrieve(sdk.interface_function(_GRAPH_RETRIEVE))(*arguments):
            return False
        if configure(sdk.interface_function(_GRAPH_SET_CONFIG))(graph, configs):
            return False
    return True
