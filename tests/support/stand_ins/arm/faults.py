"""Faults that an NPU or its driver could have, for emulator.py. None of them returns an error.

Each wraps the run of a graph, and changes its `inputs` before or its `outputs` after it. These are
bytes by the tensors' names. fastrpc.cpp has one more fault, `shared_memory`.
"""

import contextlib
import os
import random
import re
import socket
import struct
from pathlib import Path

_earlier = {}


def planted(graph, inputs, outputs):
    name, _, only = os.environ.get("STAND_IN_FAULT", "").partition(":")
    if name in ("", "shared_memory") or only not in ("", graph.name):
        return contextlib.nullcontext()
    return contextlib.contextmanager(globals()[name])(graph, inputs, outputs)


def zeros(graph, inputs, outputs):
    yield
    for data in outputs.values():
        data[:] = bytes(len(data))


def noise(graph, inputs, outputs):
    yield
    for data in outputs.values():
        data[:] = random.Random(0).randbytes(len(data))


def stale_cache(graph, inputs, outputs):
    """The graph reads the keys and values as they were at its previous run."""
    for name in [name for name in inputs if re.search(r"_[kv]\d+$", name)]:
        key = graph.name, name
        inputs[name], _earlier[key] = _earlier.get(key, inputs[name]), inputs[name]
    yield


def lost_cache(graph, inputs, outputs):
    """Its logits are right, and its keys and values are not."""
    yield
    for name, data in outputs.items():
        if "self_attn" in name:
            data[:] = bytes(len(data))


def plain_buffers(graph, inputs, outputs):
    """Outputs are not copied back, which matters only to a runner without FastRPC's memory."""
    with socket.socket(fileno=os.dup(0)) as peer:
        pid, *_ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    shares = "memfd:rpcmem" in Path(f"/proc/{pid}/maps").read_text()
    yield from [None] if shares else zeros(graph, inputs, outputs)


def shared_weights(graph, inputs, outputs):
    yield from noise(graph, inputs, outputs) if graph.shares_weights else [None]


def two_shards(graph, inputs, outputs):
    """The second shard reads the hidden state before the first has written it."""
    for name in [name for name in inputs if "hidden" in name and graph.name.startswith("shard1")]:
        key = graph.name, name
        inputs[name], _earlier[key] = _earlier.get(key, bytearray(len(inputs[name]))), inputs[name]
    yield


def tree(graph, inputs, outputs):
    """Each row sees all the rows before it, whatever the mask says."""
    for tensor in (tensor for tensor in graph.inputs if tensor.name.endswith("mask")):
        mask, tokens = memoryview(inputs[tensor.name]).cast("H"), int(graph.name.split("_")[1])
        width = len(mask) // tokens
        for row in range(tokens):
            own = row * width + width - tokens + row
            for column in range(own - row, own):
                mask[column] = mask[own]
    yield
