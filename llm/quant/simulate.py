"""The simulator: a walker's hook that rounds each tensor as HTP stores it."""

from torch import Tensor

from llm.model.graph import Node
from llm.model.walk import Visit
from llm.quant.ranges import MOVES, Encodings


def rounds(node: Node, encodings: Encodings) -> bool:
    """Whether storing this node's value loses anything that its sources had not lost."""
    if node.name not in encodings:
        return False
    sources = {encodings[s.name] for s in node.sources() if s.name in encodings}
    return node.op not in MOVES or sources != {encodings[node.name]}


def simulator(encodings: Encodings) -> Visit:
    def visit(node: Node, x: Tensor) -> Tensor:
        return encodings[node.name].simulate(x) if rounds(node, encodings) else x

    return visit
