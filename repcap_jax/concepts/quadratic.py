"""The distribution of a quadratic form in normals, by inverting its characteristic function."""

import math

import numpy as np

_TAIL = 16.0  # standard deviations, past which even a χ² with one degree has under 1e-5 left
_NEGLIGIBLE = 1e-4
_MOST_NODES = 8192


def probability_below(
    threshold: float, curvatures: np.ndarray, slopes_squared: np.ndarray, skewness: float
) -> float:
    """P(Y < threshold), to about 1e-4, for Y with mean 0, variance 1 and this skewness.

    Y is Σ (b_j·z_j + ½h_j·z_j²) over independent normals, centred, plus a scaled χ² that makes up
    the variance and the third cumulant that those terms leave. The integral is Gil-Pelaez's, by
    the midpoint rule, whose step sets the distance at which the tails fold back.
    """
    if abs(threshold) > _TAIL:
        return float(threshold > 0)
    h, b2, counts = curvatures, slopes_squared, np.ones(len(curvatures))
    variance_left = 1 - b2.sum() - h @ h / 2
    if variance_left > 1e-6:
        scale = (skewness - 3 * b2 @ h - (h**3).sum()) / (2 * variance_left)
        scale = math.copysign(max(abs(scale), 1e-7), scale)
        h, b2 = np.append(h, scale), np.append(b2, 0)
        counts = np.append(counts, 2 * variance_left / scale**2)

    step = 2 * math.pi / (abs(threshold) + _TAIL)
    total, start, stop = 0.0, 0, 32
    while True:
        nodes = np.arange(start, stop) + 0.5
        t = step * nodes
        th = t[:, None] * h
        damping = 1 / (1 + th * th)
        size = np.exp(-np.log1p(th * th) @ counts / 4 - t * t * (damping @ b2) / 2)
        phase = (np.arctan(th) - th) @ counts / 2 - t * t * ((damping * th) @ b2) / 2
        total += (size / nodes) @ np.sin(phase - t * threshold)
        if size[-1] < _NEGLIGIBLE or stop >= _MOST_NODES:
            return min(max(0.5 - total / math.pi, 0.0), 1.0)
        start, stop = stop, 2 * stop
