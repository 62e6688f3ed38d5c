"""Llama 2 and 3, and the models that share their type, such as SmolLM2."""

from llm.checkpoint.families.family import Family


class Llama(Family):
    model_type = "llama"
    title = "Llama"
