"""Llama and Qwen models on Snapdragon NPUs. docs/api.md lists what is public."""

__version__ = "0.1.0"
