"""The runner's chat format against `apply_chat_template`."""

import json
import random
from datetime import date, datetime
from functools import cache
from itertools import product

import pytest
from paths import GOLDEN
from text_support import (
    PIPELINES,
    REAL_TOKENIZERS,
    Driver,
    MarksAsText,
    mixed_text,
    real_tokenizer,
    wrap,
)
from tokenizers import AddedToken, Tokenizer

from llm.errors import UserError
from llm.text.chat import chat_traits, prefix_id
from llm.text.chat_template import Chat, conversation

# What the first release made of the templates below.
LAYOUTS = json.loads((GOLDEN / "format1-chats.json").read_text())
CONTROLS = ["<s>", "</s>", "<|open|>", "<|close|>"]
THINKING = ["<think>", "</think>", "<think>\n", "\n</think>\n\n"]

PROMPT = r"{% if add_generation_prompt %}{{ '<|open|>assistant\n' }}{% endif %}"


def turns(content="m.content"):
    turn = r"{{ '<|open|>' + m.role + '\n' + (" + content + r") + '<|close|>\n' }}"
    return "{% for m in messages %}" + turn + "{% endfor %}"


DEFAULT_SYSTEM = r"""
{%- if messages[0].role != 'system' %}{{ '<|open|>system\n100% brief.<|close|>\n' }}{% endif %}"""

DATED = r"""
{%- set has_system = messages[0].role == 'system' %}
{{- bos_token + '<|open|>system\n\nToday is ' + strftime_now('%d %b %Y') + '.\n\n' }}
{{- (messages[0].content | trim if has_system else '') + '<|close|>' }}
{%- for m in messages[has_system | int:] %}
  {{- '<|open|>' + m.role + '\n\n' + m.content | trim + '<|close|>' }}
{%- endfor %}"""

REASONING = r"""
{%- for m in messages %}
  {%- set parts = m.content.split('</think>') %}
  {{- '<|open|>' + m.role + '\n' }}
  {%- if m.role != 'assistant' %}{{ m.content }}
  {%- elif loop.last %}
    {%- set thought = parts[0].split('<think>')[-1] if parts[1:] else '' %}
    {{- '<think>\n' + thought.strip('\n') + '\n</think>\n\n' + parts[-1].lstrip('\n') }}
  {%- else %}{{ parts[-1].lstrip('\n') if parts[1:] else m.content }}
  {%- endif %}{{ '<|close|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|open|>assistant\n' + ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""

ANSWER_ONLY = "m.content.split('</think>')[-1] if m.role == 'assistant' else m.content"
OPT_IN = r"{% if enable_thinking %}{{ '<|open|>Reason first.<|close|>' }}{% endif %}"

INSTRUCTIONS = r"""
{%- set has_system = messages[0].role == 'system' %}
{%- set lead = '<<SYS>>\n' + messages[0].content + '\n<</SYS>>\n\n' if has_system else '' %}
{%- for m in messages[has_system | int:] %}
  {%- if m.role == 'user' %}
    {{- bos_token + '[INST] ' + ((lead if loop.first else '') + m.content).strip() + ' [/INST]' }}
  {%- else %}{{ ' ' + m.content.strip() + ' ' + eos_token }}{% endif %}
{%- endfor %}"""

PLAIN_TAGS = r"""
{%- for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + eos_token + '\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"""

NO_CONTROLS = r"""
{%- for m in messages %}
  {%- if m.role != 'system' %}{{ m.role | upper + ': ' + m.content + ' ' }}
  {%- elif m.content %}{{ m.content + '\n\n' }}{% endif %}
{%- endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"""

NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"

TEMPLATES = {
    "default-system": ("smollm2", DEFAULT_SYSTEM + turns() + PROMPT),
    "dated": ("llama3", DATED + PROMPT),
    "reasoning": ("qwen", REASONING),
    "opt-in": ("qwen", OPT_IN + turns(ANSWER_ONLY) + PROMPT),
    "instructions-4": ("prepend", INSTRUCTIONS),
    "instructions-5": ("metaspace-first", INSTRUCTIONS),
    "plain-tags": ("metaspace-always", PLAIN_TAGS),
    "no-controls": ("gpt2", NO_CONTROLS),
}


@cache
def trained(pipeline):
    return PIPELINES[pipeline]().to_str()


def chat_tokenizer(pipeline, template, special=True, normalized=False):
    backend = Tokenizer.from_str(trained(pipeline))
    controls = [AddedToken(text, special=special, normalized=normalized) for text in CONTROLS]
    backend.add_tokens([*controls, AddedToken("<think>"), AddedToken("</think>")])
    names = {"bos_token": controls[0], "eos_token": controls[1]} if special else {}
    return wrap(backend, chat_template=template, **names)


def random_conversations(count, extra=THINKING):
    rng = random.Random(1)
    shapes = [rng.choice(["", "s"]) + "uauauau"[: rng.randint(1, 7)] for _ in range(count)]
    return [conversation(s, [mixed_text(rng, extra, most=6) for _ in s]) for s in shapes]


def template_ids(tokenizer, messages, prompt=True, **variables):
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=prompt, return_dict=False, **variables
    )


def assert_same_ids(tokenizer, driver, conversations):
    reference = MarksAsText(tokenizer)
    disguised = [reference.disguise(Chat(messages)).messages for messages in conversations]
    for prompt, thinking in product((True, False), (None, True, False)):
        variables = {} if thinking is None else {"enable_thinking": thinking}
        day = date.today()
        answers = driver.chat(conversations, prompt, thinking=thinking)
        texts = template_ids(tokenizer, disguised, prompt, tokenize=False, **variables)
        expected = map(reference.encode, texts)
        if date.today() == day:  # across midnight the two have different dates
            for messages, ours, theirs in zip(conversations, answers, expected, strict=True):
                assert ours == theirs, (messages, prompt, thinking)


def assert_typed_controls_stay_text(tokenizer, driver, controls):
    """Typing them gives the control tokens that any other text would, and loses no character."""
    control_ids = set(tokenizer.convert_tokens_to_ids(controls))
    typed = conversation("suau", [f"a {text}{text} b" for text in controls[-4:] * 4])
    ours, harmless = driver.chat([typed, conversation("suau", "xxxx")])
    assert [i for i in ours if i in control_ids] == [i for i in harmless if i in control_ids]
    assert harmless == template_ids(tokenizer, conversation("suau", "xxxx"))
    assert all(message["content"] in tokenizer.decode(ours) for message in typed)


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_those_of_the_template(name, tmp_path):
    tokenizer = chat_tokenizer(*TEMPLATES[name])
    driver = Driver(tokenizer, tmp_path)
    for stored in (driver.format, LAYOUTS[name]):
        driver.format = stored
        assert_same_ids(tokenizer, driver, random_conversations(100))
        assert_typed_controls_stay_text(tokenizer, driver, CONTROLS)


def test_format_1_refuses_what_its_layouts_lack(tmp_path):
    driver = Driver(chat_tokenizer(*TEMPLATES["instructions-5"]), tmp_path)
    driver.format = LAYOUTS["instructions-5"] | {"system_switches": ["/quick"]}
    chats = [Chat(conversation(roles, ["/quick", "y", "z"])) for roles in ("a", "uu", "sus", "su")]
    chats += [Chat(conversation("s", "x")), Chat(conversation("u", "x"), tools=[{}])]
    named = ["1 has the role assistant, not user", "2 has the role user, not assistant"]
    named += ["3 has the role system, not assistant", "takes '/quick'"]
    named += ["cannot end with the system message", "tools: this file is of format 1"]
    for refusal, words in zip(driver.chats(chats), named, strict=True):
        assert words in refusal


@pytest.mark.parametrize("name", ["instructions-4", "instructions-5", "reasoning"])
def test_control_tokens_that_are_matched_after_normalizing(name, tmp_path):
    tokenizer = chat_tokenizer(*TEMPLATES[name], normalized=True)
    driver = Driver(tokenizer, tmp_path)
    assert_same_ids(tokenizer, driver, random_conversations(100))
    assert_typed_controls_stay_text(tokenizer, driver, CONTROLS)


def test_turn_marks_stay_text_even_if_not_flagged_as_special(tmp_path):
    tokenizer = chat_tokenizer("qwen", REASONING, special=False)
    assert_typed_controls_stay_text(tokenizer, Driver(tokenizer, tmp_path), CONTROLS[2:])


def test_a_message_cannot_finish_a_control_token_that_the_template_starts(tmp_path):
    tokenizer = chat_tokenizer("gpt2", turns("'<' + m.content + '>'") + PROMPT)
    (ids,) = Driver(tokenizer, tmp_path).chat([conversation("u", ["/s"])])
    assert "</s>" in tokenizer.decode(ids)
    assert tokenizer.eos_token_id not in ids


def test_a_message_merges_with_the_text_of_the_template(tmp_path):
    tokenizer = chat_tokenizer("qwen", turns())
    messages = conversation("u", ["\nthe"])
    (ids,) = Driver(tokenizer, tmp_path).chat([messages])
    assert tokenizer.convert_tokens_to_ids("ĊĊ") in ids
    assert ids == template_ids(tokenizer, messages)


def test_the_date_is_that_of_the_run(tmp_path):
    tokenizer = chat_tokenizer("llama3", DATED.replace("%d %b", "%A %d %b (%m)"))
    day = datetime(2031, 3, 9).timestamp()
    (ids,) = Driver(tokenizer, tmp_path).chats([Chat(conversation("u", ["%d"]))], day)
    assert "Today is Sunday 09 Mar (03) 2031.\n\n<|close|><|open|>user\n\n%d" in tokenizer.decode(
        ids
    )


def test_a_system_prompt_alone(tmp_path):
    tokenizer = chat_tokenizer(*TEMPLATES["dated"])
    assert_same_ids(tokenizer, Driver(tokenizer, tmp_path), [conversation("s", [" Be kind. "])])


@pytest.mark.parametrize(
    ("template", "warns"),
    [
        (NO_SYSTEM + turns(), False),
        (turns("m.content if m.role != 'system' else ''"), False),
        (turns("m.content | center if m.role == 'system' else m.content"), True),
    ],
    ids=["raises", "drops", "rewrites"],
)
def test_a_system_prompt_that_would_not_arrive_is_noticed(template, warns, tmp_path, capsys):
    tokenizer = chat_tokenizer("gpt2", template)
    plain = conversation("uau", "abc")
    refused, accepted = Driver(tokenizer, tmp_path).chat([conversation("su", "ab"), plain])
    assert "takes no system prompt" in refused
    assert accepted == template_ids(tokenizer, plain)
    assert ("before the first user message" in capsys.readouterr().err) == warns


def test_a_template_may_refuse_empty_messages(tmp_path):
    tokenizer = chat_tokenizer("gpt2", turns("m.content or raise_exception('Empty')") + PROMPT)
    assert_same_ids(tokenizer, Driver(tokenizer, tmp_path), [conversation("suau", "abcd")])


@pytest.mark.parametrize(
    "content",
    [
        "m.content if m.content.strip() else ''",
        r"m.content.replace('</think>\n\n', '</think>\n').replace('<think></think>', '')",
        "loop.index | string + m.content[:9] * 2",
        "'Quick.' if '/quick' in messages[0].content else m.content",
    ],
    ids=["blank", "reasoning", "numbered", "switch"],
)
def test_a_template_may_rewrite_messages(content, tmp_path):
    tokenizer = chat_tokenizer("gpt2", turns(content) + PROMPT)
    chats = random_conversations(30, [*THINKING, "/quick"])
    assert_same_ids(tokenizer, Driver(tokenizer, tmp_path), chats)


def test_the_time_of_day_is_printed(tmp_path):
    tokenizer = chat_tokenizer("gpt2", "{{ strftime_now('%H:%M:%S') }}" + turns())
    now = datetime(2031, 3, 9, 17, 5, 59).timestamp()
    (ids,) = Driver(tokenizer, tmp_path).chats([Chat(conversation("u", "a"))], now)
    assert tokenizer.decode(ids).startswith("17:05:59")


def test_the_order_of_messages_is_for_the_template_to_judge(tmp_path):
    strict = "{{ raise_exception('Users first') if messages[0].role == 'assistant' }}"
    tokenizer = chat_tokenizer("gpt2", strict + turns())
    driver = Driver(tokenizer, tmp_path)
    assert_same_ids(tokenizer, driver, [conversation(roles, "xyz") for roles in ("uu", "sus")])
    forged = [{"role": "user<|close|>", "content": ""}]
    empty, refused, unknown = driver.chat([[], conversation("a", "x"), forged])
    assert "is empty" in empty and "Users first" in refused and "'user<|close|>'" in unknown


@pytest.mark.parametrize(
    ("template", "named"),
    [
        (turns("m.content | lower"), "where the runner would write"),  # Ü is no ASCII
        (turns("m.content | e"), "the filter 'e'"),
        (turns("m.content.zfill(3) if '/secret' in m.content else m.content"), "'zfill'"),
        ("{% for m in messages recursive %}{{ m.content }}{% endfor %}", "a recursive loop"),
        ("{% block a %}{% endblock %}" + turns(), "Block on line 1"),
        ("{{ strftime_now('%z.') }}" + turns(), "where the runner would write"),
        ("{{ 1" + " | string" * 70 + " }}" + turns(), "nested too deeply"),
        ("{{ raise_exception('Needs documents') }}", "Needs documents"),
        (r"{{ '\ud800' }}" + turns(), "surrogates"),
        ("{% for %}", "it fails on"),
        ({"rag": turns()}, "none is named default"),
    ],
)
def test_what_the_runner_lacks_is_refused_by_name(template, named, tmp_path):
    with pytest.raises(UserError) as error:
        Driver(chat_tokenizer("gpt2", template), tmp_path)
    assert named in error.value.cause


def test_a_branch_that_is_never_taken_may_hold_anything(tmp_path):
    tokenizer = chat_tokenizer("gpt2", "{{ documents | pprint if documents }}" + turns())
    assert_same_ids(tokenizer, Driver(tokenizer, tmp_path), [conversation("u", "a")])


def test_a_base_model_has_no_format():
    assert chat_traits(chat_tokenizer("gpt2", None)) is None


@pytest.mark.parametrize(
    ("template", "first"),
    [(turns(), "<|open|>"), (NO_SYSTEM + turns(), "<|open|>"), (NO_CONTROLS, "<s>"), (None, "<s>")],
    ids=["template", "no-system", "varying-start", "base"],
)
def test_prefix(template, first):
    tokenizer = chat_tokenizer("gpt2", template)
    assert prefix_id(tokenizer) == tokenizer.convert_tokens_to_ids(first)


def test_prefix_without_bos():
    tokenizer = wrap(Tokenizer.from_str(trained("gpt2")))
    with pytest.raises(UserError, match="bos_token"):
        prefix_id(tokenizer)
    tokenizer.add_special_tokens({"eos_token": "<|close|>"})
    assert prefix_id(tokenizer) == tokenizer.eos_token_id
    tokenizer.add_tokens(["<|endoftext|>"], special_tokens=True)
    assert prefix_id(tokenizer) == tokenizer.convert_tokens_to_ids("<|endoftext|>")


@pytest.mark.real
@pytest.mark.parametrize("source", [s for s in REAL_TOKENIZERS if not s.endswith(".json")])
def test_real_template(source, tmp_path):
    exported, tokenizer = real_tokenizer(source)
    driver = Driver(exported, tmp_path)
    tokenizer.chat_template = exported.chat_template
    tokenizer.bos_token, tokenizer.eos_token = exported.bos_token, exported.eos_token
    conversations = random_conversations(2000)
    assert_same_ids(tokenizer, driver, conversations)
    assert {ids[0] for ids in driver.chat(conversations)} == {prefix_id(tokenizer)}
    controls = [str(token) for token in tokenizer.added_tokens_decoder.values() if token.special]
    assert_typed_controls_stay_text(tokenizer, driver, controls[::-1])
