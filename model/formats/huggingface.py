"""A model as a folder for Hugging Face's transformers, in and out."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from llmcupy import Mistake
from llmcupy.files import whole_files
from llmcupy.model.config import Config
from llmcupy.model.formats import architectures, files, hub
from llmcupy.model.formats.architectures import (
    GPT2,
    NEOX,
    OURS,
    Architecture,
    is_transposed,
    rearrange,
    their_name,
)
from llmcupy.model.formats.files import Description, StoredModel
from llmcupy.model.formats.hub import folder_tokenizer, read_json
from llmcupy.model.formats.pytorch_text import model_file
from llmcupy.model.parameters import shapes

BY_MODEL_TYPE = {architecture.model_type: architecture for architecture in (GPT2, NEOX, OURS)}
# Beside the sizes, these are the fields of Config that modeling_llmcupy.py follows.
NOT_STOCK = ("qk_norm", "kv_shift", "value_residual", "attention_gate")
CARRIED = (*files.ATTENTION_FIELDS, *files.POSITION_FIELDS, "mlp", *NOT_STOCK)
HEADS = ("lm_head.weight", "embed_out.weight")
# Older versions of transformers also saved constants: the causal mask and the rotary frequencies.
CONSTANT = re.compile(r"\b((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)$")


def read_config(folder: Path) -> tuple[Architecture, Config]:
    """From config.json, refusing a model whose arithmetic is not ours."""
    settings = read_json(folder / "config.json")
    architecture = BY_MODEL_TYPE.get(str(settings.get("model_type", "gpt2")))
    if not architecture:
        raise Mistake(f"{folder} has model_type = {settings['model_type']}; only GPT-2 runs here")
    settings = architecture.defaults | settings

    # transformers 5 gathers the rotary settings in one place.
    rotary = settings.get("rope_parameters") or {}
    fraction: Any = rotary.get("partial_rotary_factor", settings.get("rotary_pct"))
    base = rotary.get("rope_theta", settings.get("rotary_emb_base", 10000))
    if rotary.get("rope_type", "default") != "default":
        settings["rope_scaling"] = rotary["rope_type"]

    # GPT-2 takes GPT-NeoX's names for its sizes too, and prefers them.
    values: dict[str, Any] = {"rope": architecture is NEOX}
    for size in files.SIZES:
        values[size] = settings.get(NEOX.names[size], settings.get(architecture.names[size]))
    activation = str(settings.get(architecture.names["mlp"]))  # an unknown one is refused below
    values["mlp"] = architectures.ACTIVATIONS.get(activation, "gelu")
    try:
        if architecture is NEOX:  # which rounds the number of turning channels down
            head_size = values["width"] // values["heads"]
            values |= {"rope_fraction": int(fraction * head_size) / head_size, "rope_base": base}
        if architecture is OURS:
            values |= settings["llmcupy"]
        config = Config(**values)
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise Mistake(f"{folder} has settings that cannot run here: {error}") from None

    required = architecture.required | {architecture.names["mlp_width"]: [config.mlp_width, None]}
    for key, allowed in required.items():
        if settings.get(key, allowed[0]) not in allowed:
            limit = f"only GPT-2's arithmetic, with {' or '.join(map(str, allowed))}, runs here"
            raise Mistake(f"{folder} has {key} = {settings[key]}; {limit}")
    return architecture, config


def read_tokenizer(folder: Path, vocab: int) -> Description | None:
    """The folder's tokenizer, or the one that an export noted in config.json."""
    found = folder_tokenizer(folder, vocab)
    noted = read_json(folder / "config.json").get("llmcupy_tokenizer", found)
    if not found or not hub.has_tokenizer(folder):
        return noted or None
    # The files of our own small tokenizers stand for them, unless someone has added tokens.
    is_small = noted and noted.get("name") in ("bytes", "characters")
    unchanged = found["name"] is None or (noted and noted.get("vocab") == found["vocab"])
    return noted if is_small and unchanged else found


def load_huggingface(folder: Path) -> StoredModel:
    """No code in the folder is run."""
    architecture, config = read_config(folder)
    stored = {key: file for file in hub.weight_files(folder) for key in file.names}
    # A model that was saved without its head has no prefix in its names.
    has_prefix = any(key.startswith(architecture.prefix) for key in stored)
    prefix = architecture.prefix if has_prefix else ""

    keys = {name: prefix + their_name(name, architecture) for name in shapes(config)}
    known = [*keys.values(), *HEADS, *filter(CONSTANT.search, stored)]
    files.refuse_extra_tensors(stored, known, f"{folder} has tensors that llmcupy does not know")

    weights = {}
    for name, shape in shapes(config).items():
        key = keys[name]
        if key not in stored:
            raise Mistake(f"{folder} has no {key}, which its config.json promises")
        tensor = stored[key].read(key, shape[::-1] if is_transposed(name, architecture) else shape)
        tensor = rearrange(name, tensor, config, architecture, to_ours=True)
        weights[name] = np.ascontiguousarray(tensor)

    for head in stored.keys() & HEADS:
        if not np.array_equal(stored[head].read(head, weights["wte"].shape), weights["wte"]):
            problem = "has an output head apart from its embedding"
            raise Mistake(f"{folder} {problem}; only tied weights run here")
    return StoredModel(config, weights, read_tokenizer(folder, config.vocab))


def config_json(model: StoredModel, architecture: Architecture) -> bytes:
    config = model.config
    settings: dict[str, Any] = {"model_type": architecture.model_type, "tie_word_embeddings": True}
    settings["architectures"] = [architecture.class_name]
    settings[architecture.names["mlp_width"]] = config.mlp_width
    settings |= {architecture.names[size]: getattr(config, size) for size in files.SIZES}
    settings |= {key: allowed[0] for key, allowed in architecture.required.items()}
    settings[architecture.names["mlp"]] = architectures.their_activation(config) or "linear"
    if architecture is NEOX:  # whose dropout is 0 already
        settings |= {"rotary_pct": config.rope_fraction, "rotary_emb_base": config.rope_base}
        if int(config.rope_fraction * config.head_size) % 2:  # it would take 29.99... for 29
            settings["rotary_pct"] += 0.5 / config.head_size
    else:
        settings |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    if architecture is OURS:
        settings["llmcupy"] = {name: getattr(config, name) for name in CARRIED}
        classes = {"AutoConfig": "LlmcupyConfig", "AutoModelForCausalLM": OURS.class_name}
        settings["auto_map"] = {auto: f"modeling_llmcupy.{name}" for auto, name in classes.items()}

    tokenizer = model.tokenizer or {}
    end = {"gpt2": 50256, "bytes": 256}.get(tokenizer.get("name", ""), tokenizer.get("end_of_text"))
    settings |= {"bos_token_id": end, "eos_token_id": end, "llmcupy_tokenizer": model.tokenizer}
    if "json" in tokenizer:  # it is a file of its own: should that be lost, nothing may stand in
        settings["llmcupy_tokenizer"] = {"name": None, "vocab": config.vocab}
    return json.dumps(settings, indent=2).encode()


def export_huggingface(model: StoredModel, folder: Path, tokenizer_files: dict[str, bytes]) -> None:
    """`tokenizer_files` is the tokenizer's huggingface_files(), or empty."""
    config = model.config
    files.refuse_other_fields(config, files.SIZES + CARRIED, "an export for transformers")
    small_files = dict(tokenizer_files)
    if "vocab.json" in small_files:  # else the architecture would choose the tokenizer's rules
        small_files.setdefault("tokenizer_config.json", b'{"tokenizer_class": "GPT2Tokenizer"}')

    is_stock = config.weighting == files.SOFTMAX and config.options.keys().isdisjoint(NOT_STOCK)
    if is_stock and architectures.their_activation(config):
        architecture = NEOX if config.rope else GPT2
        weights = files.fold_temperature(model, "transformers")
    else:
        architecture = OURS
        weights = model.weights
        small_files["modeling_llmcupy.py"] = model_file(config).encode()
    # config.json comes last: without it the folder is no model.
    small_files["config.json"] = config_json(model, architecture)

    files.refuse_extra_tensors(weights, shapes(config), "transformers has no place for")
    tensors = {}
    for name in shapes(config):
        key = architecture.prefix + their_name(name, architecture)
        tensors[key] = rearrange(name, weights[name], config, architecture, to_ours=False)
    table = {key: tensor.shape for key, tensor in tensors.items()}

    if folder.is_file() or any(folder.glob("[!.]*")):
        raise FileExistsError(f"{folder} is in use; give -o a new or empty folder")
    paths = [folder / name for name in ["model.safetensors", *small_files]]
    with whole_files(*paths) as [first, *others]:
        first.write(files.safetensors_header(table, {"format": "pt"}))
        for tensor in tensors.values():
            first.write(np.ascontiguousarray(tensor, "<f4").data)
        for file, content in zip(others, small_files.values(), strict=True):
            file.write(content)
