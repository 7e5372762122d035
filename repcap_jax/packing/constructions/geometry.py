"""Families from elementary geometry, and the shortest vectors of the E8 and Leech lattices."""

import functools
import itertools

import numpy as np

from repcap_jax.packing.constructions.fields import digits


def axes(ids: np.ndarray, n: int) -> np.ndarray:
    return (ids[:, None] == np.arange(n)).astype(np.float32)


def repeat(ids: np.ndarray) -> np.ndarray:
    """One line again and again, which is all that R¹ has."""
    return np.ones((len(ids), 1))


def simplex(ids: np.ndarray, n: int) -> np.ndarray:
    """The n + 1 vertices of a regular simplex. The last lies on the negative diagonal."""
    rows = np.sqrt(1 + 1 / n) * axes(ids, n) + (1 - np.sqrt(n + 1)) / n**1.5
    rows[ids == n] = -1 / np.sqrt(n)
    return rows


def polygon(ids: np.ndarray, lines: int) -> np.ndarray:
    angles = np.pi / lines * ids
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


def cube(ids: np.ndarray, n: int, m: int) -> np.ndarray:
    """The midpoints of a grid of side m on each face x_i = 1 of the cube [−1, 1]^n."""
    cell, face = np.divmod(ids, n)
    on_face = np.arange(n) == face[:, None]
    rows = np.ones((len(ids), n))
    rows[~on_face] = ((2 * digits(cell, m, n - 1).T + 1) / m - 1).ravel()
    return _units(rows)


def e8(ids: np.ndarray) -> np.ndarray:
    return _units(_lines(_e8_roots())[ids])


def e7(ids: np.ndarray) -> np.ndarray:
    """The roots of E8 that are orthogonal to one root."""
    return _section(_e8_roots(), [[1] * 8], 0, ids)


def e6(ids: np.ndarray) -> np.ndarray:
    """The roots of E8 that are orthogonal to two roots at 60°."""
    return _section(_e8_roots(), [[1] * 8, [2, 2] + [0] * 6], 0, ids)


def leech(ids: np.ndarray, n: int, lines: int) -> np.ndarray:
    """The shortest vectors, or those in a hyperplane, seen from its centre."""
    if n == 24:
        return _units(_lines(_leech_vectors())[ids])
    normal, height = {276: ([5] + [1] * 23, 24), 2300: ([-3] + [1] * 23, 16)}.get(
        lines, ([-3] + [1] * 23, 0)
    )
    return _section(_leech_vectors(), [normal], height, ids)


def _section(
    vectors: np.ndarray, normals: list[list[int]], height: int, ids: np.ndarray
) -> np.ndarray:
    """Lines among the vectors with this product with each normal, in the normals' complement."""
    across = np.array(normals)
    inside = vectors[(vectors @ across.T == height).all(axis=1)]
    centred = inside * (across[0] @ across[0]) - height * across[0]
    complement = np.linalg.qr(across.T, mode="complete")[0][:, len(across) :]
    return _units(_lines(centred)[ids] @ complement)


def _lines(vectors: np.ndarray) -> np.ndarray:
    """Of each opposite pair of integer vectors, the one whose first non-zero entry is positive."""
    return vectors[vectors[np.arange(len(vectors)), np.argmax(vectors != 0, axis=1)] > 0]


def _units(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def _even_signs(n: int) -> np.ndarray:
    bits = digits(np.arange(2**n), 2, n).T
    return 1 - 2 * bits[bits.sum(axis=1) % 2 == 0]


def _on_supports(supports: np.ndarray, values: np.ndarray, n: int) -> np.ndarray:
    """Every row of `values` on every support."""
    return (values @ np.eye(n, dtype=int)[supports]).reshape(-1, n)


def _two_axes(n: int) -> np.ndarray:
    pairs = np.array(list(itertools.combinations(range(n), 2)))
    return _on_supports(pairs, np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]]), n)


def _e8_roots() -> np.ndarray:
    return np.concatenate([2 * _two_axes(8), _even_signs(8)])


@functools.cache
def _leech_vectors() -> np.ndarray:
    """The 196,560 vectors of squared length 32, from the Golay code."""
    generator = np.zeros(23, int)
    generator[[0, 2, 4, 5, 6, 10, 11]] = 1
    basis = np.array([[*np.roll(generator, shift), 1] for shift in range(12)])
    words = digits(np.arange(4096), 2, 12).T @ basis % 2
    octads = np.nonzero(words[words.sum(axis=1) == 8])[1].reshape(-1, 8)
    odd = ((1 - 2 * words)[:, None, :] * (1 - 4 * np.eye(24, dtype=int))).reshape(-1, 24)
    shapes = [4 * _two_axes(24), 2 * _on_supports(octads, _even_signs(8), 24), odd]
    return np.concatenate(shapes).astype(np.int8)
