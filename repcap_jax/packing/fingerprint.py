"""Tells apart packers that have no label, by their code and the values that it uses."""

import dis
import functools
import hashlib
import inspect
import types
from typing import Any

import numpy as np

_GROWERS = {"append", "add", "extend", "setdefault", "update"}


def fingerprint(value: Any) -> Any:
    """A JSON value that is the same in every process, and changes when the packer does."""
    inner = getattr(value, "func", value)
    return _describe(value, getattr(inner, "__module__", None), ())


def _describe(value: Any, home: str | None, path: tuple[int, ...]) -> Any:
    """Functions from outside the module `home` count by name: an upgrade is no other packer."""
    parts: Any = ()
    if value is None or isinstance(value, str | bytes | int | float | np.generic):
        return repr(value)
    if id(value) in path:  # it holds or calls itself
        return None
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
        return value.__name__
    if isinstance(value, functools.partial):
        parts = (value.func, value.args, value.keywords)
    elif isinstance(value, types.MethodType):
        parts = (value.__func__, value.__self__)
    elif isinstance(value, types.FunctionType):
        parts = (value.__qualname__, _captured(value, with_globals=value.__module__ == home))
        if value.__module__ == home and not str(home).startswith("repcap_jax"):
            parts += (value.__code__, value.__defaults__, value.__kwdefaults__)
    elif isinstance(value, types.CodeType):
        parts = (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, dict):
        parts = sorted(value.items(), key=lambda item: str(item[0]))
    elif isinstance(value, list | tuple | range):
        parts = value
    elif isinstance(value, set | frozenset):
        parts = sorted(value, key=repr)
    elif hasattr(value, "__array__"):
        parts = (np.shape(value), hashlib.sha256(np.asarray(value).tobytes()).hexdigest())
    elif hasattr(value, "__wrapped__"):  # as under jax.jit
        parts = (value.__wrapped__,)
    elif type(value).__module__ == home:
        parts = (getattr(value, "__dict__", None), vars(type(value)).get("__call__"))
    return [type(value).__name__, *(_describe(part, home, (*path, id(value))) for part in parts)]


def _captured(function: types.FunctionType, *, with_globals: bool) -> dict[str, Any]:
    """What it reads from outside. A counter or a log that it writes to is not a setting."""
    found, steps = inspect.getclosurevars(function), list(dis.get_instructions(function))
    outside = with_globals and not function.__module__.startswith("repcap_jax")
    assigned = {step.argval for step in steps if step.opname in ("STORE_DEREF", "STORE_GLOBAL")}
    stores = any(step.opname == "STORE_SUBSCR" for step in steps)
    writes = stores or _GROWERS.intersection(function.__code__.co_names)
    return {
        name: value
        for name, value in {**(found.globals if outside else {}), **found.nonlocals}.items()
        if name not in assigned and not (writes and isinstance(value, list | dict | set))
    }
