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
from repcap_jax.packing import programs, recipes
from repcap_jax.packing.plan import FULL_HISTORY

CELLS = ((800, 24), (500, 128))
STEPS = 1000
_POWERS = recipes.descent_recipe(STEPS, FULL_HISTORY).powers


def _up_to(precision: str, p: int) -> list[tuple[str, int]]:
    return recipes.cheap_phases(_POWERS, ((precision, p), ("float32", math.inf)))


def _always(precision: str) -> list[tuple[str, int]]:
    return [(precision, len(_POWERS) - 1)]


VARIANTS = {
    "float32": (_always("float32"), FULL_HISTORY),
    **{f"bfloat16 up to p = {p}": (_up_to("bfloat16", p), FULL_HISTORY) for p in (8, 32, 256)},
    "bfloat16 throughout": (_always("bfloat16"), FULL_HISTORY),
    "tf32 up to p = 256": (_up_to("tf32", 256), FULL_HISTORY),
    "tf32 throughout": (_always("tf32"), FULL_HISTORY),
    "auto, as on a GPU or TPU": (recipes.cheap_phases(_POWERS), FULL_HISTORY),
    **{f"history of {pairs}": (_always("float32"), pairs) for pairs in (2, 1)},
}


def descend(k: int, d: int, seed: int, phases: list[tuple[str, int]], history: int) -> float:
    device = tuple(jax.devices()[:1])
    recipe = recipes.descent_recipe(STEPS, history)
    program = programs.Program(recipe, tiling_for(k, d, device), d, row_mesh(device))
    rows = np.zeros(program.shape, np.float32)
    rows[:k] = np.random.default_rng(seed).standard_normal((k, d))
    state = programs.starter(program)(jax.numpy.asarray(rows))
    for precision, last in phases:
        state = programs.on_mesh(program, precision)(state, STEPS, last, 0.0)
    return float(coherence(np.asarray(state.best)[:k], devices=device))


def run(options: flags.FlagValues, arguments: list[str]) -> int:
    command.no_arguments(arguments)
    rows: list[dict[str, Any]] = []
    with command.progress() as progress:
        for k, d in CELLS:
            found: dict[str, np.ndarray] = {}
            for name, variant in VARIANTS.items():
                progress(name, len(rows), len(CELLS) * len(VARIANTS))
                found[name] = np.array([descend(k, d, s, *variant) for s in range(options.seeds)])
                loss = 100 * (found[name] / found["float32"] - 1)
                rows.append(
                    {
                        "k": k,
                        "d": d,
                        "variant": name,
                        "epsilon": found[name].mean(),
                        "percent_looser": loss.mean(),
                        "standard_error": statistics.stdev(loss.tolist()) / math.sqrt(len(loss)),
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
