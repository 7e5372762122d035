"""Figures of `pack` and `sweep`."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np

from repcap_jax.report import canvas, text

if TYPE_CHECKING:
    from repcap_jax.packing.pack import Packing


def draw_trace(packing: "Packing", folder: Path) -> None:
    """ε as the run went on, above the proven floor."""
    with canvas.figure(folder, "trace") as figure:
        axes = figure.subplots()
        if len(packing.trace):
            axes.plot(np.arange(1, len(packing.trace) + 1), packing.trace, label=packing.origin)
        result = f"result: {packing.epsilon:.4g}"
        axes.axhline(packing.epsilon, color=canvas.COLORS[1], linestyle="--", lw=1, label=result)
        bound = f"lower bound: {packing.lower_bound:.4g}"
        axes.axhline(packing.lower_bound, color="black", linestyle=":", lw=1, label=bound)
        axes.set_xlabel("trials" if packing.method == "random" else "gradient evaluations")
        axes.set(ylabel="ε = max |cos|", title=f"k = {packing.k:,}, d = {packing.d:,}")
        axes.legend()


def draw_sweep(rows: Sequence[Mapping[str, Any]], folder: Path) -> None:
    """ε against k, with a line for each d and a panel for each method and settings."""
    panels = collections.defaultdict(list)
    for row in rows:
        panels[f"{row['method']} (settings {row['settings']})"].append(row)
    widths = sorted({row["d"] for row in rows})
    colors = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(widths)))
    with canvas.figure(folder, "sweep", (1.5 + 4 * len(panels), 3.6)) as figure:
        grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        lines = {}
        for axes, (title, members) in zip(grid, panels.items(), strict=True):
            for d, color in zip(widths, colors, strict=True):
                points = np.array([(r["k"], r["epsilon"]) for r in members if r["d"] == d])
                if len(points):
                    ks = np.unique(points[:, 0])
                    means = [points[points[:, 0] == k, 1].mean() for k in ks]
                    (lines[d],) = axes.plot(ks, means, color=color, label=f"d = {d}")
                    axes.plot(*points.T, ".", color=color)
            axes.set(xscale="log", xlabel="vectors k", title=text.for_figure(title))
            canvas.label_log_axis(axes.xaxis, *axes.get_xlim())
        grid[0].set(ylabel="ε = max |cos|", ylim=(0, None))
        figure.legend(handles=[lines[d] for d in widths], loc="outside right center")
