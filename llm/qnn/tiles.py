"""A compiler option that ExecuTorch's binding cannot pass, set through QNN's C interface."""

import ctypes
import re
from collections.abc import Sequence
from ctypes import c_char_p, c_int64, c_uint32

from llm.qnn import sdk
from llm.runtime.native import c_struct

_GRAPH_SET_CONFIG, _GRAPH_RETRIEVE = 17, 20  # places in QnnInterface_t
_CUSTOM, _FINALIZE_CONFIG, _INT_32 = 0, 7, 0x32

# QnnHtpGraph_CustomConfig_t and QnnGraph_Config_t.
_Option = c_struct(kind=c_uint32, key=c_char_p, type=c_uint32, value=c_int64, rest=c_int64 * 8)
_Config = c_struct(kind=c_uint32, custom=ctypes.POINTER(_Option))
_OPTION = _Option(_FINALIZE_CONFIG, b"weight_sharing_channel_tile_size", _INT_32, 0)
_CONFIG = _Config(_CUSTOM, ctypes.pointer(_OPTION))

SLOW_TILE = 64  # QNN's own, which costs decoding 15% to 60% more cycles
_WIDE = 1536


def shared_tiles(hidden: int) -> tuple[int, ...]:
    """Output channels in a tile of shared weights, in the order to try them.

    At the shapes of wide models, 128 spill less than 256 and take up to 4% fewer cycles for a tree
    step, and 5% to 11% fewer for prefill. In narrow ones they slow a tree step by up to 4%. Tiles
    over 256 decode one token up to 5% faster, but slow prefill or fail on wide layers. Only with
    256 are graphs tiled as if they shared nothing, which is what the emulator checks.
    """
    return 128 if hidden >= _WIDE else 256, SLOW_TILE


def set_tile_size(log: str, graphs: Sequence[str], channels: int) -> bool:
    """For graphs that are created but not yet compiled. Returns whether QNN took the option."""
    found = re.search(r"QnnContext_create done successfully. context = (0x[0-9a-f]+)", log)
    if not found:
        return False
    _OPTION.value = channels
    u64, pointer = ctypes.c_uint64, ctypes.c_void_p
    retrieve = ctypes.CFUNCTYPE(u64, u64, c_char_p, pointer)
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
