"""The flags of qnn_llama_runner that hold free text or name a file."""

from collections.abc import Sequence

from llm.errors import UserError

PROMPTS = ("--prompt", "--prompt-file", "--ids-file", "--request")
TEXTS = ("--prompt", "--system", "--system_prompt", "--stop", "--adapter")
READ = ("--prompt-file", "--ids-file", "--request", "--restore")
WRITTEN = ("--save", "--output", "--output_path", "--dump-logits")


def split_flags(argv: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Takes out the flags with free text or a file, whose values no parser of ours may look at."""
    taken, rest, words = [], [], iter(argv)
    for word in words:
        flag, equals, attached = word.partition("=")
        if flag not in TEXTS + READ + WRITTEN:
            rest.append(word)
        elif (value := attached if equals else next(words, None)) is None:
            raise UserError(f"{flag} needs a value")
        else:
            taken.append((flag, value))
    return taken, rest
