"""`python -m llm VERB …` does what `python -m llm.VERB …` does."""

import difflib
import importlib
import sys

from llm.base import cli, console

VERBS = {
    "export": "quantize a model and compile it into a .pte",
    "adapt": "add an adapter to a finished .pte",
    "run": "generate text on this computer",
    "serve": "offer a .pte through OpenAI's API",
    "deploy": "run a .pte on a phone or a board, or bundle it for a laptop",
    "pack": "make a folder that anyone can run, ready for the Hugging Face hub",
    "eval": "measure how far a .pte is from its float model",
    "info": "show what a .pte holds",
    "tune": "choose each layer's format for a budget of your own",
    "bench": "measure an export's time, memory and speed",
    "doctor": "check the installation and the attached devices",
}


def usage() -> str:
    verbs = "\n".join(f"  {verb:<8}{purpose}" for verb, purpose in VERBS.items())
    return f"usage: python -m llm VERB [flags]\n\n{verbs}\n\nEach verb has its own --help."


def main() -> int:
    verb = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if verb in VERBS:
        return int(importlib.import_module(f"llm.{verb}").main())
    if verb in ("-h", "--help"):
        console.show(usage())
        return 0
    guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(verb, VERBS, 1))
    console.say(f"{usage()}\n\nerror: there is no verb '{verb}'.{guess}")
    return 2


if __name__ == "__main__":
    cli.run(main)
