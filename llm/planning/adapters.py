"""The adapters that a build switches between, and the ranks that its graphs need for them."""

import functools
import re
from collections.abc import Iterable, Mapping

from llm.base.console import warn
from llm.base.files import require_utf8
from llm.checkpoint import Checkpoint
from llm.checkpoint.families.family import Family
from llm.checkpoint.formats.detect import open_adapter
from llm.checkpoint.formats.lora import LoraCheckpoint
from llm.errors import UserError
from llm.spec.layers import LayerKind, layer_kinds

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,63}")


def open_adapters(
    sources: Mapping[str, str], base: Checkpoint, model: str
) -> dict[str, LoraCheckpoint]:
    """`model` is the name by which a request asks for the base model."""
    opened = {}
    for name, source in sources.items():
        if not _NAME.fullmatch(name):
            raise UserError(
                f"'{name}' cannot be an adapter's name",
                "use up to 64 letters, digits and the marks _ . : -, and start with no mark",
            )
        if name == model:
            raise UserError(f"'{name}' is the base model's name", "give the adapter another")
        opened[name] = lora = open_adapter(source, base)
        require_utf8(lora.source)
        lora.layer_ranks()  # which refuses what cannot be switched
        if _text_traits(lora) != _text_traits(base):
            warn(
                f"the adapter {name} has a tokenizer or chat template of its own, and a file has "
                "only the base model's. To use the adapter's, export it as the model"
            )
    return opened


def _text_traits(checkpoint: Checkpoint) -> tuple[object, ...]:
    own = checkpoint.tokenizer()
    return own.chat_template, own.get_vocab(), own.bos_token, own.eos_token


def needed_ranks(adapters: Iterable[LoraCheckpoint]) -> dict[str, int]:
    """The largest, for each linear layer that any of them adapts."""
    ranks: dict[str, int] = {}
    for lora in adapters:
        ranks |= {name: max(rank, ranks.get(name, 0)) for name, rank in block_ranks(lora).items()}
    return dict(sorted(ranks.items()))


def block_ranks(lora: LoraCheckpoint) -> dict[str, int]:
    """By the kit's names for the layers, such as layers.0.mlp.up_proj."""
    kinds = layer_kinds(lora.config)
    return {
        f"layers.{layer}.{linear}": rank
        for (layer, matrix), rank in lora.layer_ranks().items()
        for linear in _made_of(lora.family, kinds[layer], matrix)
    }


@functools.cache
def _made_of(family: Family, kind: LayerKind, matrix: str) -> list[str]:
    """The block's layers that the family makes of a stored matrix, which may be a fused one."""
    import torch

    shapes = family.stored_shapes(kind)
    marked = {
        n: torch.full((), torch.nan if n == matrix else 0).expand(s) for n, s in shapes.items()
    }
    split = family.split({name: x.float() for name, x in marked.items()}, kind)
    return [own.name for own in kind.linears if split[f"{own.name}.weight"].isnan().any()]
