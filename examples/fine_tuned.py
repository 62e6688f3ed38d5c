"""Exports a fine-tuned checkpoint, calibrated on text like that which it will meet.

python examples/fine_tuned.py ./my-checkpoint chats.jsonl manual.md
"""

import argparse

import llm
from llm.export import export

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("checkpoint", help="a folder with the model, or with a LoRA adapter")
parser.add_argument("calibration", nargs="+", help="text, or chats as JSON: 2,000 tokens or more")
parser.add_argument("--recipe", help="the base model's recipe, for its tuned settings")
parser.add_argument("--prompt", default="What can you help me with?")
args = parser.parse_args()

path = export(
    args.recipe or args.checkpoint,
    "fine_tuned.pte",
    checkpoint=args.checkpoint,
    calibration=args.calibration,
    soc="SM8650",
    emulator=True,
    context=128,
    prefill=32,
)

# To measure it on text of your own: python -m llm.eval fine_tuned.pte --text held_out.jsonl
with llm.Session(path) as session:
    reply = session.generate(args.prompt, max_tokens=8, temperature=0)
print(reply.text)
