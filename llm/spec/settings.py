"""The settings of one build, with every default filled in. They are the manifest's `recipe`."""

from dataclasses import dataclass, field
from typing import TypeVar

from llm.spec.config import ModelConfig
from llm.spec.layers import ADDED_LAYERS, layer_kinds
from llm.spec.methods import Methods
from llm.spec.scheme import EMBEDDING, HEAD, WEIGHT_FORMATS, WeightFormat

T = TypeVar("T")

READERS = ("embed", "rerank")  # the tasks that write no text
TASKS = ("generate", *READERS)
_VERY_LONG, _SHORT_CHUNK = 8192, 64
_FIRST_TOKENS = 16  # cost the opening step little more than one does


@dataclass(frozen=True)
class Settings:
    """Stored in the manifest, so that a file's simulation never depends on today's defaults."""

    scheme: str
    kv_bits: int
    context: tuple[int, ...]
    prefill: int
    verify: int
    shards: int  # 0 until the plan has chosen
    calibration_tokens: int
    block: str
    plugins: tuple[str, ...]
    methods: Methods
    weights: dict[str, str]  # by layer
    inputs: dict[str, int]
    mix_calibration: bool = False  # the shipped corpus joins the user's text
    effort: str = "normal"
    # The export has yet to choose these layers' formats. For the plan, `weights` holds a guess.
    open_layers: tuple[str, ...] = ()
    cycle_budget: float = 1  # for that choice, over the cycles with all of them in int4
    verify_decodes: bool = False  # there is no step of one token, and no head for prefill
    opening: bool = False  # there is a step for a first token other than the prefix
    adapter_ranks: dict[str, int] = field(default_factory=dict)  # by layer, of those that have any
    task: str = "generate"

    @property
    def generates(self) -> bool:
        """Other builds only read texts: they have no head, and no step smaller than a chunk."""
        return self.task == "generate"

    @property
    def opening_tokens(self) -> int:
        """The texts that the opening step starts at once."""
        return 1 if self.generates or self.block != "standard" else _FIRST_TOKENS

    def format(self, layer: str) -> WeightFormat:
        return WEIGHT_FORMATS[self.weights[layer]]

    def formats(self, layer: int) -> dict[str, WeightFormat]:
        chosen = {name: WEIGHT_FORMATS[own] for name, own in _of_layer(self.weights, layer).items()}
        return chosen | dict.fromkeys(ADDED_LAYERS, WEIGHT_FORMATS["int8"])

    def input_bits(self, layer: int) -> dict[str, int]:
        return _of_layer(self.inputs, layer) | dict.fromkeys(ADDED_LAYERS, 16)

    def ranks(self, layer: int) -> dict[str, int]:
        return _of_layer(self.adapter_ranks, layer)

    def rescores_from_embedding(self, config: ModelConfig) -> bool:
        """Whether a rescored head can do without 8-bit rows of its own."""
        return config.tied and self.format(EMBEDDING).bits == 8

    def in_opening(self, layer: str) -> bool:
        """Whether the opening step has this layer's weights. It needs no queries."""
        return self.opening and layer.startswith("layers.") and not layer.endswith(".q_proj")

    def slots(self, tokens: int, context: int) -> int:
        """The cached tokens that a step can attend to.

        Slots and tokens add up to the context, to fill whole tiles. But the verify step of the
        longest context must reach its end a token at a time. It gets the whole context, since one
        slot fewer would cost up to 9% more cycles.
        """
        if tokens != self.verify:
            return context - tokens
        if not self.verify_decodes:
            return context - 1  # as the step of one token, with which it alternates
        return context if context == max(self.context) else context - tokens

    @property
    def drafts(self) -> bool:
        """Whether the export trains a drafter."""
        return self.effort == "high" and self.verify > 0

    def step_tokens(self, context: int) -> list[int]:
        """The sizes of that context's steps. The last is its chunk of a prompt."""
        chunk = chunk_tokens(self.prefill, self.verify, context)
        if not self.generates:
            return [chunk]
        return [self.verify, chunk] if self.verify_decodes else sorted({1, self.verify or 1, chunk})

    @property
    def steps(self) -> list[tuple[int, int]]:
        """The tokens and the context of each."""
        return [(tokens, length) for length in self.context for tokens in self.step_tokens(length)]

    @property
    def head_tokens(self) -> list[int]:
        if not self.generates:
            return []
        return [1, self.verify] if self.verify_decodes else self.step_tokens(self.context[0])


def chunk_tokens(prefill: int, verify: int, context: int) -> int:
    """In a very long context, the scores of a whole chunk would spill from the VTCM."""
    return min(prefill, max(_SHORT_CHUNK, 2 * verify)) if context > _VERY_LONG else prefill


def _of_layer(table: dict[str, T], layer: int) -> dict[str, T]:
    start = f"layers.{layer}."
    return {name.removeprefix(start): own for name, own in table.items() if name.startswith(start)}


def matrix_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Outputs and inputs of every layer that has a weight format."""
    blocks = {
        f"layers.{layer}.{linear.name}": (linear.outputs, linear.inputs)
        for layer, kind in enumerate(layer_kinds(config))
        for linear in kind.linears
    }
    return {EMBEDDING: (config.vocab, config.hidden), **blocks, HEAD: (config.vocab, config.hidden)}


def adapter_bytes(config: ModelConfig, settings: Settings) -> int:
    """Of one adapter's factors."""
    shapes = matrix_shapes(config)
    return sum(rank * sum(shapes[name]) for name, rank in settings.adapter_ranks.items())


def parameters(config: ModelConfig) -> int:
    shapes = matrix_shapes(config)
    return sum(o * i for name, (o, i) in shapes.items() if name != HEAD or not config.tied)
