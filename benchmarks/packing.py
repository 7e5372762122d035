"""usage: python -m benchmarks.packing [--parts=kernel,memory,descent,paper] [flags]

kernel   value and gradient at p = 16, beside dense PyTorch under torch.compile (needs torch)
memory   the peak resident memory of one evaluation at k = 100,000, d = 64
descent  ε and evaluations, beside the published ε
paper    the authors' recipe, beside the published ε
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags

import repcap_jax
from benchmarks import timing
from repcap_jax.cli import command
from repcap_jax.errors import InputError
from repcap_jax.kernels.devices import tiling_for
from repcap_jax.kernels.penalty import evaluate_log_norm
from repcap_jax.kernels.powers import StagedExponent
from repcap_jax.packing.recipes import descent_recipe

CELLS = ((2000, 32), (2000, 128), (2000, 512), (4000, 256), (8000, 32))
PAPER_CELLS = ((2000, 32), (2000, 64), (2000, 128))
P = 16

Rows = list[dict[str, Any]]


def ours(rows: np.ndarray) -> Callable[[], Any]:
    """The kernel as `descent` runs it: one program for all its stages, the stage traced."""
    powers, tiling = (
        descent_recipe(1, 1).powers,
        tiling_for(len(rows), rows.shape[1], jax.devices()[:1]),
    )
    evaluate = jax.jit(lambda x, i: evaluate_log_norm(x, StagedExponent(powers, i), tiling))
    on_device, stage = jax.device_put((rows, np.int32(powers.index(P))))
    return lambda: evaluate(on_device, stage)[:2]


def compiled_torch(rows: np.ndarray) -> Callable[[], Any]:
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"

    def log_norm(x: Any) -> Any:
        units = x / x.norm(dim=1, keepdim=True)
        off_diagonal = ~torch.eye(len(x), dtype=torch.bool, device=device)
        gram = torch.where(off_diagonal, units @ units.T, 0)
        for _ in range(P.bit_length() - 1):  # squaring is several times as fast as torch.pow
            gram = gram * gram
        return gram.sum().log() / P

    torch.compiler.reset()
    compiled = torch.compile(log_norm, dynamic=False)
    leaf = torch.tensor(rows, device=device, requires_grad=True)

    def call() -> Any:
        loss = compiled(leaf)
        (gradient,) = torch.autograd.grad(loss, leaf)
        return loss.item(), gradient

    return call


def kernel(_: flags.FlagValues) -> Rows:
    rate, rows = timing.gemm_rate(), []
    for k, d in CELLS:
        start = np.random.default_rng(0).standard_normal((k, d), np.float32)
        calls = {"ours": ours(start), "torch": compiled_torch(start)}
        times = timing.side_by_side(calls, repeats=15)
        (loss, gradient), (peer_loss, peer_gradient) = (call() for call in calls.values())
        np.testing.assert_allclose(loss, peer_loss, rtol=1e-4)
        gap = np.linalg.norm(gradient - peer_gradient.cpu().numpy()) / np.linalg.norm(gradient)
        np.testing.assert_array_less(gap, 1e-3)
        rows.append(
            {
                "k": k,
                "d": d,
                "ms": 1e3 * times["ours"].median,
                "torch_ms": 1e3 * times["torch"].median,
                "ratio": times["torch"].median / times["ours"].median,
                "share_of_gemm": 3 * k * k * d / times["ours"].median / rate,
            }
        )
    command.note(f"GEMM rate: {rate / 1e9:.0f} GFLOP/s")
    return rows


def memory(_: flags.FlagValues) -> Rows:
    measured = timing.in_fresh_process(
        "import jax, numpy, repcap_jax\n"
        "rows = numpy.random.default_rng(0).standard_normal((100_000, 64), numpy.float32)\n"
        f"jax.block_until_ready(jax.value_and_grad(repcap_jax.gram_penalty)(rows, {P}))"
    )
    gigabytes = measured["peak_bytes"] / 1e9
    return [{"k": 100_000, "d": 64, "seconds": measured["seconds"], "peak_gb": gigabytes}]


def _beside_published(method: str, cells: Any, options: flags.FlagValues) -> Rows:
    published = {(k, d): e for k, d, e in json.loads(Path(options.published).read_text())}
    rows = []
    for k, d in cells:
        with command.progress() as progress:
            packing = repcap_jax.pack(k, d, method=method, progress=progress)
        reached = np.flatnonzero(packing.trace <= published[k, d])
        rows.append(
            {
                "k": k,
                "d": d,
                "epsilon": packing.epsilon,
                "published": published[k, d],
                "ratio": packing.epsilon / published[k, d],
                "steps": packing.steps,
                "steps_to_published": int(reached[0]) + 1 if len(reached) else None,
                "seconds": packing.seconds,
            }
        )
    return rows


PARTS: dict[str, timing.Part] = {
    "kernel": kernel,
    "memory": memory,
    "descent": lambda options: _beside_published("descent", CELLS, options),
    "paper": lambda options: _beside_published("paper", PAPER_CELLS, options),
}


def define_flags() -> flags.FlagValues:
    options = timing.part_flags(PARTS)
    flags.DEFINE_string("published", None, "The authors' optimized_packing.json.", options)
    return options


def run(options: flags.FlagValues, arguments: list[str]) -> int:
    if {"descent", "paper"} & set(options.parts) and not Path(options.published or "").is_file():
        raise InputError(
            "descent and paper need --published=optimized_packing.json, from "
            "github.com/Alex-Guha/representational-capacity. Or run --parts=kernel,memory."
        )
    return timing.run_parts(PARTS, options, arguments)


if __name__ == "__main__":
    sys.exit(command.execute(__doc__, define_flags(), run, sys.argv[1:]))
