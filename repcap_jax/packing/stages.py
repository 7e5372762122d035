"""The optimiser's loop, as pure functions that run on the device.

All decisions (line search, stalls, the next p, the target) are taken here, from the state alone.
So the result does not depend on where the host pauses the loop, and a state is a checkpoint.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from repcap_jax.kernels.penalty import Evaluation
from repcap_jax.kernels.tiles import unit_rows

Objective = Callable[[Array, Array, Array], Evaluation]  # (rows, stage, level)

_ARMIJO = 1e-4
_TRIALS = 6  # failed trials after which a direction is given up


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What the loop does. Each distinct recipe compiles once for each shape.

    Attributes:
        powers: The exponent of each stage.
        shares: Each stage's claim on the evaluations that are left when it starts.
        steps: The most gradient evaluations, over all stages.
        window: Evaluations between two checks for a stall.
        tolerance: A stage has stalled when its loss falls by less than this per evaluation.
        history: Pairs that L-BFGS remembers, when there is no `optimizer`.
        optimizer: Replaces L-BFGS and its line search.
        penalty: A function of the cosine whose sum replaces the logarithm of the p-norm.
        raw: Minimise Σ|cos|^p itself, as the paper does.
        precisions: Of the products, the cheapest first. A stage that stalls goes on at the next.
        first_levels: The index of the precision that each stage starts at.
        rush: So many first stages are only for a run with a target.
    """

    powers: tuple[float, ...]
    shares: tuple[float, ...]
    steps: int
    window: int
    tolerance: float
    history: int = 0
    optimizer: Any = None
    penalty: Callable[[Array], Array] | None = None
    raw: bool = False
    precisions: tuple[str, ...] = ("float32",)
    first_levels: tuple[int, ...] = (0,)
    rush: int = 0

    @property
    def transformation(self) -> Any:
        if self.optimizer is not None:
            return optax.with_extra_args_support(self.optimizer)
        return optax.chain(optax.scale_by_lbfgs(self.history), optax.scale(-1))


class State(NamedTuple):
    rows: Float[Array, "rows d"]
    direction: Float[Array, "rows d"]  # the next trial is rows + direction
    best: Float[Array, "rows d"]
    optimizer: Any
    best_epsilon: Float[Array, ""]
    epsilon: Float[Array, ""]  # of `rows`, like the loss
    loss: Float[Array, ""]
    slope: Float[Array, ""]  # of the loss along `direction`
    evaluations: Int[Array, ""]
    stage: Int[Array, ""]
    stage_end: Int[Array, ""]  # the count of evaluations at which this stage gives way
    level: Int[Array, ""]  # the precision of the products
    fresh: Bool[Array, ""]  # nothing has been evaluated since the stage began or restarted
    lowest: Float[Array, ""]  # the stage's least loss
    checked: Float[Array, ""]  # `lowest` at the last check for a stall
    checked_at: Int[Array, ""]
    trace: Float[Array, " steps"]


def initial_state(rows: Float[Array, "rows d"], stage: Array, recipe: Recipe) -> State:
    rows = unit_rows(rows)[0]
    zero, unknown = jnp.zeros((), jnp.int32), jnp.full((), jnp.inf, rows.dtype)
    return State(
        rows=rows,
        direction=jnp.zeros_like(rows),
        best=rows,
        optimizer=recipe.transformation.init(rows),
        best_epsilon=unknown,
        epsilon=unknown,
        loss=unknown,
        slope=jnp.zeros((), rows.dtype),
        evaluations=zero,
        stage=stage,
        stage_end=_stage_end(stage, zero, recipe),
        level=_first_level(stage, recipe),
        fresh=jnp.ones((), bool),
        lowest=unknown,
        checked=unknown,
        checked_at=zero,
        trace=jnp.zeros(recipe.steps, rows.dtype),
    )


def _first_level(stage: Array, recipe: Recipe) -> Array:
    return jnp.asarray(recipe.first_levels, jnp.int32).at[stage].get(mode="clip")


def _stage_end(stage: Array, evaluations: Array, recipe: Recipe) -> Array:
    shares = recipe.shares
    part = jnp.asarray([share / sum(shares[i:]) for i, share in enumerate(shares)])[stage]
    # A stage's first steps only gather curvature, so a small budget goes to fewer stages.
    length = jnp.maximum(jnp.ceil(part * (recipe.steps - evaluations)), 6).astype(jnp.int32)
    return jnp.minimum(evaluations + length, recipe.steps)


def advance(
    state: State,
    until: Array,
    target: Array,
    recipe: Recipe,
    objective: Objective,
) -> State:
    """Runs until `until` evaluations, the end, the target, or a need for another precision."""
    level = state.level
    step = _quasi_newton_step if recipe.optimizer is None else _optax_step

    def running(state: State) -> Array:
        within = (state.evaluations < until) & (state.stage < len(recipe.powers))
        return within & (state.level == level) & (state.best_epsilon > target)

    def run_stage(state: State) -> State:
        if recipe.optimizer is None:
            state = _forget_if_fresh(state, recipe)

        def iterate(carry: tuple[State, Array]) -> tuple[State, Array]:
            state = _review(step(carry[0], recipe, objective), recipe)
            return state, ~state.fresh

        going = jnp.ones_like(state.fresh)
        return lax.while_loop(lambda c: c[1] & running(c[0]), iterate, (state, going))[0]

    return lax.while_loop(running, run_stage, state)


def _forget_if_fresh(state: State, recipe: Recipe) -> State:
    """Curvature measured at another p misleads, and rows grow as they move along tangents."""
    rows = unit_rows(state.rows)[0]
    clean = (rows, jnp.zeros_like(rows), recipe.transformation.init(rows))
    rows, direction, optimizer = jax.tree.map(
        functools.partial(jnp.where, state.fresh),
        clean,
        (state.rows, state.direction, state.optimizer),
    )
    return state._replace(rows=rows, direction=direction, optimizer=optimizer)


class _Search(NamedTuple):
    tried: Array
    upcoming: Array
    seen: Evaluation
    accepted: Array
    evaluations: Array
    trace: Array


def _line_search(state: State, recipe: Recipe, objective: Objective) -> _Search:
    """Backtracks from the full step, which nearly always stands: one evaluation an iteration."""

    def trial(search: _Search) -> _Search:
        t = search.upcoming
        seen = objective(state.rows + t * state.direction, state.stage, state.level)
        change = seen.loss - state.loss
        accepted = state.fresh | (change <= _ARMIJO * t * state.slope)
        vertex = -state.slope * t / (2 * (change - t * state.slope))
        shrink = jnp.clip(jnp.nan_to_num(vertex), 0.1, 0.5)
        held = jnp.where(accepted, seen.coherence, state.epsilon)
        trace = search.trace.at[search.evaluations].set(held)
        return _Search(t, t * shrink, seen, accepted, search.evaluations + 1, trace)

    def searching(search: _Search) -> Array:
        limit = jnp.minimum(state.evaluations + _TRIALS, recipe.steps)
        return ~search.accepted & (search.evaluations < limit)

    one, no = jnp.ones_like(state.loss), jnp.zeros_like(state.fresh)
    nothing = Evaluation(state.loss, jnp.zeros_like(state.rows), state.epsilon)
    first = _Search(one, one, nothing, no, state.evaluations, state.trace)
    return lax.while_loop(searching, trial, first)


def _quasi_newton_step(state: State, recipe: Recipe, objective: Objective) -> State:
    search = _line_search(state, recipe, objective)
    moved, seen = search.accepted, search.seen
    rows = state.rows + jnp.where(moved, search.tried, 0) * state.direction
    direction, optimizer = recipe.transformation.update(seen.gradient, state.optimizer, rows)

    # With no curvature known yet, move the row that is pushed hardest by a small part of ε.
    p = jnp.asarray(recipe.powers, rows.dtype)[state.stage]
    longest = jnp.sqrt(jnp.max(jnp.sum(direction * direction, axis=1)))
    first = jnp.where(longest > 0, seen.coherence / (p * longest), 0)
    direction = direction * jnp.where(state.fresh, first, 1)
    return _keep_best(
        state._replace(
            rows=rows,
            direction=direction,
            optimizer=optimizer,
            epsilon=jnp.where(moved, seen.coherence, state.epsilon),
            loss=jnp.where(moved, seen.loss, state.loss),
            slope=jnp.where(moved, jnp.sum(seen.gradient * direction), 0),
            evaluations=search.evaluations,
            trace=search.trace,
        )
    )


def _optax_step(state: State, recipe: Recipe, objective: Objective) -> State:
    rows = optax.apply_updates(state.rows, state.direction)
    seen = objective(rows, state.stage, state.level)
    direction, optimizer = recipe.transformation.update(
        seen.gradient,
        state.optimizer,
        rows,
        value=seen.loss,
        grad=seen.gradient,
        value_fn=_differentiable(lambda rows: objective(rows, state.stage, state.level)),
    )
    return _keep_best(
        state._replace(
            rows=rows,
            direction=direction,
            optimizer=optimizer,
            epsilon=seen.coherence,
            loss=seen.loss,
            evaluations=state.evaluations + 1,
            trace=state.trace.at[state.evaluations].set(seen.coherence),
        )
    )


def _differentiable(evaluate: Callable[[Array], Evaluation]) -> Callable[[Array], Array]:
    """The loss alone, for optimisers that bring a line search of their own."""
    loss = jax.custom_jvp(lambda rows: evaluate(rows).loss)

    @loss.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        seen = evaluate(primals[0])
        return seen.loss, jnp.sum(seen.gradient * tangents[0])

    return loss


def _keep_best(state: State) -> State:
    better = state.epsilon < state.best_epsilon
    return state._replace(
        best=jnp.where(better, state.rows, state.best),
        best_epsilon=jnp.where(better, state.epsilon, state.best_epsilon),
    )


def _review(state: State, recipe: Recipe) -> State:
    """Decides whether the stage goes on, restarts (at a finer precision, if any), or ends."""
    lowest = jnp.where(state.fresh, state.loss, jnp.minimum(state.lowest, state.loss))
    elapsed = state.evaluations - state.checked_at
    # No step was found, or negative curvature has turned the direction uphill.
    lost = ~(state.slope < 0) & (recipe.optimizer is None)
    due = ~state.fresh & ((elapsed >= recipe.window) | lost)
    unit = 1 if recipe.penalty is None else jnp.abs(lowest)  # a logarithm is relative already
    stalled = due & (state.checked - lowest < recipe.tolerance * unit * elapsed)
    spent = state.evaluations >= state.stage_end
    stuck = stalled | (lost & state.fresh)
    # Rounding may be all that stops a stage, so only the finest precision can end it.
    refine = (stuck | lost) & (state.level < len(recipe.precisions) - 1)
    over = (stuck & ~refine) | spent | ~jnp.isfinite(state.loss)
    stage = state.stage + over
    return state._replace(
        stage=stage,
        stage_end=jnp.where(over, _stage_end(stage, state.evaluations, recipe), state.stage_end),
        level=jnp.where(over, _first_level(stage, recipe), state.level + refine),
        fresh=over | lost | refine,
        lowest=lowest,
        checked=jnp.where(due | state.fresh, lowest, state.checked),
        checked_at=jnp.where(due | state.fresh, state.evaluations, state.checked_at),
    )
