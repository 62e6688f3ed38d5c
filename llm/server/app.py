"""The routes. The runner checks a request's keys, so they have no models here."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from llm.server.access import check_key, guarded
from llm.server.errors import ApiError
from llm.server.options import Options
from llm.server.queue import Job, Queue
from llm.server.replies import reply

BODY_BYTES = 4 << 20  # QNN_LLAMA_MAX_REQUEST_SIZE
_BODY_S = 60
_REQUEST_ROUTES = (
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/completions",
    "/v1/tokenize",
    "/tokenize",
)
# Clients know the context by the name that vLLM, OpenRouter or Groq gives it.
_CONTEXT_KEYS = ("max_model_len", "context_length", "context_window")


def make_app(queue: Queue, model: str, backend: str, options: Options) -> ASGIApp:
    async def key(request: Request) -> None:
        check_key(request, options)

    app, with_key = FastAPI(openapi_url=None), [Depends(key)]
    created = int(time.time())

    def card() -> dict[str, Any]:
        names = {"id": model, "object": "model", "created": created, "owned_by": "qnn-llm"}
        return names | dict.fromkeys(_CONTEXT_KEYS, queue.context)

    for path in _REQUEST_ROUTES:
        endpoint = path.removeprefix("/v1").removeprefix("/")
        app.post(path, dependencies=with_key)(_request_handler(queue, endpoint))

    @app.get("/v1/models", dependencies=with_key)
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card()]})

    @app.get("/v1/models/{name:path}", dependencies=with_key)
    async def one_model(name: str) -> Response:
        if name != model:
            raise ApiError(404, f"this server has only the model '{model}'", "model_not_found")
        return JSONResponse(card())

    @app.get("/health")
    async def health() -> Response:
        state = {"backend": backend, "requests": len(queue)}
        if queue.check():
            return JSONResponse({"status": "ok", **state})
        error = ApiError(503, "the runner is starting, or does not answer", "runner_unavailable")
        return JSONResponse({"status": "unavailable", **state, **error.body()}, error.status)

    app.add_exception_handler(HTTPException, _unknown_route)
    for kind in (ApiError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return guarded(app, options)


def _request_handler(queue: Queue, endpoint: str) -> Callable[..., Awaitable[Response]]:
    async def place(request: Request) -> AsyncIterator[Job]:
        """A request takes its place only once it is whole, so a slow upload keeps no one out."""
        with queue.place(_request_line(await _read(request), endpoint)) as job:
            yield job

    async def answer(request: Request, job: Annotated[Job, Depends(place)]) -> Response:
        # The status waits for the runner's first line, since that may be a refusal.
        leaving = asyncio.create_task(_notice_leaving(request, job))
        try:
            return reply(await job.get(), job)
        finally:
            leaving.cancel()

    return answer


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


def _request_line(body: bytes, endpoint: str) -> bytes:
    """The body on one line, with a last key that tells the runner which kind of request it is."""
    try:
        keys = json.loads(body.decode())
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(keys, dict) or not keys:
        raise ApiError(400, "the body is not a JSON object, or is an empty one")
    # JSON has line breaks only as white space. Writing it anew could change its numbers.
    line = body.replace(b"\r", b" ").replace(b"\n", b" ").strip().removesuffix(b"}")
    return line + f',"endpoint":"{endpoint}"}}'.encode()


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
