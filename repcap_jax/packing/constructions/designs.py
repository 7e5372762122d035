"""Sparse families: supports that barely meet, each filled with the rows of a Hadamard matrix.

Two rows on supports of size s that share r places have |cos| ≤ r/s.
"""

import functools
import itertools

import numpy as np

from repcap_jax.packing.constructions.fields import digits, field, flat_rows
from repcap_jax.packing.constructions.geometry import simplex


def devore(ids: np.ndarray, q: int, s: int, r: int) -> np.ndarray:
    """The supports are the graphs of polynomials of degree at most r, in an s × q grid."""
    gf, signs = field(q), flat_rows(s)
    polynomials, sign = np.divmod(ids, len(signs))
    coefficients = digits(polynomials, q, r + 1)
    x, values = np.arange(s), np.zeros((len(ids), s), int)
    for coefficient in coefficients[::-1]:
        values = gf.add(gf.multiply(values, x % q), coefficient[:, None])
    values[:, q:] = coefficients[-1][:, None]  # the point at infinity, where s = q + 1
    return _scatter(signs[sign], x * q + values, s * q)


def naimark(ids: np.ndarray, q: int, s: int, t: int) -> np.ndarray:
    """Basis i of `devore`, the lines of slope i, in a tensor product with vertex i of a simplex.

    Each basis stays orthogonal, and cosines between two shrink by the simplex's 1/(t − 1).
    """
    vertices = simplex(ids // (q * s), t - 1)
    return (vertices[:, :, None] * devore(ids, q, s, 1)[:, None, :]).reshape(len(ids), -1)


def steiner(ids: np.ndarray, t: int, v: int) -> np.ndarray:
    """A coordinate for each block of a Steiner system, and a support for each of its v points."""
    supports = _blocks_through_points(t, v)
    signs = flat_rows(supports.shape[1])
    point, sign = np.divmod(ids, len(signs))
    return _scatter(signs[sign], supports[point], supports.size // t)


@functools.lru_cache(maxsize=8)
def _blocks_through_points(t: int, v: int) -> np.ndarray:
    blocks = list(itertools.combinations(range(v), 2)) if t == 2 else _triples(v)
    return np.argsort(np.ravel(blocks), kind="stable").reshape(v, -1) // t


def _triples(v: int) -> list[tuple[int, ...]]:
    """A Steiner triple system: Bose's for v ≡ 3 (mod 6), Skolem's for v ≡ 1."""
    n = v // 3

    def point(x: int, level: int) -> int:
        return x + n * (level % 3)

    def middle(x: int, y: int) -> int:
        half, odd = divmod((x + y) % n, 2)
        return half + odd * ((n + 1) // 2)

    upright = n if n % 2 else n // 2
    triples: list[tuple[int, ...]] = [(x, x + n, x + 2 * n) for x in range(upright)]
    for level in range(3):
        for x in range(upright, n):
            triples.append((v - 1, point(x, level), point(x - upright, level + 1)))
        for x, y in itertools.combinations(range(n), 2):
            triples.append((point(x, level), point(y, level), point(middle(x, y), level + 1)))
    return triples


def _scatter(values: np.ndarray, columns: np.ndarray, width: int) -> np.ndarray:
    rows = np.zeros((len(values), width), np.float32)
    np.put_along_axis(rows, columns, values, axis=1)
    return rows
