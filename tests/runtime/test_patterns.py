"""`pattern` against Python's `re`, and `format` against the standard library's parsers."""

import datetime
import ipaddress
import itertools
import json
import os
import random
import re

import pytest
from jsonschema import Draft202012Validator
from schema_support import STRING, Driver, allows, fit, sample, train_tokenizer, unenforced

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "120"))
LETTERS = 'abB1 -"é😀'
ATOMS = [*LETTERS, ".", r"\d", r"\D", r"\w", r"\W", r"\s", r"\S", r"\x61", r"\u00e9", r"\."]
ATOMS += ["[ab]", "[^a]", "[a-z]", r"[^\d\s]", "[à-ü😀]", "[]a]", r"[\w-]"]
QUANTIFIERS = ["*", "+", "?", "{2}", "{1,3}", "{2,}", "{,2}", "*?", "+?"]
EMAIL = r"^(?!\.)(?!.*\.\.)([\w'+\-\.]*)[\w+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return Driver(train_tokenizer("added"), tmp_path_factory.mktemp("driver"))


def random_pattern(rng, depth=0):
    def piece():
        kind = rng.random()
        if kind < 0.08:
            return rng.choice(["^", "$", r"\b"])
        if kind < 0.16 and depth < 2:
            return f"({rng.choice(['?=', '?!'])}{random_pattern(rng, depth + 1)})"
        atom = rng.choice(ATOMS)
        if kind < 0.4 and depth < 2:
            atom = f"({rng.choice(['', '?:', '?i:'])}{random_pattern(rng, depth + 1)})"
        return atom + rng.choice(QUANTIFIERS) * (rng.random() < 0.4)

    counts = rng.choices([0, 1, 2, 2, 3], k=rng.choice([1, 1, 2]))
    pattern = "|".join("".join(piece() for _ in range(count)) for count in counts)
    return f"^(?:{pattern})$" if depth == 0 and rng.random() < 0.6 else pattern


def random_string_schema(rng):
    """With a function that judges a text as the schema does."""
    first, second = random_pattern(rng), random_pattern(rng)
    low, high = rng.choice([0, 0, 1, 3]), rng.choice([3, 6, 200])
    schema = {**STRING, "pattern": first, "minLength": low, "maxLength": high}
    wanted = rng.choice([None, None, True, False])
    if wanted is not None:
        schema |= {"allOf": [{"pattern": second}]} if wanted else {"not": {"pattern": second}}

    def matches(pattern, text):
        # In ECMAScript, $ is only the very end, and the dot and \s know more line ends and spaces.
        text = re.sub("[\r\u2028\u2029]", "\n", text)
        text = re.sub("[\xa0\u1680\u2000-\u200a\u202f\u205f\u3000\ufeff]", "\t", text)
        return bool(re.search(pattern.replace("$", r"\Z"), text, re.ASCII))

    def judge(text):
        fits = low <= len(text) <= high and matches(first, text)
        return fits and wanted in (None, matches(second, text))

    return schema, judge


def test_patterns_agree_with_re(driver):
    rng = random.Random(ROUNDS)
    made = [random_string_schema(rng) for _ in range(ROUNDS)]
    refusals = unenforced(driver, [{"schema": schema, "strict": True} for schema, _ in made])
    short = ["".join(text) for n in range(3) for text in itertools.product(LETTERS, repeat=n)]
    kept, cases, expected = [], [], []
    for (schema, judge), refusal in zip(made, refusals, strict=True):
        texts = short + ["".join(rng.choices(LETTERS + "aab\n", k=n % 6 + 2)) for n in range(60)]
        if "no value fits" in refusal:
            assert not any(map(judge, texts)), schema
        elif not refusal:
            kept.append((schema, judge))
            for text in [*filter(judge, texts)][::4] + rng.sample(texts, 25):
                written = json.dumps(text, ensure_ascii=rng.random() < 0.3)
                cases.append(({"schema": schema}, driver.encode(written)))
                expected.append((judge(text), schema, text))
    assert len(kept) > ROUNDS / 2
    for passed, (fits, *case) in zip(allows(driver, cases), expected, strict=True):
        assert passed == fits, case
    # A random model meets no dead end.
    replies = sample(driver, [{"schema": schema} for schema, _ in kept * 3])
    for (schema, judge), reply in zip(kept * 3, replies, strict=True):
        text = json.loads(reply)
        assert len(text) > 12 or judge(text), (schema, text)  # `re` can take exponential time


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": EMAIL}, ["a.b+c@x-y.org"], [".a@x.org", "a..b@x.org", "a@x"]),
        ({"pattern": DECIMAL + "$"}, ["-12.50", "007"], ["", "-.", "1.234", "1234"]),
        ({"pattern": r"^(?<year>\d{4})\/\u{1F600}\ud83d\ude00[^]$"}, ["2024/😀😀\n"], ["2024/😀"]),
        ({"pattern": r"(?i)\Aab\Z"}, ["aB"], ["abc"]),
        ({"pattern": "^a{b}{$"}, ["a{b}{"], ["a"]),
        ({"pattern": "^(a+)+$"}, ["a" * 300], ["a" * 300 + "b"]),
        ({"pattern": "^.{0,5000}$"}, ["é" * 5000], ["é" * 5001]),
        ({"pattern": "^b", "enum": ["ab", "bc", 1]}, ["bc", 1], ["ab", "b"]),
        (
            {
                "anyOf": [
                    {"pattern": "^a+$"},
                    {"pattern": r"^\d$"},
                    {"const": "the"},
                    {"maxLength": 0},
                ]
            },
            ["aaa", "1", "the", ""],
            ["a1", "th", "12"],
        ),
    ],
)
def test_patterns_of_real_schemas(driver, schema, good, bad):
    passed = fit(driver, {"schema": schema, "strict": True}, map(json.dumps, good + bad))
    assert passed == [True] * len(good) + [False] * len(bad)


def test_a_pattern_beyond_the_limits_is_named_with_the_reason(driver):
    reasons = {
        r"(a)\1": "a back-reference",
        "(?<=a)b": "a lookbehind",
        r"\p{L}": "a Unicode property",
        "a++": "a possessive quantifier",
        "[[:alpha:]]": "a POSIX class",
        "(?m)^a": "a flag other than i and s",
        "(a": "not closed",
        "[b-a]": "out of order",
        "a" * 9000: "over 8192 bytes",
        "(" * 40 + ")" * 40: "nest over 32 deep",
        "^[ab]*a[ab]{40}$": "its automaton",
        "((a{1000}){1000}){1000}": "its automaton is too large",
    }
    schemas = [{**STRING, "pattern": pattern, "maxLength": 2} for pattern in reasons]
    answers = unenforced(driver, [{"schema": schema} for schema in schemas])
    for (line,), reason in zip(answers, reasons.values(), strict=True):
        assert "#/pattern cannot be enforced" in line and reason in line
    assert fit(driver, {"schema": schemas[0]}, ['"xy"', '"xyz"']) == [True, False]


def test_masks_from_groups_of_tokens_equal_those_from_each_token(tmp_path):
    tokenizer = train_tokenizer("added")
    rng = random.Random(0)
    # Enough tokens of one kind that their group has a mask of its own.
    tokenizer.add_tokens(["q" + "".join(rng.choices("abfoz", k=n % 24 + 1)) for n in range(2000)])
    driver = Driver(tokenizer, tmp_path)
    text = "quick brown é 한 😀\u2028 1"
    patterns = [r"^.*\s+\d$", "^((?!foo)[^/])*$", r"^(\S+\s*){1,7}$", "^[a-z]{1,18} ", r"\b1"]
    strings = [
        {"pattern": pattern, "maxLength": most} for pattern in patterns for most in (21, 999)
    ]
    cases = [(schema, text) for schema in strings]
    cases += [({"anyOf": [*strings[:3], {"maxLength": 2}, {"const": "the dog"}]}, text)]
    cases += [({"propertyNames": {"maxLength": 3}}, {"the": 1, "é": 2, "th": 3})]
    cases += [({"format": "uri"}, "https://quick.example/a%20b?c")]
    texts = [driver.encode(json.dumps(value, ensure_ascii=False)) for _, value in cases]
    requests = [{"schema": s, "audit": ids} for (s, _), ids in zip(cases, texts, strict=True)]
    assert driver.ask(requests) == [[]] * len(cases)


def parses(parse, text):
    try:
        parse(text)
    except ValueError:
        return False
    return True


def test_dates_have_real_months_and_leap_years(driver):
    texts = [f"{year:04}-02-29" for year in [*range(0, 10000, 100), *range(1990, 2030)]]
    texts += [f"2023-{month:02}-{day:02}" for month in range(14) for day in (0, 1, *range(28, 33))]
    passed = fit(driver, {"schema": {"format": "date"}}, map(json.dumps, texts))
    assert passed == [parses(datetime.date.fromisoformat, text) for text in texts]


def test_addresses_agree_with_ipaddress(driver):
    rng = random.Random(0)
    groups = ["0", "aB", "ffff"] * 6 + ["", "", "", "12345", "1.2.3.4", "g"]
    bytes_ = ["0", "9", "10", "199", "249", "255", "256", "01", ""]
    for name, parse, parts, separator, counts in [
        ("ipv6", ipaddress.IPv6Address, groups, ":", range(3, 10)),
        ("ipv4", ipaddress.IPv4Address, bytes_, ".", [3, 4, 4, 5]),
    ]:
        texts = [separator.join(rng.choices(parts, k=rng.choice(counts))) for _ in range(800)]
        expected = [parses(parse, text) for text in texts]
        assert sum(expected) > 50
        assert fit(driver, {"schema": {"format": name}}, map(json.dumps, texts)) == expected


FORMATS = {
    "time": (["23:59:59Z", "08:30:06.28-08:00"], ["24:00:00Z", "12:00:00", "12:00Z"]),
    "date-time": (["2024-02-29T00:00:00.5+01:00"], ["2023-02-29T00:00:00Z", "2024-01-01"]),
    "duration": (["P4DT12H30M5S", "PT1M", "P2W"], ["P", "PT", "P1D2H", "P1Y2W"]),
    "email": (["jo.e+x@a-b.example.com"], ["a", ".a@b.c", "a..b@c.d", "a@-b.c", "a b@c.d"]),
    "hostname": (["localhost", "a" * 63 + ".b"], ["", "a" * 64, "a_b", "a-", "a." * 127 + "a"]),
    "uuid": (["2EB8AA08-aa98-11ea-b4aa-73b441d16380"], ["2eb8aa08aa9811eab4aa73b441d16380"]),
    "uri": (
        ["https://u:p@a.b:80/c%20d?e=f#g", "file:///a", "urn:a:b", "ldap://[2001:db8::7]/c"],
        ["/a", "a.b/c", "http://a b", "http://a/%2", "http://a:b/", "http://é.fr", "a:#b#c"],
    ),
    "uri-reference": (["", "../a:b", "//a/b", "#c", "http://a"], ["a b", "\\a", "1:b"]),
    "iri": (["http://é.fr/한?😀"], ["é", "http://a b"]),
    "iri-reference": (["é/한"], ["é 한"]),
    "uri-template": (["a/{b}{?c,d*}{e:3}"], ["a/{", "{}", "{a b}"]),
    "json-pointer": (["", "/a~0/~1"], ["a", "/~2"]),
    "relative-json-pointer": (["0#", "12/a", "10"], ["/a", "01"]),
    "byte": (["", "YQ==", "YWI=", "YWJj"], ["Y", "YQ=", "a b="]),
    "currency": (["anything at all"], []),
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats(driver, name):
    good, bad = FORMATS[name]
    passed = fit(driver, {"schema": {"format": name}, "strict": True}, map(json.dumps, good + bad))
    assert passed == [True] * len(good) + [False] * len(bad)


def test_a_random_model_writes_every_format(driver):
    names = [*FORMATS, "date", "ipv4", "ipv6"]
    schemas = [{**STRING, "format": name, "maxLength": 40} for name in names for _ in range(10)]
    replies = sample(driver, [{"schema": schema} for schema in schemas])
    checker = Draft202012Validator.FORMAT_CHECKER
    for schema, reply in zip(schemas, replies, strict=True):
        Draft202012Validator(schema, format_checker=checker).validate(json.loads(reply))
