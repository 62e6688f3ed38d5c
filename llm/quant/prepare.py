"""Applies the transforms that a recipe asks for, in their order."""

import functools
from dataclasses import dataclass

from torch import Tensor

from llm.checkpoint import Checkpoint
from llm.model.attention import can_centre_keys
from llm.model.block import load_block
from llm.model.graphs import Graphs
from llm.model.walk import run_block
from llm.quant.transforms.centre_keys import centre_keys
from llm.quant.transforms.channels import Channels
from llm.quant.transforms.fold_norms import fold_norms
from llm.quant.transforms.rotate_mlp import rotate_mlp
from llm.quant.transforms.rotate_residual import Rotation, rotate_residual
from llm.quant.transforms.rotate_values import rotate_values
from llm.quant.transforms.scale_keys import scale_keys
from llm.quant.transforms.scale_mlp import scale_mlp
from llm.quant.transforms.scale_values import scale_values
from llm.spec.layers import HADAMARD, layer_kinds
from llm.spec.methods import Methods
from llm.spec.scheme import WeightFormat


@dataclass(frozen=True)
class Prepared:
    """A checkpoint's transformed weights. Only `apply_scaling` needs calibration text."""

    checkpoint: Checkpoint
    methods: Methods
    graphs: Graphs
    prefix_id: int

    @functools.cached_property
    def _rotation(self) -> Rotation:
        """Attention sinks all point one way in the residual stream. The prefix, at the layer
        where it is largest, shows which."""
        config = self.checkpoint.config
        x = sink = self.checkpoint.embedding(slice(self.prefix_id, self.prefix_id + 1))
        for layer in range(config.layers - 1):  # the last layer's output is no sink any more
            graph = self.graphs.plain(layer)
            x, _ = run_block(graph, load_block(self.checkpoint.layer(layer), graph.kind), x)
            sink = max(sink, x, key=lambda vector: vector.norm().item())
        return Rotation(sink[0])

    def embedding_rows(self, rows: slice) -> Tensor:
        table = self.checkpoint.embedding(rows)
        return self._rotation(table) if self.methods.rotate_residual else table

    def embed(self, ids: Tensor) -> Tensor:
        x = self.checkpoint.embed(ids)
        return self._rotation(x) if self.methods.rotate_residual else x

    def head_gain(self) -> Tensor:
        gain = self.checkpoint.final_norm()
        return gain.new_ones(gain.shape) if self.methods.fold_norms else gain

    def head_rows(self, rows: slice) -> Tensor:
        weight = self.checkpoint.head(rows)
        return self.reading_final_norm(weight) if self.methods.fold_norms else weight

    def reading_final_norm(self, weight: Tensor) -> Tensor:
        """A matrix that reads that norm, for the residual stream normed with no gain."""
        weight = weight * self.checkpoint.final_norm()
        return self._rotation(weight) if self.methods.rotate_residual else weight

    def embedding_gain(self) -> Tensor:
        """The final norm's gain as a matrix in the embedding's basis. With tied weights, the logits
        are the embedding's rows times this, times the hidden state normed with no gain."""
        checkpoint, rotation = self.checkpoint, self.methods.rotate_residual
        gain = (checkpoint.final_norm() / checkpoint.config.multipliers.embedding).diag()
        return self._rotation(self._rotation(gain), dim=0) if rotation else gain

    def block_weights(self, layer: int) -> dict[str, Tensor]:
        return self.transformed(layer, self.checkpoint.layer(layer))

    def transformed(self, layer: int, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        kind = layer_kinds(self.checkpoint.config)[layer]
        weights = load_block(weights, kind)
        if self.methods.fold_norms:
            fold_norms(weights, kind)
        if self.methods.rotate_residual:
            rotate_residual(weights, kind, self._rotation)
        if self.methods.centre_keys and can_centre_keys(kind.config):
            centre_keys(weights, self.checkpoint.config)
        return weights

    def apply_scaling(
        self,
        layer: int,
        weights: dict[str, Tensor],
        channels: Channels,
        formats: dict[str, WeightFormat],
        input_bits: dict[str, int],
        *alike: dict[str, Tensor],
    ) -> None:
        """The remaining transforms, from how large `block_weights`' channels got in calibration.
        `alike` get the factors that are chosen for `weights`."""
        config, methods = self.checkpoint.config, self.methods
        # A block of the user's own may have an MLP without the Hadamard product.
        rotated = any(node.name == HADAMARD for node in self.graphs.base(layer).nodes)
        attends = layer not in config.recurrent_layers
        if methods.scale_mlp:
            scale_mlp(weights, channels, formats["mlp.down_proj"], input_bits, rotated, *alike)
        if attends and methods.scale_values:
            scale_values(weights, channels, config, *alike)
        for own in (weights, *alike):
            if rotated:
                rotate_mlp(own)
            if attends and methods.scale_keys:
                scale_keys(own, channels, config, input_bits["self_attn.q_proj"])
            if attends and methods.rotate_values and not config.attention_gate:
                rotate_values(own, config)  # which a gate, acting channel by channel, would spoil
