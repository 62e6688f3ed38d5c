"""Reads the tool calls in a float model's reply, with none of the runner's code."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

Call = dict[str, Any]  # `name`, and `arguments` as an object
_NO_CALL = (ValueError, KeyError, TypeError, AttributeError, SyntaxError, RecursionError)


def read_calls(text: str, form: Mapping[str, Any], tools: Sequence[Any] = ()) -> list[Call]:
    """The well-formed calls. `form` is the manifest's format of a call, and `tools` the request's.

    The last mark may be missing. A whole reply that calls offered tools needs no marks.
    """
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    with suppress(*_NO_CALL):
        calls = _unmarked(text)
        if calls and all(call["name"] in schemas for call in calls):
            return calls
    return list(_marked(text, form, schemas))


def _marked(text: str, form: Mapping[str, Any], schemas: Mapping[str, Any]) -> Iterator[Call]:
    open, close = form["open"], form["close"]
    while open in text:
        text = text[text.index(open) + len(open) :].lstrip()
        with suppress(*_NO_CALL):
            calls, text = _body(text, form, schemas)
            text, follows = text.lstrip(), close or open
            if not text or (follows and text.startswith(follows)):
                yield from calls
        if not open:
            return


def _body(text: str, form: Mapping[str, Any], schemas: Mapping[str, Any]) -> tuple[list[Call], str]:
    """The calls at the start of the text, and the text after them."""
    syntax, key = form.get("syntax"), form["arguments_key"]
    if syntax == "tags":
        body, rest = text.split("</function>", 1)
        (name,) = re.findall(r"\A<function=([^>]+)>", body)
        known = (schemas.get(name) or {}).get("properties", {})
        pairs = re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", body, re.DOTALL)
        return [_call(name, {k: _tagged_value(v, known.get(k)) for k, v in pairs})], rest
    if syntax == "named":
        name, text = text.split(key, 1)
    found, end = json.JSONDecoder().raw_decode(text)
    if syntax == "named":
        return [_call(name.partition("[CALL_ID]")[0], found)], text[end:]
    items = found if syntax == "list" else [found]
    return [_call(item["name"], item[key]) for item in items], text[end:]


def _tagged_value(text: str, schema: Any) -> Any:
    if not (isinstance(schema, dict) and schema.get("type") == "string"):
        for read in (json.loads, ast.literal_eval):
            with suppress(*_NO_CALL):
                return read(text)
    return text


def _unmarked(text: str) -> list[Call]:
    text = re.sub(r"\A```[a-z_]*|```\Z", "", text.strip()).strip()
    if not re.match(r"\[\s*\w", text):
        found = json.loads(text)
        items = found if isinstance(found, list) else [found]
        return [
            _call(item["name"], item.get("arguments", item.get("parameters"))) for item in items
        ]
    listed: Any = ast.parse(text, mode="eval").body
    return [
        _call(ast.unparse(call.func), {k.arg: ast.literal_eval(k.value) for k in call.keywords})
        for call in listed.elts
    ]


def _call(name: Any, arguments: Any) -> Call:
    if isinstance(arguments, str):
        arguments = json.loads(arguments or "{}")
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError
    json.dumps(arguments, allow_nan=False)  # Python reads NaN and infinity, which JSON lacks
    return {"name": name, "arguments": arguments}


def call_opening(form: Mapping[str, Any], name: str | None) -> str:
    """The text with which a call begins, up to its name if one is given."""
    open, syntax = form["open"], form.get("syntax")
    if syntax == "tags":
        return f"{open}\n<function=" + (f"{name}>\n" if name else "")
    if syntax == "named":
        return open + (name + form["arguments_key"] if name else "")
    mark = open + "[" if syntax == "list" else open and open + "\n"
    return mark + '{"name":' + (f" {json.dumps(name, ensure_ascii=False)}," if name else "")
