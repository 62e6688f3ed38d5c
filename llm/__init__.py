"""Llama and Qwen models on Snapdragon NPUs. docs/api.md lists what is public."""

__version__ = "0.1.0"


def __getattr__(name: str) -> type:
    if name != "Session":
        raise AttributeError(f"module 'llm' has no attribute '{name}'")
    from llm.session import Session  # on first use, so that commands start at once

    return Session
