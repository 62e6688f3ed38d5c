"""The methods that a recipe switches. docs/quantization.md says what each does."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Methods:
    """Each is off by default, so a file from before a method existed is read without it."""

    fold_norms: bool = False
    rotate_residual: bool = False
    centre_keys: bool = False
    scale_mlp: bool = False
    scale_keys: bool = False
    scale_values: bool = False
    rotate_values: bool = False
    rotate_mlp: bool = False
    gptq: bool = False
    round_sums: bool = False
    rescore_head: bool = False

    @property
    def transforms(self) -> list[str]:
        """Those that are on, and rewrite the float weights."""
        others = "gptq", "round_sums", "rescore_head"
        return [name for name, on in vars(self).items() if on and name not in others]
