"""Tensors in files. A file is mapped for one read and then let go, so its pages never add up."""

import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm.checkpoint.config_file import PREQUANTIZED
from llm.checkpoint.store import AGAIN
from llm.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

_PIECE = 1 << 24  # elements mapped at a time
_FLOATS = {"F64", "F32", "F16", "BF16", "float64", "float32", "float16", "bfloat16"}


@dataclass(frozen=True)
class FileTensor:
    """A tensor that has not been read."""

    name: str  # in its file
    path: Path
    shape: tuple[int, ...]
    dtype: str
    view: Callable[[], "Tensor"]  # maps the file for as long as the result lives
    interleaved_heads: int = 0  # if not 0, the rows are this many heads of adjacent RoPE pairs

    def require_float(self) -> None:
        if self.dtype not in _FLOATS:
            cause = f"{self.path} holds pre-quantized weights: {self.name} is {self.dtype}"
            raise UserError(cause, PREQUANTIZED)

    def read(self, rows: slice = slice(None)) -> "Tensor":
        """A float32 copy of some rows, in rotate-half RoPE order."""
        import torch

        wanted = range(self.shape[0])[rows]
        if self.interleaved_heads and len(wanted) != self.shape[0]:
            return self.read()[rows].clone()
        result = torch.empty(len(wanted), *self.shape[1:], dtype=torch.float32)
        done = 0
        for piece in self._pieces(wanted):
            result[done : done + len(piece)] = piece
            done += len(piece)
        if heads := self.interleaved_heads:
            result = result.unflatten(0, (heads, -1, 2)).transpose(1, 2).reshape(self.shape)
        return result

    def content(self) -> Iterator[memoryview]:
        """The bytes that decide this tensor's value, for hashing."""
        import torch

        for piece in self._pieces(range(self.shape[0])):
            yield memoryview(f"{piece.dtype} {self.interleaved_heads}".encode())
            yield piece.contiguous().view(torch.uint8).numpy().data

    def _pieces(self, rows: range) -> Iterator["Tensor"]:
        step = max(1, _PIECE // prod(self.shape[1:]))
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            piece = self.view().detach()[part.start : part.stop : part.step]
            if not all(bound.isfinite() for bound in piece.aminmax()):
                raise UserError(
                    f"{self.name} in {self.path} holds NaN or infinite values",
                    "use another checkpoint: this one is damaged, or its training diverged",
                )
            yield piece


def list_tensors(path: Path) -> dict[str, FileTensor]:
    """What a safetensors file or a PyTorch state dict holds."""
    return list_safetensors(path) if path.suffix == ".safetensors" else list_pickled(path)


def list_safetensors(path: Path) -> dict[str, FileTensor]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: FileTensor(
                    name, path, tuple(s.get_shape()), s.get_dtype(), partial(_view_safe, path, name)
                )
                for name, s in slices.items()
            }
    except SafetensorError as error:
        raise UserError(f"{path} is truncated or damaged ({error})", AGAIN) from None


def list_pickled(path: Path, key: str | None = None) -> dict[str, FileTensor]:
    """The tensors of the file's state dict, which may lie under `key`."""
    import torch

    state = load_pickled(path, key)
    if not all(isinstance(value, torch.Tensor) for value in state.values()):
        fix = "save the model's weights alone, with `save_pretrained`"
        raise UserError(f"{path} holds more than a state dict of tensors", fix)
    return {
        name: FileTensor(
            name,
            path,
            tuple(tensor.shape),
            str(tensor.dtype).removeprefix("torch."),
            partial(_view_pickled, path, key, name),
        )
        for name, tensor in state.items()
    }


def load_pickled(path: Path, key: str | None = None) -> dict[str, Any]:
    """Maps a PyTorch file. Only tensors and plain data are unpickled: no code in it runs."""
    import torch

    resave = "if you trust the file, load it yourself and save the weights as safetensors"
    if not zipfile.is_zipfile(path):
        cause = f"{path} is truncated, or no PyTorch file in the format of version 1.6 and later"
        raise UserError(cause, f"{AGAIN}; or, {resave}")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL ([\w.]+)", str(error))
        named = f" ({culprit[1]})" if culprit else ""
        raise UserError(f"{path} holds pickled code{named}, which is never run", resave) from None
    except (RuntimeError, EOFError, ValueError, LookupError) as error:
        raise UserError(f"{path} is damaged ({str(error).partition('. ')[0]})", AGAIN) from None
    if key is not None and isinstance(content, dict):
        content = content.get(key)
    if not isinstance(content, dict):
        what = f"no '{key}' entry" if key else "no state dict"
        raise UserError(f"{path} has {what}", "docs/models.md lists the formats that can be read")
    return content


def raw_floats(path: Path, name: str, offset: int, shape: tuple[int, ...]) -> FileTensor:
    """Little-endian float32 values at an offset in a file."""
    return FileTensor(name, path, shape, "float32", partial(_view_raw, path, offset, shape))


def _view_safe(path: Path, name: str) -> "Tensor":
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def _view_pickled(path: Path, key: str | None, name: str) -> "Tensor":
    tensor: Tensor = load_pickled(path, key)[name]
    return tensor


def _view_raw(path: Path, offset: int, shape: tuple[int, ...]) -> "Tensor":
    import numpy as np
    import torch

    return torch.from_numpy(np.memmap(path, "<f4", "c", offset, shape))
