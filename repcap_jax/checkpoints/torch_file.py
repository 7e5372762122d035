"""PyTorch's pickles, opened only by the loader that runs no code."""

import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

import ml_dtypes
import numpy as np

from repcap_jax.checkpoints.files import Files, checked_opening, where
from repcap_jax.checkpoints.tensor import Tensor, in_memory, type_label, unreadable
from repcap_jax.errors import SourceError

_DEEPEST = 16


def read_torch(files: Files, file: str) -> dict[str, Tensor]:
    path = where(files, file)
    size, opening = checked_opening(files, file)
    torch = _import_torch(path)
    local, _ = files.locate(file, 0, size)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about pickle protocols and deprecated storages
            zipped = opening.startswith(b"PK")  # the older format cannot be mapped
            state = torch.load(local, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"holds a {found[1]}" if found else "is damaged or holds more than tensors"
        raise SourceError(
            f"{path} {cause}, and loading that could run code. If you trust the file, load it "
            "yourself and save its tensors as safetensors."
        ) from error
    except Exception as error:  # torch raises many types for damage, and documents none
        raise SourceError(
            f"{path} is cut off or is not a PyTorch state dict ({type(error).__name__}). "
            "Download or save it again."
        ) from error
    leaves = _leaves(state, (), torch.Tensor, set())
    named = {".".join(keys) or PurePosixPath(file).stem: value for keys, value in leaves}
    return {name: _tensor(torch, name, value, path) for name, value in named.items()}


def _import_torch(path: str) -> Any:
    try:
        import torch
    except ImportError:
        pass
    else:
        # Before 2.6, a crafted file could run code in spite of weights_only.
        if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) >= (2, 6):
            return torch
    raise SourceError(
        f"Opening {path} safely needs PyTorch 2.6 or later. Run `pip install 'repcap-jax[torch]'`."
    )


def _leaves(
    node: Any, keys: tuple[str, ...], leaf: type, seen: set[int]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(node, leaf):
        yield keys, node
    elif isinstance(node, Mapping | list | tuple) and id(node) not in seen and len(keys) < _DEEPEST:
        seen.add(id(node))  # a pickle may refer to itself
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _leaves(child, (*keys, str(key)), leaf, seen)


def _tensor(torch: Any, name: str, value: Any, path: str) -> Tensor:
    kind, shape = str(value.dtype).removeprefix("torch."), tuple(value.shape)
    native = kind in np.sctypeDict or (hasattr(ml_dtypes, kind) and "_x" not in kind)
    if not native or value.layout != torch.strided or value.is_meta:
        stored = "a meta tensor, with no values" if value.is_meta else f"{kind} ({value.layout})"
        problem = f"{name} in {path} is {stored}, which cannot be decoded."
        return unreadable(name, shape, kind, SourceError(f"{problem} Save it as dense floats."))
    dtype = np.dtype(getattr(ml_dtypes, kind, kind))

    def load() -> np.ndarray:
        # Through bytes, since torch does not hand bfloat16 or FP8 to NumPy.
        raw = value.detach().contiguous().reshape(-1).view(torch.uint8)
        return raw.numpy().view(dtype).reshape(shape)

    return in_memory(name, shape, type_label(dtype), load)
