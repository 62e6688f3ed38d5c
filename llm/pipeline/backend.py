"""The simulation behind the runner's session: it fills the buffers that the graphs would.

docs/format.md describes those buffers, and runner_cpp/src/backend/simulation.h the hook.
"""

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llm.artifact.container import read_identity
from llm.artifact.manifest import read_manifest
from llm.base import cache
from llm.base.native import c_struct, library_path
from llm.base.plugins import blamed
from llm.errors import UserError
from llm.model.walk import empty_cache
from llm.pipeline.reopen import reopen
from llm.pipeline.resident import Resident
from llm.quant.encoding import SIGNED_UNIT, Encoding
from llm.quant.scheme import HEAD

_Call = c_struct(
    kind=c_int32,
    tokens=c_int32,
    rows=c_int32,
    count=c_size_t,
    buffers=POINTER(c_void_p),
    bytes=POINTER(c_size_t),
    error=c_char_p,
)
_Run = ctypes.CFUNCTYPE(None, POINTER(_Call))
_Hook = c_struct(identity=c_uint64, hidden=c_size_t, head_dim=c_size_t, run=_Run)
_Memory = ctypes.c_char * 2**40  # any buffer: a type for each size would be slow to make

_loaded: "weakref.WeakValueDictionary[int, Backend]" = weakref.WeakValueDictionary()
_loading = threading.Lock()


@contextlib.contextmanager
def simulated(
    path: Path, checkpoint: str | None = None, calibration: Sequence[Path] = ()
) -> Iterator[object]:
    """Meanwhile, the sessions that this thread opens on `path` run on its simulation.

    They need what this yields to be kept. Sessions on one file share it, and it goes with the last.
    """
    simulate = ctypes.CDLL(str(library_path())).qnn_llama_private_simulate
    identity = read_identity(path)
    with _loading:
        if (backend := _loaded.get(identity)) is None:
            manifest = read_manifest(path, verify=True)
            with cache.in_use():
                resident = Resident(reopen(path, manifest, checkpoint, calibration))
            backend = _loaded[identity] = Backend(resident, manifest.program.mask.visible)
    config, run = backend.model.config, _Run(backend.run)
    hook = _Hook(identity, config.hidden, config.head_dim, run)
    simulate(ctypes.byref(hook))
    try:
        yield run
    finally:
        simulate(None)


class Backend:
    def __init__(self, model: Resident, visible: int) -> None:
        """`visible` is the mask's value where a row may look."""
        self.model, self._visible = model, visible
        self._thread = threading.local()

    def run(self, pointer: Any) -> None:
        """No exception can cross C, so the runner gets its message."""
        call = pointer.contents
        try:
            with blamed("the simulation failed", "report it with this output"):
                places = zip(call.buffers[: call.count], call.bytes[: call.count], strict=True)
                buffers = [
                    torch.frombuffer(_Memory.from_address(address), dtype=torch.uint8, count=size)
                    for address, size in places
                ]
                (self.step, self.opening, self.head)[call.kind](call.tokens, call.rows, *buffers)
            call.error = None
        except UserError as error:
            call.error = self._thread.error = str(error).encode()  # it must outlive the call
        except BaseException:  # such as Ctrl-C: the runner's own message says so
            pass

    @torch.inference_mode()
    def step(self, tokens: int, rows: int, *buffers: Tensor) -> None:
        model = self.model
        ids, cos, sin, mask, *rest, output = buffers
        caches, updates = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        seen, past = self._mask(mask.view(torch.uint16).view(tokens, -1)[:rows], tokens)
        x, *rope = self._embed(tokens, rows, ids, cos, sin)
        for layer, block in enumerate(model.blocks):
            cached = [e.decode(slots) for e, slots in self._slots(caches, layer, past)]
            x, *new = block(x, *rope, seen, *cached)
            self._update(updates, layer, rows, new)
        _write(output, model.encodings.head["x"], tokens, x)

    @torch.inference_mode()
    def opening(self, tokens: int, rows: int, *buffers: Tensor) -> None:
        model = self.model
        ids, cos, sin, *updates, output = buffers
        x, *rope = self._embed(tokens, rows, ids, cos, sin)
        for layer, block in enumerate(model.opening):
            x, *new = block(x, *rope, torch.zeros(1, 1, 1, 1), *empty_cache(model.config))
            self._update(updates, layer, rows, new)
        assert model.opening_output
        _write(output, model.opening_output, tokens, x)

    def _embed(self, tokens: int, rows: int, ids: Tensor, *rope: Tensor) -> list[Tensor]:
        """The first block's input, and the RoPE rows."""
        x = self.model.embed(ids.view(torch.int32)[:rows])[None, None]
        return [x, *(SIGNED_UNIT.decode(_rows(t, SIGNED_UNIT, tokens, rows)) for t in rope)]

    def _slots(
        self, buffers: Sequence[Tensor], layer: int, count: int
    ) -> list[tuple[Encoding, Tensor]]:
        """The first `count` slots of a layer's keys and of its values, with their encodings."""
        heads, width = self.model.config.kv_heads, self.model.config.head_dim
        (k, v), (keys, values) = self.model.caches[layer], buffers[2 * layer : 2 * layer + 2]
        return [
            (k, _integers(keys, k).view(1, heads, width, -1)[..., :count]),
            (v, _integers(values, v).view(1, heads, -1, width)[:, :, :count]),
        ]

    def _update(self, buffers: Sequence[Tensor], layer: int, rows: int, new: list[Tensor]) -> None:
        for (encoding, slots), x in zip(self._slots(buffers, layer, rows), new, strict=True):
            slots.copy_(encoding.encode(x))

    def _mask(self, mask: Tensor, tokens: int) -> tuple[Tensor, int]:
        """The mask to add, cut after the last slot that a row sees; and how many slots stay."""
        hidden, slots = mask.int() != self._visible, mask.shape[1] - tokens
        seen = hidden[:, :slots].all(0).logical_not_().nonzero()
        past = int(seen[-1]) + 1 if len(seen) else 0
        hidden = torch.cat([hidden[:, :past], hidden[:, slots : slots + len(mask)]], dim=1)
        return torch.where(hidden, -torch.inf, 0.0)[None, None], past

    @torch.inference_mode()
    def head(self, tokens: int, rows: int, hidden: Tensor, logits: Tensor, *query: Tensor) -> None:
        model, encodings = self.model, self.model.encodings.head
        x = encodings["x"].decode(_rows(hidden, encodings["x"], tokens, rows))
        _write(logits, encodings[HEAD], tokens, *model.head(x))
        if model.rescored:
            _write(query[0], encodings[model.rescored.output], tokens, model.queries(x))


def _integers(buffer: Tensor, encoding: Encoding) -> Tensor:
    return buffer.view(getattr(torch, f"uint{encoding.bits}"))


def _rows(buffer: Tensor, encoding: Encoding, tokens: int, rows: int) -> Tensor:
    """The first `rows` of a buffer that has a row for each of `tokens`, as `[1, 1, rows, -1]`."""
    return _integers(buffer, encoding).view(1, 1, tokens, -1)[:, :, :rows]


def _write(buffer: Tensor, encoding: Encoding, tokens: int, x: Tensor) -> None:
    _rows(buffer, encoding, tokens, x.shape[2])[..., : x.shape[3]].copy_(encoding.encode(x))
