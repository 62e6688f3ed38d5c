"""Hugging Face's generation settings: the stop tokens, and how to sample."""

from llm.base.console import warn
from llm.checkpoint.config_file import ConfigFile

GENERATION = "generation_config.json"

# What the runner accepts, which reads these as float32 or int32: see its Sampler::configure.
_RANGES = {
    "temperature": (0, 1e30),
    "top_k": (0, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-30, 1e30),
}
_TOP_K = 50  # transformers' default


def eos_ids(settings: ConfigFile) -> list[int]:
    return [id for id in settings.items("eos_token_id") if type(id) is int]


def read_sampling(settings: ConfigFile) -> dict[str, float]:
    """As `generate` would sample. A greedy model keeps its filters, for use with --temperature."""
    samples = settings.flag("do_sample")
    values: dict[str, float] = {"temperature": 1.0, "top_k": _TOP_K} if samples else {}
    for key, (low, high) in _RANGES.items():
        if (value := settings.get(key)) is None:
            continue
        whole = key == "top_k"
        value = 0 if whole and value == -1 else value  # vLLM's way to switch it off
        if type(value) in (int, float) and low <= value <= high and not (whole and value % 1):
            values[key] = int(value) if whole else float(value)
            continue
        error = settings.invalid(key, f"a {'whole ' * whole}number from {low} to {high}")
        if samples or key == "repetition_penalty":
            raise error
        warn(f"{error.cause}, which is out of range and left out")
    if not samples and "temperature" in values:
        values["temperature"] = 0.0
    return values
