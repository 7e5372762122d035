"""The size, dimension and coherence of each family of lines. packing/constructions has the vectors.

Each family is a function from (d, ε) to a table of its members that could be of use there.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from repcap_jax.theory.orders import prime_powers, primes, sign_rows

# Name, dimension, lines and coherence of the shortest vectors of lattices, and of their sections.
_EXCEPTIONAL = (
    ("e6", 6, 36, 1 / 2),
    ("e7", 7, 63, 1 / 2),
    ("e8", 8, 120, 1 / 2),
    ("leech", 23, 276, 1 / 5),
    ("leech", 23, 2300, 1 / 3),
    ("leech", 23, 46575, 1 / 2),
    ("leech", 24, 98280, 1 / 2),
)
ROUNDING = 1 + 1e-12  # so that a caller's 1/3 admits ours


@dataclasses.dataclass(frozen=True)
class Block:
    """One member of a family: `size` lines in R^`dimension`, no two at a |cos| over `coherence`."""

    family: str
    parameters: tuple[tuple[str, int], ...]
    dimension: int
    size: int
    coherence: float

    @property
    def name(self) -> str:
        listed = " ".join(f"{key}={value}" for key, value in self.parameters)
        return f"{self.family}({listed})" if listed else self.family


class Members:
    """Members of one family, as columns. Each has `factor`·`base`^`power` + `extra` lines."""

    def __init__(
        self,
        family: str,
        parameters: dict[str, Any],
        dimension: Any,
        coherence: Any,
        factor: Any,
        base: Any = 1,
        power: Any = 1,
        extra: Any = 0,
    ) -> None:
        self.family, self._keys = family, tuple(parameters)
        columns = (dimension, coherence, factor, base, power, extra, *parameters.values())
        self.dimension, self.coherence, *self._rest = np.broadcast_arrays(*np.atleast_1d(*columns))

    def log_size(self) -> np.ndarray:
        factor, base, power, extra = self._rest[:4]
        main = np.log(factor) + power * np.log(base)
        return main + np.log1p(extra * np.exp(-main))

    def block(self, index: int) -> Block:
        factor, base, power, extra, *values = (int(column[index]) for column in self._rest)
        parameters = tuple(zip(self._keys, values, strict=True))
        dimension, coherence = int(self.dimension[index]), float(self.coherence[index])
        return Block(self.family, parameters, dimension, factor * base**power + extra, coherence)


def members(d: int, epsilon: float) -> Iterator[Members]:
    """Tables that hold every useful block within d and ε > 0, and some that are not within them."""
    epsilon *= ROUNDING
    n = math.ceil(1 / epsilon)
    yield Members("simplex", {"n": n}, n, 1 / n, n + 1)
    for family, dimension, size, coherence in _EXCEPTIONAL:
        sections = {"n": dimension, "lines": size} if family == "leech" else {}
        yield Members(family, sections, dimension, coherence, size)
    yield polygon(int(math.pi / math.acos(min(epsilon, 1 - 1e-15))))
    yield cube(*np.mgrid[3:17, 2:33].reshape(2, -1))
    yield from _binary_codes(d, epsilon)
    yield from _equiangular_frames(d)
    yield _weil(d, epsilon)
    yield _devore(d, epsilon)
    yield _naimark(d, epsilon)


def polygon(lines: int) -> Members:
    return Members("polygon", {"lines": lines}, 2, math.cos(math.pi / lines), lines)


def cube(n: Any, m: Any) -> Members:
    """The midpoints of a grid of side m on n faces of the n-cube: any number of lines, loosely.

    Two of them have a 2×2 minor of at least (2 − 1/m)/m, which bounds the sine from below.
    """
    sine = (2 - 1 / m) / m / (1 + (n - 1) * (1 - 1 / m) ** 2)
    return Members("cube", {"n": n, "m": m}, n, np.sqrt(1 - sine**2), n, m, n - 1)


def _binary_codes(d: int, epsilon: float) -> Iterator[Members]:
    """Cosets of the first-order Reed–Muller code as ±1 vectors, and the axes beside them."""
    top = max(d.bit_length(), 5)
    m = np.arange(2, top, 2)
    yield Members("kerdock", {"m": m}, 2**m, 0.5 ** (m // 2), 1, 2, 2 * m - 1, 2**m)

    m, r = np.mgrid[4:top:2, 1:top].reshape(2, -1)
    m, r = m[2 * r < m], r[2 * r < m]
    bits = (r + 1) * (m - 1) + m
    yield Members(
        "delsarte-goethals", {"m": m, "r": r}, 2**m, 0.5 ** (m // 2 - r), 1, 2, bits, 2**m
    )

    m, r = np.mgrid[3:top:2, 1:top].reshape(2, -1)
    m, r = m[2 * r < m], r[2 * r < m]
    yield Members(
        "gold", {"m": m, "r": r}, 2**m, 0.5 ** ((m + 1) // 2 - r), 1, 2, (r + 1) * m, 2**m
    )

    # Serre's form of the Weil bound: each unit of genus adds ⌊2√q⌋ to a character sum.
    m = np.arange(3, top)
    step = np.floor(2 * np.sqrt(2.0**m)) / 2**m
    t = np.maximum(epsilon // step, 1).astype(int) + 1
    yield Members("dual-bch", {"m": m, "t": t}, 2**m, (t - 1) * step, 1, 2, t * m, 2**m)


@functools.lru_cache(maxsize=16)
def _equiangular_frames(d: int) -> tuple[Members, ...]:
    q = prime_powers(2 * d)
    q = q[q % 4 == 1]
    frames = [Members("paley", {"q": q}, (q + 1) // 2, 1 / np.sqrt(q), q + 1)]
    weight, rows = _weights(math.isqrt(2 * d))
    for t, usable in ((2, weight >= 2), (3, weight % 3 != 2)):
        s = weight[usable]
        v = (t - 1) * s + 1
        frames.append(Members("steiner", {"t": t, "v": v}, v * s // t, 1 / s, v * rows[usable]))
    return tuple(frames)


def _weil(d: int, epsilon: float) -> Members:
    """Odd polynomials with t terms over GF(p). Their entries reach √(2/p), so the axes fit too."""
    p = primes(d)[2:]
    step = 2 / np.sqrt(p)
    t = np.maximum(epsilon // step, 1).astype(int) + 1
    return Members("weil", {"p": p, "t": t}, p, (t - 1) * step, 1, p, t, p)


def _devore(d: int, epsilon: float) -> Members:
    """Graphs of polynomials of degree r over GF(q) at s points, each with Hadamard signs."""
    q, s, rows = _grids(d)
    r = np.maximum(np.floor(epsilon * s), 1).astype(int)
    return Members("devore", {"q": q, "s": s, "r": r}, q * s, r / s, rows, q, r + 1)


def _naimark(d: int, epsilon: float) -> Members:
    """The Naimark complement of t nearly unbiased bases from `_devore`, for k under 3d/2."""
    q, s, _ = _grids(d)
    t = np.maximum(np.ceil(1 / (epsilon * s)), 2).astype(int) + 1
    usable = (s <= q) & (t <= q) & (s % 2 == 0)
    q, s, t = q[usable], s[usable], t[usable]
    return Members(
        "naimark", {"q": q, "s": s, "t": t}, (t - 1) * q * s, 1 / ((t - 1) * s), t * q * s
    )


@functools.lru_cache(maxsize=16)
def _weights(limit: int) -> np.ndarray:
    """The lengths up to `limit` that have rows of signs, and how many each has."""
    pairs = [(s, rows) for s in range(2, limit + 1) if (rows := sign_rows(s))]
    return np.array(pairs, int).reshape(-1, 2).T


@functools.lru_cache(maxsize=16)
def _grids(d: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each q × s grid that fits. Past q = 4s, twice the s with twice the degree does better."""
    weight, rows = _weights(math.isqrt(d) + 1)
    q = prime_powers(2 * math.isqrt(d) + 2)[:, None]
    i, j = np.nonzero((weight <= q + 1) & (q <= 4 * weight) & (q * weight <= d))
    return q[i, 0], weight[j], rows[j]
