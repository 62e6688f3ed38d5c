"""The runner's Jinja against the real one, a construct at a time."""

import json

import pytest
from paths import GOLDEN
from test_chat import chat_tokenizer

from llm.text.chat import chat_traits, unverified_format
from llm.text.chat_check import runner_ids
from llm.text.chat_template import Chat, Template, conversation
from llm.text.tokenizer import pack_tokenizer

TEXTS = ["", " a b  c\n", "one,two,,3 it's\r\n\nx-y", '\x85"é\x7f\u200d😀\U000e0001\\\x01\b\u3000']
DATA = {"b": [1, -0.0, 1e16, 1e-5, 0.1, 2**70], "a": {"items": None}, "C": [], "d": {}, "e": True}

# In these `s` is one of the texts, `d` the data, and `rows` a list of dicts.
EXPRESSIONS = r"""
s.strip(), s.lstrip(' a'), s.rstrip('\ny'), s | trim, s | trim('o'), s.isspace()
s.split(), s.split(None, 1), s.split(','), s.split(',', 2), s.split(sep=' ', maxsplit=1)
s.rsplit(',', 1), s.rsplit(None, 1), s.splitlines(), s.splitlines(True)
s.partition(','), s.rpartition(','), s.find(','), s.rfind(' '), s.count(','), s.find('')
s.startswith('one'), s.endswith(('x', '\n')), s.removeprefix('one'), s.removesuffix('-y')
s.replace(',', '<>'), s.replace(' ', '', 2), s | replace('o', 0), '-'.join(s.split())
'aB c-d'.upper(), 'aB' | lower, 'aB c-d'.title(), 'aB c-d' | title, 'aB C' | capitalize
s[1:], s[:-2], s[::-1], s[-3:99], s[5:1:-2], s[1], s[-1], s[99] is defined, s | length
d.b[1:3], d.b[::-2], d.b[-1], d.b | first, s | last is defined, s | list, s | reverse
'{} {{{}}} {x}'.format(s, 1, x=none), '{1}{0}'.format(1, 2), '%s %d%%' % (s, 3), '%s' | format(s)
s | indent, s | indent(2, true), s | indent('> ', blank=true), s | string, s | safe | length
d, (1,), (), [s], {s: s, 1: 2, 1: 3}, dict(a=1), none, 1.5e300, 100.0, 0.0001
d | tojson, s | tojson, s | tojson(ensure_ascii=true), {1: (2, 3), none: 4} | tojson
d | tojson(indent=2), d | tojson(indent=0), d | tojson(separators=(',', ':'), sort_keys=true)
d.keys() | list, d.values() | list, d.items() | list, d | items | list, d | list, d | count
d.get('x'), d.get('x', 1), d.get('e', 1), d.a['items'], d.d['items'] is defined, d.a.items is none
d | dictsort, d | dictsort(true), {'a': 2, 'b': 1} | dictsort(by='value', reverse=true)
7 // 2, -7 // 2, -7 % 3, 7 % -3, 7 / 2, 1 + 2.5, true + 1, 3 * -2 - 1, -(2 + 3) * 2, -3 | abs
s + s, s * 2, 2 * 'a', [1] + [2], [0] * 2, 1 ~ none ~ s ~ missing, 1 - (2 - 3), (1 + 2) * 3
1 < 2 < 2, 'a' <= 'b', 2 > 1.5, 1 >= 2, 1 == true, 1 != 1.0, [1] == (1,), rows[0] == rows[0]
'a' in s, 'a' not in d, 1 in d.b, 1 in missing, {'a': 1, 'b': 2} == {'b': 2, 'a': 1}
s or 'no', s and 'yes', not s, 0 and 1 or 2, 1 or 0 and 2, 'a' if s else 'b', ('a' if s) | length
missing | default('x'), s | d('x', true), none | default(1), missing | default, missing | length
' 12 ' | int, '3.9' | int, s | int(-1), 2.7 | int, true | int, none | int, '1e3' | float, 1 | float
rows | map(attribute='n') | list, rows | map(attribute='k.z', default=0) | list
['a ', ' b'] | map('trim') | join('|'), rows | join(', ', attribute='n'), d.b | join
none | map('d') | list, rows | sum('n')
rows | selectattr('n', 'equalto', 2) | list, rows | rejectattr('k.z') | list, [0, 1] | select | list
[1, 2, 3] | reject('odd') | list, [1, 2] | select('in', [2]) | list, [1, 2] | select('>', 1) | first
1 if [] | select else 0, [2, 1] | reverse | list, ['b', 'A', 'a'] | unique | list, [1, 2] | sum
['b', 'C', 'a'] | sort, rows | sort(attribute='n', reverse=true), [2, 3, 1] | max, [2, 1] | min
range(3) | list, range(1, 3) | list, range(5, 0, -2) | list, strftime_now is defined, eos_token
s is string, d is mapping, 1 is number, true is integer, 1.0 is float, true is boolean, 1 is true
s is iterable, d is sequence, none is iterable, missing is iterable, false is false
d.x is undefined, 4 is even
9 is divisibleby 3, none is sameas none, 0 is sameas false, 1 is ne 2, documents is none
"""
STATEMENTS = [
    "{% for x in s %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first,"
    " loop.last, loop.length }}{{ loop.previtem }}{{ loop.nextitem }}{% else %}empty{% endfor %}",
    "{% for k, v in d.items() if v %}{{ k }}{{ loop.last }}{% endfor %}{{ k }}",
    "{% for a in range(4) %}{% for b in range(4) %}{% if b == a %}{% continue %}{% elif b > 2 %}"
    "{% break %}{% endif %}{{ b }}{% endfor %}{{ loop.index }};{% endfor %}",
    "{% set x = 1 %}{% for a in 'ab' %}{{ x }}{% set x = x + 1 %}{{ x }}{% endfor %}{{ x }}",
    "{% set ns = namespace(n=0) %}{% for a in s %}{% set ns.n = ns.n + 1 %}{% set ns.z = a %}"
    "{% endfor %}{{ ns.n, ns.z is defined }}",
    "{% set a, (b, c) = 1, 'xy' %}{{ a ~ b ~ c }}"
    "{% with a = 2, e = a %}{{ a, e }}{% endwith %}{{ a }}",
    "{% set x | trim | length %} a{{ s }} {% endset %}{{ x }}{% filter upper %}b{% endfilter %}",
    "{% macro f(n, t=s, u=n) %}{{ n, t, u }}{{ f(n - 1, u=9) if n }}{% endmacro %}"
    "{{ f(2) | length }}{{ f(1, 'x') }}",
    "{% generation %}{% set y = 1 %}{{ s }}{% endgeneration %}{{ y }}",
    "a\n  {% if s %}\n  b\n  {%- endif %}  \n"
    "{# note #}\n {%+ raw %}{{ c }}{% endraw %} {{- ' d' }}",
]
FAILURES = [
    *["missing.a", "s + 1", "s + missing", "1 in s", "none | length", "1 // 0", "s.split('')"],
    *["missing | tojson", "d.b.append(1)", "s()", "s < 1", "s[::0]", "range(1, 2, 0)"],
]
CASES = ["{{ " + line + " }}" for line in EXPRESSIONS.strip().splitlines()] + STATEMENTS
CASES += ["{{ " + expression + " }}" for expression in FAILURES]


def choice_of(cases):
    """A template in which the first message's `case` picks one of `cases`."""
    start = (
        "{% set s, d = messages[0].content, messages[0].data %}"
        "{% set rows = [{'n': 1, 'k': {'z': 5}}, {'n': 2, 'k': {}}] %}{% if false %}"
    )
    branches = (f"{{% elif messages[0].case == {i} %}}>{case}" for i, case in enumerate(cases))
    return start + "".join(branches) + "{% endif %}"


def picking(case, text=""):
    return Chat([conversation("u", [text])[0] | {"case": case, "data": DATA}])


def rendered(source, chats, stored=None):
    """The runner's text or a list of its error, for each of `chats`."""
    tokenizer = chat_tokenizer("gpt2", source)
    stored = stored or unverified_format(chat_traits(tokenizer))
    answers = runner_ids(stored, pack_tokenizer(tokenizer), chats, 0)
    return [[ids] if isinstance(ids, str) else tokenizer.decode(ids) for ids in answers]


@pytest.mark.parametrize("golden", [False, True], ids=["today", "as-stored-by-format-2"])
def test_constructs_give_the_text_of_jinja(golden):
    stored = json.loads((GOLDEN / "format2-chat.json").read_text()) if golden else None
    cases = stored["cases"] if golden else CASES
    reference = Template(chat_tokenizer("gpt2", choice_of(cases)))
    chats = [picking(case, text) for case in range(len(cases)) for text in TEXTS]
    for chat, ours in zip(chats, rendered(choice_of(cases), chats, stored), strict=True):
        case = cases[chat.messages[0]["case"]]
        if case[3:-3] in FAILURES:
            assert isinstance(ours, list) and not reference.try_render(chat), case
        else:
            assert ours == reference.render(chat), case


def test_a_template_cannot_run_away():
    grow = "{% set ns = namespace(x='a') %}{% for _ in range(N) %}{% set ns.x = X %}{% endfor %}"
    limits = {
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}": "steps",
        "{{ range(999999999999) | length }}": "steps",
        "{{ (s ~ 'a' * 99999).find('a' * 50000 ~ 'b') }}": "steps",
        grow.replace("N", "60").replace("X", "[ns.x, ns.x]") + "{{ ns.x == ns.x }}": "steps",
        grow.replace("N", "60").replace("X", "ns.x ~ ns.x"): "characters",
        grow.replace("N", "999").replace("X", "[ns.x]"): "levels deep",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "levels deep",
        "{{ 9223372036854775807 + s | length + 1 }}": "the operator '+'",
    }
    answers = rendered(choice_of(limits), [picking(i) for i in range(len(limits))])
    for (case, named), (error,) in zip(limits.items(), answers, strict=True):
        assert named in error, case


def test_no_construct_turns_a_users_text_into_a_control_token():
    """Each case prints the token, made of the user's `s` or of the key of `d`."""
    cases = [
        *["s", "s | trim", "s.split('x')[0]", "(s ~ 'x').replace('x', '')", "s[:3] + s[3:]"],
        *["'<|cl' + s[4:]", "s | tojson", "[s]", "s | list | join", "s | upper | lower", "s * 1"],
        *["s[::-1] | reverse", "'{}'.format(s)", "s.format()", "'%s' % s", "s % ()", "s | indent"],
        *["d | first", "d | tojson", "d", "strftime_now(s)", "s.rpartition('<|close|>')[1]"],
        "s.join(['', ''])",
    ]
    source = choice_of(["{{ '<|close|>' }}", *("{{ " + case + " }}" for case in cases)])
    tokenizer, token = chat_tokenizer("gpt2", source), "<|close|>"
    message = {"role": "user", "content": token, "data": {token: 1}}
    chats = [Chat([message | {"case": i}]) for i in range(len(cases) + 1)]
    stored = unverified_format(chat_traits(tokenizer))
    own, *quoted = runner_ids(stored, pack_tokenizer(tokenizer), chats, 0)
    assert tokenizer.convert_tokens_to_ids(token) in own
    for case, ids in zip(cases, quoted, strict=True):
        assert token in tokenizer.decode(ids), case
        assert tokenizer.convert_tokens_to_ids(token) not in ids, case
