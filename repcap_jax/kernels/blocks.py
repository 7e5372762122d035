"""Matrices that stay on the host or on disk, read a block of rows at a time."""

from typing import Any, Protocol

import numpy as np

from repcap_jax.errors import InputError


class RowSource(Protocol):
    """An array, a memory map, or anything else with a shape that can be sliced by rows."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> Any: ...


def require_matrix(vectors: Any) -> tuple[int, int]:
    """Returns (k, d), or raises unless `vectors` is a real matrix with a pair of rows."""
    shape = tuple(vectors.shape)
    if len(shape) != 2 or shape[0] < 2 or shape[1] < 1:
        raise InputError(
            f"Expected k ≥ 2 vectors as the rows of a [k, d] array, but the shape is {shape}."
        )
    dtype = getattr(vectors, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "cOSUMm":
        raise InputError(f"Expected real numbers, but the type is {dtype}. Convert the vectors.")
    return shape[0], shape[1]


def read_block(
    matrix: RowSource, start: int, stop: int, offset: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns rows `start` to `stop`, less `offset`, as float32, and which of them are not zero.

    Rows too small or too large for a device's float32 are rescaled, which keeps their cosines.
    A zero row stays zero whatever the offset.
    """
    block = np.asarray(matrix[start:stop])
    block = block.astype(np.float64 if block.itemsize > 4 else np.float32, copy=False)
    largest = _largest_entries(block)
    if not np.isfinite(largest).all():
        row = start + int(np.argmin(np.isfinite(largest)))
        raise InputError(f"Row {row} holds NaN or infinity. Repair or remove such rows.")
    if offset is not None:
        block = block - offset.astype(block.dtype)
        block[largest == 0] = 0
        largest = _largest_entries(block)
    extreme = (largest > 0) & ((largest < 1e-15) | (largest > 1e15))
    if extreme.any():
        block = block / np.where(extreme, largest, 1)[:, None]
    return block.astype(np.float32, copy=False), largest > 0


def _largest_entries(block: np.ndarray) -> np.ndarray:
    return np.maximum(block.max(axis=1), -block.min(axis=1))
