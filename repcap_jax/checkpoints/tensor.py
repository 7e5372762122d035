"""A named tensor whose rows are read when they are asked for."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from repcap_jax.checkpoints.files import Files, read_bytes, read_local

Reader = Callable[[int, int], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Tensor:
    """`tensor[a:b]` gives rows, and `np.asarray(tensor)` all of them.

    Attributes:
        stored_as: The type in the file, as its format names it.
        read: Rows `start` to `stop`. From the Hub, the first call fetches the whole tensor.
        peek: The same, but it fetches those rows alone.
        quantization: The packing that the values were decoded from.
    """

    name: str
    shape: tuple[int, ...]
    stored_as: str
    read: Reader = dataclasses.field(repr=False)
    peek: Reader = dataclasses.field(repr=False)
    quantization: str | None = None

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, step = rows.indices(self.shape[0])
        if step != 1:
            raise IndexError("A tensor is read by consecutive rows.")
        return self.read(start, max(start, stop))

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:] if self.shape else self.read(0, 1).reshape(()), dtype)


def on_disk(
    files: Files,
    file: str,
    offset: int,
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    stored_as: str,
) -> Tensor:
    """A row-major array whose bytes start at `offset`."""
    row = math.prod(shape[1:]) * dtype.itemsize

    @functools.cache
    def place() -> tuple[Path, int]:
        return files.locate(file, offset, offset + math.prod(shape) * dtype.itemsize)

    def as_rows(data: bytes, count: int) -> np.ndarray:
        return np.frombuffer(data, dtype).reshape(count, *shape[1:])

    def read(start: int, stop: int) -> np.ndarray:
        if not (length := (stop - start) * row):
            return as_rows(b"", stop - start)
        path, first = place()
        return as_rows(read_local(path, first + start * row, length), stop - start)

    def peek(start: int, stop: int) -> np.ndarray:
        data = read_bytes(files, file, offset + start * row, offset + stop * row)
        return as_rows(data, stop - start)

    return Tensor(name, shape, stored_as, read, peek)


def in_memory(
    name: str, shape: tuple[int, ...], stored_as: str, load: Callable[[], np.ndarray]
) -> Tensor:
    """An array that can only be loaded whole. That happens at the first read."""
    loaded = functools.cache(load)

    def read(start: int, stop: int) -> np.ndarray:
        return np.atleast_1d(loaded())[start:stop]

    return Tensor(name, shape, stored_as, read, read)


def transposed(tensor: Tensor) -> Tensor:
    """The columns as rows. Each of them crosses the whole tensor, so it is held in memory."""
    flipped = in_memory(tensor.name, tensor.shape[::-1], tensor.stored_as, lambda: tensor[:].T)
    return dataclasses.replace(flipped, quantization=tensor.quantization)


def derived(
    parts: list[Tensor],
    shape: tuple[int, ...],
    quantization: str | None,
    decode: Callable[..., np.ndarray],
) -> Tensor:
    """A tensor whose rows are `decode(start, *the same rows of each part)`."""
    return Tensor(
        parts[0].name,
        shape,
        parts[0].stored_as,
        lambda start, stop: decode(start, *(part.read(start, stop) for part in parts)),
        lambda start, stop: decode(start, *(part.peek(start, stop) for part in parts)),
        quantization,
    )


def unreadable(name: str, shape: tuple[int, ...], stored_as: str, error: Exception) -> Tensor:
    """A tensor that raises `error` when read, and so spoils no other in its file."""

    def refuse(start: int, stop: int) -> np.ndarray:
        raise error

    return Tensor(name, shape, stored_as, refuse, refuse)


def type_label(dtype: np.dtype) -> str:
    """A NumPy type's name, in the style of safetensors: F32, BF16, F8_E4M3, I64."""
    label = dtype.name.upper().removesuffix("FN")
    for long, short in (("BFLOAT", "BF"), ("FLOAT", "F"), ("UINT", "U"), ("INT", "I")):
        label = label.replace(long, short)
    return label
