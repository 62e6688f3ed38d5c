"""Compares the first tokens of raw text with transformers, which tokenizes the text by itself.

    python benchmarks/raw_text.py x.pte TEXT [--backend htp] [--openings N]

Each opening is the start of a paragraph of TEXT, and they are spread evenly over the file. A first
token is an attention sink, so a fault in it shows in the tokens that follow it.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import llm
from llm.artifact.manifest import read_manifest
from llm.base import console

TOKENS = 48
RANGES = {"0": slice(0, 1), "1 to 7": slice(1, 8), "8 to 47": slice(8, 48), "1 to 47": slice(1, 48)}


@torch.inference_mode()
def opening_kl(pte: Path, text: str, backend: str = "sim", openings: int = 48) -> torch.Tensor:
    """KL from float, `[openings, TOKENS]`. With a BOS, position 0 is the token after it."""
    source = read_manifest(pte).model.source
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    paragraphs = [line.strip() for line in text.splitlines() if len(line.split()) > TOKENS]
    rows = []
    with llm.Session(pte, raw=True, backend=backend) as session:
        for paragraph in paragraphs[:: max(len(paragraphs) // openings, 1)][:openings]:
            start = tokenizer.decode(tokenizer.encode(paragraph, add_special_tokens=False)[:TOKENS])
            ideal = model(**tokenizer(start, return_tensors="pt")).logits[0, -TOKENS:]
            real = torch.tensor(session.logits(start))[-TOKENS:]
            ideal, real = ideal.double().log_softmax(1), real.double().log_softmax(1)
            rows.append((ideal.exp() * (ideal - real)).sum(1))
    return torch.stack(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pte", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--backend", choices=["sim", "htp"], default="sim")
    parser.add_argument("--openings", type=int, default=48)
    args = parser.parse_args()
    kl = opening_kl(args.pte, args.text.read_text("utf-8"), args.backend, args.openings)
    rows = [
        (name, f"{kl[:, part].mean():.4f}", f"{kl[:, part].mean(1).max():.4f}")
        for name, part in RANGES.items()
    ]
    print(console.table(("positions", f"KL on {len(kl)} openings", "on the worst"), *rows))


if __name__ == "__main__":
    main()
