"""Hugging Face folders and names, as we and others write them. None of this needs transformers."""

import errno
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file

from llmcupy import Mistake
from llmcupy.data.tokenizer import NAMED, load_tokenizer
from llmcupy.model.formats.huggingface import export_huggingface
from llmcupy.model.formats.load import load_model
from llmcupy.model.formats.pytorch_text import model_file

from ..helpers.running import ROOT, call, refusal, workspace, write_shard  # noqa: F401
from ..helpers.stored import CLASSIC, assert_same, random_model

LEARNED = replace(CLASSIC, attention="sigmoid(os * s)", learn=(("os", 1.0),), temperature=3.0)
UNREADABLE = {"name": None, "vocab": 50257}


def edit_config(folder, *dropped, **change):
    path = Path(folder, "config.json")
    settings = json.loads(path.read_text()) | change
    path.write_text(json.dumps({key: settings[key] for key in settings if key not in dropped}))


def strangers_folder(vocab=50257, **files):
    """As transformers saves a model, with nothing of ours in config.json."""
    export_huggingface(random_model(replace(CLASSIC, vocab=vocab)), Path("model"), {})
    edit_config("model", "llmcupy_tokenizer")
    for name, content in files.items():
        Path("model", ".".join(name.rsplit("_", 1))).write_text(json.dumps(content))
    return "model"


def gpt2s_tokenizer_json(*added):
    try:
        files = load_tokenizer(NAMED["gpt2"]).huggingface_files()
    except ConnectionError as error:
        pytest.skip(str(error))
    merges = files["merges.txt"].decode().splitlines()[1:]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    how = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "model": {"type": "BPE", "vocab": json.loads(files["vocab.json"]), "merges": merges},
        "pre_tokenizer": level,
        "decoder": level,
        "added_tokens": [
            {"id": token, "content": word, "special": True, **how}
            for token, word in enumerate(["<|endoftext|>", *added], 50256)
        ],
    }


# Exports


@pytest.mark.parametrize(
    "config",
    [CLASSIC, replace(CLASSIC, rope=True), replace(CLASSIC, attention="relu", rope=True), LEARNED],
)
def test_every_export_loads_again_without_running_its_code(config):
    model = random_model(config, NAMED["bytes"])
    export_huggingface(model, Path("out"), load_tokenizer(model.tokenizer).huggingface_files())
    code = Path("out/modeling_llmcupy.py")
    assert code.exists() == (config.attention != "softmax")
    code.write_text("raise SystemExit")
    assert_same(load_model("out"), model)


def test_the_pytorch_file_has_none_of_the_formulas_own_text():
    export_huggingface(random_model(LEARNED), Path("out"), {})
    code = Path("out/modeling_llmcupy.py").read_text()
    assert "t0 = learned[0] * s\n    t1 = torch.sigmoid(t0)\n" in code
    assert not re.search(r"\bos\b", code)


@pytest.mark.parametrize("nest", ["log(2 + X)", "tanh(X)", "(0 < X < 2) + s"])
def test_the_pytorch_file_grows_in_step_with_the_formula(nest):
    def lines(depth):
        text = "s"
        for _ in range(depth):
            text = nest.replace("X", text)
        code = model_file(replace(CLASSIC, attention=text))
        assert max(map(len, code.splitlines())) <= 100
        return code.count("\n")

    assert lines(30) - lines(17) == lines(17) - lines(4) > 0


@pytest.mark.parametrize("files_written", [0, 1, 2])
def test_an_export_to_a_full_disk_leaves_nothing_in_the_next_ones_way(monkeypatch, files_written):
    synced = []

    def sync(descriptor):
        if len(synced) == files_written:
            raise OSError(errno.ENOSPC, "No space left on device")
        synced.append(descriptor)

    model = random_model(LEARNED)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*make room"):
        patch.setattr(os, "fsync", sync)
        export_huggingface(model, Path("out"), {})
    assert not list(Path("out").iterdir())

    Path("out/.model.safetensors.llmcupy.partial").write_text("what a killed export leaves")
    export_huggingface(model, Path("out"), {})
    assert_same(load_model("out"), model)
    assert not list(Path("out").glob(".*"))


# Other people's folders


def test_huggingface_folders_as_others_save_them(tmp_path):
    tmp_path /= "model"
    model = random_model(tokenizer=NAMED["bytes"])
    export_huggingface(model, tmp_path, {})
    assert_same(load_model(str(tmp_path)), model)
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    tensors = {
        name.removeprefix("transformer."): tensor.astype(bfloat16)
        for name, tensor in tensors.items()
    }
    save_file(tensors, tmp_path / "model-00001-of-00002.safetensors")
    extras = {"lm_head.weight": tensors["wte.weight"], "h.0.attn.bias": np.ones((1, 1, 6, 6), bool)}
    save_file(extras, tmp_path / "model-00002-of-00002.safetensors")
    parts = dict.fromkeys(tensors, "model-00001-of-00002.safetensors")
    parts |= dict.fromkeys(extras, "model-00002-of-00002.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": parts}))
    rounded = {
        name: tensor.astype(bfloat16).astype(np.float32) for name, tensor in model.weights.items()
    }
    assert_same(load_model(str(tmp_path)), model._replace(weights=rounded))
    save_file(
        {"lm_head.weight": -tensors["wte.weight"]}, tmp_path / "model-00002-of-00002.safetensors"
    )
    with pytest.raises(Mistake, match="only tied weights"):
        load_model(str(tmp_path))


def folder_with_more(config, names):
    model = random_model(config)
    export_huggingface(model, Path("model"), {})
    tensors = load_file("model/model.safetensors") | {name: np.ones(8, "f4") for name in names}
    save_file(tensors, "model/model.safetensors")
    return model


@pytest.mark.parametrize(
    ("rope", "name"),
    [
        (False, "transformer.h.1.attn.gate.weight"),
        (False, "transformer.h.0.crossattention.q_attn.bias"),
        (False, "transformer.h.0.attn.learned"),
        (False, "lm_head.bias"),
        (False, "score.weight"),
        (False, "ln_f.bias"),  # beside transformer.ln_f.bias
        (True, "gpt_neox.embed_positions.weight"),
        (True, "gpt_neox.layers.0.attention.q_norm.weight"),
    ],
)
def test_a_tensor_that_we_do_not_know_is_refused_by_name(rope, name):
    folder_with_more(replace(CLASSIC, rope=rope), [name])
    assert refusal("sample -e model").endswith(f"does not know: {name}")


@pytest.mark.parametrize(
    ("rope", "part", "names"),
    [
        (False, "transformer.h.0.attn", ["bias", "masked_bias"]),
        (True, "gpt_neox.layers.1.attention", ["bias", "masked_bias", "rotary_emb.inv_freq"]),
    ],
)
def test_the_constants_that_transformers_used_to_save_are_passed_over(rope, part, names):
    model = folder_with_more(replace(CLASSIC, rope=rope), [f"{part}.{name}" for name in names])
    assert_same(load_model("model"), model)


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "llama"},
        {"activation_function": "gelu"},
        {"scale_attn_by_inverse_layer_idx": True},
        {"n_inner": 8},
        {"n_layer": 1},
        {"n_layer": 3},
        {"n_layer": 10**12},
        {"n_layer": "2"},
        {"model_type": "llmcupy"},
        {"model_type": "llmcupy", "llmcupy": {"attention": "open(s)"}},
        {"n_head": 3},
        {"n_embd": 16},
    ],
)
def test_a_huggingface_model_with_other_arithmetic_is_refused(tmp_path, change):
    tmp_path /= "model"
    export_huggingface(random_model(), tmp_path, {})
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(Mistake, match=re.escape(str(tmp_path))):
        load_model(str(tmp_path))


@pytest.mark.parametrize(
    "change",
    [
        {"use_parallel_residual": True},
        {"hidden_act": "gelu"},
        {"rope_parameters": {"rope_type": "linear", "factor": 2}},
    ],
)
def test_a_gpt_neox_with_other_arithmetic_is_refused(change):
    export_huggingface(random_model(replace(CLASSIC, rope=True)), Path("model"), {})
    edit_config("model", **change)
    with pytest.raises(Mistake, match="only GPT-2's arithmetic"):
        load_model("model")


@pytest.mark.parametrize(
    "change",
    [
        {"rope": True, "rope_fraction": 0.5, "rope_base": 500.0, "mlp": "relu2"},
        {"rope": True, "rope_fraction": 0.0, "width": 6},
        {"rope": True, "rope_fraction": 30 / 44, "width": 88},
        {"mlp": "relu"},
        {"mlp": "x * tanh(x)"},
        {"qk_norm": True},
        {"attention": "softmax(where(same_doc, s, -inf), sink=layer)", "end_of_text": 256},
    ],
)
def test_an_export_loads_again_with_its_options(change):
    model = random_model(replace(CLASSIC, **change))
    export_huggingface(model, Path("out"), {})
    assert_same(load_model("out"), model)


def test_a_gpt_neox_turns_the_channels_that_it_does_in_transformers():
    export_huggingface(random_model(replace(CLASSIC, rope=True)), Path("model"), {})
    edit_config("model", rope_parameters={"partial_rotary_factor": 0.6, "rope_theta": 500000})
    config = load_model("model").config
    assert (config.rope_fraction, config.rope_base) == (0.5, 500000)
    for wrong in (0.25, 2, "all", None):  # the first is one channel
        edit_config("model", rope_parameters={"partial_rotary_factor": wrong})
        with pytest.raises(Mistake, match="model has settings that cannot run here"):
            load_model("model")


def test_sizes_may_have_transformers_other_names():
    folder = strangers_folder(257)
    sizes = {"num_attention_heads": 2, "num_hidden_layers": 2, "max_position_embeddings": 6}
    edit_config(folder, "n_head", "n_layer", "n_embd", "n_positions", hidden_size=8, **sizes)
    assert load_model(folder).config == CLASSIC


def test_a_backup_beside_the_weights_is_not_read():
    folder = Path(strangers_folder(257))
    tensors = load_file(folder / "model.safetensors")
    save_file({name: -tensors[name] for name in tensors}, folder / "model_old.safetensors")
    assert_same(load_model("model"), random_model())

    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    with pytest.raises(Mistake, match="or index of its parts"):
        load_model("model")
    index = {"weight_map": dict.fromkeys(tensors, "model-00001-of-00001.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_same(load_model("model"), random_model())


@pytest.mark.parametrize("name", ["pytorch_model.bin", "ckpt.pt"])
def test_a_pickle_is_refused_with_the_way_to_convert_it(name):
    folder = Path(strangers_folder(257))
    (folder / "model.safetensors").unlink()
    (folder / name).write_bytes(b"PK\3\4")
    messages = [refusal("sample -e model"), refusal(f"sample -e model/{name}")]
    (folder / "config.json").unlink()
    for message in [*messages, refusal("sample -e model")]:
        assert "how to convert PyTorch's pickles" in message


# Their tokenizers


def test_a_folder_without_a_tokenizer_has_gpt2s_if_it_has_its_size():
    assert load_model(strangers_folder()).tokenizer == NAMED["gpt2"]
    edit_config("model", llmcupy_tokenizer=None)
    assert load_model("model").tokenizer is None


@pytest.mark.parametrize(
    "files", [{"vocab_json": {"Ġthe": 262, "Ġgazed": 50255}}, {"vocab_txt": ""}, {"spm_model": ""}]
)
def test_a_tokenizer_that_cannot_be_read_is_not_replaced_by_gpt2s(files):
    assert load_model(strangers_folder(**files)).tokenizer == UNREADABLE
    assert "tokenizer" in refusal("eval -e model -j text.txt --device cpu")
    call("export -e model --format hf -o out")
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors"]
    assert load_model("out").tokenizer == UNREADABLE


def test_gpt2s_own_files_are_known_unless_tokens_were_added():
    content = gpt2s_tokenizer_json()
    folder = strangers_folder(vocab_json=content["model"]["vocab"])
    assert load_model(folder).tokenizer == NAMED["gpt2"]
    Path("model/added_tokens.json").write_text('{"<|user|>": 50257}')
    assert load_model(folder).tokenizer == UNREADABLE
    Path("model/tokenizer.json").write_text(json.dumps(content))
    assert load_model(folder).tokenizer == NAMED["gpt2"]
    Path("model/tokenizer.json").write_text("{}")
    with pytest.raises(Mistake, match=r"tokenizer\.json is damaged"):
        load_model(folder)


def test_a_folders_tokenizer_begins_documents_as_it_does_for_a_corpus():
    content = {"model": {"vocab": {"a": 0}}, "added_tokens": [{"content": "<|bos|>", "id": 1}]}
    assert load_model(strangers_folder(2, tokenizer_json=content)).tokenizer["end_of_text"] == 1


def test_added_tokens_are_read_and_kept_through_training_and_an_export():
    pytest.importorskip("tokenizers")
    strangers_folder(50258, tokenizer_json=gpt2s_tokenizer_json("<|user|>"))
    edit_config("model", llmcupy_tokenizer=NAMED["gpt2"])  # an export, which was then changed
    call("-e model -i text.txt -b 1 -x 1 -v 0 -s 0 --device cpu -o run")
    call("export -e run --format hf -o out")
    for name in ("model", "run", "out"):
        tokenizer = load_tokenizer(load_model(name).tokenizer)
        assert (tokenizer.encode("<|user|> the"), tokenizer.end_of_text) == ([50257, 262], 50256)
    assert Path("out/config.json").stat().st_size < 2000
    Path("out/tokenizer.json").unlink()
    assert load_model("out").tokenizer["name"] is None


# Names


@pytest.fixture
def fake_hub(monkeypatch):
    """Serves the folder `model` under any name, and lists what was asked for."""
    asked = []

    def snapshot(repository, revision, allow_patterns):
        asked.append(allow_patterns)
        return "model"

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda url, timeout: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file: f"model/{file}")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    return asked


def test_a_name_is_downloaded_only_if_its_settings_can_run(fake_hub):
    strangers_folder(257)
    assert_same(load_model("owner/name"), random_model())
    assert "tokenizer.json" in fake_hub.pop()
    edit_config("model", model_type="llama")
    with pytest.raises(Mistake, match="llama"):
        load_model("owner/name")
    assert fake_hub == [["config.json"]] * 2


def test_a_wrong_path_is_not_looked_up(fake_hub):
    Path("runs").mkdir()
    for name in ("runs/typo", "./owner/name", "a/b/c", "typo"):
        assert "does not exist" in refusal("sample -e", name)
    assert not fake_hub


def test_offline_a_name_comes_from_the_cache(fake_hub, monkeypatch):
    def offline(url, timeout):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", offline)
    assert re.search(r"no file or folder.*no network", refusal("sample -e owner/name"))
    strangers_folder(257)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, file: f"model/{file}")
    assert_same(load_model("owner/name"), random_model())


class BusyHub(BaseHTTPRequestHandler):
    """Serves the folder `model`. It turns each address away at first, and owner/gated always."""

    def answer(self):
        path = self.path.partition("?")[0]
        self.server.asked.append(path)
        files = {file.name: file.read_bytes() for file in Path("model").iterdir()}
        tags = {name: hashlib.sha1(files[name]).hexdigest() for name in files}
        if "gated" in path:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if self.server.asked.count(path) == 1:
            return self.server.busy, {}, b""
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in tags
            ]
            return 200, {}, json.dumps(tree).encode()
        name = path.rpartition("/")[2]
        return 200, {"ETag": tags[name], "X-Repo-Commit": "a" * 40}, files[name]

    def do_GET(self):
        status, headers, content = self.answer()
        self.send_response(status)
        for header in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET


def export_from_a_busy_hub(name, busy):
    """In a process of its own, since the library reads its settings once."""
    strangers_folder(257)
    with HTTPServer(("127.0.0.1", 0), BusyHub) as server:
        server.asked, server.busy = [], busy
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        settings["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        settings |= {"HF_HOME": str(Path("cache").resolve()), "no_proxy": "127.0.0.1"}
        command = [
            sys.executable,
            ROOT / "train.py",
            *f"export --format hf -o out -e {name}".split(),
        ]
        done = subprocess.run(command, env=settings, capture_output=True, text=True)
        server.shutdown()
    return done


def test_a_download_outlasts_a_busy_hub():
    done = export_from_a_busy_hub("owner/name", 429)
    assert done.returncode == 0, done.stderr
    assert_same(load_model("out"), random_model())


def test_a_gated_model_is_refused_with_the_way_to_log_in():
    done = export_from_a_busy_hub("owner/gated", 503)
    assert done.returncode and "hf auth login" in done.stderr


def test_a_formula_export_of_release_7805087_still_loads():
    model = load_model(str(ROOT / "tests/fixtures/export-7805087"))
    assert_same(model, random_model(LEARNED))
