"""What a user asks of a packer, checked once. Nothing here depends on the device."""

import dataclasses
import math
import numbers
from typing import Any

from repcap_jax.errors import InputError, require_integer

METHODS = ("descent", "paper", "random", "construct", "best")
PRECISIONS = ("auto", "float32", "tf32", "bfloat16")

_MOST_STEPS = 10**7  # the trace holds a number for each
_MOST_ROWS = 2**30  # row ids are 32-bit

# The options that each method takes, with their defaults.
_DESCENT = {"steps": 1000, "restarts": None, "target": None, "precision": "auto"}
_OPTIONS: dict[str, dict[str, Any]] = {
    "descent": _DESCENT,
    "best": _DESCENT,
    "paper": {**_DESCENT, "steps": 5000, "p": None, "numerator": 60},
    "random": {"trials": 100, "target": None},
    "construct": {},
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """A method and its options, with the defaults filled in. See `pack` for their meaning."""

    method: str = "descent"
    steps: int | None = None
    restarts: int | None = None
    target: float | None = None
    precision: str | None = None
    p: float | None = None
    numerator: float | str | None = None
    trials: int | None = None

    def as_dict(self) -> dict[str, Any]:
        """The options that are set. An option added later leaves older settings equal."""
        return {key: value for key, value in dataclasses.asdict(self).items() if value is not None}


def make_settings(method: str | None = None, **options: Any) -> Settings:
    """Checks the options against the method. None stands for the default."""
    method = "descent" if method is None else method
    if method not in METHODS:
        raise InputError(f"There is no method {method!r}. Choose from {', '.join(METHODS)}.")
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - _OPTIONS[method].keys():
        owners = [owner for owner, names in _OPTIONS.items() if name in names]
        remedy = f"Drop it, or use the method {' or '.join(owners)}." if owners else "Drop it."
        raise InputError(f"The method {method} has no option {name}. {remedy}")
    if {"p", "numerator"} <= given.keys():
        raise InputError("p and numerator both set the exponent. Give one of them.")
    values = {**_OPTIONS[method], **{name: _checked(name, given[name]) for name in given}}
    if values.get("p"):
        values["numerator"] = None
    if values.get("restarts") == 1 and method != "best":
        values["restarts"] = None
    return Settings(method, **values)


def _checked(name: str, value: Any) -> Any:
    if name in ("steps", "restarts", "trials"):
        count = require_integer(name, value, 1)
        if count > _MOST_STEPS:
            raise InputError(f"{name} may be at most {_MOST_STEPS:,}, but is {count:,}.")
        return count
    if name == "precision":
        if value not in PRECISIONS:
            raise InputError(
                f"There is no precision {value!r}. Choose from {', '.join(PRECISIONS)}."
            )
        return value
    if name == "numerator" and value == "authors":
        return value
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if name == "target" and not 0 < number < 1:
        raise InputError(f"target is an ε and must lie between 0 and 1, but is {value!r}.")
    if name == "p" and not 2 <= number < math.inf:
        raise InputError(f"p must be a finite number of at least 2, but is {value!r}.")
    if name == "numerator" and not 0 < number < math.inf:
        raise InputError(f"numerator must be a positive number or 'authors', but is {value!r}.")
    return int(number) if number.is_integer() else number  # 60 and 60.0 are one setting


def require_cell(k: Any, d: Any) -> tuple[int, int]:
    k, d = require_integer("k", k, 2), require_integer("d", d, 1)
    if max(k, d) > _MOST_ROWS:
        raise InputError(f"k and d may be at most {_MOST_ROWS:,}, but are {k:,} and {d:,}.")
    return k, d


def require_seed(seed: Any) -> int:
    if require_integer("seed", seed, 0) >= 2**32:
        raise InputError(f"seed must be below 2^32, but is {seed}.")
    return int(seed)
