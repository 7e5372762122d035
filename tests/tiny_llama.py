"""A small random Llama on disk, written without transformers."""

import json

import numpy as np
from safetensors.numpy import save_file

WORDS = ["[UNK]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]
CONFIG = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 100,
}


def write_llama(folder, *, extra=None, **changes):
    rng = np.random.default_rng(0)
    shapes = {"embed_tokens": (len(WORDS), 16), "norm": (16,)}
    for layer in range(2):
        parts = {f"self_attn.{letter}_proj": (16, 16) for letter in "qkvo"}
        parts |= {"mlp.up_proj": (24, 16), "mlp.gate_proj": (24, 16), "mlp.down_proj": (16, 24)}
        parts |= {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in parts.items()}
    tensors = {f"model.{n}.weight": rng.normal(0.05, 0.3, s).astype("f") for n, s in shapes.items()}
    folder.mkdir(exist_ok=True)
    save_file(tensors | (extra or {}), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 1, "content": "[MASK]", "special": True, **flags}],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tensors
