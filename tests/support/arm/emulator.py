"""The x86 half of htp.cpp: runs graphs on the real emulator, whose folder is its argument.

The emulator cannot load shared weights, so the graphs of a device build give zeros.
"""

import ctypes
import itertools
import math
import socket
import struct
import sys
from ctypes import addressof, byref, c_uint32, c_uint64, c_void_p, create_string_buffer

peer = socket.socket(fileno=0).makefile("rwb")


def u32(address):
    return c_uint32.from_address(address).value


def u64(address):
    return c_uint64.from_address(address).value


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


def load(data):
    reader = made(system, 0)
    info = made(system, 2, reader, data, len(data)).value
    places = (u64(info + 104) + 88 * i for i in range(u32(info + 96)))
    graphs = {ctypes.string_at(u64(graph + 8)): graph for graph in places}
    needs = [u64(graph + 72) for graph in graphs.values()]
    shared = any(u64(need + 104) for need in needs)
    loaded = None if shared else made(htp, 13, backend, device, None, data, len(data), after=[None])
    key = next(keys)
    binaries[key] = loaded, graphs
    peer.write(struct.pack("QQ", key, max(u64(need + 8) for need in needs)))


def tensors(graph, count_at, given):
    """QNN's tensors of these ids, and a buffer for each: the given data, or zeros."""
    places = (u64(graph + count_at + 8) + 144 * i for i in range(u32(graph + count_at)))
    known = {u32(place + 8): place for place in places}
    assert sorted(key for key, _ in given) == sorted(known)
    array, buffers = create_string_buffer(144 * len(given)), []
    for i, (key, data) in enumerate(given):
        place = known[key]
        size = math.prod(u32(u64(place + 88) + 4 * k) for k in range(u32(place + 80)))
        size *= 2 if u32(place + 32) & 0xFF == 0x16 else 1
        assert data is None or len(data) == size
        buffers.append(create_string_buffer(data or b"", size))
        ctypes.memmove(addressof(array) + 144 * i, place, 144)
        struct.pack_into("IQI", array, 144 * i + 96, 0, addressof(buffers[-1]), size)
    return array, buffers


def run(loaded, graphs):
    name, input_count, output_count = part(), number(), number()
    inputs, _alive = tensors(graphs[name], 16, [(number(), part()) for _ in range(input_count)])
    outputs, results = tensors(graphs[name], 32, [(number(), None) for _ in range(output_count)])
    if loaded:
        graph = made(htp, 20, loaded, name)
        htp(21, graph, inputs, input_count, outputs, output_count, None, None)
    peer.writelines(result.raw for result in results)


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
