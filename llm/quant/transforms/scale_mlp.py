"""Shrinks in `up_proj` the channels whose gate-times-up product peaks, and grows them in
`down_proj`. That product is the widest tensor of a block."""

from torch import Tensor

from llm.quant.transforms.channels import ChannelPeaks, levelling, scale_outputs

_STRENGTH = 0.5  # what the product gains, the columns of down_proj lose: meet half way


def scale_mlp(weights: dict[str, Tensor], peaks: ChannelPeaks) -> None:
    down = weights["mlp.down_proj.weight"]
    columns = down.norm(dim=0).clamp(min=1e-12)
    divisors = levelling(peaks["mlp.down_proj.input"] / columns, _STRENGTH)
    scale_outputs(weights, "mlp.up_proj", 1 / divisors)
    weights["mlp.down_proj.weight"] = down * divisors
