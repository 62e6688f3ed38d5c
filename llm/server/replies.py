"""The runner's lines as an HTTP reply: one JSON body, or server-sent events."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from starlette.responses import Response, StreamingResponse

from llm.server.errors import ApiError

NextLine = Callable[[], Awaitable[dict[str, Any]]]


def reply(first: dict[str, Any], next_line: NextLine) -> Response:
    """The whole reply alone has the key `runner`. If chunks were asked for, it follows them."""
    if "runner" in first:
        return Response(json.dumps(first | _details(first)), media_type="application/json")
    headers = {"Cache-Control": "no-cache"}
    return StreamingResponse(_events(first, next_line), 200, headers, "text/event-stream")


def _details(whole: dict[str, Any]) -> dict[str, Any]:
    """Without the prompt's ids, which would spell out the server's own system prompt."""
    return {"runner": {key: value for key, value in whole["runner"].items() if key != "prompt_ids"}}


async def _events(first: dict[str, Any], next_line: NextLine) -> AsyncIterator[str]:
    """The Responses API names and numbers its events, and has no [DONE]."""
    typed, sent = "sequence_number" in first, 0
    try:
        async for chunk in _chunks(first, next_line):
            yield _event(chunk)
            sent += 1
        if not typed:
            yield "data: [DONE]\n\n"
    except Exception as error:
        body = ApiError.of(error).body()
        if typed:  # its clients look for the error's fields in either place
            body |= body["error"] | {"type": "error", "sequence_number": sent}
        yield _event(body)


def _event(data: dict[str, Any]) -> str:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


async def _chunks(chunk: dict[str, Any], next_line: NextLine) -> AsyncIterator[dict[str, Any]]:
    """One that may be the last waits for the next line, to take `runner` from the whole reply."""
    while "runner" not in chunk:
        if _may_be_last(chunk):
            following = await next_line()
            if "runner" in following:
                chunk.get("response", chunk).update(_details(following))
            yield chunk
            chunk = following
        else:
            yield chunk
            chunk = await next_line()


def _may_be_last(chunk: dict[str, Any]) -> bool:
    if "choices" in chunk:
        return all(choice.get("finish_reason") for choice in chunk["choices"])
    return chunk["type"] in ("response.completed", "response.incomplete")
