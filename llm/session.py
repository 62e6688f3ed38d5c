"""A thin binding of the runner's C API. docs/runner.md describes both."""

import base64
import contextlib
import ctypes
import functools
import inspect
import json
import os
import re
import warnings
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from llm.artifact.packs import find_build
from llm.base import host, noise
from llm.base.files import StrPath
from llm.errors import UserError
from llm.runtime import c_api
from llm.runtime.streams import iterate

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_ids: list[int]
    output_ids: list[int]
    stop_reason: str
    cached_tokens: int
    dropped_turns: int
    decode_steps: int
    verify_steps: int
    first_token_ms: float
    decode_ms: float


class Session:
    """A conversation with a `.pte` or a pack. Close it, or use it in a `with` statement."""

    def __init__(
        self,
        model: StrPath,
        *,
        system: str | None = None,
        adapter: str | None = None,
        raw: bool = False,
        think: bool = True,
        context: int = 0,
        truncation: str = "disabled",
        cache_mb: int | None = None,
        step_tokens: int = 0,
        guess: bool = True,
        checksum: bool = True,
        performance_mode: str | None = None,
        verbose: bool = False,
        backend: str = "htp",
        checkpoint: StrPath | None = None,
        calibration: Sequence[StrPath] = (),
    ) -> None:
        if truncation not in ("auto", "disabled"):
            raise UserError(f"truncation is {truncation!r}", 'use "auto" or "disabled"')
        options = c_api.Options(
            system_prompt=None if system is None else c_api.c_string(system),
            performance_mode=None if performance_mode is None else c_api.c_string(performance_mode),
            context=c_api.int32(context),
            step_tokens=c_api.int32(step_tokens),
            raw=raw,
            no_think=not think,
            no_guess=not guess,
            no_checksum=not checksum,
            verbose=verbose,
            auto_truncation=truncation == "auto",
            cache_mb=0 if cache_mb is None else c_api.int32(cache_mb) or -1,  # in C, -1 is none
            adapter=None if adapter is None else c_api.c_string(adapter),
        )
        self._handle = c_void_p()
        model = find_build(model, backend)
        with _backend(backend, model, checkpoint, calibration) as kept:
            path = os.fsencode(model)
            size, handle = c_size_t(ctypes.sizeof(options)), byref(self._handle)
            c_api.check(c_api.library().qnn_llama_open_sized(size, path, byref(options), handle))
        self._close = weakref.finalize(self, _close, self._handle, kept)
        self._generating = 0
        self._streams: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._notes_told = 0
        info = self._info(stacklevel=3)
        self.context: int = info.context
        self.logit_count: int = info.logit_count

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        think: bool | None = None,
        on_chunk: Callable[[dict[str, Any]], object] | None = None,
        **request: Any,
    ) -> Any:
        """Answers a request in OpenAI's format, whose other keys are keywords. See docs/chat.md.

        Returns the `chat.completion` as a dict or, with `stream=True`, an iterator of its chunks.
        `think` is short for `chat_template_kwargs={"enable_thinking": think}`.
        """
        if think is not None:
            given = request.get("chat_template_kwargs") or {}
            request["chat_template_kwargs"] = {**given, "enable_thinking": think}
        return self._answer(request | {"messages": messages}, on_chunk)

    def respond(
        self,
        input: str | Sequence[Mapping[str, Any]],
        *,
        on_chunk: Callable[[dict[str, Any]], object] | None = None,
        **request: Any,
    ) -> Any:
        """As `chat`, in the format of OpenAI's Responses API, whose events are the chunks."""
        return self._answer(request | {"input": input}, on_chunk)

    def embed(self, texts: str | Sequence[str], **request: Any) -> "np.ndarray":
        """An embedder's float32 vector for a text, or a row for each. See docs/embeddings.md."""
        import numpy as np  # slow to import

        if isinstance(texts, str):
            return self.embed([texts], **request)[0]
        rows: list[bytes] = []
        for some in c_api.batches(texts):
            own = {"endpoint": "embeddings", "input": some, "encoding_format": "base64"}
            try:
                data = self._whole(request | own)["data"]
            except UserError as error:
                raise _counting_from(len(rows), error) from None
            rows += (base64.b64decode(x["embedding"]) for x in data)
        return np.stack([np.frombuffer(row, np.float32) for row in rows])

    def rerank(self, query: str, documents: Sequence[str], **request: Any) -> list[dict[str, Any]]:
        """A reranker's `index` and `relevance_score` for each document, the best first."""
        own = {"endpoint": "rerank", "query": query, "documents": documents}
        return list(self._whole(request | own)["results"])

    def request(self, body: Mapping[str, Any]) -> Any:
        """Answers any request that the server takes, given as its JSON's dict."""
        return self._answer(dict(body), None)

    def tokenize(self, text: str, *, controls: bool = False) -> list[int]:
        """With `controls`, a control token that is spelt out becomes that token."""
        data, ids, count = text.encode(errors="replace"), POINTER(c_int32)(), c_size_t()
        self._call("tokenize", data, c_size_t(len(data)), controls, byref(ids), byref(count))
        return ids[: count.value]

    def detokenize(self, ids: Sequence[int], *, controls: bool = False) -> str:
        """With `controls`, control tokens are spelt out, and otherwise left out."""
        text, size = c_void_p(), c_size_t()
        self._call(
            "detokenize",
            c_api.id_array(ids),
            c_size_t(len(ids)),
            controls,
            byref(text),
            byref(size),
        )
        return c_api.read_text(text, size.value)

    def generate(
        self,
        prompt: str | Sequence[int] | None = None,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        on_text: Callable[[str], object] | None = None,
        **sampling: float,
    ) -> Reply:
        """Runs a turn. Text goes on the conversation; ids are a whole sequence.

        `sampling` is any of temperature, top_k, top_p, min_p, repetition_penalty and seed.
        With no prompt, the system prompt is read into the cache, ready for `save`.
        """
        request = self._request(prompt)
        if max_tokens is not None:
            request.max_tokens = c_api.int32(max_tokens)
        for name, value in sampling.items():
            if not hasattr(request.sampling, name):
                raise TypeError(f"generate() got an unexpected keyword argument '{name}'")
            setattr(request.sampling, name, value)
        stops = [c_api.c_string(text) for text in ([stop] if isinstance(stop, str) else stop)]
        request.stop_strings = (c_char_p * len(stops))(*stops)
        request.stop_string_count = len(stops)
        if on_text is None:
            return self._run(request)
        return self._run(request, on_text=lambda *piece: on_text(c_api.read_text(*piece)))

    def logits(self, prompt: str | Sequence[int]) -> "np.ndarray":
        """Float32 `[positions, vocabulary]`: the logits after each token but a leading prefix.

        Text is read as the next turn would be, but the conversation stays as it was.
        """
        import numpy as np  # slow to import

        request = self._request(prompt)
        request.max_tokens = 0
        request.no_turn = True
        rows = bytearray()
        self._run(
            request, on_logits=lambda row, count: rows.extend(ctypes.string_at(row, 4 * count))
        )
        return np.frombuffer(rows, np.float32).reshape(-1, self.logit_count)

    def cancel(self) -> None:
        """Ends the running turn, or else one that starts within a second. For any thread."""
        if self._close.alive:
            c_api.library().qnn_llama_cancel(self._handle)

    def reset(self) -> None:
        """Forgets all turns and the latest chat request, and keeps the system prompt."""
        self._call("reset")

    def save(self, path: StrPath) -> None:
        self._call("save", os.fsencode(path))

    def restore(self, path: StrPath) -> None:
        self._call("restore", os.fsencode(path))

    def close(self) -> None:
        for stream in list(self._streams):
            if inspect.getgeneratorstate(stream) != inspect.GEN_RUNNING:
                stream.close()
        if self._generating:
            raise UserError("the session is generating", "cancel() it, and close it afterwards")
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, function: str, *arguments: Any) -> None:
        """A `_sized` function takes structs, and is told their sizes."""
        if not self._close.alive:
            raise UserError("the session is closed", "open a new one")
        sizes = []
        if function.endswith("_sized"):
            sizes = [c_size_t(ctypes.sizeof(struct)) for struct in arguments]
            arguments = tuple(map(byref, arguments))
        c_api.check(
            getattr(c_api.library(), f"qnn_llama_{function}")(*sizes, self._handle, *arguments)
        )

    def _info(self, stacklevel: int) -> Any:
        """Also warns of the notes that are new."""
        info = c_api.Info()
        self._call("get_info_sized", info)
        notes = info.notes.decode(errors="replace").splitlines()
        told, self._notes_told = self._notes_told, len(notes)
        for note in notes[told:]:
            warnings.warn(note, stacklevel=stacklevel)
        return info

    def _request(self, prompt: str | Sequence[int] | None) -> Any:
        request = c_api.Request()
        self._call("request_init_sized", request)
        if isinstance(prompt, bytes | bytearray) or (
            isinstance(prompt, memoryview) and prompt.itemsize == 1
        ):
            raise UserError(
                "the prompt is bytes, and not text or token ids", "pass prompt.decode() for text"
            )
        if isinstance(prompt, str):
            request.text = text = prompt.encode(errors="replace")
            request.text_size = len(text)
        elif prompt is not None:
            request.ids = c_api.id_array(prompt)
            request.id_count = len(prompt)
        return request

    def _whole(self, request: dict[str, Any]) -> Any:
        if request.get("stream"):
            raise UserError("embeddings and scores come all at once", "leave out stream")
        return self._answer(request, None)

    def _answer(self, request: dict[str, Any], on_chunk: Callable[[Any], object] | None) -> Any:
        try:
            text = json.dumps(request, ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(
                f"the request is not JSON: {error}", "use only dicts, lists, strings and numbers"
            ) from error
        if request.get("stream") is not True:
            return self._chat(text, on_chunk)
        if on_chunk:
            raise UserError("stream=True yields the chunks itself", "leave out on_chunk or stream")
        stream = iterate(functools.partial(self._chat, text), self.cancel)
        self._streams.add(stream)
        return stream

    def _chat(self, request: str, on_chunk: Callable[[Any], object] | None) -> Any:
        data, reply = request.encode(errors="replace"), c_char_p()
        callbacks = c_api.Callbacks()
        callback = on_chunk and callbacks.wrap(
            lambda *chunk: on_chunk(json.loads(c_api.read_text(*chunk)))
        )
        self._turn(callbacks, "chat", data, c_size_t(len(data)), callback, None, byref(reply))
        return json.loads(reply.value or b"")

    def _run(self, request: Any, **handlers: Callable[[int, int], object]) -> Reply:
        callbacks, reply = c_api.Callbacks(), c_api.Reply()
        for name, handler in handlers.items():
            setattr(request, name, callbacks.wrap(handler))
        self._turn(callbacks, "generate_sized", request, reply)
        self._info(stacklevel=4)
        return Reply(
            c_api.read_text(reply.text, reply.text_size),
            reply.prompt_ids[: reply.prompt_count],
            reply.output_ids[: reply.output_count],
            c_api.library().qnn_llama_stop_reason_name(reply.stop_reason).decode(),
            **{name: getattr(reply, name) for name in c_api.COUNTERS},
        )

    def _turn(self, callbacks: c_api.Callbacks, function: str, *arguments: Any) -> None:
        """Python sees Ctrl-C only between C calls, so the call runs in another thread."""
        self._generating += 1
        try:
            with ThreadPoolExecutor(1) as thread:
                turn = None
                try:
                    turn = thread.submit(self._call, function, *arguments)
                    turn.result()
                except KeyboardInterrupt:
                    if not (turn and turn.done()):  # or it would cancel the next turn
                        self.cancel()
                    raise
        finally:
            self._generating -= 1
        if callbacks.failure is not None:
            raise callbacks.failure


def _counting_from(first: int, error: UserError) -> UserError:
    """An error about a part of a list, with its text's place in the whole."""
    cause = re.sub(r"(?<=^'input\[)\d+", lambda index: str(first + int(index[0])), error.cause)
    return UserError(cause, error.fix)


def _backend(
    name: str,
    model: StrPath,
    checkpoint: StrPath | None,
    calibration: Sequence[StrPath],
) -> contextlib.AbstractContextManager[object]:
    """Within it sessions open on that backend. They keep what it yields until they close."""
    if name == "sim":
        return _simulation().simulated(
            Path(model), checkpoint and os.fspath(checkpoint), [*map(Path, calibration)]
        )
    if name != "htp":
        raise UserError(f"there is no backend '{name}'", "choose 'htp' or 'sim'")
    if checkpoint or calibration:
        raise UserError(
            "only the simulation takes a checkpoint or calibration", "add backend='sim'"
        )
    return contextlib.nullcontext()


@functools.cache
def _simulation() -> Any:
    host.require_exporter("the simulation")
    with noise.importing():
        from llm.stages import reopen
    return reopen


def _close(handle: c_void_p, _kept: object) -> None:
    c_api.library().qnn_llama_close(handle)
