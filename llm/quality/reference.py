"""The float32 model that everything is compared with, run one layer at a time."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers.modeling_utils  # noqa: F401  (loads torchao, whose warnings belong in the log)
from torch import Tensor
from transformers import AutoModel, DynamicCache

from llm.errors import UserError
from llm.model import gemm
from llm.model.block import load_block
from llm.model.walk import Weights, empty_cache, run_block
from llm.pipeline.model import Model


class Reference:
    """Has the methods of `Simulation`. Its layers are those of `transformers`.

    A block of the user's own has no counterpart there, and is its own reference, in float.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        own = model.settings.block != "standard"
        self._layers = _OwnLayers(model) if own else _TransformersLayers(model)

    @torch.no_grad()
    def hidden(
        self, sequences: Sequence[Sequence[int]], caches: Sequence[list[Any]] | None = None
    ) -> list[Tensor]:
        """The head's input for each token. A sequence follows its cache, a list that grows."""
        model = self._model
        ids = torch.tensor([token for sequence in sequences for token in sequence])
        streams = list(model.checkpoint.embed(ids).split([*map(len, sequences)]))
        for layer in range(model.config.layers):
            weights = self._layers.weights(layer)
            for i, x in enumerate(streams):
                cache = caches[i] if caches else []
                past = cache[layer] if layer < len(cache) else None
                streams[i], grown = self._layers.run(layer, weights, x, past)
                cache[layer : layer + 1] = [grown]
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


class _TransformersLayers:
    def __init__(self, model: Model) -> None:
        config = model.config.to_transformers()
        with torch.device("meta"):
            shell = AutoModel.from_config(config, attn_implementation="sdpa")
        self._layers: Any = shell.layers  # without storage: each call brings its weights
        self._rope = type(shell.rotary_emb)(config)
        self.weights = model.checkpoint.stored_layer

    def run(self, layer: int, weights: Weights, x: Tensor, cache: Any) -> tuple[Tensor, Any]:
        cache = DynamicCache() if cache is None else cache
        past = cache.get_seq_length()
        positions = torch.arange(past + len(x))
        arguments = {
            "attention_mask": (positions <= positions[past:, None])[None, None],
            "position_embeddings": self._rope(x, positions[None, past:]),
            "cache": cache,
        }
        module = self._layers[layer]
        module.self_attn.layer_idx = 0  # each layer has a cache of its own
        y = torch.func.functional_call(module, dict(weights), (x[None],), arguments, strict=True)
        return y[0], cache


class _OwnLayers:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.weights = model.checkpoint.layer

    def run(self, layer: int, weights: Weights, x: Tensor, cache: Any) -> tuple[Tensor, Any]:
        config = self._model.config
        weights = load_block(dict(weights), config.of_layer(layer))
        return run_block(
            self._model.graphs.plain(layer), config, weights, x, cache or empty_cache(config)
        )
