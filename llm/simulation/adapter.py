"""An adapter that a build switches to at run time, as the simulation holds it."""

from dataclasses import dataclass

from torch import Tensor

from llm.simulation.parts import Tensors


@dataclass(frozen=True)
class Adapter:
    """It changes the prefix too, so it has that token's results of its own."""

    source: str
    fingerprint: str  # of the base model with the adapter merged in
    blocks: list[Tensors]  # the factors by their nodes' names, and "prefix.STATE" for each state
    prefix_logits: Tensor
