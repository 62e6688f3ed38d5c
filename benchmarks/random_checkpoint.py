"""Writes a checkpoint of a real model's shape with seeded random bf16 weights.

It stands in for the model where only time and memory are measured; export it with --no-check.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from math import prod
from pathlib import Path

from llm.base import cli
from llm.base.console import progress, say, size
from llm.checkpoint.families import family_of
from llm.checkpoint.formats.hf_config import parse_config
from llm.checkpoint.store import LocalStore
from llm.checkpoint.tokenizer.loading import TOKENIZER_FILES, has_vocabulary
from llm.errors import UserError

Shapes = dict[str, tuple[int, ...]]


def split(shapes: Shapes, limit: int) -> Iterator[Shapes]:
    """Shards of at most `limit` bytes. A larger tensor gets a shard to itself."""
    shard: Shapes = {}
    for name, shape in shapes.items():
        if shard and 2 * sum(map(prod, [*shard.values(), shape])) > limit:
            yield shard
            shard = {}
        shard[name] = shape
    yield shard


def write_weights(folder: Path, shapes: Shapes, seed: int, shard_bytes: int) -> None:
    import torch
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(seed)

    def draw(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """Gains near one, and matrices that keep the size of their input."""
        mean, deviation = (1, 0.1) if "norm" in name else (0, shape[-1] ** -0.5)
        tensor = torch.empty(shape, dtype=torch.bfloat16)
        for rows in tensor.split(4096):  # drawn in float32, a little at a time
            rows.copy_(torch.empty(rows.shape).normal_(mean, deviation, generator=generator))
        return tensor

    shards = list(split(shapes, shard_bytes))
    places: dict[str, str] = {}
    for number, shard in enumerate(progress(shards, "write"), 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({n: draw(n, s) for n, s in shard.items()}, folder / file, {"format": "pt"})
        places |= dict.fromkeys(shard, file)
    total = 2 * sum(map(prod, shapes.values()))
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    say(f"wrote {size(total)} of weights to {folder}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a Hugging Face config.json")
    parser.add_argument("tokenizer", type=Path, help="a folder with the tokenizer's files")
    parser.add_argument("output", type=Path, help="a new or empty folder")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard-mb", type=cli.positive, default=500, help="default: 500")
    args = parser.parse_args()

    settings = LocalStore(args.config.parent).config_file(args.config.name)
    config = parse_config(settings)
    tokenizer = LocalStore(args.tokenizer)
    if not has_vocabulary(tokenizer):
        raise tokenizer.lacks("a tokenizer", "name a folder with a tokenizer.json")
    args.output.mkdir(parents=True, exist_ok=True)
    if any(args.output.iterdir()):
        raise UserError(f"{args.output} is not empty", "name a new folder")

    shutil.copyfile(args.config, args.output / "config.json")
    for name in tokenizer.names.intersection(TOKENIZER_FILES):
        shutil.copyfile(tokenizer.path(name), args.output / name)
    generation = {"eos_token_id": settings.get("eos_token_id")}
    (args.output / "generation_config.json").write_text(json.dumps(generation))
    write_weights(
        args.output, family_of(config).model_shapes(config), args.seed, args.shard_mb * 10**6
    )
    return 0


if __name__ == "__main__":
    cli.run(main)
