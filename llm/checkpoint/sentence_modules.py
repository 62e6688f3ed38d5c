"""How a decoder's states become a text's vector, in the terms of sentence-transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SentenceModules:
    """The defaults are those of a checkpoint that has no such files."""

    task: str = "embed"
    pooling: str = "last"
    pools_prompt: bool = True
    dense: tuple[Mapping[str, Callable[[], "Tensor"]], ...] = ()  # each reads its tensors, by name
    tanh: bool = False  # follows the last of them
    size: int | None = None  # only the first so many dimensions are kept
    normalize: bool = True
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    max_tokens: int | None = None
    template_options: dict[str, Any] | None = None  # given if texts go through the chat template
    answers: tuple[int, int] | None = None  # a reranker's ids for yes and no
