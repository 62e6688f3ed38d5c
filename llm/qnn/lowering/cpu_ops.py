"""A node with no rule, as a function of real tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from llm.model.graph import Node
from llm.model.walk import map_tensors
from llm.qnn.ir import CpuOp, Value
from llm.qnn.lowering.builder import Builder


@dataclass(frozen=True)
class CpuFunction:
    """What a `CpuOp` calls. Those of different layers are equal if they compute the same."""

    op: str
    arguments: str  # with a number in place of each input
    node: Node = field(compare=False)
    values: Mapping[Node, Any] = field(compare=False)  # of the node's sources
    inputs: tuple[Value, ...] = field(compare=False)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        args, kwargs = _arguments(
            self.node, self.values, dict(zip(self.inputs, tensors, strict=True))
        )
        return leaves(self.node.call(*args, **kwargs), Tensor)


def fall_back(b: Builder, node: Node, values: Mapping[Node, Any]) -> Any:
    """Makes a `CpuOp` the builder's only op, and returns its result."""

    def output(example: Tensor) -> Value:
        if example.is_floating_point():
            return b.value(example.shape, b.encoding)
        return b.value(example.shape, None, dtype=str(example.dtype).removeprefix("torch."))

    values = {source: values[source] for source in node.sources()}
    inputs = tuple(dict.fromkeys(leaves(list(values.values()), Value)))
    args, kwargs = _arguments(node, values, {x: f"#{i}" for i, x in enumerate(inputs)})
    spelt = repr(map_tensors((args, list(kwargs.items())), Tensor.tolist))
    result = map_tensors(b.example, output)
    call = CpuFunction(node.op, spelt, node, values, inputs)
    b.ops = [CpuOp(node.op, inputs, tuple(leaves(result, Value)), call)]
    return result


def leaves(value: Any, kind: type) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item, kind)]
    return [value] if isinstance(value, kind) else []


def _arguments(node: Node, values: Mapping[Node, Any], given: Mapping[Value, Any]) -> Any:
    def replaced(value: Any) -> Any:
        if isinstance(value, Value):
            return given[value]
        return tuple(map(replaced, value)) if leaves(value, Value) else value

    return node.arguments(lambda source: replaced(values[source]))
