"""A program written against a release keeps working. public_surface.json may only grow."""

import importlib
import inspect
import json
from pathlib import Path

import repcap_jax
from repcap_jax.cli.main import COMMANDS

RELEASED = json.loads(Path(__file__).with_name("public_surface.json").read_text())


def parameters(name):
    """The positional parameters in their order, and the keywords."""
    value = getattr(repcap_jax, name)
    if isinstance(value, type) and issubclass(value, Exception):
        return [], []
    listed = inspect.signature(value).parameters.values()
    return tuple(
        [p.name for p in listed if p.kind == kind]
        for kind in (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    )


def test_released_names_keep_their_parameters():
    for name, (positional, keywords) in RELEASED["names"].items():
        assert name in repcap_jax.__all__
        now = parameters(name)
        assert now[0][: len(positional.split())] == positional.split(), name
        assert set(keywords.split()) <= {*now[0], *now[1]}, name


def test_released_commands_keep_their_flags():
    for name, flags in RELEASED["flags"].items():
        assert name in COMMANDS
        defined = importlib.import_module(f"repcap_jax.cli.{name}").define_flags()
        assert set(flags.split()) <= set(defined), name
