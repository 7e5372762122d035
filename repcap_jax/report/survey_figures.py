"""Figure 5, d against ε, and ε over the steps of a training run."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from repcap_jax.embeddings.matrix import is_tied
from repcap_jax.embeddings.survey import training_step
from repcap_jax.report import canvas
from repcap_jax.report.similarity_figures import legend_below, line_style, size_with_legend
from repcap_jax.report.token_figures import drawable
from repcap_jax.theory.capacity import HIGH_CLASS, LOW_CLASS

if TYPE_CHECKING:
    from repcap_jax.embeddings.measure import Statistics
    from repcap_jax.embeddings.survey import Survey

_MARKERS = {True: ("tied", "o"), False: ("untied", "^"), None: ("tying unknown", "s")}


def draw_survey(folder: Path, survey: "Survey") -> None:
    with canvas.figure(folder, "dimension_epsilon", (6.0, 4.4)) as figure:
        _classes(figure, survey)
    runs: dict[str, list[tuple[int, Statistics]]] = {}
    for measurement in survey.measurements:
        run, step = training_step(measurement.origin.label)
        if step is not None:
            runs.setdefault(run, []).append((step, measurement.statistics))
    if runs := {run: points for run, points in runs.items() if len(points) > 1}:
        with canvas.figure(folder, "epsilon_by_step", size_with_legend(len(runs) + 2)) as figure:
            _training(figure, runs)


def _classes(figure: Figure, survey: "Survey") -> None:
    axes, measured = figure.subplots(), survey.measurements
    for index, (tied, (label, marker)) in enumerate(_MARKERS.items()):
        if points := [(m.statistics.d, m.epsilon) for m in measured if is_tied(m.head) is tied]:
            x, y = zip(*points, strict=True)
            axes.scatter(x, y, 22, canvas.COLORS[index], marker=marker, label=label, zorder=3)
    widths = [m.statistics.d for m in measured]
    span = np.geomspace(min(widths) / 1.3, max(widths) * 1.8)
    axes.plot(span, 2 / np.sqrt(span), color="0.4", linestyle=":", label="random rows")
    axes.axhspan(LOW_CLASS, HIGH_CLASS, color="0.93", zorder=0, label="between the classes")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.set(xlabel="model dimension d", ylabel="ε = μ + 2σ", xlim=(span[0], span[-1]))
    axes.set_ylim(min(0, *(m.epsilon for m in measured)), None)
    if correlation := survey.low_class_correlation():
        axes.set_title(
            f"Within the low class, r = {correlation.r:.2f} ({correlation.models} models)"
        )
    figure.legend(loc="outside lower center", ncols=5, fontsize=8, columnspacing=1.2)

    figure.draw_without_rendering()
    taken: list = []
    for m in measured:  # a name goes only where it covers no other
        name = drawable(m.origin.label.rstrip("/").rpartition("/")[2])
        note = axes.annotate(
            name, (m.statistics.d, m.epsilon), (5, 0), textcoords="offset points", va="center"
        )
        note.set(fontsize=6.5, in_layout=False)
        if (box := note.get_window_extent()).count_overlaps(taken):
            note.remove()
        else:
            taken.append(box)


def _training(figure: Figure, runs: dict[str, list[tuple[int, "Statistics"]]]) -> None:
    axes, handles = figure.subplots(), []
    for index, points in enumerate(runs.values()):
        steps, style = [step for step, _ in points], line_style(index)
        centered = np.array([s.epsilon_centered for _, s in points], float)
        handles += axes.plot(steps, [s.epsilon for _, s in points], marker="o", ms=3, **style)
        (dashed,) = axes.plot(steps, centered, color=style["color"], linestyle="--", linewidth=1)
        dotted = axes.axhline(points[0][1].epsilon_random, color="0.4", linestyle=":", linewidth=1)
    positive = [step for points in runs.values() for step, _ in points if step > 0]
    if positive and max(positive) > 100 * min(positive):
        axes.set_xscale("symlog", linthresh=min(positive), linscale=0.5)
    axes.set(xlabel="training step", ylabel="ε = μ + 2σ")
    labels = [drawable(run) or "ε" for run in runs]
    legend_below(figure, [*handles, dashed, dotted], [*labels, "centred", "random rows"])
