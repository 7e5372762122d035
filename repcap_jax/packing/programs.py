"""The optimiser's loop, compiled for one run over a mesh or for a run on each device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from repcap_jax.kernels import devices as layout
from repcap_jax.kernels.coherence import coherence_on_mesh
from repcap_jax.kernels.penalty import Evaluation, evaluate_function, evaluate_log_norm
from repcap_jax.kernels.powers import StagedExponent
from repcap_jax.kernels.tiles import PRECISIONS, Tiling
from repcap_jax.packing import stages
from repcap_jax.packing.snapshot import holds_rows
from repcap_jax.packing.stages import Recipe, State


@dataclasses.dataclass(frozen=True)
class Program:
    """A recipe at one shape. Only the kernel is written per device: XLA shards the optimiser."""

    recipe: Recipe
    tiling: Tiling
    d: int
    mesh: Mesh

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

        state = jax.eval_shape(functools.partial(stages.initial_state, recipe=self.recipe), rows)
        return jax.tree.map(placed, state)

    def _evaluate(self, rows: Array, stage: Array, axis: str | None, precision: str) -> Evaluation:
        recipe = self.recipe
        options: dict[str, Any] = {"axis": axis, "precision": precision}
        if recipe.penalty is not None:
            return evaluate_function(rows, recipe.penalty, self.tiling, **options)
        exponent = StagedExponent(recipe.powers, stage)
        seen = evaluate_log_norm(rows, exponent, self.tiling, **options)
        if not recipe.raw:
            return seen
        total = jnp.exp(recipe.powers[0] * seen.loss)
        return Evaluation(total, recipe.powers[0] * total * seen.gradient, seen.coherence)

    def advance(self, state: State, until: Array, target: Array, *, precision: str) -> State:
        level = PRECISIONS.index(precision)
        per_device = functools.partial(self._evaluate, precision=precision)
        specs = Evaluation(layout.SHARED, layout.ROWS, layout.SHARED)  # type: ignore[arg-type]
        objective = layout.over_rows(per_device, self.mesh, specs)
        state = stages.advance(state, until, level, target, self.recipe, objective)
        if precision == "float32":
            return state
        # An ε from cheap products must neither meet the target nor outrank later, exact ones.
        exact = lax.cond(
            (state.level != level) | (state.best_epsilon <= target),
            lambda: coherence_on_mesh(state.best, self.tiling, self.mesh),
            lambda: state.best_epsilon,
        )
        return state._replace(best_epsilon=exact)


def _shardings(program: Program) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, program.abstract_state())


@functools.lru_cache(maxsize=32)
def starter(program: Program) -> Callable[[Array], State]:
    start = functools.partial(stages.initial_state, recipe=program.recipe)
    return jax.jit(start, out_shardings=_shardings(program))


@functools.lru_cache(maxsize=32)
def on_mesh(program: Program, precision: str) -> Any:
    """`program.advance` over its mesh. The state's buffers are reused for the result."""
    advance = functools.partial(program.advance, precision=precision)
    return jax.jit(advance, out_shardings=_shardings(program), donate_argnums=0)


@functools.lru_cache(maxsize=8)
def on_each(program: Program, precision: str, devices: tuple[Any, ...]) -> Any:
    """`program.advance` for a stack of states, one on each of `devices`."""
    advance = functools.partial(program.advance, precision=precision)
    return jax.pmap(advance, in_axes=(0, None, None), devices=devices, donate_argnums=0)
