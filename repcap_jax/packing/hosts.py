"""Agreement between the processes of a `jax.distributed` run. With one process, all is local.

Only the leader touches files, so the hosts need no shared file system.
"""

import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jaxtyping import Array

from repcap_jax.errors import InputError, RepcapError
from repcap_jax.kernels.devices import SHARED

T = TypeVar("T")

CHUNK_BYTES = 2**26  # the most that moves between a device and the host at once


@dataclasses.dataclass(frozen=True)
class Team:
    """The processes that own some devices. They must all make the same calls, in one order."""

    shared: bool

    @classmethod
    def of(cls, devices: Sequence[Any]) -> "Team":
        return cls(len({device.process_index for device in devices}) > 1)

    @property
    def leads(self) -> bool:
        return not self.shared or jax.process_index() == 0

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, the leader's first."""
        if not self.shared:
            return [value]
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        sizes = multihost_utils.process_allgather(np.int32(len(data)))
        room = 1 << int(max(*sizes, 256) - 1).bit_length()  # few shapes, so few compilations
        padded = multihost_utils.process_allgather(np.pad(data, (0, room - len(data))))
        return [pickle.loads(row[:size].tobytes()) for row, size in zip(padded, sizes, strict=True)]

    def require_same(self, job: Any) -> None:
        if len({repr(theirs) for theirs in self.gather(job)}) > 1:
            raise InputError(
                "The joined processes were given different cells, shards or settings. Give all the "
                "same command, or let each work alone with --nodistributed."
            )

    def by_leader(self, action: Callable[[], T]) -> T:
        """Runs `action` on the leader alone. All get its result, or its error."""
        if not self.shared:
            return action()
        outcome: Any
        try:
            outcome = action() if self.leads else None
        except RepcapError as error:
            outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, RepcapError):
            raise outcome
        return outcome


@functools.cache
def _slicer(mesh: Any, size: int, axis: int) -> Any:
    def piece(rows: Array, start: Array) -> Array:
        # Each device adds what it holds of the piece. A plain slice would gather the whole array.
        local = rows.shape[axis]
        wanted = start + np.arange(size) - lax.axis_index(mesh.axis_names[0]) * local
        index = jnp.where(wanted < 0, local, wanted)
        return lax.psum(jnp.take(rows, index, axis, mode="fill", fill_value=0), mesh.axis_names)

    spec = jax.P(*[None] * axis, mesh.axis_names[0])
    return jax.jit(jax.shard_map(piece, mesh=mesh, in_specs=(spec, SHARED), out_specs=SHARED))


def row_chunks(array: Any, k: int, axis: int = 0) -> Iterator[np.ndarray]:
    """Yields the first k rows of an array, sharded or not, in pieces that every process gets."""
    size = int(np.clip(CHUNK_BYTES * array.shape[axis] // array.nbytes, 1, k))
    before = (slice(None),) * axis
    for start in range(0, k, size):
        count = min(size, k - start)
        if isinstance(array, np.ndarray):
            yield array[(*before, slice(start, start + count))]
        elif len(array.sharding.device_set) == 1:
            yield np.asarray(lax.dynamic_slice_in_dim(array, start, count, axis))
        else:
            piece = _slicer(array.sharding.mesh, size, axis)(array, start)
            yield np.asarray(piece)[(*before, slice(count))]


def rows_on_host(array: Any, k: int) -> np.ndarray:
    rows, filled = np.empty((k, array.shape[1]), array.dtype), 0
    for chunk in row_chunks(array, k):
        rows[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return rows
