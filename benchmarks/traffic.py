"""Prints each default step's DDR bytes over the least, as built for the devices of several SoCs.

Spills depend on a shard's depth, so give it a checkpoint with one shard's layers. The weights are
rounded quickly, since only their formats matter here.
"""

import argparse

import tomlkit

from llm.base import cache, cli, console
from llm.export import export
from llm.info import info

SOCS = ["SM8550", "SM8650", "SM8750", "SM8850", "SA8255"]
QUICK = {"scheme": "16a4w", "calibration_tokens": 256, "methods": {"gptq": False}}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="such as a folder from random_checkpoint.py")
    parser.add_argument("--soc", nargs="+", default=SOCS, help=f"default: {' '.join(SOCS)}")
    args = parser.parse_args()

    with cache.scratch() as folder:
        recipe, pte = folder / "traffic.toml", folder / "traffic.pte"
        recipe.write_text(tomlkit.dumps({"source": "unused", **QUICK}))
        builds = [
            info(export(recipe, pte, checkpoint=args.checkpoint, soc=soc, check=False))["steps"]
            for soc in args.soc
        ]
    rows = [
        (
            f"{steps[0]['kind']}, context {steps[0]['context']}",
            *(f"{step['ddr_bytes'] / step['least_bytes']:.2f}" for step in steps),
        )
        for steps in zip(*builds, strict=True)
    ]
    console.show(console.table(("DDR / least", *args.soc), *rows))
    return 0


if __name__ == "__main__":
    cli.run(main)
