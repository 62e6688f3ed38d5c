"""What each kind of layer takes, keeps and multiplies by.

The stages read this record, and hold no list of their own. So the cache, the manifest, the formats
and the transforms of the residual stream all follow from it.
"""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

from llm.spec.config import ModelConfig

Shapes = dict[str, tuple[int, ...]]

# Linear layers that no checkpoint has. The methods `centre_keys` and `rotate_mlp` make them.
KEY_SHIFT, HADAMARD = ADDED_LAYERS = "self_attn.k_shift", "mlp.hadamard"

DELTA_RULE = "linear_attn.rule"  # the node of a recurrent layer that runs in fp16

# The inputs that tell a layer where its tokens are, with the buffer that the runner fills for each.
POSITION_BUFFERS = {"cos": "rows:cos", "sin": "rows:sin", "mask": "mask"}
POSITION_BUFFERS |= {"ancestors": "ancestors", "taps": "taps"}  # of recurrent layers


def factor_buffer(layer: int, node: str) -> str:
    """The runner's buffer for one of an adapter's factors."""
    return f"layers.{layer}.{node}"


@dataclass(frozen=True)
class Linear:
    name: str
    outputs: int
    inputs: int
    bias: bool
    reads_through: str | None = None  # the norm through which it reads the residual stream
    writes_residual: bool = False


@dataclass(frozen=True)
class State:
    """A tensor that a layer keeps between steps. A step appends a slot for each of its tokens."""

    grows: ClassVar[bool] = True

    name: str
    outer: tuple[int, ...]  # the sizes before the axis of slots
    inner: tuple[int, ...]  # and those after it

    @property
    def input(self) -> str:
        return f"{self.name}_cache"

    @property
    def axis(self) -> int:
        return len(self.outer)

    def shape(self, slots: int) -> tuple[int, ...]:
        return (*self.outer, slots, *self.inner)

    def buffer(self, layer: int) -> str:
        return f"{self.name}{layer}"

    def update(self, layer: int) -> str:
        """The buffer of the slots that a step adds."""
        return f"{self.name}{layer}_new"


@dataclass(frozen=True)
class Window(State):
    """It keeps only the slots of the latest tokens."""

    grows = False
    length: int

    def shape(self, slots: int) -> tuple[int, ...]:
        return super().shape(self.length)


@dataclass(frozen=True)
class Memory(State):
    """A matrix for each head, which each token changes. See `llm.model.delta_rule`."""

    grows = False

    def shape(self, slots: int) -> tuple[int, ...]:
        return (*self.outer, *self.inner)


@dataclass(frozen=True)
class LayerKind:
    """Its block is called as `forward(x, *positions, *state)`, and returns x and the new slots."""

    config: ModelConfig  # the layer's own, from `ModelConfig.of_layer`
    positions: tuple[str, ...]  # keys of POSITION_BUFFERS
    state: tuple[State, ...]
    linears: tuple[Linear, ...]
    norms: tuple[tuple[str, int], ...]  # each with its width
    others: tuple[tuple[str, tuple[int, ...]], ...] = ()  # further weights, each with its shape

    @property
    def inputs(self) -> list[str]:
        return ["x", *self.positions, *(state.input for state in self.state)]

    @property
    def slot_size(self) -> int:
        """The elements that it keeps for each token."""
        return sum(math.prod(state.shape(1)) for state in self.state if state.grows)

    @property
    def fixed_size(self) -> int:
        """The elements that it keeps however many tokens there are."""
        return sum(math.prod(state.shape(0)) for state in self.state if not state.grows)

    def buffers(self, layer: int) -> dict[str, str]:
        """The runner's buffer for each input but x."""
        positions = {name: POSITION_BUFFERS[name] for name in self.positions}
        return positions | {state.input: state.buffer(layer) for state in self.state}

    def shapes(self) -> Shapes:
        """Its weights, by the block's names. A checkpoint's fingerprint depends on their order."""
        shapes: Shapes = {}
        for linear in self.linears:
            shapes[f"{linear.name}.weight"] = (linear.outputs, linear.inputs)
            if linear.bias:
                shapes[f"{linear.name}.bias"] = (linear.outputs,)
        return (
            shapes | {f"{name}.weight": (width,) for name, width in self.norms} | dict(self.others)
        )


def layer_kinds(config: ModelConfig) -> tuple[LayerKind, ...]:
    """One for each of the model's layers."""
    own = (config.of_layer(layer) for layer in range(config.layers))
    return tuple((_recurrent if each.recurrence else _attention)(each) for each in own)


_FIRST, _SECOND = "input_layernorm", "post_attention_layernorm"


def _mlp(c: ModelConfig) -> tuple[Linear, ...]:
    return (
        Linear("mlp.gate_proj", c.mlp, c.hidden, c.mlp_bias, reads_through=_SECOND),
        Linear("mlp.up_proj", c.mlp, c.hidden, c.mlp_bias, reads_through=_SECOND),
        Linear("mlp.down_proj", c.hidden, c.mlp, c.mlp_bias, writes_residual=True),
    )


@functools.cache
def _recurrent(c: ModelConfig) -> LayerKind:
    """Gated DeltaNet and then a gated MLP: `llm.model.recurrent.RecurrentBlock`."""
    n = c.recurrence
    assert n
    values = n.heads * n.value_dim
    widths = {"qkv": n.channels, "z": values, "a": n.heads, "b": n.heads}
    return LayerKind(
        config=c,
        positions=("ancestors", "taps"),
        state=(
            Window("conv", (1, 1), (n.channels,), length=n.taps - 1),
            Memory("s", (1, n.heads), (n.key_dim, n.value_dim)),
        ),
        linears=(
            *(
                Linear(f"linear_attn.in_proj_{name}", width, c.hidden, False, reads_through=_FIRST)
                for name, width in widths.items()
            ),
            Linear("linear_attn.out_proj", c.hidden, values, False, writes_residual=True),
            *_mlp(c),
        ),
        norms=((_FIRST, c.hidden), (_SECOND, c.hidden)),
        others=(
            (f"{DELTA_RULE}.conv.weight", (n.taps, n.channels)),
            (f"{DELTA_RULE}.decay.weight", (n.heads,)),
            (f"{DELTA_RULE}.decay.bias", (n.heads,)),
        ),
    )


@functools.cache
def _attention(c: ModelConfig) -> LayerKind:
    """Attention and then a gated MLP: `llm.model.block.Block`."""
    queries, keys = c.heads * c.head_dim, c.kv_heads * c.head_dim
    gate = Linear("self_attn.out_gate", queries, c.hidden, c.qkv_bias, reads_through=_FIRST)
    qk_norms = [(f"self_attn.{x}_norm", c.head_dim) for x in "qk"] if c.qk_norm else []
    return LayerKind(
        config=c,
        positions=("cos", "sin", "mask"),
        # Keys are kept transposed, as their product reads them: that saves a tenth of a step.
        state=(
            State("k", (1, c.kv_heads, c.head_dim), ()),
            State("v", (1, c.kv_heads), (c.head_dim,)),
        ),
        linears=(
            Linear("self_attn.q_proj", queries, c.hidden, c.qkv_bias, reads_through=_FIRST),
            Linear("self_attn.k_proj", keys, c.hidden, c.qkv_bias, reads_through=_FIRST),
            Linear("self_attn.v_proj", keys, c.hidden, c.qkv_bias, reads_through=_FIRST),
            *([gate] if c.attention_gate else []),
            Linear("self_attn.o_proj", c.hidden, queries, c.o_bias, writes_residual=True),
            *_mlp(c),
        ),
        norms=(*qk_norms, (_FIRST, c.hidden), (_SECOND, c.hidden)),
    )
