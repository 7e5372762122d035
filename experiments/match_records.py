"""usage: python -m experiments.match_records --reference=line_packing_records.csv [flags]

Packs a seeded sample of the cells of a table of best known line packings with --method=best, and
gives each cell's gap to its record. The search never sees the record. Run again, it packs only
the cells that are missing.
"""

import statistics
import sys

import numpy as np
from absl import flags

from experiments import comparison
from experiments.comparison import Cell, Row
from repcap_jax.cli import command


def define_flags() -> flags.FlagValues:
    options = comparison.define_flags("match_records", "The records: k, d and coherence.")
    flags.DEFINE_integer("cells", 60, "How many cells to draw.", 1, flag_values=options)
    flags.DEFINE_integer("restarts", None, "As in `repcap pack`.", 1, flag_values=options)
    return options


def sample(records: dict[Cell, float], count: int, seed: int) -> list[Cell]:
    """A larger sample begins with the smaller, whatever the order of the table's rows."""
    cells = sorted(records)
    return [cells[i] for i in np.random.default_rng(seed).permutation(len(cells))[:count]]


def tabulate(records: dict[Cell, float], results: list[Row]) -> list[Row]:
    return [
        {
            "k": row["k"],
            "d": row["d"],
            "epsilon": round(row["epsilon"], 8),
            "gap_percent": comparison.gap_percent(row["epsilon"], records[row["k"], row["d"]]),
            "origin": row["origin"],
            "steps": row["steps"],
            "seconds": round(row["seconds"], 1),
        }
        for row in sorted(results, key=lambda row: (row["d"], row["k"]))
    ]


def run(options: flags.FlagValues, arguments: list[str]) -> int:
    records = comparison.read_reference(options, arguments)
    settings = {"method": "best", "restarts": options.restarts}
    tasks = [(cell, settings) for cell in sample(records, options.cells, options.seed)]
    table, status = comparison.run_tasks(tasks, lambda done: tabulate(records, done), options)
    if table:
        gaps = [row["gap_percent"] for row in table]
        command.note(
            f"Over {len(gaps)} cells the median gap is {statistics.median(gaps):.4f}% (target: "
            f"0.1%), {sum(gap <= 1 for gap in gaps) / len(tasks):.0%} are within 1% (target: 80%), "
            f"and the slowest took {max(row['seconds'] for row in table)} s (limit: 30 s)."
        )
    return status


if __name__ == "__main__":
    sys.exit(command.execute(__doc__, define_flags(), run, sys.argv[1:]))
