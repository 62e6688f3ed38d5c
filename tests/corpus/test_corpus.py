"""Calibration files as people save them, and the sequences chosen from them."""

import json
import random
import tracemalloc

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from llm.corpus.files import default_files, held_out_files, read_documents
from llm.corpus.reading import read_text
from llm.corpus.selection import sequences, warn_if_short
from llm.errors import UserError

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
END, PREFIX = 256, 257
TEXT = "Grüße, 世界 🌍\n\n    indented\nlast"
CHAT = ({"role": "user", "content": "Add\n\n1 2"}, {"role": "assistant", "content": "3"})


def byte_tokenizer(template=CHATML):
    """A token is a byte, so that lengths can be counted by eye."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)


def chosen(documents, length=10_000, budget=100_000, template=CHATML):
    tokenizer = byte_tokenizer(template)
    found = sequences(documents, tokenizer, PREFIX, length, budget)
    return [tokenizer.decode(ids) for ids in found]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_the_way_of_saving_changes_nothing(save, encoding, bom, newline):
    record = {"id": 1, "text": TEXT.replace("\n", newline)}
    for name, content in {
        "a.md": f"\n\n{TEXT}\n\n",
        "a.jsonl": "\n" + lines([record]) + "  \n",
        "a.jsonl.txt": lines([record]),
        "a.JSON": json.dumps([record], indent=2),
        "wrapped.json": json.dumps({"version": 2, "data": [record]}),
        "strings.json": json.dumps([TEXT]),
    }.items():
        path = save(name, (bom + content.replace("\n", newline)).encode(encoding))
        assert read_documents([path]) == [TEXT], name


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_long_text_streams_across_characters_and_line_ends(save, encoding):
    text = "é🌍\n" * 70_001
    path = save("a.txt", text.replace("\n", "\r\n").encode(encoding))
    pieces = list(read_text(path))
    assert len(pieces) > 1 and "".join(pieces) == text


def test_a_long_text_is_cut_alike_in_any_file(save):
    text = "".join(f"Paragraph {i} of the book.\n\n" for i in range(6000)).strip()
    passages = read_documents([save("a.txt", text.encode("utf-16"))])
    assert len(passages) > 1 and "\n\n".join(passages) == text
    assert read_documents([save("a.json", lines([{"text": text}]))]) == passages


PARTS = [{"type": "text", "text": "Add\n\n1 2"}, {"type": "image_url", "image_url": {"url": "x"}}]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        CHAT,
        {"messages": [{"role": "User", "content": PARTS}, CHAT[1]]},
        {
            "conversations": [
                {"from": "human", "value": "Add\n\n1 2"},
                {"from": "gpt", "value": "3"},
            ]
        },
        {"instruction": "Add", "input": "1 2", "output": 3, "text": "### Instruction: ..."},
        {"instruction": "Add\n\n1 2", "input": "", "output": "3", "system": None},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
    ],
)
def test_every_layout_gives_the_same_chat(save, record):
    for content in (lines([record] * 2), json.dumps([record], indent=1)):
        assert read_documents([save("a.json", content)]) == [CHAT]


def test_system_field_reasoning_and_tool_calls_are_kept(save):
    call = {"type": "function", "function": {"name": "add"}}
    turn = {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [call]}
    path = save("a.json", lines([{"system": "Be brief", "messages": [turn]}]))
    reply = '<think>\nHm\n</think>\n\n<tool_call>\n{"name": "add"}\n</tool_call>'
    assert read_documents([path]) == [
        ({"role": "system", "content": "Be brief"}, {"role": "assistant", "content": reply})
    ]


def test_decomposed_accents_are_composed(save):
    assert read_documents([save("a.jsonl", r'{"text": "e\u0301"}')]) == ["é"]


def test_escapes_survive_the_seams_of_a_long_file(save):
    texts = [f"{i} 😀\\ud83d{'😀' * (i % 7)}, ]" for i in range(9000)]
    assert set(read_documents([save("a.json", json.dumps(texts))])) == set(texts)


@pytest.mark.parametrize("broken", [r'{"text": "half an emoji: \ud83d"}]', '{"text": "a"},]'])
def test_broken_json_is_refused_with_its_line(save, broken):
    with pytest.raises(UserError, match=r"a\.json, line 2: the record is not valid JSON"):
        read_documents([save("a.json", f'[{{"text": "fine"}},\n{broken}')])


GOOD = '{"text": "fine"}\n'


@pytest.mark.parametrize(
    "content, message",
    [
        (GOOD + '\n{"text": "cut\n' + GOOD, "line 3: the record is not valid JSON"),
        (GOOD + '{"text": "open"\n' + GOOD, "line 2: the record is not valid JSON"),
        (GOOD * 9000 + "{'text': 1}", "line 9001: the record is not valid JSON"),
        ('[\n{\n"text": oops\n}]', "line 2: .*on line 3"),
        ("[\n" + GOOD + ":" + GOOD + "]", "line 3: the record is not valid JSON"),
        ("[\n" + GOOD + ",", "line 3: .*Unterminated list .* on line 3"),
        (GOOD + '{"title": "x", "tags": ["y"]}', 'line 2: no text found .*"title"'),
        (GOOD + "17", "line 2: 17 is neither"),
        (GOOD + '{"messages": "hi"}', "line 2: .* not a list"),
        (GOOD + '{"messages": ["hi"]}', 'line 2: .* no "role"'),
        (GOOD + '{"messages": [{"role": "user", "body": "x"}]}', 'line 2: .* no "content"'),
        (GOOD + '{"messages": [{"role": "narrator", "content": "x"}]}', "line 2: .*narrator"),
        ('{"text": "x", "tags": ' + "[" * 64 + "]" * 64 + "}", "line 1: .* more than 64 levels"),
        ("[" * 100_000, "line 1: .*Unterminated list"),
        ("[" * 100_000 + "]" * 100_000, "line 1: .* nested too deeply"),
        ((GOOD * 9000 + '{"text": "café"}').encode("cp1252"), "line 9001: this is not UTF-8"),
        ((GOOD * 2).encode("utf-16") + b"x", "line 3: this is not UTF-8"),
        (b"PK\x03\x04\x14\x00\x00\x00", "line 1: this is not UTF-8"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_broken_file_is_named_with_its_line(save, content, message):
    with pytest.raises(UserError, match=f"broken.json.*{message}"):
        read_documents([save("broken.json", content)])


def test_json_is_read_as_python_writes_it_and_under_any_name(save):
    records = [{"score": float("nan"), "text": "x" * 100_000}, {"text": "y"}]
    for name, content in {
        "lines.json": lines(records),
        "several.jsonl": "".join(json.dumps(record, indent=1) for record in records),
        "array.txt": json.dumps(records, indent=1),
        "no-commas.json": f"[{lines(records)}]",
        "wrapped": json.dumps({"data": records}),
    }.items():
        assert set(read_documents([save(name, content)])) == {"x" * 16_000, "x" * 4_000, "y"}, name
    for text in ('{"name": "a config"}', '["text"]', '"text": 1', "[1] A footnote"):
        assert read_documents([save("a.txt", text)]) == [text]


def test_missing_and_empty_files(save, tmp_path, capsys):
    with pytest.raises(UserError, match=r"cannot read .*absent\.txt"):
        read_documents([tmp_path / "absent.txt"])
    with pytest.raises(UserError, match="is a folder"):
        read_documents([tmp_path])
    empty = save("empty.jsonl", '{"text": " "}\n{"text": null}\n{"messages": []}\n')
    assert read_documents([empty, save("a.txt", "Hi")]) == ["Hi"]
    assert "empty.jsonl holds no text" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"no text in .*empty\.jsonl"):
        read_documents([empty])


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_a_huge_file_is_sampled_along_its_length_in_little_memory(save, name):
    texts = [f"{i} " + "word " * 200 for i in range(8000)]
    records = [{"text": text} for text in texts]
    content = {"a.txt": "\n".join(texts), "a.jsonl": lines(records)}
    content |= {"a.json": json.dumps(records), "a.csv": "\n".join(["text", *texts])}
    huge, small = save(name, content[name]), save("small.txt", "A small file")
    tracemalloc.start()
    *sample, last = read_documents([huge, small], max_chars=60_000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < huge.stat().st_size / 8
    assert 59_000 < sum(map(len, sample)) < 65_000
    assert {int(text.split()[0]) // 2000 for text in sample} == {0, 1, 2, 3}
    assert last == "A small file"
    assert read_documents([small, huge], max_chars=60_000) == [last, *sample]


def test_a_chat_takes_the_template_less_the_prefix():
    assert chosen([CHAT]) == ["user\nAdd\n\n1 2<|im_end|>\n<|im_start|>assistant\n3<|im_end|>\n"]


@pytest.mark.parametrize("template", [None, "{{ raise_exception('roles must alternate') }}"])
def test_a_chat_is_plain_text_without_a_willing_template(template):
    assert chosen([CHAT], template=template) == ["User: Add\n\n1 2\n\nAssistant: 3"]


def test_a_template_does_not_print_today():
    template = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}"
    assert chosen([CHAT], template=template) == ["26 Jul 2024"]


def test_end_of_text_separates_documents():
    assert sorted(chosen(["one\n<|endoftext|>\ntwo<|endoftext|>"])) == ["one", "two"]


def test_a_long_document_is_split_and_nothing_is_lost():
    first, *rest = chosen(["abcdefghij", "xy"], length=4)
    assert (first, sorted(rest)) == ("abcd", ["efgh", "ij", "xy"])


def test_short_texts_are_joined_to_fill_the_first_sequence():
    first, *rest = chosen(["aaaa", "bbbb", "cccc", CHAT[1:]], length=14)
    assert len(first) == 14 and first.count("\n\n") == 2
    assert first[-2:] in rest


def test_short_chats_become_one_conversation_to_fill_it():
    system = {"role": "system", "content": "Be brief"}
    chats = [(system, {"role": "user", "content": f"Question {i}"}) for i in range(9)]
    first = chosen(chats, length=100)[0]
    assert first.count("Be brief") == 1 and first.count("<|im_start|>user\nQuestion") >= 4


def test_limits_hold_for_any_documents_in_any_order():
    rng, tokenizer = random.Random(0), byte_tokenizer()
    for _ in range(150):
        texts = {"".join(rng.choices("ab=1 字", k=rng.randint(1, 150))) for _ in range(6)}
        documents = [
            text if rng.random() < 0.6 else ({"role": "user", "content": text},) * 2
            for text in sorted(texts)
        ]
        length, budget = rng.randint(1, 400), rng.randint(1, 1200)
        found = sequences(documents, tokenizer, PREFIX, length, budget)
        assert all(0 < len(ids) <= length and ids[0] != PREFIX and END not in ids for ids in found)
        text_tokens = sum(len(text.encode()) for text in texts)
        assert min(budget, text_tokens) <= sum(map(len, found)) <= budget
        if length <= min(budget, text_tokens):
            assert len(found[0]) == length
        assert sequences(documents[::-1], tokenizer, PREFIX, length, budget) == found


@pytest.mark.parametrize("length, longest", [(255, 255), (1023, 1023), (2047, 2047), (4095, 1800)])
def test_a_small_budget_sees_every_kind_of_the_default_corpus(length, longest):
    files = default_files()
    found = chosen(read_documents(files), length, budget=3600)
    assert any("<|im_end|>" in text or text.startswith(("user\n", "system\n")) for text in found)
    for kind in ("prose", "code", "maths", "language-chinese", "language-russian"):
        source = "".join(path.read_text("utf-8") for path in files if path.name.startswith(kind))
        assert any(text[3:23] in source for text in found if len(text) > 23), kind
    assert len(byte_tokenizer().encode(found[0])) == pytest.approx(longest, abs=2)  # a cut letter


def test_too_little_text(capsys):
    warn_if_short([[0] * 1000] * 2)
    assert capsys.readouterr().err == ""
    warn_if_short([[0] * 1999])
    assert "only 1,999 tokens" in capsys.readouterr().err
    with pytest.raises(UserError, match="no text"):
        chosen(["<|endoftext|>"])


def test_held_out_text_is_held_out():
    default = "".join(path.read_text("utf-8") for path in default_files())
    stems = [path.stem for path in held_out_files()]
    assert stems == ["chat", "chinese", "code", "languages", "maths", "prose"]
    for path in held_out_files():
        assert len(read_documents([path])) == 1
        long_lines = [line for line in path.read_text("utf-8").splitlines() if len(line) > 40]
        assert not [line for line in long_lines if line in default]
