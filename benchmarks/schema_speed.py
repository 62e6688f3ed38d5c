"""What a constraint costs at a real vocabulary, on one thread, in CPU time.

PYTHONPATH=tests/support python benchmarks/schema_speed.py TOKENIZER [SCHEMAS.jsonl]

Each line of the file has a `schema`, and `tests` with `data` and whether that is `valid`, as in
JSONSchemaBench's MaskBench. With it, this also says how much of those schemas is enforced.
"""

import functools
import json
import operator
import statistics
import sys
import tempfile
from pathlib import Path

from jsonschema import Draft202012Validator
from schema_support import CASES, HERMES, STRING, TAGS, Driver, Weather, array, closed, unenforced
from text_support import real_tokenizer

SENTENCE = "The quick brown fox jumps over the lazy dog"
FORMATTED = {
    "date-time": "2024-02-29T12:30:00Z",
    "email": "jane.doe@mail.example.com",
    "hostname": "build-server.internal.example.com",
    "uri": "https://example.com/docs/getting-started?lang=en#install",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
}
MATCHED = {
    "[a-z]+=[a-z]+": "the label is app=frontend and no other",
    "^[A-Za-z0-9 ]{1,100}$": SENTENCE,
    "^.{1,50}$": SENTENCE,
    "^[^/]+(/[^/]+)*$": "home/user/My documents/résumé.txt",
    "^[\\u4e00-\\u9fff]+$": "今天的天气很好我们去公园散步",
    "^(?=.*[A-Z])(?=.*\\d)\\S{8,32}$": "Correct-horse-battery-9",
}


def workloads():
    """Each is a list of rules, with a reply that fits them."""
    for name, indent in (("on one line", None), ("indented", 2)):
        replies = [
            ({"schema": schema}, json.dumps(document, indent=indent, ensure_ascii=False))
            for schema, *documents in CASES
            for document in documents
        ]
        yield f"the tests' documents, {name}", replies
    for keyword, texts in (("format", FORMATTED), ("pattern", MATCHED)):
        for value, text in texts.items():
            rules = {"schema": {**STRING, keyword: value}}
            yield f"{keyword} `{value}`", [(rules, json.dumps(text, ensure_ascii=False))] * 5
    bounded = array({"type": "number", "exclusiveMinimum": -90, "maximum": 90})
    yield "bounded numbers", [({"schema": bounded}, json.dumps([n / 7 for n in range(-50, 50)]))]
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
    rules = {"tools": {"note": closed(text=STRING)}, "format": TAGS, "choice": "auto"}
    body = f"<function=note>\n<parameter=text>\n{SENTENCE}\n{SENTENCE}\n</parameter>\n</function>"
    yield "a call in tags", [(rules, f"{TAGS['open']}\n{body}\n{TAGS['close']}")] * 10


def in_order(value, schemas, root):
    """`value` with its keys in the order of `schemas` and of those that apply through them."""
    validator = Draft202012Validator(root)
    applied = [schema for schema in schemas if isinstance(schema, dict)]
    for schema in applied:
        parts = list(schema.get("allOf", []))
        if "$ref" in schema:
            parts.append(functools.reduce(operator.getitem, schema["$ref"].split("/")[1:], root))
        options = schema.get("anyOf", []) + schema.get("oneOf", [])
        parts += [part for part in options if validator.evolve(schema=part).is_valid(value)][:1]
        applied += [part for part in parts if isinstance(part, dict)]
    if isinstance(value, list):
        return [in_order(item, [s.get("items") for s in applied], root) for item in value]
    if not isinstance(value, dict):
        return value
    keys = [
        key for field in ("properties", "required") for s in applied for key in s.get(field, [])
    ]

    def schemas_of(key):
        return [s.get("properties", {}).get(key, s.get("additionalProperties")) for s in applied]

    return {
        key: in_order(value[key], schemas_of(key), root) for key in [*keys, *value] if key in value
    }


def follow(driver, replies):
    """The driver's answers, after that of a request which makes the vocabulary's tables."""
    warm_up = {"schema": {"pattern": "a"}}, '"a"'
    return driver.ask(
        {**rules, "follow": driver.encode(text)} for rules, text in [warm_up, *replies]
    )


def print_times(name, answers):
    masks = sorted(ms for answer in answers for ms in answer["mask_ms"])
    assert len(masks) == sum(answer["allowed"] for answer in answers)
    held, guessed, forced_ms = (
        sum(a[key] for a in answers) for key in ("held", "guessed", "forced_ms")
    )
    print(
        f"| {name} | {statistics.mean(masks):.3f} ms | {masks[len(masks) * 99 // 100]:.2f} ms "
        f"| {masks[-1]:.2f} ms | {max(answer['start_ms'] for answer in answers):.1f} ms "
        f"| {forced_ms / len(masks):.3f} ms | {held} of {guessed}, in {len(masks)} |"
    )


def check_file(driver, path):
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    gaps = unenforced(driver, [{"schema": row["schema"]} for row in rows])
    as_tools = [{"tools": {"f": r["schema"]}, "format": HERMES, "choice": "auto"} for r in rows]
    taken = [isinstance(lines, list) for lines in gaps]
    taken_as_tools = [isinstance(lines, list) for lines in unenforced(driver, as_tools)]
    tests = [
        (row["schema"], test)
        for row, ok in zip(rows, taken, strict=True)
        if ok
        for test in row["tests"]
    ]
    texts = [json.dumps(in_order(t["data"], [s], s), ensure_ascii=False) for s, t in tests]
    _, *answers = follow(
        driver, [({"schema": s}, t) for (s, _), t in zip(tests, texts, strict=True)]
    )
    passed = {True: [], False: []}
    for (_, test), text, answer in zip(tests, texts, answers, strict=True):
        ids = driver.encode(text)
        passes = answer["allowed"] > len(ids)
        passed[test["valid"]] += [answer] * passes
        if passes != test["valid"]:
            end = driver.tokenizer.decode(ids[: answer["allowed"] + 1])[-70:]
            print(f"valid: {test['valid']}, passes: {passes}, up to {end}", file=sys.stderr)
    print_times("the file's valid instances", passed[True])
    valid = sum(test["valid"] for _, test in tests)
    print(f"\nOf {len(rows)} schemas, {sum(taken)} are taken, and {sum(taken_as_tools)} as tools.")
    print(f"{gaps.count([])} are enforced in full. Of the others:", *filter(None, gaps), sep="\n  ")
    print(f"{len(passed[True])} of {valid} valid instances pass, with their keys in order.")
    print(f"{len(passed[False])} of {len(tests) - valid} invalid instances pass.")


def main(source, schemas=None):
    tokenizer, _ = real_tokenizer(source)
    tokenizer.eos_token = tokenizer.eos_token or tokenizer.added_tokens_decoder.popitem()[1]
    print("| replies | mask, mean | 99% | most | start, most | finding guesses | held |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        driver = Driver(tokenizer, Path(folder))
        for name, replies in workloads():
            first, *answers = follow(driver, replies)
            print_times(name, answers)
        print(f"| the tables, once | | | | {first['start_ms']:.0f} ms |")
        print(f"| and those for patterns | | | {max(first['mask_ms']):.0f} ms |")
        if schemas:
            check_file(driver, schemas)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
