"""What a constraint costs at a real vocabulary, on one thread, in CPU time.

python tests/support/bench_schemas.py TOKENIZER [TOKENIZER...]
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from schema_support import CASES, HERMES, STRING, Driver, Weather, array, closed
from text_support import real_tokenizer


def workloads():
    """Each is a list of rules, with a reply that fits them."""
    for name, indent in (("on one line", None), ("indented", 2)):
        replies = [
            ({"schema": schema}, json.dumps(document, indent=indent, ensure_ascii=False))
            for schema, *documents in CASES
            for document in documents
        ]
        yield f"the tests' documents, {name}", replies
    names = [f"name number {n}" for n in range(5000)]
    yield "an enum of 5,000", [({"schema": array({"enum": names})}, json.dumps(names[::250]))]
    fields = dict.fromkeys(names[:1000], STRING)
    text = json.dumps(dict.fromkeys(names[:1000:10], "The quick brown fox jumps over the dog."))
    yield "1,000 properties", [({"schema": closed(fields, **fields)}, text)]
    tools = {f"tool_{n}": Weather.model_json_schema() for n in range(127)}
    tools["get_weather"] = Weather.model_json_schema()
    call = {"name": "get_weather", "arguments": {"city": "San Francisco", "unit": "celsius"}}
    text = f"{HERMES['open']}\n{json.dumps(call)}\n{HERMES['close']}"
    for choice, before in (("auto", "Let me look up the weather there."), ("get_weather", "")):
        rules = {"tools": tools, "format": HERMES, "choice": choice}
        yield f"128 tools, choice {choice}", [(rules, before + text)] * 10


def main(*sources):
    print(
        "| tokenizer | replies | mask, mean | mask, most | start, most | finding guesses | held |"
    )
    print("|---" * 7 + "|")
    for source in sources:
        tokenizer, _ = real_tokenizer(source)
        tokenizer.eos_token = tokenizer.eos_token or tokenizer.added_tokens_decoder.popitem()[1]
        with tempfile.TemporaryDirectory() as folder:
            driver = Driver(tokenizer, Path(folder))
            for name, replies in workloads():
                requests = [{**rules, "follow": driver.encode(text)} for rules, text in replies]
                first, *answers = driver.ask([{"follow": []}, *requests])
                masks = [ms for answer in answers for ms in answer["mask_ms"]]
                assert len(masks) == sum(answer["allowed"] for answer in answers)
                held, guessed, forced_ms = (
                    sum(answer[key] for answer in answers)
                    for key in ("held", "guessed", "forced_ms")
                )
                print(
                    f"| {Path(source).name} | {name} | {statistics.mean(masks):.3f} ms "
                    f"| {max(masks):.2f} ms | {max(a['start_ms'] for a in answers):.1f} ms "
                    f"| {forced_ms / len(masks):.3f} ms | {held} of {guessed}, in {len(masks)} |"
                )
            print(f"| {Path(source).name} | its tables, once | | | {first['start_ms']:.0f} ms |")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
