"""The routes. The runner checks a request's keys, so they have no models here."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from llm.artifact.manifest import Manifest
from llm.server.access import check_caller, check_key
from llm.server.errors import ApiError
from llm.server.options import Options
from llm.server.queue import Job, Queue

BODY_BYTES = 4 << 20  # QNN_LLAMA_MAX_REQUEST_SIZE
_BODY_S = 60


class _Admitted(NamedTuple):
    job: Job
    streaming: bool


def make_app(queue: Queue, manifest: Manifest, backend: str, options: Options) -> FastAPI:
    model = manifest.model.name

    async def caller(request: Request) -> None:
        check_caller(request, options)

    async def key(request: Request) -> None:
        check_key(request, options)

    def admit(needed: str, foreign: str) -> Callable[[Request], AsyncIterator[_Admitted]]:
        """A request takes its place only once it is whole, so a slow upload keeps no one out."""

        async def place(request: Request) -> AsyncIterator[_Admitted]:
            body = await _read(request)
            streaming = _is_streaming(body, needed, foreign)
            # JSON has line breaks only as white space. Writing it anew could change its numbers.
            with queue.place(body.replace(b"\r", b" ").replace(b"\n", b" ")) as job:
                del body  # the job has its own copy
                yield _Admitted(job, streaming)

        return place

    app = FastAPI(openapi_url=None, dependencies=[Depends(caller)])
    api = APIRouter(prefix="/v1", dependencies=[Depends(key)])
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "qnn-llm"}

    @app.get("/health")
    async def health() -> Response:
        state = {"backend": backend, "requests": len(queue)}
        if queue.check():
            return JSONResponse({"status": "ok", **state})
        error = ApiError(503, "the runner is starting, or does not answer", "runner_unavailable")
        return JSONResponse({"status": "unavailable", **state, **error.body()}, error.status)

    @api.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @api.get("/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != model:
            raise ApiError(404, f"this server has only the model '{model}'", "model_not_found")
        return JSONResponse(card)

    @api.post("/chat/completions")
    async def chat(
        request: Request, admitted: Annotated[_Admitted, Depends(admit("messages", "prompt"))]
    ) -> Response:
        return await _answer(request, *admitted)

    @api.post("/completions")
    async def text(
        request: Request, admitted: Annotated[_Admitted, Depends(admit("prompt", "messages"))]
    ) -> Response:
        return await _answer(request, *admitted)

    app.include_router(api)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


async def _answer(request: Request, job: Job, streaming: bool) -> Response:
    # The status waits for the runner's first line, since that may be a refusal.
    leaving = asyncio.create_task(_notice_leaving(request, job))
    try:
        item = await job.get()
    finally:
        leaving.cancel()
    if streaming:
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(_events(item, job), 200, headers, "text/event-stream")
    del item["runner"]
    return Response(json.dumps(item), media_type="application/json")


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


def _is_streaming(body: bytes, needed: str, foreign: str) -> bool:
    """Also checks that the runner will take it for this route's kind of request."""
    try:
        keys = json.loads(body.decode())
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(keys, dict) or keys.get(needed) is None or foreign in keys:
        raise ApiError(400, f"this route takes an object with '{needed}', and no '{foreign}'")
    return keys.get("stream") is True


async def _notice_leaving(request: Request, job: Job) -> None:
    await request.receive()  # after the body, only a disconnect can come
    job.put(ClientDisconnect())


async def _events(item: dict[str, Any], job: Job) -> AsyncIterator[str]:
    """The whole reply, which alone has the key `runner`, follows the last chunk."""
    try:
        while "runner" not in item:
            yield f"data: {json.dumps(item)}\n\n"
            item = await job.get()
        yield "data: [DONE]\n\n"
    except Exception as error:
        yield f"data: {json.dumps(_api_error(error).body())}\n\n"


def _api_error(error: Exception) -> ApiError:
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    return error if isinstance(error, ApiError) else ApiError(500, "the server failed")


async def _error_response(_: Request, error: Exception) -> Response:
    known = _api_error(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(known.status)
    return JSONResponse(known.body(), known.status, getattr(error, "headers", headers))
