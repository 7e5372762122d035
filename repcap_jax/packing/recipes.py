"""The two recipes: `descent`, and the Adam run of Guha, "Representational Capacity"."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from repcap_jax.errors import InputError, StalledError
from repcap_jax.kernels.penalty import require_exponent
from repcap_jax.packing.settings import Settings
from repcap_jax.packing.stages import Recipe, State

# A low p spreads all pairs and settles the shape; a high p trades the rest for the worst pairs.
_POWERS = (4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 1024, 4096)
_SHARES = (1.5, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0.5)
_TOLERANCE = 2e-6

# A loose target is met sooner by short stages, so a run with one goes through these first.
_RUSH = (4, 8, 16, 32, 64, 128)
_RUSH_SHARE = 0.15
_RUSH_FROM = 500  # steps; of fewer, a rush that misses would take too large a part

# The precisions of `auto`, and the highest p that starts in each but the last, which the final
# stage always takes. docs/scaling.md has the measurement.
_LADDERS = {
    "gpu": (("float16", "float16x3"), (64,)),
    "tpu": (("bfloat16", "tf32", "float32"), (4, 32)),
}

_ADAM_EPSILON = 1e-8


def descent_recipe(
    steps: int,
    history: int,
    *,
    optimizer: Any = None,
    powers: Sequence[float] | None = None,
    penalty: Callable[[Array], Array] | None = None,
) -> Recipe:
    """L-BFGS on the logarithm of the p-norm, with p raised in stages; any part can be replaced."""
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise InputError("optimizer must be an optax transformation, such as optax.adam(1e-3).")
    schedule: tuple[float, ...] = _POWERS
    if penalty is not None:
        if powers is not None:
            raise InputError("A penalty replaces the p-norm, so it takes no powers. Give one.")
        _require_penalty(penalty)
        schedule = _POWERS[:1]
    elif powers is not None:
        if not hasattr(powers, "__len__") or len(powers) == 0:
            raise InputError("powers must list the p of each stage, such as (4, 16, 64).")
        schedule = tuple(map(require_exponent, powers))
    shares: tuple[float, ...] = _SHARES if schedule == _POWERS else (1,) * len(schedule)
    rush = _RUSH if powers is None and penalty is None and optimizer is None else ()
    schedule, shares = (*rush, *schedule), (*[_RUSH_SHARE] * len(rush), *shares)
    # Another optimiser may warm up or wander, so it is judged over a longer stretch.
    window = 8 if optimizer is None else 50
    return Recipe(
        schedule, shares, steps, window, _TOLERANCE, history, optimizer, penalty, rush=len(rush)
    )


def first_stage(recipe: Recipe, target: float | None) -> int:
    return 0 if target and recipe.steps >= _RUSH_FROM else recipe.rush


def _require_penalty(penalty: Callable[[Array], Array]) -> None:
    try:
        jax.eval_shape(jax.grad(penalty), jax.ShapeDtypeStruct((), jnp.float32))
    except TypeError as error:
        raise InputError(
            "penalty must be a JAX function from one cosine to one float, such as "
            f"lambda c: c**8. Tracing it failed: {error}"
        ) from error


def paper_exponent(k: int, d: int, settings: Settings) -> float:
    """The given p, or the authors' min(⌊M / ln d⌋, 20), and at least 2."""
    if settings.p is not None:
        return settings.p
    numerator = settings.numerator
    if not isinstance(numerator, int | float):
        numerator = 40 if k <= 4000 else 50 if d >= 3072 else 60
    return max(2, min(math.floor(numerator / math.log(d)), 20)) if d > 1 else 20


def paper_recipe(k: int, d: int, settings: Settings) -> Recipe:
    """Adam on Σ|cos|^p at a fixed p and rate, for all its steps."""
    steps = settings.steps or 0
    powers = (paper_exponent(k, d, settings),)
    return Recipe(powers, (1,), steps, steps, 0, optimizer=_adam(paper_rate(d)), raw=True)


def paper_rate(d: int) -> float:
    return 0.005 if d <= 1024 else 0.0025


@functools.cache  # one object for each rate, so that equal recipes share a compiled program
def _adam(rate: float) -> Any:
    return optax.adam(rate, eps=_ADAM_EPSILON)


def require_adam_moves(state: State, recipe: Recipe) -> None:
    """Adam's first step is rate·g / (|g| + 1e-8), which vanishes once g is far under 1e-8."""
    share = float(jnp.max(jnp.abs(state.direction))) / paper_rate(state.rows.shape[-1])
    if share < 0.1:
        raise StalledError(
            f"The paper's recipe cannot move at p = {recipe.powers[0]:g}: the largest entry of the "
            f"gradient is {_ADAM_EPSILON * share / (1 - share):.0e}, far under Adam's epsilon of "
            f"{_ADAM_EPSILON:.0e}. Lower p, let the numerator set it, or use the method descent."
        )


def with_precision(recipe: Recipe, precision: str, platform: str) -> Recipe:
    """`auto` is float32, but for `descent` as it comes on an accelerator."""
    ours = recipe.optimizer is None and recipe.penalty is None
    if precision != "auto" or platform not in _LADDERS or not ours:
        only = "float32" if precision == "auto" else precision
        return dataclasses.replace(recipe, precisions=(only,))
    precisions, limits = _LADDERS[platform]
    levels = (*(bisect.bisect_left(limits, p) for p in recipe.powers[:-1]), len(limits))
    return dataclasses.replace(recipe, precisions=precisions, first_levels=levels)
