"""All of a record's text is used, or a warning names what was left out."""

import csv
import datetime
import json
import subprocess
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from tiny import CHATML, START_OF_TURN, tiny_text, tiny_tokenizer

from llm.checkpoint import open_checkpoint
from llm.corpus import json_records, reading, rendering
from llm.corpus.calibration import CalibrationText
from llm.corpus.files import default_files, held_out_files, read_documents
from llm.errors import UserError

ASKED, SAID = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}
WORSE = {"role": "assistant", "content": "Pass."}
TOOLS = [{"type": "function", "function": {"name": "add", "description": 'Adds "a" to b'}}]


@pytest.fixture
def read(tmp_path, capsys):
    """The documents of a file, and the warnings."""

    def read(content, name="a.jsonl"):
        if not isinstance(content, str):
            content = f"{json.dumps(content)}\n" * 2
        (tmp_path / name).write_bytes(content.encode())
        return read_documents([tmp_path / name]), capsys.readouterr().err.splitlines()

    return read


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Why?", "chosen": "Because.", "rejected": "Pass."},
        {"prompt": [ASKED], "chosen": [SAID], "rejected": [WORSE]},
        {"prompt": "Why?", "chosen": [ASKED, SAID], "rejected": [ASKED, WORSE]},
        {"chosen": [ASKED, SAID], "rejected": [ASKED, WORSE]},
        {"messages": [ASKED, SAID], "chosen": [ASKED, SAID], "rejected": [ASKED, WORSE]},
        {
            "conversations": [ASKED],
            "chosen": {"from": "gpt", "value": "Because."},
            "rejected": WORSE,
        },
    ],
)
def test_a_preference_pair_is_the_chat_with_its_chosen_reply(read, record):
    documents, (warning,) = read(record)
    assert documents == [(ASKED, SAID)] and "a.jsonl: the text in rejected" in warning


@pytest.mark.parametrize(
    ("record", "asked"),
    [
        ({"id": "q1", "input": "Why?", "target": "Because."}, "Why?"),
        ({"query": "Why?", "output": "", "response": "Because."}, "Why?"),
        ({"question": "Why?", "context": "So.", "answers": {"text": ["Because."]}}, "Why?\n\nSo."),
        ({"question": "Why?", "text": "So.", "answer": "Because."}, "Why?\n\nSo."),
        ({"messages": [ASKED], "completion": "Because."}, "Why?"),
    ],
)
def test_questions_keep_their_passages_and_answers(read, record, asked):
    assert read(record) == ([({"role": "user", "content": asked}, SAID)], [])


@pytest.mark.parametrize(
    ("record", "names"),
    [
        ({"text": "Kept", "Title": "Lost", "meta": {"by": ["Ann"]}, "n": 1}, "Title, meta.by"),
        ({"question": "Why?", "output": "One", "response": "Two"}, "response"),
        ({"about": "Lost", "data": [{"context": "Kept", "qas": [{"q": "Why?"}]}]}, "about, qas.q"),
        ({"messages": [SAID | {"refusal": "No"}]}, "messages.refusal"),
        (
            [ASKED | {"content": [{"text": "Hi"}, {"type": "x", "url": "u"}]}],
            "messages.content.url",
        ),
    ],
)
def test_one_warning_names_the_fields_that_are_left_out(read, record, names):
    _, (warning,) = read(record)
    assert f"the text in {names} is left out" in warning


def test_parts_and_earlier_turns_are_kept(read):
    call = {"type": "tool_use", "id": "t1", "name": "add", "input": {"a": "é\n"}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [{"text": "3"}]}
    parts = [[{"type": "thinking", "thinking": "Hm"}, call], [result]]
    turns = [turn | {"content": own} for turn, own in zip((SAID, ASKED), parts, strict=True)]
    (chat,), warnings = read({"history": [["Why?", "Because."]], "messages": turns})
    called = '<tool_call>\n{"name": "add", "arguments": {"a": "é\\n"}}\n</tool_call>'
    contents = ["Why?", "Because.", f"<think>\nHm\n</think>\n\n{called}", "3"]
    assert [turn["content"] for turn in chat] == contents and not warnings


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)])
def test_tools_go_to_the_template_or_else_to_the_system_prompt(read, tools):
    (chat,), warnings = read({"tools": tools, "messages": [ASKED, SAID]})
    tokenizer = tiny_tokenizer()
    system = {"role": "system", "content": json.dumps(TOOLS)}
    expected = tokenizer.apply_chat_template([system, ASKED, SAID])["input_ids"]
    assert rendering.encode(chat, tokenizer, -1) == expected and not warnings
    tokenizer.chat_template = "{% for t in tools %}{{ t.function | tojson }}{% endfor %}" + CHATML
    expected = tokenizer.apply_chat_template([ASKED, SAID], tools=TOOLS)["input_ids"]
    assert rendering.encode(chat, tokenizer, -1) == expected


@pytest.mark.parametrize("rest", [" is a record.\n\nMore.", "\n\n[A link](x) follows."])
def test_prose_that_starts_with_a_record_is_prose(read, rest):
    text = '{"text": "one"}' + rest
    assert read(text, "a.md") == ([text], [])


@pytest.mark.parametrize("separator", ",;\t|")
def test_a_table_has_a_record_in_each_row(tmp_path, capsys, separator):
    texts = ['"One", two;\n\n\tthree |', "long " * 3000 + "end"]
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [[], ["id", " Text", "note"], [1, texts[0], "n/a"], ["", "", ""], [2, texts[1]]]
        csv.writer(file, delimiter=separator).writerows(rows * 2)
    assert read_documents([tmp_path / "a.csv"]) == texts
    assert "the text in note is left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\n1,fine\n2,one, two\n", "line 3: the row has 3 cells, and the header 2"),
        ('text\nfine\n"open\nmore\n', "line 3: unexpected end"),
        ("text,text\na,b\n", "two columns named text"),
    ],
)
def test_an_ambiguous_table_is_refused(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content, "a.csv")


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    ("above", "title"),
    [
        ("sep=,\n", None),
        ('"SEP=,"\r\n\r\n', None),
        ("sep=,,,\n", None),
        ("Support chats\n", "Support chats"),
        ("Support chats,,\n,,\n", "Support chats"),
        ("sep=,\nChats, March 2024\nExported,2024-03-01\n", "March 2024"),
        ("Author,Jane\n\n", "Jane"),
        ("# written by a script\n", "a script"),
        ('"Two\nlines",,\n', "lines"),
        ("Text,,\n", "Text"),
    ],
)
def test_a_header_may_follow_titles_and_excels_separator(read, separator, above, title):
    content = f'{above}id,text,user_id\n1,"One, two",3\n2,Three,4\n'.replace(",", separator)
    documents, warnings = read(content, "a.csv")
    assert documents == [f"One{separator} two", "Three"]
    assert [title in warning for warning in warnings] == ([True] if title else [])


def test_a_table_under_a_title_keeps_its_lines_its_chats_and_its_separator(read):
    table = "sep=;\nPrompt\nquestion;answer;a, b, c, d\nWhy?;Because.\n"
    assert read(table * 2, "a.csv")[0] == [(ASKED, SAID)]
    assert read("sep=\\t\nNotes\ntext\nOne, two\nanswer\n", "a.csv")[0] == ["One, two", "answer"]
    with pytest.raises(UserError, match="line 5: the row has 3 cells"):
        read("sep=,\nTitle\nid,text\n1,fine\n2,one, two\n", "a.csv")


def test_one_column_may_hold_commas(read):
    assert read("text\nOne, two\nThree\t4", "a.tsv") == (["One, two", "Three\t4"], [])


@pytest.mark.parametrize(
    "table", ["city,size\nOslo,7", "name,type\nid,int\ntitle,text", "1,wish,Hi!\n2,question,Why"]
)
def test_a_table_with_no_known_column_is_plain_text(read, table):
    documents, (warning,) = read(table, "a.csv")
    assert documents == [table] and "plain text" in warning


def test_parquet(tmp_path, read):
    row = {"messages": [ASKED, SAID], "text": None, "day": datetime.date(2024, 1, 1)}
    table = pyarrow.Table.from_pylist([row, {"text": "Plain"}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read_documents([tmp_path / "a.parquet"]) == [(ASKED, SAID), "Plain"]
    with pytest.raises(UserError, match=r"b\.parquet as Parquet"):
        read("PAR1 cut short", "b.parquet")


def test_the_kits_own_text_loses_nothing(capsys):
    assert read_documents(default_files() + held_out_files()) and not capsys.readouterr().err


def test_narrow_text_gets_a_warning_until_it_is_mixed(tiny_model, tmp_path, capsys):
    def chosen(text, mix):
        (tmp_path / "a.txt").write_text(text)
        files, checkpoint = [tmp_path / "a.txt"], open_checkpoint(str(tiny_model()))
        found = CalibrationText(files, checkpoint, START_OF_TURN, 2048, mix).sequences
        own = sum(len(ids) for ids in found if tiny_tokenizer().decode(ids) in text)
        return own, sum(map(len, found)), "--mix-calibration" in capsys.readouterr().err

    narrow = "".join(f"Set the alarm for {i} o'clock, please.\n" for i in range(300))
    assert chosen(narrow, mix=False) == (2048, 2048, True)
    assert chosen(narrow, mix=True) == (1024, 2048, False)
    assert chosen(" ".join(tiny_text(200)), mix=False) == (2048, 2048, False)


def test_endless_input_is_refused(read, monkeypatch):
    for module in (reading, json_records):
        monkeypatch.setattr(module, "MAX_UNBROKEN", 200_000)
    with pytest.raises(UserError, match="not UTF-8"):
        read_documents([Path("/dev/zero")])
    with pytest.raises(UserError, match="the record has over 200,000"):
        read({"text": "x" * 400_000})
    endless = subprocess.Popen(["yes"], stdout=subprocess.PIPE)
    with endless, pytest.raises(UserError, match=r"pipe .* over 200,000"):
        read_documents([Path(f"/dev/fd/{endless.stdout.fileno()}")])
