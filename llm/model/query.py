"""The second output of a rescored head: the vector that the runner multiplies by 8-bit rows."""

from torch import Tensor, nn

from llm.model.layers import linear, norm
from llm.model.marks import named
from llm.spec.config import ModelConfig

QUERY_NORM, QUERY_PROJ = "query_norm", "query_proj"


class Query(nn.Module):
    """A norm, and with `mixed` a square matrix after it.

    That matrix's diagonal is far larger than the rest, and would take up all 8 bits of a row. So
    the diagonal is the gain of one norm, and the rest is a layer after the head's own norm.
    """

    def __init__(self, config: ModelConfig, mixed: bool) -> None:
        super().__init__()
        self.query_norm = norm(config.hidden, config)
        self.norm = norm(config.hidden, config)
        self.query_proj = linear(config.hidden, config.hidden) if mixed else None

    def forward(self, x: Tensor) -> tuple[Tensor]:
        query = self.query_norm(x)
        if self.query_proj is not None:
            query = named(query + self.query_proj(self.norm(x)), "query")
        return (query,)
