"""The x86 half of htp.cpp: runs graphs on the real emulator, whose folder is its argument.

The emulator cannot load shared weights. So such a binary runs as its twin: a file in the folder
STAND_IN_TWINS with the same graphs, compiled without sharing. With no twin, it gives zeros.
STAND_IN_FAULT names one of the faults of faults.py.
"""

import ctypes
import itertools
import math
import os
import socket
import struct
import sys
from ctypes import addressof, byref, c_uint32, c_uint64, c_void_p, create_string_buffer
from pathlib import Path

import faults

peer = socket.socket(fileno=0).makefile("rwb")


def u32(address):
    return c_uint32.from_address(address).value


def u64(address):
    return c_uint64.from_address(address).value


def text(address):
    return ctypes.string_at(u64(address)).decode()


def interface(library, entry, first_call):
    providers = c_void_p()
    getattr(ctypes.CDLL(f"{sys.argv[1]}/{library}"), entry)(byref(providers), byref(c_uint32()))

    def call(index, *arguments):
        kind = ctypes.CFUNCTYPE(c_uint64, *[c_void_p] * len(arguments))
        assert not kind(u64(u64(providers.value) + first_call + 8 * index))(*arguments), index

    return call


def made(call, index, *arguments, after=()):
    handle = c_void_p()
    call(index, *arguments, byref(handle), *after)
    return handle


def part():
    if not (size := peer.read(8)):
        sys.exit()
    return peer.read(*struct.unpack("Q", size))


def number():
    return struct.unpack("Q", part())[0]


class Tensor:
    """As QnnSystem describes it."""

    def __init__(self, place):
        self.place, self.id, self.name = place, u32(place + 8), text(place + 16)
        self.shape = [u32(u64(place + 88) + 4 * k) for k in range(u32(place + 80))]
        self.size = math.prod(self.shape) * (2 if u32(place + 32) & 0xFF == 0x16 else 1)
        self.kind = self.shape, u32(place + 32), u64(place + 48)  # with the scale and the offset


class Graph:
    def __init__(self, place):
        self.name, needs = text(place + 8), u64(place + 72)
        self.spill_fill, self.shares_weights = u64(needs + 8), bool(u64(needs + 104))
        self.inputs, self.outputs = (
            [Tensor(u64(at + 8) + 144 * i) for i in range(u32(at))]
            for at in (place + 16, place + 32)
        )


class Binary:
    def __init__(self, data):
        info = made(system, 2, made(system, 0), data, len(data)).value
        graphs = [Graph(u64(info + 104) + 88 * i) for i in range(u32(info + 96))]
        self.data, self.graphs = data, {graph.name: graph for graph in graphs}
        self.shares_weights = any(graph.shares_weights for graph in graphs)
        self.tensors = {(g.name, t.name): t.kind for g in graphs for t in g.inputs + g.outputs}


def twin_of(binary):
    if not binary.shares_weights:
        return binary
    folder = os.environ.get("STAND_IN_TWINS")
    others = (Binary(path.read_bytes()) for path in Path(folder).iterdir()) if folder else []
    return next((other for other in others if other.tensors == binary.tensors), None)


def load(data):
    binary, loaded = Binary(data), None
    if twin := twin_of(binary):
        loaded = made(htp, 13, backend, device, None, twin.data, len(twin.data), after=[None])
    key = next(keys)
    binaries[key] = loaded, binary, twin
    peer.write(struct.pack("QQ", key, max(graph.spill_fill for graph in binary.graphs.values())))


def named(tensors, given):
    """The data that comes with these ids, or else zeros, by name and in the order given."""
    known = {tensor.id: tensor for tensor in tensors}
    assert sorted(key for key, _ in given) == sorted(known)
    assert all(data is None or len(data) == known[key].size for key, data in given)
    return {known[key].name: bytearray(data or known[key].size) for key, data in given}


def plain(tensors, buffers):
    """An array of QNN's tensors on these buffers."""
    array = create_string_buffer(144 * len(tensors))
    for i, tensor in enumerate(tensors):
        ctypes.memmove(addressof(array) + 144 * i, tensor.place, 144)
        address = addressof(ctypes.c_char.from_buffer(buffers[tensor.name]))
        struct.pack_into("IQI", array, 144 * i + 96, 0, address, tensor.size)
    return array, len(tensors)


def run(loaded, binary, twin):
    graph, input_count, output_count = binary.graphs[part().decode()], number(), number()
    inputs = named(graph.inputs, [(number(), part()) for _ in range(input_count)])
    outputs = named(graph.outputs, [(number(), None) for _ in range(output_count)])
    with faults.planted(graph, inputs, outputs):
        if loaded:
            own, handle = twin.graphs[graph.name], made(htp, 20, loaded, graph.name.encode())
            htp(21, handle, *plain(own.inputs, inputs), *plain(own.outputs, outputs), None, None)
    peer.writelines(outputs.values())


htp = interface("libQnnHtp.so", "QnnInterface_getProviders", 40)
system = interface("libQnnSystem.so", "QnnSystemInterface_getProviders", 32)
backend, device = made(htp, 1, None, None), made(htp, 40, None, None)
binaries, keys = {}, itertools.count()
while verb := part():
    if verb == b"load":
        load(part())
    elif verb == b"run":
        run(*binaries[number()])
    elif loaded := binaries.pop(number())[0]:
        htp(14, loaded, None)
    peer.flush()
