"""Dense families: characters of polynomials over a finite field, followed by the axes.

Each function maps indices to unit rows. In a binary code the low m bits of an index choose a
linear function and the rest a coset of the linear functions, so 2^m rows in a run are a basis.
"""

from collections.abc import Callable, Sequence

import numpy as np

from repcap_jax.packing.constructions.fields import Field, digits, field


def kerdock(ids: np.ndarray, m: int) -> np.ndarray:
    """Real mutually unbiased bases: any two of the quadratic forms differ by one of full rank."""
    return delsarte_goethals(ids, m, 0)


def delsarte_goethals(ids: np.ndarray, m: int, r: int) -> np.ndarray:
    """Quadratic forms on GF(2^(m−1)) × GF(2) whose differences have rank at least m − 2r.

    They are K(ax) + y·Tr(ax) + Σ_{j ≤ r} Tr(b_j·x^(2^j+1)), with K(x) = Σ_{j < m/2} Tr(x^(2^j+1)).
    """
    gf = field(2 ** (m - 1))
    x = np.arange(gf.q)
    base = sum((gf.trace[gf.power(x, 2**j + 1)] for j in range(1, m // 2)), 0 * x) % 2

    def forms(cosets: np.ndarray) -> np.ndarray:
        ax = gf.multiply(cosets[:, None] % gf.q, x)
        half = base[ax] ^ _traces(gf, cosets // gf.q, [2**j + 1 for j in range(1, r + 1)])
        return np.concatenate([half, half ^ gf.trace[ax]], axis=1)

    return _binary_code(ids, m, gf.q ** (r + 1), forms)


def gold(ids: np.ndarray, m: int, r: int) -> np.ndarray:
    """The counterpart for odd m: the forms Σ_{j ≤ r} Tr(b_j·x^(2^j+1)), of rank over m − 2r."""
    return _trace_code(ids, m, [2**j + 1 for j in range(1, r + 1)])


def dual_bch(ids: np.ndarray, m: int, t: int) -> np.ndarray:
    """The traces of odd polynomials of degree under 2t."""
    return _trace_code(ids, m, range(3, 2 * t, 2))


def weil(ids: np.ndarray, p: int, t: int) -> np.ndarray:
    """cas(2π·f(x)/p) for odd polynomials f of degree under 2t, where cas = cos + sin.

    The inner product of two is Σ cos(f − g) + Σ sin(f + g). Weil's bound holds the first sum to
    (2t − 2)√p, and the second is 0, so a complex family needs no more real dimensions.
    """
    x = np.arange(p)
    phases, monomial = np.zeros((len(ids), p), int), x
    for coefficient in digits(ids, p, t):
        if coefficient.any():
            phases += coefficient[:, None] * monomial
        monomial = monomial * x * x % p
    return _with_axes((_cas(p) / np.sqrt(p))[phases % p], ids, p**t)


def paley(ids: np.ndarray, q: int) -> np.ndarray:
    """q + 1 equiangular lines in R^((q+1)/2): characters of GF(q) on its squares, and an axis."""
    gf = field(q)
    rows = np.full((len(ids), (q + 1) // 2), 1 / np.sqrt(q))
    entries = (_cas(gf.p) * np.sqrt(2 / q))[gf.trace]
    rows[:, 1:] = entries[gf.multiply(ids[:, None] % q, gf.exp[::2])]
    return _with_axes(rows, ids, q)


def _cas(p: int) -> np.ndarray:
    angles = 2 * np.pi * np.arange(p) / p
    return np.cos(angles) + np.sin(angles)


def _traces(gf: Field, cosets: np.ndarray, exponents: Sequence[int]) -> np.ndarray:
    """Σ_j Tr(b_j·x^exponents[j]) at every x, where the b_j are the digits of each coset."""
    bits = np.zeros((len(cosets), gf.q), int)
    for b, exponent in zip(digits(cosets, gf.q, len(exponents)), exponents, strict=True):
        if b.any():
            bits ^= gf.trace[gf.multiply(b[:, None], gf.power(np.arange(gf.q), exponent))]
    return bits


def _trace_code(ids: np.ndarray, m: int, exponents: Sequence[int]) -> np.ndarray:
    gf = field(2**m)
    return _binary_code(ids, m, gf.q ** len(exponents), lambda c: _traces(gf, c, exponents))


def _binary_code(
    ids: np.ndarray, m: int, cosets: int, functions: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    present, which = np.unique(ids >> m, return_inverse=True)
    linear = (ids % 2**m).astype(np.uint32)[:, None] & np.arange(2**m, dtype=np.uint32)
    bits = (np.bitwise_count(linear) & 1) ^ functions(present).astype(np.uint8)[which]
    entry = np.float32(2 ** (-m / 2))
    return _with_axes(entry - 2 * entry * bits, ids, cosets << m)


def _with_axes(rows: np.ndarray, ids: np.ndarray, first: int) -> np.ndarray:
    """Replaces the rows whose index is `first` or more by the axes, in order."""
    if len(late := np.flatnonzero(ids >= first)):
        rows[late] = 0
        rows[late, ids[late] - first] = 1
    return rows
