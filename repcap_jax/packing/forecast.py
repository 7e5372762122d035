"""What a sweep would take, cell by cell, before anything starts."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from repcap_jax.kernels.devices import jit_for
from repcap_jax.kernels.penalty import evaluate_log_norm
from repcap_jax.kernels.powers import Exponent
from repcap_jax.kernels.tiles import choose_tiling
from repcap_jax.packing import plan as planning
from repcap_jax.packing import recipes
from repcap_jax.packing.hosts import Team
from repcap_jax.packing.job import agreed_memory
from repcap_jax.packing.settings import Settings
from repcap_jax.packing.store import Shelf, Task

_NARROW, _WIDE = 32, 512


def _seconds_per_pair(d: int, device: Any, precision: str) -> tuple[float, float]:
    """One timed evaluation over k², and the seconds that it took to compile."""
    k = 2048 if device.platform == "cpu" else 16384
    tiling = choose_tiling(k, d, platform=device.platform)
    evaluate = jit_for(
        device.platform,
        lambda rows: evaluate_log_norm(rows, Exponent(16), tiling, precision=precision),
    )
    rows = jax.device_put(np.random.default_rng(0).standard_normal((k, d), np.float32), device)
    times = []
    for _ in range(4):
        began = time.perf_counter()
        jax.block_until_ready(evaluate(rows))
        times.append(time.perf_counter() - began)
    return min(times) / k**2, times[0] - min(times)


def _finest_precision(settings: Settings, platform: str) -> str:
    if settings.precision == "auto" and settings.method != "paper":
        return recipes.with_precision(recipes.descent_recipe(1, 1), "auto", platform).precisions[-1]
    return (settings.precision or "auto").replace("auto", "float32")


def forecast(
    tasks: Sequence[Task],
    settings: Settings,
    devices: tuple[Any, ...],
    out: Path | None,
    *,
    keep_vectors: bool,
) -> list[dict[str, Any]]:
    """A row for each task. Its time is for all its steps, from two timed kernels."""
    memory, method = agreed_memory(devices), settings.method
    local = next(device for device in devices if device.process_index == jax.process_index())
    precision = _finest_precision(settings, local.platform)
    (narrow, _), (wide, compilation) = (
        _seconds_per_pair(d, local, precision) for d in (_NARROW, _WIDE)
    )
    per_column = max(wide - narrow, wide / 2) / (_WIDE - _NARROW)
    shelf = Shelf(out, settings.as_dict()) if out else None

    def finished(task: Task) -> bool:
        record = shelf.read(task) if shelf else None
        return record is not None and (record.vectors is not None or not keep_vectors)

    done = Team.of(devices).by_leader(lambda: set(filter(finished, tasks)))

    def row(task: Task) -> dict[str, Any]:
        k, d, seed = task
        group = devices[:1] if planning.is_small(k, d, method, devices, memory) else devices
        orthonormal = k <= d and method in ("descent", "best")
        plan = planning.plan_on(k, d, "construct" if orthonormal else method, group, memory)
        per_pair = max(narrow + per_column * (d - _NARROW), narrow / 2)
        # Virtual CPU devices share the cores that one of them already uses.
        speedup = len(
            {device.process_index if device.platform == "cpu" else device for device in group}
        )
        seconds = planning.walks(k, d, settings) * k * k * per_pair / speedup + compilation
        return {
            "k": k,
            "d": d,
            "method": method,
            "seed": seed,
            "status": "done" if task in done else "pending" if plan.fits else "too large",
            "devices": len(group),
            "tile": plan.tiling.size,
            "history": plan.history,
            "memory_gb": plan.bytes_needed / 1e9,
            "estimated_seconds": round(seconds, 1),
        }

    return [row(task) for task in tasks]
