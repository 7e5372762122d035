"""usage: python -m benchmarks.embeddings [--parts=pass,epsilon,memory] [flags]

  pass     the whole similarity analysis of GPT-2, against the GEMM rate and FAISS's flat index
  epsilon  `repcap capacity` on xlm-roberta-base once its bytes are local, start-up included
  memory   the similarity analysis at a tenth of, and at all of, xlm-roberta-base's 250,002 rows

The models are fetched before anything is timed.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from benchmarks import timing
from repcap_jax.cli import command
from repcap_jax.embeddings.matrix import open_matrix
from repcap_jax.embeddings.similarity import similarity

Row = dict[str, Any]

_SIMILARITY = "from repcap_jax.embeddings.similarity import similarity; similarity({!r})"


def define_flags() -> flags.FlagValues:
    options = timing.part_flags(PARTS)
    flags.DEFINE_string("model", "openai-community/gpt2", "The source for `pass`.", options)
    flags.DEFINE_string("large", "FacebookAI/xlm-roberta-base", "That for the others.", options)
    flags.DEFINE_integer("repeats", 3, "Timed calls of each side.", 1, flag_values=options)
    return options


def _row(measure: str, value: float, target: str | None = None) -> Row:
    return {"measure": measure, "value": value, "target": target}


def _faiss_nearest(vectors: np.ndarray) -> np.ndarray:
    """The cosine of each row's nearest neighbour. The first hit is the row itself, or its twin."""
    import faiss

    units = vectors.copy()
    faiss.normalize_L2(units)
    index = faiss.IndexFlatIP(units.shape[1])
    index.add(units)
    return index.search(units, 2)[0][:, 1]


def full_pass(source: str, repeats: int) -> list[Row]:
    vectors = np.asarray(open_matrix(source).values[:], np.float32)
    vectors = vectors[vectors.any(axis=1)]
    count, d = vectors.shape
    found: dict[str, np.ndarray] = {}
    times = timing.side_by_side(
        {
            "ours": lambda: found.update(ours=similarity(vectors).nearest_cosine),
            "faiss": lambda: found.update(faiss=_faiss_nearest(vectors)),
        },
        repeats,
    )
    np.testing.assert_allclose(found["ours"], found["faiss"], atol=1e-5)
    ours, faiss, gemm = times["ours"].median, times["faiss"].median, timing.gemm_rate()
    alone = timing.in_fresh_process(_SIMILARITY.format(source))
    return [
        _row("float32 GEMM, GFLOP/s", gemm / 1e9),
        _row(f"similarity of {count} × {d}, s", ours),
        _row("its share of the GEMM rate, counting V²d", count**2 * d / ours / gemm, "≥ 0.5"),
        _row("FAISS flat index, s", faiss),
        _row("speed-up over FAISS", faiss / ours, "≥ 2"),
        _row("similarity from the source, peak GB", alone["peak_bytes"] / 1e9, "< 1.5"),
    ]


def epsilon(source: str) -> list[Row]:
    matrix = open_matrix(source)
    matrix.values[:1]
    # A cached measurement would time nothing.
    alone = timing.in_fresh_process(
        "from repcap_jax.cli.main import run; from repcap_jax.embeddings import survey\n"
        "survey._recall = lambda *_: None\n"
        f"assert run(['capacity', {source!r}]) == 0"
    )
    return [
        _row("capacity of {} × {}, s".format(*matrix.shape), alone["seconds"], "< 15"),
        _row("its peak GB", alone["peak_bytes"] / 1e9, "< 1.5"),
    ]


def memory(source: str) -> list[Row]:
    matrix, rows, peaks = open_matrix(source), [], []
    count, d = matrix.shape
    with tempfile.TemporaryDirectory() as folder:
        for size in (count // 10, count):
            path = Path(folder) / "rows.npy"
            np.save(path, np.asarray(matrix.values[:size], np.float32))
            alone = timing.in_fresh_process(_SIMILARITY.format(str(path)))
            peaks.append(alone["peak_bytes"])
            rows.append(_row(f"similarity of {size} × {d}, s", alone["seconds"]))
            rows.append(_row("its peak GB", alone["peak_bytes"] / 1e9))
    growth = (peaks[1] - peaks[0]) / ((count - count // 10) * d)
    return [*rows, _row("bytes for each further entry of V·d", growth)]


PARTS: dict[str, timing.Part] = {
    "pass": lambda options: full_pass(options.model, options.repeats),
    "epsilon": lambda options: epsilon(options.large),
    "memory": lambda options: memory(options.large),
}


def run(options: flags.FlagValues, arguments: list[str]) -> int:
    return timing.run_parts(PARTS, options, arguments)


if __name__ == "__main__":
    sys.exit(command.execute(__doc__, define_flags(), run, sys.argv[1:]))
