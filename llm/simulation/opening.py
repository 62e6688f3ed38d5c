"""The opening step, which runs a first token other than the prefix.

A first token is an attention sink, hundreds of times larger than the tokens after it. The opening
step shares the weights of the other steps, and has encodings and biases of its own.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import safetensors.torch
import torch
from torch import Tensor

from llm.quant.encoding import Encoding
from llm.quant.ranges import Encodings
from llm.quant.rounding import prefixed, within


@dataclass(frozen=True)
class OpeningBlock:
    encodings: Encodings
    biases: dict[str, Tensor]  # by "<layer>.bias"; they replace any that the layers have


def pack(blocks: Sequence[OpeningBlock]) -> bytes:
    """The section `opening`."""
    tensors: dict[str, Tensor] = {}
    for layer, block in enumerate(blocks):
        tensors |= prefixed(f"{layer}.biases", block.biases)
        for name, encoding in block.encodings.items():
            numbers = torch.tensor(astuple(encoding), dtype=torch.float64)
            tensors[f"{layer}.encodings.{name}"] = numbers
    return safetensors.torch.save(tensors)


def unpack(data: bytes, layers: int) -> list[OpeningBlock]:
    tensors, blocks = safetensors.torch.load(data), []
    for layer in range(layers):
        numbers = {name: t.tolist() for name, t in within(f"{layer}.encodings", tensors).items()}
        encodings = {
            name: Encoding(int(bits), scale, int(zero_point))
            for name, (bits, scale, zero_point) in numbers.items()
        }
        blocks.append(OpeningBlock(encodings, within(f"{layer}.biases", tensors)))
    return blocks
