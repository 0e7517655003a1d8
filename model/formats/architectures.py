"""Our model in the terms of transformers' GPT-2 and GPT-NeoX: their settings, names and layouts."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmcupy import Mistake
from llmcupy.model.config import Config

# Their names for an activation, and our --mlp. Their "gelu" is not GPT-2's, which uses tanh.
ACTIVATIONS = dict.fromkeys(["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], "gelu")
ACTIVATIONS |= {"relu": "relu", "relu2": "relu2", "silu": "x * sigmoid(x)", "linear": "x"}
NAMES = [
    # Ours, GPT-2's and GPT-NeoX's: first the settings in config.json, then the parts of the model.
    ("layers", "n_layer", "num_hidden_layers"),
    ("heads", "n_head", "num_attention_heads"),
    ("width", "n_embd", "hidden_size"),
    ("vocab", "vocab_size", "vocab_size"),
    ("context", "n_positions", "max_position_embeddings"),
    ("mlp_width", "n_inner", "intermediate_size"),
    ("mlp", "activation_function", "hidden_act"),
    ("h", "h", "layers"),
    ("wte", "wte.weight", "embed_in.weight"),
    ("wpe", "wpe.weight", ""),
    ("ln1", "ln_1", "input_layernorm"),
    ("qkv", "attn.c_attn", "attention.query_key_value"),
    ("attproj", "attn.c_proj", "attention.dense"),
    ("ln2", "ln_2", "post_attention_layernorm"),
    ("fc", "mlp.c_fc", "mlp.dense_h_to_4h"),
    ("fcproj", "mlp.c_proj", "mlp.dense_4h_to_h"),
    ("lnf", "ln_f", "final_layer_norm"),
]


class Architecture(NamedTuple):
    model_type: str
    class_name: str
    prefix: str  # of every tensor's name
    names: dict[str, str]  # their name for each of ours
    required: dict[str, list[Any]]  # the values that mean our arithmetic; we write the first
    defaults: dict[str, Any]  # what a missing key means, where that is not our first value


GPT2 = Architecture(
    model_type="gpt2",
    class_name="GPT2LMHeadModel",
    prefix="transformer.",
    names={ours: gpt2 for ours, gpt2, _ in NAMES},
    required={
        "activation_function": list(ACTIVATIONS),
        "layer_norm_epsilon": [1e-5],
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
    },
    defaults={"n_layer": 12, "n_head": 12, "n_embd": 768, "vocab_size": 50257, "n_positions": 1024},
)

# With these settings, GPT-NeoX is GPT-2 with rotary positions, or with none.
NEOX = Architecture(
    model_type="gpt_neox",
    class_name="GPTNeoXForCausalLM",
    prefix="gpt_neox.",
    names={ours: neox for ours, _, neox in NAMES},
    required={
        "use_parallel_residual": [False],
        "hidden_act": list(ACTIVATIONS),
        "layer_norm_eps": [1e-5],
        "attention_bias": [True],
        "rope_scaling": [None],
    },
    defaults={"use_parallel_residual": True, "hidden_act": "gelu", "rotary_pct": 0.25},
)

# GPT-2 with any attention, positions and activation: see modeling_llmcupy.py.
OWN_TENSORS = ("learned", "shift", "vmix", "gatew", "forgetw", "forgetb")
OWN_NAMES = GPT2.names | {name: f"attn.{name}" for name in OWN_TENSORS}
OURS = GPT2._replace(model_type="llmcupy", class_name="LlmcupyForCausalLM", names=OWN_NAMES)


def their_activation(config: Config) -> str | None:
    return next((theirs for theirs, ours in ACTIVATIONS.items() if ours == config.mlp), None)


def their_name(name: str, architecture: Architecture = GPT2) -> str:
    """A part's weight has a w after its name here, and its bias a b: h.0.ln1w, lnfb."""
    *words, last = name.split(".")
    suffix = "" if last in architecture.names else {"w": ".weight", "b": ".bias"}.get(last[-1], "")
    words.append(last[:-1] if suffix else last)
    theirs = [word if word.isdecimal() else architecture.names.get(word, "") for word in words]
    if not all(theirs):
        raise Mistake(f"{architecture.class_name} has no place for the model's tensor {name}")
    return ".".join(theirs) + suffix


def is_transposed(name: str, architecture: Architecture) -> bool:
    """Our matrices are (out, in). In GPT-2's layers they are (in, out)."""
    return architecture is not NEOX and name.startswith("h.") and name.endswith("w")


def rearrange(
    name: str, tensor: NDArray[Any], config: Config, architecture: Architecture, to_ours: bool
) -> NDArray[Any]:
    """A tensor from our layout to theirs, or back."""
    if is_transposed(name, architecture):
        return tensor.T
    if architecture is NEOX and name.endswith(("qkvw", "qkvb")):
        rows = neox_rows(config)
        return tensor[rows.argsort() if to_ours else rows]
    return tensor


def neox_rows(config: Config) -> NDArray[Any]:
    """Our rows of qkv in GPT-NeoX's order."""
    size = config.head_size
    rows = np.arange(3 * config.width).reshape(3, config.heads, size)
    # Our q and k turn at the start of each half of a head, and theirs at the start of the head.
    pairs = np.arange(round(config.rope_fraction * size) // 2)
    turning = np.concatenate([pairs, pairs + size // 2])
    rows[:2] = rows[:2, :, np.concatenate([turning, np.setdiff1d(range(size), turning)])]
    return rows.swapaxes(0, 1).ravel()  # they go by (head, q or k or v)
