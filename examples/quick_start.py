"""Exports a model for the emulator, and asks it a question.

python examples/quick_start.py smollm2-135m
"""

import argparse

import llm
from llm.export import export

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="a recipe's name or file, a Hugging Face id, or a folder")
parser.add_argument("--prompt", default="Why is the sky blue?")
args = parser.parse_args()

# For a phone, name its SoC, leave out `emulator`, and run the file with `python -m llm.deploy`.
path = export(args.model, "quick_start.pte", soc="SM8650", emulator=True, context=128, prefill=32)

with llm.Session(path) as session:  # the emulator takes seconds for each token
    reply = session.generate(args.prompt, max_tokens=8, temperature=0)
print(reply.text)
