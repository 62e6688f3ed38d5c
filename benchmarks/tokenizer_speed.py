"""Encoding speed of the runner's tokenizer and of `tokenizers`, each on one thread, in CPU time.

PYTHONPATH=tests/support python benchmarks/tokenizer_speed.py TEXT_FILE TOKENIZER [TOKENIZER...]
"""

import os
import random
import string
import sys
import tempfile
import time
from pathlib import Path

from text_support import Driver, real_tokenizer

REPEATS = 3  # the best counts, so `tokenizers` has its cache of words warm


def workloads(text):
    yield "the text, a line at a time", text.splitlines(keepends=True)
    for size in (250_000, 1_000_000, 4_000_000):
        word = "".join(random.Random(0).choices(string.ascii_lowercase, k=size))
        yield f"one word of {size / 1e6} MB", [word]


def reference_seconds(tokenizer, texts):
    start = time.process_time()
    tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return time.process_time() - start


def main(text_file, *sources):
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    print("| tokenizer | input | runner, MB/s | `tokenizers`, MB/s |\n|---|---|---|---|")
    for source in sources:
        tokenizer, _ = real_tokenizer(source)
        with tempfile.TemporaryDirectory() as folder:
            driver = Driver(tokenizer, Path(folder))
            for name, texts in workloads(Path(text_file).read_text(encoding="utf-8")):
                size = len("".join(texts).encode()) / 1e6
                ours = min(driver.ask([{"time": [t.encode().hex() for t in texts]}] * REPEATS))
                theirs = min(reference_seconds(tokenizer, texts) for _ in range(REPEATS))
                print(f"| {Path(source).name} | {name} | {size / ours:.1f} | {size / theirs:.1f} |")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
