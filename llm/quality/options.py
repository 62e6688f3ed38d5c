"""What an evaluation is asked to do. Importing this does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# The emulator takes a minute for a chunk of a small model, and seconds for a decoded token.
# A device is quick, but sends back half a megabyte of logits for each token.
TOKENS = {"sim": None, "htp": 128, "device": 1024}
DECODE_TOKENS = {"sim": 0, "htp": 4, "device": 64}
GENERATE = {"sim": 32, "htp": 8, "device": 32}
MAX_TOKENS = 512  # of the reply to a request that sets no limit


@dataclass(frozen=True)
class Options:
    """The flags of `llm.eval` by the same names. `None` stands for the backend's default."""

    backend: str = "sim"
    device: str | None = None
    text: Sequence[Path] = ()
    tokens: int | None = None
    window: int | None = None
    decode_tokens: int | None = None
    generate: int = 0
    prompts: Sequence[str] = ()
    system: str | None = None
    requests: Sequence[Path] = ()
    max_tokens: int | None = None
    layers: bool = False
    adapter: str | None = None  # NAME, or NAME=PATH
    checkpoint: str | None = None
    calibration: Sequence[Path] = ()
