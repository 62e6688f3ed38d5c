"""The bytes that rescoring adds to a head."""

from llm.spec.config import ModelConfig
from llm.spec.scheme import WEIGHT_FORMATS
from llm.spec.settings import Settings

_INT8 = WEIGHT_FORMATS["int8"]


def query_bytes(config: ModelConfig, settings: Settings) -> float:
    """The weights on HTP that turn a hidden state into the query for the embedding's rows."""
    methods = settings.methods
    mixed = methods.rotate_residual and settings.rescores_from_embedding(config)
    return _INT8.size(config.hidden, config.hidden) if methods.rescore_head and mixed else 0


def table_bytes(config: ModelConfig, settings: Settings) -> float:
    """The sections that only rescoring reads: the offsets, and any rows of its own."""
    if not settings.methods.rescore_head:
        return 0
    shared = settings.rescores_from_embedding(config)
    return 4 * config.vocab + (0 if shared else _INT8.size(config.vocab, config.hidden))
