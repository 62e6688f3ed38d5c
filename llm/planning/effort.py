"""How much text `--effort high` takes, and the memory and disk that it needs for that."""

import math
from dataclasses import dataclass

from llm.spec.config import ModelConfig
from llm.spec.layers import layer_kinds
from llm.spec.settings import Settings, matrix_shapes

_WRITTEN = 3  # tokens, for each calibration token
_LENGTH = 160  # short sequences are more varied, and more of them share each read of the weights
_CACHE = 2 * 2**30  # bytes of keys and values while writing
_TOGETHER = 256  # more sequences write no faster


@dataclass(frozen=True)
class Effort:
    """All but `length` is zero at normal effort."""

    sequences: int = 0  # that the model writes
    length: int = _LENGTH  # of each, without the prefix
    batches: int = 0
    host_bytes: float = 0
    disk_bytes: float = 0

    @property
    def tokens(self) -> int:
        return self.sequences * self.length


def plan_effort(config: ModelConfig, settings: Settings) -> Effort:
    """It does not depend on the computer, since the batches decide what is written."""
    if settings.effort == "normal":
        return Effort()
    length = min(_LENGTH, config.max_positions - 1)
    sequences = math.ceil(_WRITTEN * settings.calibration_tokens / length)
    kinds = layer_kinds(config)
    layer_cache = 2 * length * max(kind.slot_size for kind in kinds)  # of a sequence, in bfloat16
    room = max(1, min(_TOGETHER, _CACHE // (layer_cache * config.layers)))
    batches = math.ceil(sequences / room)
    weights = sum(map(math.prod, matrix_shapes(config).values()))
    block = max(sum(map(math.prod, kind.shapes().values())) for kind in kinds)
    # One layer's cache is also held in float32.
    cache = math.ceil(sequences / batches) * layer_cache * (config.layers + 2)
    return Effort(sequences, length, batches, cache + 12 * block, disk_bytes=2 * weights)
