"""Figures 3 and 4: the cosines of named pairs, and the neighbours of a token or an analogy."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from matplotlib import font_manager
from matplotlib.axes import Axes

from repcap_jax.report import canvas, text

if TYPE_CHECKING:
    from repcap_jax.embeddings.neighbors import Neighbors, PairCosines

_MOST_BARS, _MOST_PANELS = 60, 12
_LONGEST_LABEL, _LONGEST_TOKEN = 48, 16
_BAR_INCHES = 0.17


@functools.cache
def _glyphs() -> frozenset[int]:
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return frozenset(font.get_charmap())


def _shortened(label: str, longest: int) -> str:
    """The label as the font can show it: characters that it lacks become escapes, not boxes."""
    shown = "".join(c if ord(c) in _glyphs() else ascii(c)[1:-1] for c in text.printable(label))
    half = longest // 2
    return shown if len(shown) <= longest else f"{shown[: half - 1]}…{shown[-half:]}"


def drawable(label: str) -> str:
    return text.for_figure(_shortened(label, _LONGEST_LABEL))


def token_label(row: int, token: str | None) -> str:
    return f"id {row}" if token is None else _shortened(token.replace(" ", "␣"), _LONGEST_TOKEN)


def draw_bars(axes: Axes, labels: Sequence[str], cosines: Sequence[float], slots: int = 0) -> None:
    """One bar for each label, top down, with its value at its end."""
    bars = axes.barh(range(len(labels)), cosines, height=0.7)
    axes.bar_label(bars, fmt="%.3f", padding=2, fontsize=7)
    axes.set_yticks(range(len(labels)), [drawable(label) for label in labels], fontsize=8)
    axes.set(ylim=(max(len(labels), slots, 1) - 0.4, -0.6), xlabel="cosine similarity")
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.25)


def draw_panels(
    folder: Path, name: str, panels: Sequence[tuple[str, Sequence[str], Sequence[float]]]
) -> None:
    """A grid of bar charts, each a title, labels and cosines."""
    panels = panels[:_MOST_PANELS]
    across = 2 if len(panels) == 4 else min(len(panels), 3)
    down = -(-len(panels) // across)
    slots = min(max(len(labels) for _, labels, _ in panels), _MOST_BARS)
    size = (max(2.9 * across, 5.0), down * (0.9 + _BAR_INCHES * slots))
    with canvas.figure(folder, name, size) as figure:
        for index, (title, labels, cosines) in enumerate(panels):
            axes = figure.add_subplot(down, across, index + 1)
            draw_bars(axes, labels[:slots], cosines[:slots], slots)
            axes.set_title(drawable(title), fontsize=9, loc="right" if across > 1 else "center")


def draw_neighbors(folder: Path, results: Sequence["Neighbors"]) -> None:
    panels = [
        (
            f"Nearest to {result.query}",
            [token_label(row.id, row.token) for row in result.nearest],
            [row.cosine for row in result.nearest],
        )
        for result in results
    ]
    draw_panels(folder, "neighbors", panels)


def draw_pairs(folder: Path, result: "PairCosines") -> None:
    labels = [
        f"{token_label(pair.id, pair.token)} – {token_label(pair.other_id, pair.other_token)}"
        for pair in result.pairs
    ]
    draw_panels(folder, "pairs", [(result.origin.label, labels, [p.cosine for p in result.pairs])])
