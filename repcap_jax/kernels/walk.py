"""The two drivers that take a reduction over the upper triangle: on one device, and in a ring."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from repcap_jax.kernels.tiles import Reduction, Sums, Tiling, as_operand, make_tile


def reduce_pairs(
    reduction: Reduction,
    units: Float[Array, "rows d"],
    tiling: Tiling,
    *,
    axis: str | None = None,
    precision: str = "float32",
) -> tuple[Any, Any]:
    """Shows `reduction` every unordered pair of rows once.

    Args:
        reduction: What to do with each tile.
        units: Unit rows. With `axis`, this device's `tiling.local_rows` of them.
        tiling: How the rows are cut.
        axis: The named axis of an enclosing `jax.pmap` or `jax.shard_map`.
        precision: Of the product that gives the cosines.

    Returns:
        The total, which all devices share, and the per-row result for `units`.
    """
    rows, d = units.shape
    blocks = jnp.pad(units, ((0, tiling.local_rows - rows), (0, 0)))
    blocks = blocks.reshape(tiling.blocks, tiling.size, d)
    total, *sides = reduction.init(blocks[0])
    stacked = jax.tree.map(lambda x: jnp.broadcast_to(x, (tiling.blocks, *jnp.shape(x))), sides)
    sums = jax.tree.map(lambda x: _varying_like(x, units), Sums(total, *stacked))
    blocks = as_operand(blocks, precision)

    if axis is None or tiling.devices == 1:
        triangle = _tiles(tiling, triangle=True)
        sums = _walk(reduction, sums, blocks, blocks, (0, 0), 0, triangle, tiling, precision)
    else:
        sums = _ring(reduction, sums, blocks, tiling, axis, precision)
    total = sums.total if axis is None else reduction.merge_devices(sums.total, axis)
    merged = jax.vmap(
        lambda left, right: reduction.merge_sides(Sums(total, left, right)),
        axis_size=tiling.blocks,
    )(sums.left, sums.right)
    return total, jax.tree.map(lambda x: x.reshape(tiling.local_rows, *x.shape[2:])[:rows], merged)


def _varying_like(value: Array, model: Array) -> Array:
    """Under `shard_map`, a loop's carry must differ between devices in type from the start."""
    missing = _varying_axes(model) - _varying_axes(value)
    return lax.pcast(value, tuple(missing), to="varying") if missing else value


def _varying_axes(value: Array) -> frozenset[Any]:
    return jax.typeof(value).manual_axis_type.varying


def _tiles(tiling: Tiling, *, triangle: Any) -> Any:
    """How many tiles a walk visits: the triangle with its diagonal, or the whole square."""
    n = tiling.blocks
    if isinstance(triangle, bool):
        return n * (n + 1) // 2 if triangle else n * n
    return jnp.where(triangle, n * (n + 1) // 2, n * n)


def _walk(
    reduction: Reduction,
    sums: Sums,
    lefts: Float[Array, "blocks size d"],
    rights: Float[Array, "blocks size d"],
    offsets: tuple[Any, Any],
    lead: Any,
    tiles: Any,
    tiling: Tiling,
    precision: str,
) -> Sums:
    """Pairs local row i of `lefts` with local row j of `rights` where i < j + `lead`."""
    n, size = tiling.blocks, tiling.size

    def visit(_: Array, carry: tuple[Sums, Array, Array]) -> tuple[Sums, Array, Array]:
        sums, i, j = carry
        starts = (offsets[0] + i * size, offsets[1] + j * size)
        tile = make_tile(lefts[i], rights[j], starts, lead + (j - i) * size, tiling.k, precision)
        new = reduction.update(Sums(sums.total, _take(sums.left, i), _take(sums.right, j)), tile)
        sums = Sums(new.total, _put(sums.left, i, new.left), _put(sums.right, j, new.right))
        # The next row of a triangle starts on the diagonal, and that of a square at 0.
        last = j == n - 1
        restart = jnp.where(tiles == n * n, 0, i + 1)
        return sums, jnp.where(last, i + 1, i), jnp.where(last, restart, j + 1)

    return lax.fori_loop(0, tiles, visit, (sums, np.int32(0), np.int32(0)))[0]


def _take(stack: Any, index: Array) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), stack)


def _put(stack: Any, index: Array, value: Any) -> Any:
    return jax.tree.map(lambda x, v: lax.dynamic_update_index_in_dim(x, v, index, 0), stack, value)


def _ring(
    reduction: Reduction,
    sums: Sums,
    blocks: Float[Array, "blocks size d"],
    tiling: Tiling,
    axis: str,
    precision: str,
) -> Sums:
    """Sends a copy of each device's rows, with their state, half-way round the ring.

    At hop 0 a device takes the triangle of its own rows, and at later hops the whole square with
    its visitor. With an even count, opposite devices meet each other at the last hop and split
    that square along its diagonal. So all devices do the same work, and no pair is seen twice.
    """
    n, rows = tiling.devices, tiling.local_rows
    hops = n // 2
    me = lax.axis_index(axis)

    def send(value: Any, distance: int) -> Any:
        pairs = [(source, (source + distance) % n) for source in range(n)]
        return jax.tree.map(lambda x: lax.ppermute(x, axis, pairs), value)

    def meet(hop: Array, carry: tuple[Sums, Array]) -> tuple[Sums, Array]:
        sums, visitor = carry
        owner = (me - hop) % n
        triangle = (hop == 0) | (2 * hop == n)
        lead = jnp.where(triangle, me < owner, rows).astype(jnp.int32)
        offsets, tiles = (me * rows, owner * rows), _tiles(tiling, triangle=triangle)
        sums = _walk(reduction, sums, blocks, visitor, offsets, lead, tiles, tiling, precision)
        right, visitor = lax.cond(
            hop < hops, lambda both: send(both, 1), lambda both: both, (sums.right, visitor)
        )
        return sums._replace(right=right), visitor

    sums, _ = lax.fori_loop(np.int32(0), np.int32(hops + 1), meet, (sums, blocks))
    return sums._replace(right=send(sums.right, -hops))
