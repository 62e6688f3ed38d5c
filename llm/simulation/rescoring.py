"""A rescored head, read back from the cache: the graph of its query, and its 8-bit rows."""

import torch
from torch import Tensor

from llm.model.graph import trace
from llm.model.query import QUERY_PROJ, Query
from llm.model.walk import Visit, Walk
from llm.quant.ranges import Encodings
from llm.quant.rescoring import Rescorer, candidate_count
from llm.quant.rounding import restore, within
from llm.simulation.parts import load
from llm.simulation.quantized import ROWS, Quantized
from llm.spec.scheme import HEAD


class RescoredHead:
    def __init__(self, quantized: Quantized) -> None:
        self._model, self._stored = quantized.model, load(quantized.entries.head)
        self.graph = trace(Query(self._model.config, f"{QUERY_PROJ}.values" in self._stored))
        self.output = self.graph.outputs[0].name
        self.mean_row = self._stored["mean_row"]  # which the estimates lack
        self.shares_embedding = not within(ROWS, self._stored)
        self.table = within(ROWS, self._stored) or load(quantized.entries.embedding)
        small = {n: t for n, t in self._stored.items() if n.partition(".")[0] not in (HEAD, ROWS)}
        self._weights = restore(small)

    def queries(self, x: Tensor, visit: Visit | None = None) -> Tensor:
        return Walk(self.graph, self._weights, [x], visit).run()[0]

    def rescorer(self, encodings: Encodings) -> Rescorer:
        """Its offsets make the rows exact for the mean query, which halves their KL."""
        config, rows, scales = self._model.config, self.table["values"], self.table["scales"]
        mean = self._stored["mean_query"]
        sums = torch.cat([rows[part].float() @ mean for part in config.vocabulary_parts()])
        offsets = (self._stored["mean_logits"] - sums * scales) / encodings[HEAD].scale
        return Rescorer(
            rows,
            scales,
            offsets.round().int(),
            encodings[self.output],
            encodings[HEAD],
            self._model.vocab_size,
            candidate_count(config.vocab, config.hidden),
        )
