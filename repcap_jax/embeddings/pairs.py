"""The pairs with the largest |cos|, found among the few rows that the full pass points to."""

from typing import NamedTuple

import numpy as np

from repcap_jax.embeddings.selection import Selection, spans, unit_rows
from repcap_jax.kernels.similarity import PairScan, read_units

_CANDIDATES_AT_ONCE = 2048
_ROUNDING = 1e-5  # two float32 products of the same rows differ by less


class Pair(NamedTuple):
    """Two stored rows, the lower id first."""

    id: int
    other_id: int
    cosine: float


def _units(rows: Selection, kept: np.ndarray, offset: np.ndarray | None) -> np.ndarray:
    stored = rows.take(rows.ids[kept]).astype(np.float64)
    return unit_rows(stored if offset is None else stored - offset)


def _pair(rows: Selection, a: int, b: int, cosine: float) -> Pair:
    return Pair(int(rows.ids[min(a, b)]), int(rows.ids[max(a, b)]), float(np.clip(cosine, -1, 1)))


def closest_pair(rows: Selection, scan: PairScan) -> Pair:
    row = int(scan.nearest_cosine.argmax())
    return _pair(rows, row, scan.nearest[row], scan.nearest_cosine[row])


def farthest_pair(rows: Selection, scan: PairScan, offset: np.ndarray | None) -> Pair:
    row = int(scan.lowest.argmin())
    unit = read_units(rows, row, row + 1, offset)[0]
    cosines = np.concatenate([read_units(rows, *s, offset) @ unit for s in spans(rows.shape)])
    cosines[row] = np.inf
    return _pair(rows, row, int(cosines.argmin()), scan.lowest[row])


def strongest_pairs(
    rows: Selection, scan: PairScan, threshold: float, most: int, offset: np.ndarray | None
) -> tuple[Pair, ...]:
    """The `most` pairs of largest |cos| above `threshold`, strongest first.

    A row's reach is the largest |cos| that the pass recorded for it. Every pair has a row that
    reaches as far as the pair does, and N pairs have at most 2N rows, so the 2N rows of largest
    reach hold one end of each of the N strongest pairs.
    """
    most = min(most, scan.beyond)
    reach = np.maximum(scan.nearest_cosine, -scan.lowest)
    candidates = np.argsort(-reach, kind="stable")[: 2 * most]
    candidates = np.sort(candidates[reach[candidates] > threshold - _ROUNDING])
    is_candidate = np.zeros(len(reach), bool)
    is_candidate[candidates] = True

    ends, cosines, floor = np.empty((0, 2), np.int64), np.empty(0), threshold - _ROUNDING
    for first in range(0, len(candidates), _CANDIDATES_AT_ONCE):
        some = candidates[first : first + _CANDIDATES_AT_ONCE]
        units = _units(rows, some, offset).astype(np.float32)
        for start, stop in spans((len(reach), max(rows.shape[1], _CANDIDATES_AT_ONCE))):
            products = units @ read_units(rows, start, stop, offset).T
            i, j = np.nonzero(np.abs(products) > floor)
            found = np.stack([some[i], start + j], axis=1)
            once = ~is_candidate[found[:, 1]] | (found[:, 0] < found[:, 1])
            ends = np.concatenate([ends, found[once]])
            cosines = np.concatenate([cosines, products[i, j][once]])
            if len(cosines) > 2 * most:
                best = np.argpartition(-np.abs(cosines), most)[:most]
                ends, cosines = ends[best], cosines[best]
                floor = np.abs(cosines).min()
    order = np.lexsort((ends.max(axis=1), ends.min(axis=1), -np.abs(cosines)))[:most]
    return tuple(_pair(rows, ends[n, 0], ends[n, 1], cosines[n]) for n in order)
