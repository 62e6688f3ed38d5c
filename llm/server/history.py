"""Keeps a model's own tool calls in its history, where the template leaves `tool_calls` out.

Such a model expects them in `content`, where OpenAI's clients do not put them. Without them it
meets a result that it never asked for, and calls the tool again.
"""

import json
from typing import Any


def spell_calls(body: bytes, tools: dict[str, Any]) -> bytes:
    """`tools` is the manifest's format of a call. A malformed request is left for the runner."""
    request, changed = json.loads(body), False
    try:
        for message in request["messages"]:
            parts = message.get("content") or []
            parts = [_part(parts)] if isinstance(parts, str) else parts
            if message.get("tool_calls") and not any(tools["open"] in p["text"] for p in parts):
                calls = [_part(_spelt(call["function"], tools)) for call in message["tool_calls"]]
                message["content"], changed = parts + calls, True
    except (AttributeError, KeyError, TypeError):
        return body
    if not changed:
        return body
    return json.dumps(request, ensure_ascii=False).encode(errors="backslashreplace")


def _part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _spelt(function: dict[str, Any], tools: dict[str, Any]) -> str:
    name, arguments = json.dumps(function["name"], ensure_ascii=False), function["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    call = f'{{"name": {name}, "{tools["arguments_key"]}": {arguments}}}'
    return "\n".join([tools["open"], call, tools["close"]])
