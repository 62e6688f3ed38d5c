"""Random schemas against `jsonschema`: numbers, and all keywords in any mix."""

import itertools
import json
import os
import random
from decimal import Decimal

import pytest
from jsonschema import Draft202012Validator
from schema_support import Driver, allows, sample, strict_json, train_tokenizer, unenforced

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "150"))
LIMITS = [0, 1, -1, 7, 16, 30, 100, 999, -250, 0.5, -0.25, 0.1, 99.99, 1e-7, 2**53 - 1]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
SCALARS = [None, True, 0, 1, 2, 6, -3, 1.5, "", "a", "b", "ab", "ba", "abc"]
KEYS = ["a", "b", "ab"]


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return Driver(train_tokenizer("added"), tmp_path_factory.mktemp("driver"))


def check(driver, schemas, texts_for):
    """Compares the masks with `jsonschema`, and returns how many schemas are enforced in full.

    `texts_for` gives a schema's values, each as a list of spellings of which one must pass.
    """
    refusals = unenforced(driver, [{"schema": schema, "strict": True} for schema in schemas])
    enforced, cases, expected = [], [], []
    for schema, refusal in zip(schemas, refusals, strict=True):
        validator = Draft202012Validator(schema)
        values = [(validator.is_valid(json.loads(texts[0])), texts) for texts in texts_for(schema)]
        if "no value fits" in refusal:
            assert not any(valid for valid, _ in values), schema
            continue
        enforced += [schema] * (not refusal)
        for valid, texts in values:
            if valid or not refusal:  # what is not enforced masks no valid value either
                cases += [({"schema": schema}, driver.encode(text)) for text in texts]
                expected.append((valid, schema, texts))
    passed = iter(allows(driver, cases))
    for valid, schema, texts in expected:
        assert (sum(next(passed) for _ in texts) > 0) == valid, (schema, texts[0])
    # A random model meets no dead end, whatever is left of a schema.
    replies = sample(driver, [{"schema": schema} for schema in enforced * 3 + schemas])
    for schema, reply in zip(enforced * 3, replies, strict=False):
        assert Draft202012Validator(schema).is_valid(strict_json(reply.decode())), (schema, reply)
    return len(enforced)


def test_numbers_agree_with_jsonschema(driver):
    rng = random.Random(ROUNDS)

    def random_schema():
        keys = rng.sample(BOUNDS, rng.choice([1, 2, 2, 3]))
        if rng.random() < 0.5:
            return {"type": "number"} | {key: rng.choice(LIMITS) for key in keys}
        bounds = {key: rng.choice([*LIMITS, 10**30]) for key in keys}
        return {"type": "integer", "multipleOf": rng.choice([1, 1, 2, 7, 60, 1000]), **bounds}

    def texts_for(schema):
        near = [Decimal(str(schema[key])) for key in BOUNDS if key in schema]
        integers = [int(limit) + step for limit in near for step in range(-7, 8)]
        texts = [*map(str, integers), *(str(rng.randrange(-20, 20) * 60) for _ in range(5))]
        if schema["type"] == "number":
            steps = map(Decimal, ["0", "0.01", "-0.01", "1e-9", "-1e-9"])
            texts += [f"{limit + step:f}" for step in steps for limit in near if abs(limit) < 1e9]
        return [[text] for text in texts]

    assert check(driver, [random_schema() for _ in range(ROUNDS)], texts_for) > ROUNDS / 2


def random_value(rng, depth=0):
    kind = rng.random() * (1 + depth)
    if depth < 2 and kind < 0.45:
        return {key: random_value(rng, depth + 1) for key in rng.sample(KEYS, rng.randrange(4))}
    if depth < 2 and kind < 0.7:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return rng.choice(SCALARS)


def key_orders(value):
    if isinstance(value, list):
        return [list(items) for items in itertools.product(*map(key_orders, value))]
    if not isinstance(value, dict):
        return [value]
    return [
        dict(zip(keys, members, strict=True))
        for keys in itertools.permutations(value)
        for members in itertools.product(*(key_orders(value[key]) for key in keys))
    ]


def random_schema(rng, depth=0):
    def inner():
        return random_schema(rng, depth + 1)

    def some(choices):
        return rng.sample(choices, rng.choice([1, 2]))

    types = ["null", "boolean", "integer", "number", "string", "array", "object"]
    patterns = ["^a", "b$", "^[ab]$", "^[ab]{1,2}$"]
    plain = [
        lambda: {"type": some(types)},
        lambda: {"enum": [random_value(rng, 1) for _ in range(3)]},
        lambda: {"const": random_value(rng, 1)},
        lambda: {rng.choice(BOUNDS): rng.choice([0, 1, 1.5])},
        lambda: {"pattern": rng.choice(patterns)},
        lambda: {"required": some(KEYS)},
        lambda: {"dependentRequired": {rng.choice(KEYS): some(KEYS)}},
        lambda: {"uniqueItems": True, "items": {"enum": rng.choices(SCALARS, k=4)}},
        lambda: {"uniqueItems": True, "items": {"type": ["string", "boolean"]}},
        lambda: {"additionalProperties": False},
        lambda: {rng.choice(["minLength", "maxLength", "minItems", "maxItems"]): rng.randrange(3)},
        lambda: {rng.choice(["minProperties", "maxProperties"]): rng.randrange(3)},
    ]
    nested = [
        lambda: {rng.choice(["oneOf", "oneOf", "anyOf", "allOf"]): [inner(), inner()]},
        lambda: {"oneOf": [inner(), inner(), inner()]},
        lambda: {"not": inner()},
        lambda: {"if": inner(), rng.choice(["then", "else"]): inner()},
        lambda: {"properties": {key: inner() for key in some(KEYS)}},
        lambda: {"properties": {key: inner() for key in KEYS}, "additionalProperties": False},
        lambda: {"properties": {rng.choice(KEYS): {"$ref": "#"}}},
        lambda: {"patternProperties": {pattern: inner() for pattern in some(patterns)}},
        lambda: {"dependentSchemas": {rng.choice(KEYS): inner()}},
        lambda: {"propertyNames": rng.choice([inner(), {"pattern": rng.choice(patterns)}])},
        lambda: {rng.choice(["items", "additionalProperties"]): inner()},
        lambda: {"prefixItems": [inner()]},
    ]
    makers = [nested * 2 + plain, nested + plain, plain][depth]
    chosen = rng.sample(makers, rng.choice([1, 2] if depth else [1, 2, 3]))
    return {key: value for make in chosen for key, value in make().items()}


def test_any_mix_of_keywords_agrees_with_jsonschema(driver):
    rng = random.Random(ROUNDS)

    def texts_for(_):
        orders = (key_orders(random_value(rng)) for _ in range(30))
        return [[json.dumps(value) for value in values] for values in orders if len(values) <= 12]

    assert check(driver, [random_schema(rng) for _ in range(ROUNDS)], texts_for) > ROUNDS / 2
