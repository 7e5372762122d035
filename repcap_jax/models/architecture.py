"""config.json becomes the few choices that tell our families apart. All else is refused."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from repcap_jax.errors import SourceError

Config = Mapping[str, Any]

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}

# Options that change the forward pass, with the one value that is implemented.
_FIXED = {
    "add_cross_attention": False,
    "position_embedding_type": "absolute",
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_bidirectional_attention": False,
    "rope_interleaved": False,
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A transformer's shape.

    Attributes:
        family: `gpt2`, `gpt_neox`, `llama` or `bert`: how the checkpoint names its tensors.
        residual: `pre` or `post` places the norms; `parallel` feeds attention and MLP alike.
        frequencies: Of the rotary embedding. With none, positions are learned.
        windows: For each layer, how far back a token sees. Empty means all the way.
        first_position: The row of the learned positions that a text starts at.
    """

    family: str
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    context: int
    activation: str
    norm_epsilon: float
    residual: str = "pre"
    causal: bool = True
    rms_norm: bool = False
    gated: bool = False
    qk_norm: bool = False
    qkv_bias: bool = True
    out_bias: bool = True
    mlp_bias: bool = True
    frequencies: tuple[float, ...] = ()
    windows: tuple[int, ...] = ()
    first_position: int = 0


def _unsupported(what: str) -> SourceError:
    return SourceError(
        f"{what} is not implemented. Compute the vectors with the model's own code, and give "
        "them to `concepts` as an .npz file."
    )


def read_architecture(config: Config, label: str) -> Architecture:
    """Missing keys take the defaults that transformers gives them."""
    kind = config.get("model_type")
    if kind is None:
        raise SourceError(f"{label} has no config.json with a model_type. Give a model's folder.")
    if not isinstance(kind, str) or kind not in _READERS:
        raise _unsupported(f"The architecture {kind!r} (there are {', '.join(_READERS)})")
    if any(name.startswith("AutoModel") for name in config.get("auto_map") or ()):
        raise _unsupported("A model with code of its own (auto_map)")
    try:
        architecture = _READERS[kind](config)
    except KeyError as error:
        raise SourceError(f"The config.json of {label} lacks {error}. Add it.") from error
    except (TypeError, ZeroDivisionError) as error:
        raise SourceError(f"The config.json of {label} is malformed: {error}. Mend it.") from error
    direction = {"is_causal": True} if architecture.causal else {"is_decoder": False}
    for option, value in (_FIXED | direction).items():
        if config.get(option) not in (None, value):
            raise _unsupported(f"The option {option} = {config[option]!r}")
    return architecture


def _activation(config: Config, key: str, default: str) -> str:
    if (name := config.get(key, default)) not in ACTIVATIONS:
        raise _unsupported(f"The option {key} = {name!r}")
    return ACTIVATIONS[name]


def _shape(config: Config) -> dict[str, Any]:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    return {
        "width": width,
        "layers": config["num_hidden_layers"],
        "heads": heads,
        "kv_heads": heads,
        "head_dim": width // heads,
        "mlp_width": config["intermediate_size"],
        "context": config["max_position_embeddings"],
    }


def _gpt2(config: Config) -> Architecture:
    renamed = {
        "hidden_size": config["n_embd"],
        "num_attention_heads": config["n_head"],
        "num_hidden_layers": config["n_layer"],
        "intermediate_size": config.get("n_inner") or 4 * config["n_embd"],
        "max_position_embeddings": config.get("n_positions", 1024),
    }
    return Architecture(
        family="gpt2",
        activation=_activation(config, "activation_function", "gelu_new"),
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        **_shape(renamed),
    )


def _gpt_neox(config: Config) -> Architecture:
    shape, bias = _shape(config), config.get("attention_bias", True)
    rope = _rope_settings(config, config.get("rotary_emb_base", 10_000))
    share = rope.get("partial_rotary_factor", config.get("rotary_pct", 0.25))
    return Architecture(
        family="gpt_neox",
        activation=_activation(config, "hidden_act", "gelu"),
        norm_epsilon=config.get("layer_norm_eps", 1e-5),
        residual="parallel" if config.get("use_parallel_residual", True) else "pre",
        qkv_bias=bias,
        out_bias=bias,
        frequencies=_frequencies(rope, int(shape["head_dim"] * share)),
        **shape,
    )


def _llama(config: Config) -> Architecture:
    kind, shape = config["model_type"], _shape(config)
    shape["head_dim"] = config.get("head_dim") or (128 if kind == "qwen3" else shape["head_dim"])
    shape["kv_heads"] = config.get("num_key_value_heads") or shape["heads"]
    bias = kind in ("llama", "qwen3") and config.get("attention_bias", False)
    rope = _rope_settings(config, 10_000)
    if (share := rope.get("partial_rotary_factor", 1)) != 1:
        raise _unsupported(f"The option partial_rotary_factor = {share} for {kind}")
    return Architecture(
        family="llama",
        activation=_activation(config, "hidden_act", "silu"),
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        rms_norm=True,
        gated=True,
        qk_norm=kind == "qwen3",
        qkv_bias=bias or kind == "qwen2",
        out_bias=bias,
        mlp_bias=kind == "llama" and config.get("mlp_bias", False),
        frequencies=_frequencies(rope, shape["head_dim"]),
        windows=_windows(config, shape["layers"], shape["context"]),
        **shape,
    )


def _windows(config: Config, layers: int, context: int) -> tuple[int, ...]:
    kind, window = config["model_type"], config.get("sliding_window", 4096)
    if (
        not window
        or kind == "llama"
        or (kind != "mistral" and not config.get("use_sliding_window"))
    ):
        return ()
    if kind == "mistral":
        if config.get("layer_types"):
            raise _unsupported("The option layer_types for mistral")
        return (window,) * layers
    full = config.get("max_window_layers", 28)
    kinds = config.get("layer_types") or [
        "full_attention" if layer < full else "sliding_attention" for layer in range(layers)
    ]
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise _unsupported(f"The layer type {unknown.pop()!r}")
    return tuple(window if kind == "sliding_attention" else context for kind in kinds)


def _bert(config: Config) -> Architecture:
    shape = _shape(config)
    first = 0 if config["model_type"] == "bert" else config.get("pad_token_id", 1) + 1
    shape["context"] -= first
    return Architecture(
        family="bert",
        activation=_activation(config, "hidden_act", "gelu"),
        norm_epsilon=config.get("layer_norm_eps", 1e-12),
        residual="post",
        causal=False,
        first_position=first,
        **shape,
    )


def _rope_settings(config: Config, base: float) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling, and transformers 5 rope_parameters."""
    loose = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
    return {
        "rope_theta": base,
        **loose,
        **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
    }


def rotary_frequencies(base: float, rotated: int) -> np.ndarray:
    """θ_i = base^(−2i / rotated), in float64."""
    return float(base) ** (-np.arange(0, rotated, 2) / rotated)


def _frequencies(rope: Config, rotated: int) -> tuple[float, ...]:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if rotated < 2 or rotated % 2:
        raise _unsupported(f"A rotary embedding over {rotated} dimensions")
    frequencies = rotary_frequencies(rope["rope_theta"], rotated)
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":
        # Slow rotations are stretched, fast ones kept, and those between are blended.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif kind != "default":
        raise _unsupported(f"The option rope_type = {kind!r}")
    return tuple(frequencies.tolist())


_READERS: dict[str, Callable[[Config], Architecture]] = {
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _llama),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _bert),
}
