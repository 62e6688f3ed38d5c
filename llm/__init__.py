"""Llama, Qwen and similar models on Snapdragon NPUs. docs/api.md lists what is public."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Each is imported on first use, so that commands start at once.
_PUBLIC = {
    "Session": "llm.session",
    "UserError": "llm.errors",
    "Block": "llm.model.block",
    "MLP": "llm.model.block",
    "register_block": "llm.model.variants",
    "Builder": "llm.qnn.lowering.builder",
    "Declined": "llm.qnn.lowering.builder",
    # From the last of the kit's own rules, so that a user's rule replaces them.
    "register_rule": "llm.qnn.lowering.variant_rules",
    "Value": "llm.qnn.ir",
    "Encoding": "llm.quant.encoding",
    "register_op_package": "llm.qnn.packages",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'llm' has no attribute '{name}'")
    return getattr(importlib.import_module(_PUBLIC[name]), name)
