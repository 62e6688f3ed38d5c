"""Blocks of the user's own, which a recipe selects by name."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from llm.checkpoint.config import ModelConfig
from llm.errors import UserError
from llm.model.block import Block

Maker = TypeVar("Maker", bound=Callable[[ModelConfig], nn.Module])

_BLOCKS: dict[str, Callable[[ModelConfig], nn.Module]] = {"standard": Block}


def register_block(name: str) -> Callable[[Maker], Maker]:
    """Decorates a subclass of `Block`, for recipes that say `block = "<name>"`."""

    def register(maker: Maker) -> Maker:
        if name == "standard":
            raise UserError("the block name 'standard' is taken", "choose another")
        _BLOCKS[name] = maker
        return maker

    return register


def make_block(name: str, config: ModelConfig) -> nn.Module:
    if name not in _BLOCKS:
        raise UserError(
            f"no block named '{name}' is registered; there are: {', '.join(_BLOCKS)}",
            "name the Python file that calls llm.register_block in the recipe's `plugins`",
        )
    return _BLOCKS[name](config)
