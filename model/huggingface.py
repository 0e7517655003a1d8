"""GPT-2 as Hugging Face's transformers stores it."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from .files import (
    GPT2_TOKENIZER,
    GPT2_VOCABS,
    Description,
    StoredModel,
    TensorFile,
    classic_config,
    classic_weights,
    safetensors_parts,
    write_whole,
)
from .parameters import shapes

HUB_NAMES = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
MODULES = {
    **{"ln1": "ln_1", "qkv": "attn.c_attn", "attproj": "attn.c_proj"},
    **{"ln2": "ln_2", "fc": "mlp.c_fc", "fcproj": "mlp.c_proj", "lnf": "ln_f"},
}
SIZES = {
    "n_layer": 12,
    "n_head": 12,
    "n_embd": 768,
    "vocab_size": 50257,
    "n_positions": 1024,
}  # in Config's order
REQUIRED: dict[
    str, list[Any]
] = {  # the values that mean our arithmetic, transformers' default first
    "model_type": ["gpt2"],
    "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
    "layer_norm_epsilon": [1e-5],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
}


def their_name(name: str) -> str:
    if name in ("wte", "wpe"):
        return name + ".weight"
    layer, dot, kind = name.rpartition(".")
    return f"{layer}{dot}{MODULES[kind[:-1]]}.{'weight' if kind.endswith('w') else 'bias'}"


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise ValueError(f"{path} is not a JSON object; download it again") from None


def download(name: str) -> Path:
    from huggingface_hub import (
        get_hf_file_metadata,
        hf_hub_download,
        hf_hub_url,
        try_to_load_from_cache,
    )

    repository = f"openai-community/{name}"
    try:
        for file in ("config.json", "model.safetensors"):
            if not isinstance(
                path := try_to_load_from_cache(repository, file), str
            ):  # these models never change
                get_hf_file_metadata(
                    hf_hub_url(repository, file), timeout=10
                )  # offline, a download retries for long
                path = hf_hub_download(repository, file)
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        cause = str(error).strip().partition("\n")[0]
        raise ConnectionError(
            f"cannot download {repository} ({cause}); connect, or give -e a local copy"
        ) from None
    return Path(str(path)).parent


def folder_tokenizer(folder: Path, vocab: int) -> Description | None:
    """GPT-2's, unless the folder has another: models for other languages often have just as many tokens."""
    words = {"Ġthe": 262, "Ġgazed": 50255}
    if (folder / "vocab.json").exists():
        theirs = read_json(folder / "vocab.json")
    elif (folder / "tokenizer.json").exists():
        theirs = read_json(folder / "tokenizer.json").get("model", {}).get("vocab")
    else:
        theirs = words if vocab in GPT2_VOCABS else {}
    return GPT2_TOKENIZER if isinstance(theirs, dict) and words.items() <= theirs.items() else None


def load_huggingface(folder: Path) -> StoredModel:
    settings = read_json(folder / "config.json")
    for key, allowed in REQUIRED.items():
        if settings.get(key, allowed[0]) not in allowed:
            raise ValueError(
                f"{folder} has {key} = {settings[key]}; only plain GPT-2, with {allowed[0]}, runs here"
            )
    config = classic_config(folder, *(settings.get(key, default) for key, default in SIZES.items()))
    if (inner := settings.get("n_inner")) not in (None, 4 * config.width):
        raise ValueError(
            f"{folder} has n_inner = {inner}; only plain GPT-2, with {4 * config.width}, runs here"
        )
    files = [TensorFile(path) for path in sorted(folder.glob("model*.safetensors"))]
    stored = {
        name.removeprefix("transformer."): (file, name) for file in files for name in file.names
    }

    if f"h.{config.layers}.ln_1.weight" in stored:
        raise ValueError(
            f"{folder} holds more layers than the n_layer of its config.json; correct that"
        )

    def read(name: str, shape: tuple[int, ...]) -> Any:
        if name not in stored:
            raise ValueError(
                f"{folder} has no {name} in model.safetensors; save it with transformers' save_pretrained"
            )
        file, key = stored[name]
        return file.read(key, shape)

    weights = {  # a block's matrices are (in, out) there
        name: read(their_name(name), shape[::-1]).T.copy()
        if name.startswith("h.")
        else read(their_name(name), shape)
        for name, shape in shapes(config).items()
    }
    if "lm_head.weight" in stored and not np.array_equal(
        read("lm_head.weight", weights["wte"].shape), weights["wte"]
    ):
        raise ValueError(
            f"{folder} has an output head apart from its embedding; only tied weights run here"
        )
    return StoredModel(
        config, weights, settings.get("llmcupy_tokenizer", folder_tokenizer(folder, config.vocab))
    )


def export_huggingface(model: StoredModel, folder: Path, tokenizer_files: dict[str, bytes]) -> None:
    """`tokenizer_files` is the tokenizer's huggingface_files(), or empty."""
    config, weights = model.config, classic_weights(model, "transformers")
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise FileExistsError(f"{folder} is in use; give -o a new or empty folder")
    end_of_text = {"gpt2": 50256, "bytes": 256}.get((model.tokenizer or {}).get("name", ""))
    settings = {
        "architectures": ["GPT2LMHeadModel"],
        **{key: allowed[0] for key, allowed in REQUIRED.items()},
        **dict(
            zip(
                SIZES,
                (config.layers, config.heads, config.width, config.vocab, config.context),
                strict=True,
            )
        ),
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
        **dict.fromkeys(["bos_token_id", "eos_token_id"], end_of_text),
        "llmcupy_tokenizer": model.tokenizer,
    }
    tensors = {
        f"transformer.{their_name(name)}": w.T if name.startswith("h.") else w
        for name, w in weights.items()
    }
    table = {name: tensor.shape for name, tensor in tensors.items()}
    write_whole(
        folder / "model.safetensors", safetensors_parts(table, tensors.values(), {"format": "pt"})
    )
    for name, content in (
        tokenizer_files | {"config.json": json.dumps(settings, indent=2).encode()}
    ).items():
        write_whole(
            folder / name, [content]
        )  # config.json comes last: without it the folder is no model
