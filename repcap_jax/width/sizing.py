"""A decoder of a given width: its heads, and the parameters that it has."""

import dataclasses
import math

from repcap_jax.models.architecture import Architecture, rotary_frequencies

_USUAL_HEAD_DIM = 128


def choose_heads(
    d: int, head_dim: int | None, kv_heads: int | None, tensor_parallel: int
) -> int | None:
    """The head count to build with, or None if no split suits the key heads and the devices.

    Unless it is fixed, a head's width is at least 64 (or all of d), by preference a multiple of
    16, and as near to 128 as can be.
    """
    widths = [head_dim] if head_dim else range(min(d, 64), min(d, 512) + 1)
    usable = [
        width
        for width in widths
        if d % width == 0
        and width % 2 == 0  # the rotary embedding turns pairs
        and d // width % math.lcm(kv_heads or 1, tensor_parallel) == 0
    ]
    if not usable:
        return None
    return d // min(usable, key=lambda w: (w % 16 > 0, abs(math.log2(w / _USUAL_HEAD_DIM))))


def decoder(
    d: int,
    heads: int,
    *,
    layers: int = 1,
    mlp_ratio: float = 4,
    gated: bool = False,
    kv_heads: int | None = None,
    context: int = 2048,
    rope_theta: float = 10_000,
) -> Architecture:
    """Pre-norm, with RMS norms, rotary positions and no biases. By default a layer has 12d²."""
    return Architecture(
        family="llama",
        width=d,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads or heads,
        head_dim=d // heads,
        mlp_width=max(round(mlp_ratio * d), 1),
        context=context,
        activation="silu" if gated else "gelu_tanh",
        norm_epsilon=1e-6,
        rms_norm=True,
        gated=gated,
        qkv_bias=False,
        out_bias=False,
        mlp_bias=False,
        frequencies=tuple(rotary_frequencies(rope_theta, d // heads).tolist()),
    )


def layer_parameters(shape: Architecture) -> int:
    attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    return shape.width * (attention + (3 if shape.gated else 2) * shape.mlp_width + 2)


def parameters(shape: Architecture, vocabulary: int, tied: bool) -> int:
    """The layers, the embedding, the head unless it is tied, and the last norm."""
    return shape.layers * layer_parameters(shape) + shape.width * ((2 - tied) * vocabulary + 1)


def depth_within(shape: Architecture, budget: float, vocabulary: int, tied: bool) -> int:
    """The most layers that the budget pays for."""
    outside = parameters(dataclasses.replace(shape, layers=0), vocabulary, tied)
    return max(int((budget - outside) // layer_parameters(shape)), 0)


def training_flop(shape: Architecture, vocabulary: int = 0) -> float:
    """For each token, forward and backward, with attention over the whole context."""
    layer = layer_parameters(shape) + 2 * shape.context * shape.heads * shape.head_dim
    return 6.0 * (shape.layers * layer + vocabulary * shape.width)
