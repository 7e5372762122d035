"""The vectors of the explicit packings, by index. theory/families.py chooses among them."""

from collections.abc import Callable

import numpy as np

from repcap_jax.errors import InputError, require_integer
from repcap_jax.packing.constructions import codes, designs, geometry
from repcap_jax.theory.catalogue import Block
from repcap_jax.theory.families import Construction

_FAMILIES: dict[str, Callable[..., np.ndarray]] = {
    "axes": geometry.axes,
    "cube": geometry.cube,
    "delsarte-goethals": codes.delsarte_goethals,
    "devore": designs.devore,
    "dual-bch": codes.dual_bch,
    "e6": geometry.e6,
    "e7": geometry.e7,
    "e8": geometry.e8,
    "gold": codes.gold,
    "kerdock": codes.kerdock,
    "leech": geometry.leech,
    "naimark": designs.naimark,
    "paley": codes.paley,
    "polygon": geometry.polygon,
    "repeat": geometry.repeat,
    "simplex": geometry.simplex,
    "steiner": designs.steiner,
    "weil": codes.weil,
}
_CHUNK_ENTRIES = 2**20  # bounds the temporaries, which are several times the rows
_LAST_INDEX = 2**62


def block_rows(block: Block, ids: np.ndarray) -> np.ndarray:
    """The unit rows of one block at these indices, [len(ids), block.dimension]."""
    return _FAMILIES[block.family](ids, **dict(block.parameters))


def construct_rows(construction: Construction, start: int, stop: int) -> np.ndarray:
    """Returns rows `start` to `stop` as float32 unit vectors, and computes no others.

    >>> from repcap_jax.theory.families import best_construction
    >>> construct_rows(best_construction(10**13, 4096), 10**12, 10**12 + 2).shape
    (2, 4096)
    """
    start = require_integer("start", start, 0)
    stop = require_integer("stop", stop, start)
    if stop > (limit := min(construction.k, _LAST_INDEX)):
        raise InputError(f"stop is {stop}, past the last row. Ask for at most {limit}.")
    rows = np.zeros((stop - start, construction.d), np.float32)
    first = column = 0
    for block, copies in construction.parts:
        width, end = block.dimension, min(stop, first + copies * block.size)
        row = max(start, first)
        while row < end:
            copy, index = divmod(row - first, block.size)
            count = min(end - row, block.size - index, max(_CHUNK_ENTRIES // width, 1))
            left = column + copy * width
            made = block_rows(block, np.arange(index, index + count))
            rows[row - start : row - start + count, left : left + width] = made
            row += count
        first, column = first + copies * block.size, column + copies * width
    return rows
