"""Reads what the HTP compiler expects each graph to cost. Nothing here is measured on a device."""

import ctypes
import re
from collections.abc import Iterator
from ctypes import c_char_p, c_uint32, c_uint64
from typing import Any

from llm.qnn import sdk
from llm.runtime.native import c_struct

Estimates = dict[str, int | None]

_GET_EVENTS, _GET_SUB_EVENTS, _GET_EVENT_DATA = 30, 31, 32  # places in QnnInterface_t
_ESTIMATED_CYCLES = 2006  # QNN_HTP_PROFILE_EVENTTYPE_GRAPH_FINALIZE_PERF_ESTIMATE_SIM_EXEC_CYCLES

_Event = c_struct(type=c_uint32, unit=c_uint32, value=c_uint64, name=c_char_p)


def costs(log: str, graphs: int) -> list[Estimates]:
    """For each graph, while the compiler still holds it; `None` for what cannot be read."""

    def by_graph(values: list[int]) -> list[Any]:
        return values if len(values) == graphs else [None] * graphs

    def logged(key: str) -> list[Any]:
        return by_graph([int(value) for value in re.findall(rf"\b{key}=(\d+)", log)])

    handles = re.findall(r"QnnProfile_create (0x[0-9a-f]+)", log)
    cycles = by_graph([c for handle in handles for c in _cycles(_GET_EVENTS, int(handle, 16))])
    traffic = zip(logged("read_total_bytes"), logged("write_total_bytes"), strict=True)
    moved = [None if None in both else sum(both) for both in traffic]
    return [
        {"ddr_bytes": ddr, "spill_bytes": spill, "est_cycles": estimate or None}
        for ddr, spill, estimate in zip(moved, logged("spill_bytes"), cycles, strict=True)
    ]


def _cycles(lister: int, parent: int) -> Iterator[int]:
    u32, u64, pointer = c_uint32, c_uint64, ctypes.POINTER
    children = ctypes.CFUNCTYPE(u64, u64, pointer(pointer(u64)), pointer(u32))
    data = ctypes.CFUNCTYPE(u64, u64, pointer(_Event))
    ids, count = pointer(u64)(), u32()
    if children(sdk.interface_function(lister))(parent, ctypes.byref(ids), ctypes.byref(count)):
        return
    for event_id in ids[: count.value]:
        event = _Event()
        data(sdk.interface_function(_GET_EVENT_DATA))(event_id, ctypes.byref(event))
        if event.type == _ESTIMATED_CYCLES:
            yield event.value
        yield from _cycles(_GET_SUB_EVENTS, event_id)
