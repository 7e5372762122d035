"""The optimiser's loop, compiled for one run over a mesh or for a run on each device."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from repcap_jax.kernels import devices as layout
from repcap_jax.kernels.coherence import coherence_on_mesh
from repcap_jax.kernels.penalty import Evaluation, evaluate_function, evaluate_log_norm
from repcap_jax.kernels.powers import Exponent, StagedExponent
from repcap_jax.kernels.tiles import Tiling, unit_rows
from repcap_jax.packing import stages
from repcap_jax.packing.job import gaussian_rows
from repcap_jax.packing.snapshot import holds_rows
from repcap_jax.packing.stages import Recipe, State


@dataclasses.dataclass(frozen=True)
class Program:
    """A recipe at one shape. Only the kernel is written per device: XLA shards the optimiser."""

    recipe: Recipe
    tiling: Tiling
    d: int
    mesh: Mesh
    platform: str

    @property
    def shape(self) -> tuple[int, int]:
        return self.tiling.padded_rows, self.d

    def abstract_state(self) -> State:
        """The state's shapes and shardings."""
        rows = jax.ShapeDtypeStruct(self.shape, jnp.float32)

        def placed(leaf: Any) -> Any:
            spec = [None] * (leaf.ndim - 2) + [layout.AXIS] if holds_rows(leaf, self.shape) else []
            sharding = NamedSharding(self.mesh, jax.P(*spec))
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        start = functools.partial(stages.initial_state, recipe=self.recipe)
        state = jax.eval_shape(start, rows, jax.ShapeDtypeStruct((), jnp.int32))
        return jax.tree.map(placed, state)

    def exponent(self, stage: Array) -> Exponent | StagedExponent:
        """Squaring pays on a CPU. An accelerator waits for memory, and for the host to branch."""
        staged = StagedExponent(self.recipe.powers, stage)
        return staged if self.platform == "cpu" else Exponent(staged.p)

    def evaluate(self, rows: Array, stage: Array, level: Array) -> Evaluation:
        specs = Evaluation(layout.SHARED, layout.ROWS, layout.SHARED)  # type: ignore[arg-type]
        branches = [
            layout.over_rows(functools.partial(self._evaluate, precision=name), self.mesh, specs)
            for name in self.recipe.precisions
        ]
        return lax.switch(level, branches, rows, stage)

    def _evaluate(self, rows: Array, stage: Array, axis: str | None, precision: str) -> Evaluation:
        recipe = self.recipe
        options: dict[str, Any] = {"axis": axis, "precision": precision}
        if recipe.penalty is not None:
            return evaluate_function(rows, recipe.penalty, self.tiling, **options)
        seen = evaluate_log_norm(rows, self.exponent(stage), self.tiling, **options)
        if not recipe.raw:
            return seen
        total = jnp.exp(recipe.powers[0] * seen.loss)
        return Evaluation(total, recipe.powers[0] * total * seen.gradient, seen.coherence)

    def advance(self, before: State, until: Array, target: Array) -> State:
        state = stages.advance(before, until, target, self.recipe, self.evaluate)
        if self.recipe.precisions == ("float32",):
            return state
        # An ε from cheap products must neither meet the target nor outrank later, finer ones.
        exact = lax.cond(
            (state.level > before.level) | (state.best_epsilon <= target),
            lambda: coherence_on_mesh(state.best, self.tiling, self.mesh),
            lambda: state.best_epsilon,
        )
        return state._replace(best_epsilon=exact)


def _shardings(program: Program) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, program.abstract_state())


def _jit(function: Callable[..., Any], mesh: Mesh, **options: Any) -> Any:
    return layout.jit_for(layout.platform_of(mesh), function, **options)


@functools.lru_cache(maxsize=32)
def sampler(tiling: Tiling, d: int, mesh: Mesh) -> Any:
    """Turns a job's entropy into its Gaussian rows."""
    sample = functools.partial(gaussian_rows, k=tiling.k, shape=(tiling.padded_rows, d))
    return _jit(sample, mesh, out_shardings=NamedSharding(mesh, layout.ROWS))


@functools.lru_cache(maxsize=32)
def finisher(tiling: Tiling, mesh: Mesh) -> Any:
    """Turns rows into the unit rows that are returned, and their ε."""

    def finish(rows: Array) -> tuple[Array, Array]:
        units = lax.optimization_barrier(unit_rows(rows)[0])
        return units, coherence_on_mesh(units, tiling, mesh)

    shardings = NamedSharding(mesh, layout.ROWS), NamedSharding(mesh, layout.SHARED)
    return _jit(finish, mesh, out_shardings=shardings)


@functools.lru_cache(maxsize=32)
def starter(program: Program) -> Any:
    start = functools.partial(stages.initial_state, recipe=program.recipe)
    return _jit(start, program.mesh, out_shardings=_shardings(program))


@functools.lru_cache(maxsize=32)
def on_mesh(program: Program) -> Any:
    """`program.advance` over its mesh. The state's buffers are reused for the result."""
    return _jit(program.advance, program.mesh, out_shardings=_shardings(program), donate_argnums=0)


@functools.lru_cache(maxsize=8)
def on_each(program: Program, devices: tuple[Any, ...]) -> Any:
    """`program.advance` for a stack of states, one on each of `devices`."""
    return jax.pmap(program.advance, in_axes=(0, None, None), devices=devices, donate_argnums=0)


def compile_all(program: Program) -> None:
    """Compiles side by side what a run on the mesh will call. JAX keeps the results."""
    state, tiling, mesh = program.abstract_state(), program.tiling, program.mesh
    lowered = [
        on_mesh(program).lower(state, np.int32(0), np.float32(0)),
        sampler(tiling, program.d, mesh).lower(np.zeros(2, np.uint32)),
        starter(program).lower(state.rows, np.int32(0)),
        finisher(tiling, mesh).lower(state.rows),
    ]
    with ThreadPoolExecutor(len(lowered)) as pool:
        list(pool.map(lambda each: each.compile(), lowered))
