"""An assistant that answers from a folder of .txt and .md files.

python -m llm.export qwen3-1.7b
python -m llm.export qwen3-embedding-0.6b
python examples/documents.py qwen3-1.7b.pte qwen3-embedding-0.6b.pte notes --backend sim
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llm

CANDIDATES = 20  # of the nearest passages, which a reranker then puts in order
INSTRUCTIONS = "Answer from the passages alone. If they do not hold the answer, say so."


def passages_of(folder: Path, embedder: llm.Session, length: int) -> Iterator[tuple[Path, str]]:
    """Runs of whole words, each of about `length` tokens."""
    for path in sorted(p for p in folder.rglob("*") if p.suffix in (".txt", ".md") and p.is_file()):
        text, size = "", 0
        for word in path.read_text(encoding="utf-8", errors="replace").split():
            ids = embedder.tokenize(f" {word}")
            if text and size + len(ids) > length:
                yield path, text.strip()
                text, size = "", 0
            while len(ids) > length:  # a script without spaces
                yield path, embedder.detokenize(ids[:length]).strip()
                word, ids = embedder.detokenize(ids[length:]), ids[length:]
            text, size = f"{text} {word}", size + len(ids)
        if text:
            yield path, text.strip()


def show(chunk: dict[str, Any]) -> None:
    print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="a .pte that chats")
parser.add_argument("embedder", help="one that was exported with --task embed")
parser.add_argument("folder", type=Path)
parser.add_argument("--reranker", help="one that was exported with --task rerank")
parser.add_argument("--prompt", action="append", help="by default, each line of standard input")
parser.add_argument("--backend", choices=["htp", "sim"], default="htp")
parser.add_argument("--passages", type=int, default=4, help="that the model reads for a question")
parser.add_argument("--passage-tokens", type=int, default=128)
parser.add_argument("--max-tokens", type=int, default=512, help="of each reply")
args = parser.parse_args()

with contextlib.ExitStack() as stack:
    model, embedder, reranker = (
        path and stack.enter_context(llm.Session(path, backend=args.backend))
        for path in (args.model, args.embedder, args.reranker)
    )
    if not (passages := list(passages_of(args.folder, embedder, args.passage_tokens))):
        parser.error(f"{args.folder} has no text in a .txt or .md file")
    texts = [text for _, text in passages]
    index = embedder.embed(texts, input_type="document")
    index /= (index**2).sum(1, keepdims=True) ** 0.5

    for question in map(str.strip, args.prompt or sys.stdin):
        nearest = (-index @ embedder.embed(question, input_type="query")).argsort()[:CANDIDATES]
        if reranker:
            ranked = reranker.rerank(question, [texts[i] for i in nearest])
            nearest = nearest[[result["index"] for result in ranked]]
        found = [passages[i] for i in nearest[: args.passages]]
        content = "\n\n".join([*(text for _, text in found), f"Question: {question}"])
        messages = [
            {"role": "system", "content": INSTRUCTIONS},
            {"role": "user", "content": content},
        ]
        model.chat(messages, think=False, max_tokens=args.max_tokens, on_chunk=show)
        print(f"\n[from {', '.join(dict.fromkeys(path.name for path, _ in found))}]")
