"""Which tasks a sweep has: its cells and seeds, and this job's share of them."""

from collections.abc import Iterable
from typing import Any

from repcap_jax.errors import InputError, require_integer
from repcap_jax.packing.plan import cost
from repcap_jax.packing.settings import Settings, require_cell, require_seed
from repcap_jax.packing.store import Task


def list_tasks(
    cells: Iterable[Any],
    seeds: int | Iterable[int],
    shard: tuple[int, int] | None,
    settings: Settings,
) -> list[Task]:
    """Every (k, d, seed) once, in the order given."""
    seed_list = [require_seed(seed) for seed in (seeds if isinstance(seeds, Iterable) else [seeds])]
    pairs = [require_cell(*_pair(cell, "Each cell", "(k, d)")) for cell in cells]
    tasks = list(dict.fromkeys(Task(k, d, seed) for k, d in pairs for seed in seed_list))
    if not tasks:
        raise InputError("The sweep is empty. Give at least one (k, d) cell and one seed.")
    if shard is None:
        return tasks
    index, count = (require_integer("shard", n, 0) for n in _pair(shard, "shard", "(I, N)"))
    if index >= count:
        raise InputError(f"Shard {index}/{count} does not exist: I in I/N runs from 0 to N − 1.")
    mine = _share(tasks, index, count, settings)
    return [task for task in tasks if task in mine]


def _pair(value: Any, name: str, form: str) -> tuple[Any, Any]:
    try:
        first, second = value
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a pair {form}, not {value!r}.") from None
    return first, second


def _share(tasks: list[Task], index: int, count: int, settings: Settings) -> set[Task]:
    """The dearest task goes to the least loaded shard. Every job of an array gets one answer."""
    loads, mine = [0.0] * min(count, len(tasks)), set()
    for task in sorted(tasks, key=lambda task: (-cost(task.k, task.d, settings), task)):
        lightest = loads.index(min(loads))
        loads[lightest] += cost(task.k, task.d, settings)
        if lightest == index:
            mine.add(task)
    return mine
