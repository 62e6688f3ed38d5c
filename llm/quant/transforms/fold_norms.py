"""Moves the gains of the norms into the layers that follow them."""

import torch
from torch import Tensor

READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
}


def fold_norms(weights: dict[str, Tensor]) -> None:
    for norm, readers in READERS.items():
        gain = weights[f"{norm}.weight"]
        for reader in readers:
            weights[f"{reader}.weight"] = weights[f"{reader}.weight"] * gain
        weights[f"{norm}.weight"] = torch.ones_like(gain)
