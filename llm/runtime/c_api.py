"""The structs of runner_cpp/include/qnn_llama.h, and the values that cross into the library."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, c_char_p, c_double, c_float, c_int, c_int32, c_size_t, c_void_p
from typing import Any

from llm.errors import UserError
from llm.runtime.native import c_struct, library_path

Callback = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)
Options = c_struct(
    system_prompt=c_char_p,
    performance_mode=c_char_p,
    context=c_int32,
    step_tokens=c_int32,
    raw=c_int32,
    no_think=c_int32,
    no_guess=c_int32,
    no_checksum=c_int32,
    tokenize_only=c_int32,
    verbose=c_int32,
    auto_truncation=c_int32,
    cache_mb=c_int32,
    adapter=c_char_p,
)
Sampling = c_struct(
    temperature=c_float,
    top_k=c_int32,
    top_p=c_float,
    min_p=c_float,
    repetition_penalty=c_float,
    seed=ctypes.c_uint64,
)
Request = c_struct(
    text=c_char_p,
    text_size=c_size_t,
    ids=POINTER(c_int32),
    id_count=c_size_t,
    max_tokens=c_int32,
    sampling=Sampling,
    stop_strings=POINTER(c_char_p),
    stop_string_count=c_size_t,
    on_text=Callback,
    on_logits=Callback,
    user=c_void_p,
    no_turn=ctypes.c_int64,
)
COUNTERS = {
    "cached_tokens": c_int32,
    "dropped_turns": c_int32,
    "decode_steps": c_int32,
    "verify_steps": c_int32,
    "first_token_ms": c_double,
    "decode_ms": c_double,
}
Reply = c_struct(
    text=c_void_p,
    text_size=c_size_t,
    prompt_ids=POINTER(c_int32),
    prompt_count=c_size_t,
    output_ids=POINTER(c_int32),
    output_count=c_size_t,
    stop_reason=c_int,
    **COUNTERS,
)
Info = c_struct(
    context=c_int32, logit_count=c_int32, chat=c_int32, emulated=c_int32, notes=c_char_p
)


class Callbacks:
    """An exception cannot cross C. So it cancels the turn, and is kept for its end."""

    failure: BaseException | None = None

    def wrap(self, handler: Callable[[int, int], object]) -> Any:
        def call(_: int, data: int, size: int) -> bool:
            try:
                handler(data, size)
            except BaseException as failure:
                self.failure = self.failure or failure
            return self.failure is not None

        return Callback(call)


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(library_path()))
    loaded.qnn_llama_last_error.restype = c_char_p
    loaded.qnn_llama_stop_reason_name.restype = c_char_p
    return loaded


def check(status: int) -> None:
    if status != 0:
        message = library().qnn_llama_last_error().decode(errors="replace")
        raise UserError(*message.split("\n  fix: ", 1))


def read_text(data: int | c_void_p, size: int) -> str:
    return ctypes.string_at(data, size).decode()


def c_string(text: str) -> bytes:
    if "\0" in text:
        raise UserError(f"{text[:40]!r} holds a NUL character", "remove it")
    return text.encode(errors="replace")


def id_array(ids: Sequence[int]) -> ctypes.Array[c_int32]:
    return (c_int32 * len(ids))(*map(int32, ids))


def int32(value: int) -> int:
    if not 0 <= value < 2**31:  # ctypes would wrap it around
        raise UserError(f"{value} is out of range for a count or a token id")
    return value


def batches(texts: Sequence[str]) -> Iterator[list[str]]:
    """Each within a request's limits, even if JSON spells every character in six bytes."""
    batch: list[str] = []
    size = 0
    for text in texts:
        length = len(text) if isinstance(text, str) else 0  # the library refuses any other
        size += length
        if batch and (len(batch) == 2048 or size > 2**19):
            yield batch
            batch, size = [], length
        batch.append(text)
    yield batch
