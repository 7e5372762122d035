"""The host's side of an optimisation: restarts, pauses and checkpoints around the device's loop."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array

from repcap_jax.errors import StalledError
from repcap_jax.kernels import devices as layout
from repcap_jax.kernels.blocks import read_block
from repcap_jax.packing import programs, recipes, snapshot
from repcap_jax.packing.job import Job, Outcome
from repcap_jax.packing.programs import Program
from repcap_jax.packing.stages import State

# The loop aims this far under the target, so that the ε measured afterwards meets it too.
_TARGET_MARGIN = 3e-7

_PARALLEL = 1 - 1e-5  # a cosine that float32 may not tell from 1
_NUDGE = 1e-4


def optimise(job: Job, *, start: Any = None, **custom: Any) -> Outcome:
    """Runs the job's recipe from each of its starts, and returns the tightest packing.

    `start` replaces the first run's Gaussian rows, and `custom` goes to `descent_recipe`.
    """
    program, lanes = prepare(job, **custom)
    return _Optimisation(job, program, lanes, start).run(job.settings.restarts or 1)


def prepare(job: Job, **custom: Any) -> tuple[Program, tuple[Any, ...]]:
    """Plans the job and compiles for it. Returns its program, and a device for each run at once."""
    settings = job.settings
    runs = settings.restarts or 1
    lanes = job.devices[:runs] if job.spreads(runs) else job.devices[:1]
    plan = job.plan(settings.method, alone=len(lanes) > 1)
    if settings.method == "paper":
        recipe = recipes.paper_recipe(job.k, job.d, settings)
    else:
        recipe = recipes.descent_recipe(settings.steps or 0, plan.history, **custom)
    recipe = recipes.with_precision(recipe, settings.precision or "auto", lanes[0].platform)
    mesh = layout.row_mesh(lanes[:1]) if len(lanes) > 1 else job.mesh
    program = Program(recipe, plan.tiling, job.d, mesh, lanes[0].platform)
    # Hosts must compile in one order, and other threads do not see a local float64 setting.
    if len(lanes) == 1 and not job.team.shared and not jax.enable_x64.value:
        programs.compile_all(program)
    return program, lanes


@dataclasses.dataclass
class _Optimisation:
    """Runs go in groups of one for each lane. With one lane, a run spans the program's mesh."""

    job: Job
    program: Program
    lanes: tuple[Any, ...]
    start: Any
    finished: int = 0
    champion: Outcome | None = None  # its `steps` are those of all finished runs

    def run(self, runs: int) -> Outcome:
        self._load_champion()
        target = self.job.settings.target or 0
        while self.finished < runs and not (self.champion and self.champion.epsilon <= target):
            group = range(self.finished, min(self.finished + len(self.lanes), runs))
            for state in self._run_group(group, runs):
                self._judge(state)
            self.finished = group.stop
        assert self.champion is not None
        return self.champion

    def _run_group(self, group: range, runs: int) -> list[State]:
        job, recipe = self.job, self.program.recipe
        state = self._join(group)
        target = np.float32((job.settings.target or 0) - _TARGET_MARGIN)
        stride = 1
        while True:
            scalars = (state.evaluations, state.stage, state.best_epsilon)
            counts, stage, best = map(np.atleast_1d, jax.device_get(scalars))
            running = (stage < len(recipe.powers)) & (counts < recipe.steps) & (best > target)
            if not running.any():
                return self._split(state, len(group))
            done = int(counts[running].min())
            if done == 1 and recipe.raw:
                recipes.require_adam_moves(state, recipe)
            if done > 0:
                save = functools.partial(self._save, state=state, group=group)
                share = self.finished + len(group) * done / recipe.steps
                stride = job.pause(stride, share, runs, save)
            until = np.int32(min(done + stride, recipe.steps))
            state = self._advance()(state, until, target)

    def _advance(self) -> Any:
        if len(self.lanes) == 1:
            return programs.on_mesh(self.program)
        return programs.on_each(self.program, self.lanes)

    def _join(self, group: range) -> State:
        if len(self.lanes) == 1:
            return self._begin(group[0])
        # Spare lanes repeat the last run, which keeps the shape and so the compiled program.
        parts: list[list[Array]] = []
        for lane, device in enumerate(self.lanes):
            leaves, tree = jax.tree.flatten(self._begin(group[min(lane, len(group) - 1)]))
            parts.append([jax.device_put(np.asarray(leaf)[None], device) for leaf in leaves])
        sharding = NamedSharding(layout.row_mesh(self.lanes), layout.ROWS)
        stacked = [
            jax.make_array_from_single_device_arrays((len(x), *x[0].shape[1:]), sharding, list(x))
            for x in zip(*parts, strict=True)
        ]
        return jax.tree.unflatten(tree, stacked)

    def _split(self, state: State, count: int) -> list[State]:
        """The states of the first `count` lanes, on the host."""
        if len(self.lanes) == 1:
            return [state]
        whole = jax.device_get(state)
        return [jax.tree.map(lambda x, lane=lane: x[lane], whole) for lane in range(count)]

    def _draw(self, run: int) -> Array:
        program = self.program
        return programs.sampler(program.tiling, program.d, program.mesh)(self.job.entropy(run))

    def _own_start(self) -> Array:
        program = self.program
        rows = layout.place_rows(
            lambda *span: read_block(self.start, *span)[0], program.d, program.tiling, program.mesh
        )
        if program.recipe.raw:
            return rows
        # Rows on one line feel the same forces, and none between them, so they would never part.
        units, epsilon = programs.finisher(program.tiling, program.mesh)(rows)
        return units + _NUDGE * program.d**-0.5 * self._draw(0) if epsilon > _PARALLEL else units

    def _begin(self, run: int) -> State:
        job, program = self.job, self.program

        def blank() -> State:
            rows = self._own_start() if run == 0 and self.start is not None else self._draw(run)
            stage = recipes.first_stage(program.recipe, job.settings.target)
            return programs.starter(program)(rows, np.int32(stage))

        loaded = self._load(f"run{run}", blank)
        if loaded is None:
            return blank()
        state, _, skipped = loaded
        if skipped:  # the history has another length on these devices: gather it anew
            state = state._replace(fresh=state.fresh | True)
        return state

    def _judge(self, state: State) -> None:
        program, count = self.program, int(state.evaluations)
        if not (np.isfinite(state.loss) and np.isfinite(state.best_epsilon)):
            raise StalledError(
                f"The loss became {float(state.loss)} within {count} evaluations. Use a penalty "
                "that is finite on [-1, 1], or an optimiser that takes smaller steps."
            )
        # The paper records where its last step ends.
        chosen = state.rows if program.recipe.raw else state.best
        chosen = jax.device_put(chosen, NamedSharding(program.mesh, layout.ROWS))
        rows, measured = programs.finisher(program.tiling, program.mesh)(chosen)
        epsilon = float(measured)
        origin = "paper" if program.recipe.raw else "descent"
        outcome = Outcome(rows, epsilon, count, np.array(state.trace)[:count], origin)
        if self.champion:
            winner = outcome if epsilon < self.champion.epsilon else self.champion
            outcome = winner._replace(steps=self.champion.steps + count)
        self.champion = outcome

    def _save(self, folder: Path, *, state: State, group: range) -> None:
        job = self.job
        where = (job.k, self.program.shape, job.team)
        notes: dict[str, Any] = {"seconds": job.seconds}
        if self.champion:
            rows, epsilon, steps, trace, origin = self.champion
            tally = {"finished": self.finished, "epsilon": epsilon, "steps": steps}
            tally_notes = {**notes, **tally, "origin": origin, "trace": trace.tolist()}
            snapshot.save(folder / "champion.npz", {"rows": rows}, tally_notes, *where)
        for run, lane in zip(group, self._split(state, len(group)), strict=True):
            snapshot.save(folder / f"run{run}.npz", lane, notes, *where)
        if job.team.leads:
            for run in range(self.finished):
                (folder / f"run{run}.npz").unlink(missing_ok=True)

    def _load(self, name: str, blank: Any) -> tuple[Any, Any, set[str]] | None:
        job = self.job
        if job.checkpoint is None:
            return None
        path = job.checkpoint / f"{name}.npz"
        loaded = snapshot.load(path, blank, job.k, self.program.shape, job.team)
        if loaded:
            job.earlier_seconds = max(job.earlier_seconds, loaded[1]["seconds"])
        return loaded

    def _load_champion(self) -> None:
        if loaded := self._load("champion", lambda: {"rows": self._draw(0)}):
            tree, notes, _ = loaded
            trace = np.array(notes["trace"], np.float32)
            self.finished = notes["finished"]
            self.champion = Outcome(
                tree["rows"], notes["epsilon"], notes["steps"], trace, notes["origin"]
            )
