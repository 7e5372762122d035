"""The look that all figures share, and how they are saved. No global matplotlib state changes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from repcap_jax.storage import atomic_write

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")

_STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 200,
    "text.usetex": False,
}


@contextlib.contextmanager
def figure(folder: Path, name: str, size: tuple[float, float] = (5.5, 3.6)) -> Iterator[Figure]:
    """Yields a figure of `size` inches, then writes it to `folder` as NAME.png and NAME.pdf."""
    with matplotlib.rc_context(_STYLE):
        canvas = Figure(figsize=size, layout="constrained")
        yield canvas
        for suffix in ("png", "pdf"):
            with atomic_write(folder / f"{name}.{suffix}") as file:
                canvas.savefig(file, format=suffix)
