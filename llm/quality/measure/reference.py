"""The float32 model that everything is compared with, run one layer at a time."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers.modeling_utils  # noqa: F401  (loads torchao, whose warnings belong in the log)
from torch import Tensor
from transformers import AutoModel, DynamicCache

from llm.errors import UserError
from llm.model import gemm
from llm.model.block import load_block
from llm.model.walk import Weights, run_block, run_layers
from llm.simulation.model import Model

_Layer = Callable[[Tensor, Any], tuple[Tensor, Any]]

# It advises installing kernels for a GPU, which the reference has no use for.
logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)


class Reference:
    """Has the methods of `Simulation`. Its layers are those of `transformers`.

    A block of the user's own has no counterpart there, and is its own reference, in float.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        own = model.settings.block != "standard"
        self._layer = self._own_layer if own else _TransformersLayers(model).layer

    @torch.no_grad()
    def hidden(
        self, sequences: Sequence[Sequence[int]], caches: Sequence[list[Any]] | None = None
    ) -> list[Tensor]:
        """The head's input for each token. A sequence follows its cache, a list that grows."""
        model = self._model
        ids = torch.tensor([token for sequence in sequences for token in sequence])
        streams = list(model.checkpoint.embed(ids).split([*map(len, sequences)]))
        streams = run_layers(map(self._layer, range(model.config.layers)), streams, caches)
        if not all(x.isfinite().all() for x in streams):
            raise UserError(
                "the float model gives NaN or infinity on this text",
                "check that the checkpoint works in transformers",
            )
        return streams

    def logits(self, hidden: Tensor) -> Tensor:
        model, gain = self._model, self._model.checkpoint.final_norm()
        normed = torch.rms_norm(hidden, gain.shape, gain, model.config.norm_eps)
        parts = (model.checkpoint.head(rows) for rows in model.config.vocabulary_parts())
        return torch.cat([gemm.exact(normed, weight) for weight in parts], dim=-1)

    def _own_layer(self, index: int) -> _Layer:
        graph = self._model.graphs.plain(index)
        weights = load_block(self._model.float_checkpoint.layer(index), graph.kind)
        return functools.partial(run_block, graph, weights)


class _TransformersLayers:
    def __init__(self, model: Model) -> None:
        config = model.checkpoint.family.to_transformers(model.config)
        with torch.device("meta"):
            shell = AutoModel.from_config(config, attn_implementation="sdpa").eval()
        self._layers: Any = shell.layers  # without storage: each call brings its weights
        self._rope = type(shell.rotary_emb)(config)
        self._weights = model.float_checkpoint.stored_layer
        self._config, self._recurrent = config, model.config.recurrent_layers

    def layer(self, index: int) -> _Layer:
        return functools.partial(self._run, index, self._weights(index))

    def _new_cache(self) -> DynamicCache:
        """Told of the config, it would also drop what lies outside a sliding window."""
        return DynamicCache(config=self._config if self._recurrent else None)

    def _run(self, layer: int, weights: Weights, x: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """Each layer has a cache of its own."""
        cache = self._new_cache() if cache is None else cache
        past = 0 if layer in self._recurrent else cache.get_seq_length(layer)
        positions = torch.arange(past + len(x))
        visible = (positions <= positions[past:, None])[None, None]
        arguments = {
            "attention_mask": None if layer in self._recurrent else visible,
            "position_embeddings": self._rope(x, positions[None, past:]),
            "position_ids": positions[None, past:],
            "cache": cache,
        }
        module = self._layers[layer]
        y = torch.func.functional_call(module, dict(weights), (x[None],), arguments, strict=True)
        return y[0], cache
