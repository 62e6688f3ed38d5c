"""Puts a custom op into every block, and gives it a rule so that it runs on HTP.

    python examples/custom_op.py smollm2-135m

The file is a plugin too:

    python -m llm.export smollm2-135m --plugin examples/custom_op.py --block tripled --strict
    python -m llm.eval custom_op.pte --plugin examples/custom_op.py
"""

import argparse

import torch

import llm
from llm.export import export


@torch.library.custom_op("example::times_three", mutates_args=())
def times_three(x: torch.Tensor) -> torch.Tensor:
    return x * 3


# Without this rule the op still works: it runs on the CPU, between two HTP segments.
@llm.register_rule(times_three)
def lower_times_three(b: llm.Builder, x: llm.Value) -> llm.Value:
    return b.op("ElementWiseMultiply", [x, b.constant(3.0)])


class TripledMLP(llm.MLP):
    def forward(self, x):
        return times_three(super().forward(x)) / 3  # so any checkpoint still makes sense


@llm.register_block("tripled")
class TripledBlock(llm.Block):
    def __init__(self, config):
        super().__init__(config)
        self.mlp = TripledMLP(config)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a recipe's name or file, a Hugging Face id, or a folder")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    args = parser.parse_args()

    target = {"soc": "SM8650", "emulator": True, "context": 128, "prefill": 32}
    path = export(args.model, "custom_op.pte", block="tripled", strict=True, **target)
    with llm.Session(path) as session:
        reply = session.generate(args.prompt, max_tokens=8, temperature=0)
    print(reply.text)
