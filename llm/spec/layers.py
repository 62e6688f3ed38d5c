"""What each kind of layer takes, keeps and multiplies by.

The stages read this record, and hold no list of their own. So the cache, the manifest, the formats
and the transforms of the residual stream all follow from it.
"""

import functools
import math
from dataclasses import dataclass

from llm.spec.config import ModelConfig

Shapes = dict[str, tuple[int, ...]]

# Linear layers that no checkpoint has. The methods `centre_keys` and `rotate_mlp` make them.
KEY_SHIFT, HADAMARD = ADDED_LAYERS = "self_attn.k_shift", "mlp.hadamard"

# The inputs that tell a layer where its tokens are, with the buffer that the runner fills for each.
POSITION_BUFFERS = {"cos": "rows:cos", "sin": "rows:sin", "mask": "mask"}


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
class LayerKind:
    """Its block is called as `forward(x, *positions, *state)`, and returns x and the new slots."""

    config: ModelConfig  # the layer's own, from `ModelConfig.of_layer`
    positions: tuple[str, ...]  # keys of POSITION_BUFFERS
    state: tuple[State, ...]
    linears: tuple[Linear, ...]
    norms: tuple[tuple[str, int], ...]  # each with its width

    @property
    def inputs(self) -> list[str]:
        return ["x", *self.positions, *(state.input for state in self.state)]

    @property
    def slot_size(self) -> int:
        """The elements that it keeps for each token."""
        return sum(math.prod(state.shape(1)) for state in self.state)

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
        return shapes | {f"{name}.weight": (width,) for name, width in self.norms}


def layer_kinds(config: ModelConfig) -> tuple[LayerKind, ...]:
    """One for each of the model's layers."""
    return tuple(_attention(config.of_layer(layer)) for layer in range(config.layers))


@functools.cache
def _attention(c: ModelConfig) -> LayerKind:
    """Attention and then a gated MLP: `llm.model.block.Block`."""
    queries, keys = c.heads * c.head_dim, c.kv_heads * c.head_dim
    first, second = "input_layernorm", "post_attention_layernorm"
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
            Linear("self_attn.q_proj", queries, c.hidden, c.qkv_bias, reads_through=first),
            Linear("self_attn.k_proj", keys, c.hidden, c.qkv_bias, reads_through=first),
            Linear("self_attn.v_proj", keys, c.hidden, c.qkv_bias, reads_through=first),
            Linear("self_attn.o_proj", c.hidden, queries, c.o_bias, writes_residual=True),
            Linear("mlp.gate_proj", c.mlp, c.hidden, c.mlp_bias, reads_through=second),
            Linear("mlp.up_proj", c.mlp, c.hidden, c.mlp_bias, reads_through=second),
            Linear("mlp.down_proj", c.hidden, c.mlp, c.mlp_bias, writes_residual=True),
        ),
        norms=(*qk_norms, (first, c.hidden), (second, c.hidden)),
    )
