"""Applies the transforms that a recipe asks for, in their order."""

from torch import Tensor

from llm.checkpoint import Checkpoint
from llm.checkpoint.config import ModelConfig
from llm.model.block import load_block
from llm.quant.hadamard import rotate
from llm.quant.methods import Methods
from llm.quant.scheme import WeightFormat
from llm.quant.transforms.channels import Channels
from llm.quant.transforms.fold_norms import fold_norms
from llm.quant.transforms.rotate_residual import rotate_residual
from llm.quant.transforms.rotate_values import rotate_values
from llm.quant.transforms.scale_keys import scale_keys
from llm.quant.transforms.scale_mlp import scale_mlp
from llm.quant.transforms.scale_values import scale_values


def embedding_rows(checkpoint: Checkpoint, methods: Methods, rows: slice) -> Tensor:
    table = checkpoint.embedding(rows)
    return rotate(table) if methods.rotate_residual else table


def head_gain(checkpoint: Checkpoint, methods: Methods) -> Tensor:
    gain = checkpoint.final_norm()
    return gain.new_ones(gain.shape) if methods.fold_norms else gain


def head_rows(checkpoint: Checkpoint, methods: Methods, rows: slice) -> Tensor:
    weight = checkpoint.head(rows)
    if methods.fold_norms:
        weight = weight * checkpoint.final_norm()
    return rotate(weight) if methods.rotate_residual else weight


def block_weights(checkpoint: Checkpoint, methods: Methods, layer: int) -> dict[str, Tensor]:
    """After the transforms that need no calibration."""
    weights = load_block(checkpoint.layer(layer), checkpoint.config)
    if methods.fold_norms:
        fold_norms(weights)
    if methods.rotate_residual:
        rotate_residual(weights)
    return weights


def level(
    weights: dict[str, Tensor],
    channels: Channels,
    config: ModelConfig,
    methods: Methods,
    formats: dict[str, WeightFormat],
    input_bits: dict[str, int],
) -> None:
    """The remaining transforms, from what `block_weights` did on the calibration text."""
    if methods.scale_mlp:
        scale_mlp(weights, channels, formats["mlp.down_proj"], input_bits)
    if methods.scale_keys:
        scale_keys(weights, channels, config, input_bits["self_attn.q_proj"])
    if methods.scale_values:
        scale_values(weights, channels, config)
    if methods.rotate_values:
        rotate_values(weights, config)
