"""The routes. The runner checks a request's keys, so they have no models here."""

import asyncio
import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from llm.server.access import check_key, guarded
from llm.server.errors import ApiError
from llm.server.models import Served, choose, unknown_model
from llm.server.options import Options
from llm.server.page import chat_page
from llm.server.queue import Job
from llm.server.replies import reply

BODY_BYTES = 4 << 20  # QNN_LLAMA_MAX_REQUEST_SIZE
_BODY_S = 60
_REQUEST_ROUTES = (
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/completions",
    "/v1/tokenize",
    "/tokenize",
    "/v1/embeddings",
    "/v1/rerank",
    "/v2/rerank",  # Cohere's
    "/rerank",
)


def make_app(served: Sequence[Served], options: Options) -> ASGIApp:
    created = int(time.time())

    def cards() -> list[dict[str, Any]]:
        return [card for own in served for card in own.cards(created)]

    async def models(request: Request) -> Response:
        check_key(request, options)
        return JSONResponse({"object": "list", "data": cards()})

    async def one_model(request: Request) -> Response:
        check_key(request, options)
        for card in cards():
            if card["id"] == request.path_params["name"]:
                return JSONResponse(card)
        raise unknown_model(served)

    async def health(_: Request) -> Response:
        waiting = sum(len(own.queue) for own in served)
        state = {"backend": served[0].file.backend.name, "requests": waiting}
        if not [own for own in served if not own.queue.check()]:  # which restarts each
            return JSONResponse({"status": "ok", **state})
        error = ApiError(503, "the runner is starting, or does not answer", "runner_unavailable")
        return JSONResponse({"status": "unavailable", **state, **error.body()}, error.status)

    routes = [
        *(
            Route(
                path, _Endpoint(served, options, re.sub(r"^(/v\d)?/", "", path)), methods=["POST"]
            )
            for path in _REQUEST_ROUTES
        ),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", one_model),
        Route("/health", health),
        Route("/", chat_page),
    ]
    app = Starlette(routes=routes)
    app.add_exception_handler(HTTPException, _unknown_route)
    for kind in (ApiError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return guarded(app, options)


@dataclass
class _Endpoint:
    """A request holds its place in the queue from when it is whole until its reply is sent. So a
    slow upload keeps no one out."""

    served: Sequence[Served]
    options: Options
    name: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        check_key(request, self.options)
        body = await _read(request)
        asked = _keys(body).get("model")
        own = choose(self.served, self.name, asked)
        added = {"endpoint": self.name}
        if model := own.runners_name(asked):
            added["model"] = model
        with own.queue.place(_request_line(body, added)) as job:

            async def next_line() -> dict[str, Any]:
                return own.with_served_name(await job.get())

            # The status waits for the runner's first line, since that may be a refusal.
            leaving = asyncio.create_task(_notice_leaving(request, job))
            try:
                response = reply(await next_line(), next_line)
            finally:
                leaving.cancel()
            await response(scope, receive, send)


async def _read(request: Request) -> bytes:
    """Starlette's own limit on bodies answers in plain text, and not in OpenAI's shape."""
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_S):
            async for piece in request.stream():
                body += piece
                if len(body) > BODY_BYTES:
                    message = f"the body has more than {BODY_BYTES >> 20} MiB, which is the limit"
                    raise ApiError(413, message, "request_too_large")
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {_BODY_S} s") from None
    return bytes(body)


def _keys(body: bytes) -> dict[str, Any]:
    try:
        keys = json.loads(body.decode())
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(keys, dict) or not keys:
        raise ApiError(400, "the body is not a JSON object, or is an empty one")
    return keys


def _request_line(body: bytes, added: dict[str, str]) -> bytes:
    """The body on one line, with last keys that tell the runner which kind of request it is."""
    # JSON has line breaks only as white space. Writing it anew could change its numbers.
    line = body.replace(b"\r", b" ").replace(b"\n", b" ").strip().removesuffix(b"}")
    return line + b"," + json.dumps(added, separators=(",", ":")).encode().removeprefix(b"{")


async def _notice_leaving(request: Request, job: Job) -> None:
    await request.receive()  # after the body, only a disconnect can come
    job.put(ClientDisconnect())


async def _unknown_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)  # a 404 or a 405, since only the router raises these
    routes = (f"{min(route.methods)} {route.path_format}" for route in request.app.routes)
    message = f"there is no {request.method} {request.url.path}: use {', '.join(routes)}"
    return JSONResponse(
        ApiError(error.status_code, message).body(), error.status_code, error.headers
    )


async def _error_response(_: Request, error: Exception) -> Response:
    return ApiError.of(error).response()
