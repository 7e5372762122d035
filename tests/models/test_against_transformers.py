import json

import numpy as np
import pytest

from repcap_jax import sentence_states
from repcap_jax.models.model import Model

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

SIZE = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
    "bos_token_id": None,
    "eos_token_id": None,
}
GROUPED = {**SIZE, "num_key_value_heads": 2}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
WINDOWED = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
FAMILIES = {
    "gpt2": ("gpt2", {key: SIZE[key] for key in SIZE if key != "intermediate_size"}),
    "neox": ("gpt_neox", SIZE),
    "neox, sequential": ("gpt_neox", {**SIZE, "use_parallel_residual": False, "rotary_pct": 1.0}),
    "llama 2": ("llama", {**SIZE, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "llama 3": ("llama", {**GROUPED, "rope_parameters": LLAMA3}),
    "llama, biases": (
        "llama",
        {**GROUPED, "attention_bias": True, "mlp_bias": True, "head_dim": 6},
    ),
    "mistral": ("mistral", {**GROUPED, "sliding_window": 5}),
    "qwen2": ("qwen2", {**GROUPED, **WINDOWED}),
    "qwen3": ("qwen3", {**GROUPED, "head_dim": 16}),
    "bert": ("bert", SIZE),
    "roberta": ("roberta", SIZE),
}


def assert_same_layers(ours, peer, encoded):
    """Each layer against float32, and each token against float64.

    A few huge states could hide an error in the rest of a layer. Single tokens need the wider
    reference, since transformers' own float32 is 2e-4 off for some of Pythia's.
    """
    import torch

    mine = np.stack(list(ours.states(encoded)))
    for dtype, axes in ((torch.float32, (1, 2)), (torch.float64, 2)):
        peer.to(dtype)
        with torch.no_grad():
            outputs = [peer(torch.tensor([ids]), output_hidden_states=True) for ids in encoded]
        theirs = np.concatenate([torch.cat(out.hidden_states).numpy() for out in outputs], axis=1)
        assert mine.shape == theirs.shape
        errors = np.linalg.norm(mine - theirs, axis=axes) / np.linalg.norm(theirs, axis=axes)
        assert errors.max() < 1e-4
    return theirs


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_random_models(family, tmp_path):
    import torch
    import transformers

    kind, settings = FAMILIES[family]
    torch.manual_seed(0)
    peer = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for parameter in peer.eval().parameters():  # the usual start has no biases and unit norms
        parameter.data += 0.25 * torch.randn_like(parameter)
    peer.save_pretrained(tmp_path, max_shard_size="30KB")
    rng = np.random.default_rng(0)
    encoded = [rng.integers(2, 50, length).tolist() for length in (1, 7, 12, 40, 60)]
    assert_same_layers(Model(tmp_path), peer, encoded)

    if family == "llama 3":  # as transformers 4 wrote it
        config = json.loads((tmp_path / "config.json").read_text())
        rope = config.pop("rope_parameters")
        config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert_same_layers(Model(tmp_path), peer, encoded)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "EleutherAI/pythia-70m",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_real_models(name):
    import torch
    import transformers

    texts = ["The otter cracked a clam on its chest.", "Où est la gare ? 42 km", "Pass me the"]
    peer = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    ours = Model(name)
    encoded = ours.tokenize(texts)
    assert encoded == transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    theirs = assert_same_layers(ours, peer, encoded)
    if "MiniLM" in name:
        last = sentence_states(name, texts, pool="last").vectors[:, -1]
        np.testing.assert_allclose(last, theirs[:, -2], atol=1e-4)  # "the", not [SEP]
