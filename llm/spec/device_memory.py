"""Estimates what a build takes of the NPU's memory, from the config alone.

The terms are those that QnnSystem reports for a compiled binary, to which the constants are fitted.
Besides the weights, QNN reserves a copy of every graph's inputs and outputs, and so of the whole KV
cache, unless they are memory handles. That exception is documented, but QnnSystem does not show it.
"""

import math
from dataclasses import dataclass

from llm.spec.config import ModelConfig
from llm.spec.head_sizes import query_bytes
from llm.spec.layers import layer_kinds
from llm.spec.scheme import EMBEDDING, HEAD
from llm.spec.settings import Settings, adapter_bytes, matrix_shapes
from llm.spec.socs import Target

PROCESS_LIMIT = 3.75e9  # all that one DSP session can map
BUFFER_LIMIT = 2 * 2**30  # one buffer that the CPU and the NPU share

_PAGE = 8192  # QNN rounds each input, output and matrix up to this
_CHANNEL = 12  # bytes for each output channel of a matrix, besides its scale
_LAYER_CODE, _HEAD_CODE = 18e3, 5e3  # bytes of a graph's op lists, before they grow with its size
_WEIGHTS_PER_CODE_BYTE = 500
_HEAD_CODE_PER_LOGIT = 2.6


@dataclass(frozen=True)
class DeviceMemory:
    qnn: float  # what the loaded graphs take
    session: float  # the runner's buffers, the cache among them, which the NPU maps too
    spared: float  # the copies that `qnn` leaves out, since memory handles need none

    @property
    def fits(self) -> bool:
        return self.qnn + self.session <= PROCESS_LIMIT and self.session < BUFFER_LIMIT


def estimate(config: ModelConfig, settings: Settings, target: Target) -> DeviceMemory:
    shards, shared = settings.shards, target.shared_weights
    shapes = {name: shape for name, shape in matrix_shapes(config).items() if name != EMBEDDING}
    stored = {n: _paged(settings.format(n).size(*s) + _CHANNEL * s[0]) for n, s in shapes.items()}
    head_weights = stored.pop(HEAD) + query_bytes(config, settings)
    layer_weights = sum(math.prod(shapes[name]) for name in stored) / config.layers
    slot = config.kv_heads * config.head_dim * settings.kv_bits / 8  # a token's keys in one layer
    attending = config.layers - len(config.recurrent_layers)
    state = 2 * sum(kind.fixed_size for kind in layer_kinds(config))
    factors = adapter_bytes(config, settings)

    def state_io(tokens: int) -> float:
        """Of all recurrent layers. A chunk returns the state, and other steps their changes."""
        if not (sizes := config.recurrence):
            return 0
        rows = 2 * tokens * len(config.recurrent_layers)
        update = state if tokens > max(settings.verify, 1) else rows * sum(sizes.change_parts)
        return state + update + rows * sizes.channels

    def step_io(tokens: int, context: int) -> float:
        slots = settings.slots(tokens, context)
        cache = 2 * attending * (_paged(slot * slots) + _paged(slot * tokens)) + state_io(tokens)
        rows = (config.hidden, config.hidden, config.head_dim, config.head_dim, slots + tokens)
        return cache + factors + shards * sum(_paged(2 * tokens * width) for width in rows)

    def step_code(tokens: int, context: int) -> float:
        code = _LAYER_CODE + layer_weights / _WEIGHTS_PER_CODE_BYTE + config.heads * context
        return code * config.layers * (2 if tokens > max(settings.verify, 1) else 1)

    vectors = 1 + settings.methods.rescore_head  # the head's input, and its query

    def head_io(tokens: int) -> float:
        return vectors * _paged(2 * tokens * config.hidden) + _paged(2 * tokens * config.vocab)

    steps, heads = settings.steps, settings.head_tokens
    io = sum(step_io(*step) for step in steps) + sum(map(head_io, heads))
    code = sum(step_code(*step) for step in steps)
    code += len(heads) * (_HEAD_CODE + _HEAD_CODE_PER_LOGIT * config.vocab)
    copies, head_copies = (1, min(len(heads), 1)) if shared else (len(steps), len(heads))
    weights = sum(stored.values()) * copies + head_weights * head_copies
    if settings.opening:
        io += attending * 2 * _paged(slot) + state_io(1) + factors + shards * 4 * _PAGE
        code += step_code(1, 0)
        weights += (
            0 if shared else sum(n for name, n in stored.items() if settings.in_opening(name))
        )
    # Prefill spills once its MLP's activations crowd the VTCM, and then by about three times them.
    activations = 2 * settings.prefill * (config.hidden + 3 * config.mlp)
    spill_fill = 3 * activations if activations > target.soc.vtcm_mb * 2**20 / 2 else 0

    longest, tokens = max(settings.context), settings.prefill
    session = 2 * attending * slot * (longest + tokens) + state_io(tokens) + factors
    session += 2 * tokens * (longest + (shards + 1) * config.hidden)
    session += 2 * max(heads, default=0) * (config.vocab + vectors * config.hidden)
    spared = io if target.memory_handles else 0
    return DeviceMemory(weights + code + io - spared + spill_fill, session, spared)


def _paged(size: float) -> int:
    return math.ceil(size / _PAGE) * _PAGE
