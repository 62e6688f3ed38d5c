"""The simulation behind the runner's session: it fills the buffers that the graphs would.

llm/artifact/README.md describes those buffers, and runner_cpp/src/backend/simulation.h the hook.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llm.artifact.container import AGAIN, read_identity
from llm.artifact.manifest import Manifest, read_manifest
from llm.base import cache
from llm.base.plugins import blamed
from llm.errors import UserError
from llm.model.walk import empty_cache, lineage, run_layers
from llm.quant.encoding import SIGNED_UNIT, Encoding
from llm.runtime.native import c_struct, library_path
from llm.simulation.layerwise import Simulation
from llm.simulation.resident import Part, Resident
from llm.spec.layers import POSITION_BUFFERS, State, factor_buffer, layer_kinds
from llm.spec.scheme import HEAD

_Buffer = c_struct(name=c_char_p, data=c_void_p, bytes=c_size_t)
_Call = c_struct(
    kind=c_int32,
    tokens=c_int32,
    rows=c_int32,
    count=c_size_t,
    buffers=POINTER(_Buffer),
    error=c_char_p,
)
_Run = ctypes.CFUNCTYPE(None, POINTER(_Call))
_Hook = c_struct(identity=c_uint64, hidden=c_size_t, run=_Run)
_Memory = ctypes.c_char * 2**40  # any buffer: a type for each size would be slow to make

_loaded: "weakref.WeakValueDictionary[int, Backend]" = weakref.WeakValueDictionary()
_loading = threading.Lock()


@contextlib.contextmanager
def simulated(path: Path, reopen: Callable[[Path, Manifest], Simulation]) -> Iterator[object]:
    """Meanwhile, the sessions that this thread opens on `path` run on its simulation.

    They need what this yields to be kept. Sessions on one file share it, and it goes with the last.
    """
    identity = read_identity(path)
    with _loading:
        if (backend := _loaded.get(identity)) is None:
            manifest = read_manifest(path, verify=True)
            with cache.in_use():
                simulation = reopen(path, manifest)
                with blamed(f"the weights of {path} do not fit it", AGAIN):
                    resident = Resident(simulation)
            backend = _loaded[identity] = Backend(resident, manifest.program.mask.visible)
    with hooked(path, backend.model.config.hidden, backend.run) as kept:
        yield kept


@contextlib.contextmanager
def hooked(path: Path, hidden: int, compute: Callable[["Buffers"], None]) -> Iterator[object]:
    """As `simulated`, with any function in the place of the graphs."""
    failures = threading.local()

    def run(pointer: Any) -> None:
        """No exception can cross C, so the runner gets its message."""
        call = pointer.contents
        try:
            with blamed("the simulation failed", "report it with this output"):
                compute(Buffers.of(call))
            call.error = None
        except UserError as error:
            call.error = failures.latest = str(error).encode()  # it must outlive the call
        except BaseException:  # such as Ctrl-C: the runner's own message says so
            pass

    simulate = ctypes.CDLL(str(library_path())).qnn_llama_private_simulate
    callback = _Run(run)
    hook = _Hook(read_identity(path), hidden, callback)
    simulate(ctypes.byref(hook))
    try:
        yield callback
    finally:
        simulate(None)


@dataclass(frozen=True)
class Buffers:
    """Those of one call."""

    kind: int  # 0 for a step, 1 for the opening step and 2 for a head
    tokens: int  # that they have room for
    rows: int  # of those tokens that are in use
    bytes: dict[str, Tensor]  # by name

    @classmethod
    def of(cls, call: Any) -> "Buffers":
        def view(own: Any) -> Tensor:
            memory = _Memory.from_address(own.data)
            return torch.frombuffer(memory, dtype=torch.uint8, count=own.bytes)

        buffers = call.buffers[: call.count]
        return cls(
            call.kind, call.tokens, call.rows, {own.name.decode(): view(own) for own in buffers}
        )

    def integers(self, name: str, bits: int) -> Tensor:
        """The rows in use of a buffer that has one for each token, as `[1, 1, rows, -1]`."""
        return self._typed(name, bits).view(1, 1, self.tokens, -1)[:, :, : self.rows]

    def slots(self, name: str, bits: int, state: State, count: int) -> Tensor:
        return self._typed(name, bits).view(state.shape(-1)).narrow(state.axis, 0, count)

    def whole(self, name: str, shape: Sequence[int]) -> Tensor:
        return self._typed(name, 16).view(*shape)

    def read(self, name: str, encoding: Encoding) -> Tensor:
        return encoding.decode(self.integers(name, encoding.bits))

    def write(self, name: str, encoding: Encoding, x: Tensor) -> None:
        self.integers(name, encoding.bits)[..., : x.shape[3]].copy_(encoding.encode(x))

    def _typed(self, name: str, bits: int) -> Tensor:
        return self.bytes[name].view(getattr(torch, f"uint{bits}"))


class Backend:
    def __init__(self, model: Resident, visible: int) -> None:
        """`visible` is the mask's value where a row may look."""
        self.model, self._visible = model, visible
        self._kinds = layer_kinds(model.config)
        self._factor_shapes = [block.factor_shapes for block in model.blocks]

    @torch.inference_mode()
    def run(self, buffers: Buffers) -> None:
        (self.step, self.opening, self.head)[buffers.kind](buffers)

    def step(self, buffers: Buffers) -> None:
        x = self._run_blocks(self.model.blocks, buffers, *self._mask(buffers))
        buffers.write("output", self.model.encodings.head["x"], x)

    def opening(self, buffers: Buffers) -> None:
        assert self.model.opening_output
        x = self._run_blocks(self.model.opening, buffers, torch.zeros(1, 1, 1, 1), past=0)
        buffers.write("output", self.model.opening_output, x)

    def head(self, buffers: Buffers) -> None:
        model, encodings = self.model, self.model.encodings.head
        x = buffers.read("hidden", encodings["x"])
        buffers.write("logits", encodings[HEAD], *model.head(x))
        if model.rescored:
            buffers.write("query", encodings[model.rescored.output], model.queries(x))

    def _run_blocks(
        self, blocks: Sequence[Part], buffers: Buffers, mask: Tensor, past: int
    ) -> Tensor:
        positions = {"mask": mask} | {
            name: buffers.read(buffer, SIGNED_UNIT)
            for name, buffer in POSITION_BUFFERS.items()
            if buffer.startswith("rows:") and buffer in buffers.bytes
        }

        def run(layer: int, x: Tensor, _: None) -> tuple[Tensor, None]:
            kind = self._kinds[layer]
            block = functools.partial(blocks[layer], factors=self._factors(layer, buffers))
            if kind.config.recurrence:
                return self._run_recurrent(block, layer, buffers, x, mask[..., past:]), None
            states = list(zip(kind.state, self.model.caches[layer], strict=True))
            cached = (e.decode(buffers.slots(s.buffer(layer), e.bits, s, past)) for s, e in states)
            # An input that no layer reads has no buffer.
            inputs = [positions.get(name, torch.empty(0)) for name in kind.positions]
            y, *new = block(x, *inputs, *(cached if past else empty_cache(kind)))
            for (state, encoding), slots in zip(states, new, strict=True):
                update = buffers.slots(state.update(layer), encoding.bits, state, buffers.rows)
                update.copy_(encoding.encode(slots))
            return y, None

        x = self.model.embed(buffers.bytes["ids"].view(torch.int32)[: buffers.rows])[None, None]
        return run_layers((functools.partial(run, i) for i in range(len(blocks))), [x])[0]

    def _factors(self, layer: int, buffers: Buffers) -> dict[str, Tensor]:
        """Of the adapter that the runner has switched on. The opening step has none for queries."""
        encodings = self.model.encodings.blocks[layer]
        return {
            name: encodings[name].decode(buffers.bytes[buffer]).view(shape)
            for name, shape in self._factor_shapes[layer].items()
            if (buffer := factor_buffer(layer, name)) in buffers.bytes
        }

    def _run_recurrent(
        self,
        block: Callable[..., list[Tensor]],
        layer: int,
        buffers: Buffers,
        x: Tensor,
        mask: Tensor,
    ) -> Tensor:
        """It gives each token's change, even where the compiled step gives the whole state."""
        kind = self._kinds[layer]
        states = list(zip(kind.state, self.model.caches[layer], strict=True))
        old = (e.decode(buffers.whole(s.buffer(layer), s.shape(0))) for s, e in states)
        y, *new = block(x, *lineage(kind, (mask == 0).float()).values(), *old)
        for (state, encoding), rows in zip(states, new, strict=True):
            buffers.write(state.update(layer), encoding, rows)
        return y

    def _mask(self, buffers: Buffers) -> tuple[Tensor, int]:
        """The mask to add, cut after the last slot that a row sees; and how many slots stay."""
        hidden = buffers.integers("mask", 16)[0, 0].int() != self._visible
        slots = hidden.shape[1] - buffers.tokens
        seen = hidden[:, :slots].all(0).logical_not_().nonzero()
        past = int(seen[-1]) + 1 if len(seen) else 0
        hidden = torch.cat([hidden[:, :past], hidden[:, slots : slots + buffers.rows]], dim=1)
        return torch.where(hidden, -torch.inf, 0.0)[None, None], past
