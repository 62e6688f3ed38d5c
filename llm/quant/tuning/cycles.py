"""Foretells the cycles of a decode step from its weights' formats, without compiling it.

HTP streams a block's weights and cache from memory while it computes, so a block takes about the
longer of the two times. Narrow models wait for the computing, and get some `int8` layers for free.
Wide ones wait for memory, which hides the vector unit's expansion of some LPBQ layers. Memory hides
none of the attention of a verify step's further tokens. The constants are fitted to the compiler's
estimates for SA8255, at widths from 576 to 2,048 and steps of 1, 16 and 32 tokens.
"""

import math
from collections.abc import Iterable

from llm.spec.config import ModelConfig
from llm.spec.scheme import WeightFormat
from llm.spec.socs import BYTES_A_CYCLE

CONTEXT = 1024
_BLOCK = 45e3  # cycles of computing for each block,
_KV_HEAD = 15.6e3  # for each of its KV heads,
_WEIGHT = 8.2e-3  # for each of its weights,
_EXPANSION = 9.2e-3  # further for each weight in LPBQ,
_MULTIPLIER = 29e-3  # and for each of LPBQ's multipliers
_SHARPNESS = 12  # of the knee between the two times
_QUERY = 166  # cycles for each head of each further token


def block_cycles(
    config: ModelConfig, kv_bits: int, layers: Iterable[tuple[WeightFormat, tuple[int, ...]]]
) -> float:
    """For one token in a block whose linear layers have these formats and shapes."""
    computing = _BLOCK + _KV_HEAD * config.kv_heads
    streamed = 2 * config.kv_heads * config.head_dim * CONTEXT * kv_bits / 8
    for format, shape in layers:
        expansion = _EXPANSION + _MULTIPLIER / format.block if format.block else 0
        computing += math.prod(shape) * (_WEIGHT + expansion)
        streamed += format.size(*shape)
    times = computing, streamed / BYTES_A_CYCLE
    return math.pow(sum(time**_SHARPNESS for time in times), 1 / _SHARPNESS)


def further_cycles(config: ModelConfig, tokens: int) -> float:
    """What a whole step of that many tokens takes beyond a step of one."""
    return _QUERY * (tokens - 1) * config.heads * config.layers
