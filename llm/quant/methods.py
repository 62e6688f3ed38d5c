"""The methods that a recipe switches. docs/quantization.md says what each does."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Methods:
    fold_norms: bool = True
    rotate_residual: bool = True
    scale_mlp: bool = True
    scale_keys: bool = True
    scale_values: bool = True
    rotate_values: bool = True
    gptq: bool = True
