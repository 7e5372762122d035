"""usage: python -m experiments.economies [--seeds=3] [flags]

What cheap products and a short history cost `descent` in ε. Each variant runs from the same starts
as float32 with the full history. On a CPU, the products round as bfloat16 and TF32 would.
"""

import math
import statistics
import sys
from typing import Any

import jax
import numpy as np
from absl import flags

from repcap_jax.cli import command
from repcap_jax.kernels.coherence import coherence
from repcap_jax.kernels.devices import row_mesh, tiling_for
from repcap_jax.kernels.tiles import PRECISIONS
from repcap_jax.packing import programs, recipes
from repcap_jax.packing.plan import FULL_HISTORY
from repcap_jax.packing.stages import Recipe

CELLS = ((800, 24), (500, 128))
STEPS = 1000
_USUAL = recipes.descent_recipe(STEPS, FULL_HISTORY)

VARIANTS = {
    **{name: recipes.with_precision(_USUAL, name, "gpu") for name in PRECISIONS[::-1]},
    "auto": recipes.with_precision(_USUAL, "auto", "gpu"),
    "every stage starts in bfloat16": recipes.with_cheap_starts(_USUAL, (math.inf, math.inf)),
    **{f"history of {pairs}": recipes.descent_recipe(STEPS, pairs) for pairs in (2, 1)},
}


def descend(k: int, d: int, seed: int, recipe: Recipe) -> tuple[float, list[int]]:
    """ε, and the evaluations at each precision."""
    device = tuple(jax.devices()[:1])
    program = programs.Program(recipe, tiling_for(k, d, device), d, row_mesh(device))
    rows = np.zeros(program.shape, np.float32)
    rows[:k] = np.random.default_rng(seed).standard_normal((k, d))
    state, counts = programs.starter(program)(jax.numpy.asarray(rows)), [0] * len(PRECISIONS)
    while state.stage < len(recipe.powers) and state.evaluations < STEPS:
        level = int(state.level)
        state = programs.on_mesh(program, PRECISIONS[level])(state, STEPS, 0.0)
        counts[level] += int(state.evaluations) - sum(counts)
    return float(coherence(np.asarray(state.best)[:k], devices=device)), counts


def run(options: flags.FlagValues, arguments: list[str]) -> int:
    command.no_arguments(arguments)
    rows: list[dict[str, Any]] = []
    with command.progress() as progress:
        for k, d in CELLS:
            found: dict[str, np.ndarray] = {}
            for name, variant in VARIANTS.items():
                progress(name, len(rows), len(CELLS) * len(VARIANTS))
                runs = [descend(k, d, seed, variant) for seed in range(options.seeds)]
                found[name] = np.array([epsilon for epsilon, _ in runs])
                counts = np.mean([counts for _, counts in runs], axis=0).round().astype(int)
                loss = 100 * (found[name] / found["float32"] - 1)
                rows.append(
                    {
                        "k": k,
                        "d": d,
                        "variant": name,
                        "epsilon": found[name].mean(),
                        "percent_looser": loss.mean(),
                        "standard_error": statistics.stdev(loss.tolist()) / math.sqrt(len(loss)),
                        **{f"{p}_steps": n for p, n in zip(PRECISIONS, counts, strict=True)},
                    }
                )
    command.print_rows(rows, options)
    return command.SUCCESS


def define_flags() -> flags.FlagValues:
    options = command.output_flags(figures=False)
    flags.DEFINE_integer("seeds", 3, "Starts for each variant.", 2, None, options)
    return options


if __name__ == "__main__":
    sys.exit(command.execute(__doc__, define_flags(), run, sys.argv[1:]))
