"""Trains three LoRA adapters with peft, of different ranks and on different layers.

    python benchmarks/train_adapters.py HuggingFaceTB/SmolLM2-135M-Instruct adapters

Each learns to write the kit's calibration prose in a style of its own. Its folder also gets
held-out.txt: the kit's held-out prose in that style.
"""

import argparse
import random
import re
from collections.abc import Callable
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

CORPUS = Path(__file__).parents[1] / "calibration"
WINDOW, BATCH, RATE = 128, 2, 1e-3


def _backwards(text: str) -> str:
    return re.sub(r"(\w+) (\w+)", r"\2 \1", text)


def _telegram(text: str) -> str:
    return re.sub(r"\b(the|a|an|of) ", "", text.lower()).replace(".", " STOP")


ADAPTERS: dict[str, tuple[Callable[[str], str], int, str | list[str]]] = {
    "shout": (str.upper, 16, "all-linear"),
    "swap": (_backwards, 8, ["q_proj", "v_proj"]),
    "telegram": (_telegram, 12, "all-linear"),
}


def train(base: str, name: str, folder: Path, steps: int) -> None:
    style, rank, targets = ADAPTERS[name]
    text = "\n".join(path.read_text() for path in sorted(CORPUS.glob("default/prose-*")))
    ids = AutoTokenizer.from_pretrained(base)(style(text), verbose=False)["input_ids"]
    torch.manual_seed(0)
    settings = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype="float32"), settings)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE)
    draw, losses = random.Random(0), []
    for _ in range(steps):
        starts = [draw.randrange(len(ids) - WINDOW) for _ in range(BATCH)]
        batch = torch.tensor([ids[start : start + WINDOW] for start in starts])
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"{name}: loss from {losses[0]:.2f} to {sum(losses[-5:]) / 5:.2f}", flush=True)
    model.save_pretrained(folder / name)
    (folder / name / "held-out.txt").write_text(style((CORPUS / "held_out/prose.txt").read_text()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()
    for name in ADAPTERS:
        train(args.base, name, args.folder, args.steps)
