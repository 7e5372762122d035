"""Which tensor is the embedding, the head or a dictionary, and which only look like one."""

import itertools
import re
from collections.abc import Iterable

import numpy as np

from repcap_jax.checkpoints.layout import listed
from repcap_jax.checkpoints.source import Checkpoint
from repcap_jax.checkpoints.tensor import Tensor
from repcap_jax.errors import SourceError


def _ending(*choices: str) -> re.Pattern[str]:
    """Matches whole parts at the end of a name, so any prefix may come before."""
    return re.compile(rf"(^|[./])({'|'.join(choices)})$")


_WEIGHT = r"[./](weight|qweight|weight_packed|embedding)"
# The first of these that matches anything decides.
_EMBEDDINGS = (
    _ending(f"shared{_WEIGHT}"),
    _ending(
        f"(embed_tokens|embed_in|wte|word_embeddings?|tok_emb|token_embd){_WEIGHT}",
        f"tok(en|ens)?_embed(dings?)?{_WEIGHT}",
        r"embedder[./]input_embedding",
        "wte|W_E",
    ),
    _ending(f"(embeddings?|embed|emb){_WEIGHT}"),
)
_HEADS = (
    _ending(
        rf"(generator_)?lm_head(\.linear|\.decoder)?{_WEIGHT}",
        rf"(embed_out|output_layer|ff_out|predictions\.decoder|vocab_projector|proj_out){_WEIGHT}",
    ),
    _ending(f"(output|head|decoder){_WEIGHT}"),
)
_DICTIONARY = _ending("[Ww]_dec", r"decoder(_linear)?\.weight")
_OPTIMISER = re.compile(
    r"(?i)(^|[./])(optim\w*|opt|opt_state\w*|adam\w*|exp_avg\w*|momentum\w*|mu|nu|grads?)([./]|$)"
)
_ELSEWHERE = re.compile(
    r"(^|[./])((layers?|h|blk|blocks?)[./_]\d+|mtp|v|\w*(vision|visual|audio|position)\w*)[./]"
)
_NEVER_ALONE = re.compile(r"(?i)pos|wpe|token_type|lora|enc|bias|norm|per_layer|proj|dense|skip")
_WRAPPERS = re.compile(r"(^|(?<=\.))(module|_orig_mod)\.")
_BLOCK_ENTRIES = 2**22


def _matching(names: Iterable[str], pattern: re.Pattern[str]) -> list[str]:
    found = filter(pattern.search, names)
    return [name for name in found if not _OPTIMISER.search(name) and not _ELSEWHERE.search(name)]


def kind_of(name: str, checkpoint: Checkpoint) -> str:
    """`embedding`, `head`, `dictionary`, or `matrix` for any other tensor."""
    if any(_matching([name], pattern) for pattern in _EMBEDDINGS):
        return "embedding"
    if _matching([name], _HEADS[0]):
        return "head"
    if _embeddings(checkpoint):  # decoder.weight is a head in ModernBERT, and otherwise an SAE's
        return "head" if _matching([name], _HEADS[1]) else "matrix"
    return "dictionary" if _DICTIONARY.search(name) else "matrix"


def _embeddings(checkpoint: Checkpoint) -> list[str]:
    return next(filter(None, (_matching(checkpoint.names, p) for p in _EMBEDDINGS)), [])


def find_vectors(checkpoint: Checkpoint) -> str:
    """The name of the embedding, or else of a dictionary, or else of the only matrix."""
    if checkpoint.is_adapter:
        base = checkpoint.document("adapter_config.json").get("base_model_name_or_path")
        raise SourceError(
            f"{checkpoint.label} holds only an adapter. Measure its base model"
            f"{f', {base},' if base else ''} or merge the adapter into it first."
        )
    if checkpoint.is_bare:
        return checkpoint.names[0]
    names = [name for name in checkpoint.names if not _OPTIMISER.search(name)]
    dictionaries = [n for n in names if _DICTIONARY.search(n) and kind_of(n, checkpoint) != "head"]
    if found := _embeddings(checkpoint) or dictionaries:
        return _only(checkpoint, found)
    if 0 < len(names) <= 4:
        wide = [name for name in names if len(checkpoint.stored(name).shape) > 1]
        if len(wide) == 1 and not _looks_like_decoy(wide[0]):
            return wide[0]
    raise SourceError(
        f"{checkpoint.label} has no token embedding or dictionary under a known name. "
        f"Choose with --tensor from: {_catalogue(checkpoint)}."
    )


def _looks_like_decoy(name: str) -> bool:
    return any(pattern.search(name) for pattern in (_NEVER_ALONE, _ELSEWHERE, *_HEADS))


def find_head(checkpoint: Checkpoint, embedding: Tensor) -> str | None:
    """The name of the output head, if one is stored. It may be packed."""

    def plausible(name: str) -> bool:  # a classifier is also called a head
        shape = checkpoint.stored(name).shape
        packed = not name.endswith(".weight") or shape[1:] == (1,)
        return len(shape) == 2 and (packed or abs(shape[0] - embedding.shape[0]) <= shape[0] / 10)

    for pattern in _HEADS:
        if found := [name for name in _matching(checkpoint.names, pattern) if plausible(name)]:
            return _only(checkpoint, _nearest(found, embedding.name))
    return None


def find_named(checkpoint: Checkpoint, wanted: str) -> str:
    """The tensor that a user means: wrappers' prefixes and outer keys may be left out."""
    if wanted in checkpoint.names:
        return wanted
    ending = _ending(re.escape(_WRAPPERS.sub("", wanted)))
    found = [name for name in checkpoint.names if ending.search(_WRAPPERS.sub("", name))]
    if found := [name for name in found if not _OPTIMISER.search(name)]:
        return _only(checkpoint, found)
    raise SourceError(
        f"{checkpoint.label} has no tensor {wanted!r}. Choose from: {_catalogue(checkpoint)}."
    )


def _only(checkpoint: Checkpoint, found: list[str]) -> str:
    first, *others = found
    if all(same_values(checkpoint.tensor(first), checkpoint.tensor(name)) for name in others):
        return first
    raise SourceError(
        f"{checkpoint.label} has several candidates. Choose with --tensor from: "
        f"{listed([_described(checkpoint, name) for name in found])}."
    )


def _described(checkpoint: Checkpoint, name: str) -> str:
    return f"{name} {list(checkpoint.stored(name).shape)}"


def _catalogue(checkpoint: Checkpoint) -> str:
    """The likeliest matrices. Only their shards are opened."""
    names = sorted(
        checkpoint.names, key=lambda n: (bool(_OPTIMISER.search(n)), bool(_ELSEWHERE.search(n)))
    )
    matrices = (name for name in names if len(checkpoint.stored(name).shape) == 2)
    shown = [_described(checkpoint, name) for name in itertools.islice(matrices, 13)]
    return ", ".join(shown[:12]) + (", …" if shown[12:] else "") or "(it holds no matrix)"


def stored_by_column(checkpoint: Checkpoint, tensor: Tensor) -> bool:
    """Whether a dictionary's features are its columns. Loaders disagree, even under one name."""
    height, width = tensor.shape
    if height == width:
        return tensor.name.endswith(".weight")  # a torch Linear is [out, in]
    module = _DICTIONARY.sub(r"\1", tensor.name)
    for bias in ("b_dec", "decoder.bias", "decoder_linear.bias"):
        if module + bias in checkpoint.names:
            shape = checkpoint.stored(module + bias).shape
            if shape in ((height,), (width,)):
                return shape == (height,)
    return tensor.name.endswith(".weight") or height < width


def same_values(first: Tensor, second: Tensor) -> bool:
    """Compares every value. A few rows go first, which spares fetching a tensor that differs."""
    if first.shape != second.shape or len(first.shape) != 2:
        return False

    def equal(a: np.ndarray, b: np.ndarray) -> bool:
        wide = np.float64 if max(a.itemsize, b.itemsize) > 4 else np.float32
        return np.array_equal(a.astype(wide, copy=False), b.astype(wide, copy=False), True)

    rows, d = first.shape
    probes = [(start, min(start + 4, rows)) for start in (rows // 2, max(rows - 4, 0), 0)]
    step = max(_BLOCK_ENTRIES // max(d, 1), 1)
    return all(equal(first.peek(*span), second.peek(*span)) for span in probes) and all(
        equal(first[start : start + step], second[start : start + step])
        for start in range(0, rows, step)
    )


def embedding_of(checkpoint: Checkpoint, head: str) -> str | None:
    found = _embeddings(checkpoint)
    return _only(checkpoint, _nearest(found, head)) if found else None


def _nearest(found: list[str], name: str) -> list[str]:
    """Of two copies of a model, such as its moving average, keeps the one that `name` is in."""
    prefixes = [name[: dot.end()] for dot in re.finditer(r"\.", name)]
    shared = [sum(map(other.startswith, prefixes)) for other in found]
    return [other for other, parts in zip(found, shared, strict=True) if parts == max(shared)]


def require_whole(checkpoint: Checkpoint, tensor: Tensor) -> None:
    """Refuses one rank's share of an embedding, where the config gives it away."""
    inner = checkpoint.config.get("text_config")
    config = inner if isinstance(inner, dict) else checkpoint.config
    width = config.get("dim") if "tok_embeddings" in tensor.name else None
    for axis, stated, found in zip(
        ("rows", "columns"), (config.get("vocab_size"), width), tensor.shape, strict=True
    ):
        if isinstance(stated, int) and found < 0.6 * stated:
            raise SourceError(
                f"{tensor.name} in {checkpoint.label} has {found:,} {axis} and its config says "
                f"{stated:,}, so it looks like one tensor-parallel shard. Merge the shards, or "
                "name it with --tensor if it is whole."
            )
