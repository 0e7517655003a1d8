"""Small texts and shards, and their tokenizers."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from llmcupy.data.dataset import open_data, open_validation
from llmcupy.data.records import Reading
from llmcupy.data.tokenizer import NAMED, Tokenizer

BYTES, GPT2 = NAMED["bytes"], NAMED["gpt2"]
PROSE = "It's a naïve café,  isn't it?\n\n\t日本語 🙂 12345 <|endofpage|>   \nThe end.\n" * 20


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def header(*numbers):
    return np.array([*numbers, *[0] * (256 - len(numbers))], "<i4").tobytes()


def shard(ids):
    return header(20240520, 1, len(ids)) + np.array(ids, "<u2").tobytes()


def everything(tokens):
    return tokens.read(0, len(tokens)).tolist()


def spelled(*documents):
    return [token for document in documents for token in [256, *document.encode()]]


def read(name, **choices):
    return everything(open_validation(name, BYTES, 257, Reading(**choices)))


def splits(train, val=None, **choices):
    data = open_data(train, val, BYTES, reading=Reading(**choices))
    return everything(data.train), data.val and everything(data.val)


def write_texts(folder, *names):
    for name in names:
        write(f"{folder}/{name}", f"This is {name}")
    return [spelled(f"This is {name}") for name in names]


def saved(kind):
    """Saves a tokenizer.json in the style of Llama 3, Llama 2 or BERT, and gives its vocabulary.
    It is written by hand, as tokenizers 1 cannot train one."""
    pytest.importorskip("tokenizers")
    if kind == "bytes":
        letters = json.loads(Tokenizer().huggingface_files()["vocab.json"])
        letters.pop("<|endoftext|>")
        words = [word.replace(" ", "Ġ") for word in re.findall(" ?[a-z]+", PROSE)]
        pattern = {"Regex": r" ?\w+| ?[^\s\w]+\n*|\s+"}
        split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        steps = [split, level | {"use_regex": False}]
        spec = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "decoder": level}
    elif kind == "spaces":
        letters = sorted(set(PROSE + "▁"))
        words = ["▁" + word for word in re.findall("[a-z]+", PROSE)]
        replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        steps = [{"type": "Prepend", "prepend": "▁"}, replace]
        decoder = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
        spec = {"normalizer": {"type": "Sequence", "normalizers": steps}, "decoder": decoder}
    else:
        letters = ["[UNK]", *sorted(set(PROSE)), *("##" + letter for letter in sorted(set(PROSE)))]
        words = re.findall("[a-z]+", PROSE)
        decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
        spec = {"pre_tokenizer": {"type": "BertPreTokenizer"}, "decoder": decoder}

    # Every word grows from its start, a letter at a time.
    starts = sorted({word[:end] for word in words for end in range(2, len(word) + 1)})
    vocab = {word: token for token, word in enumerate([*letters, *starts])}
    model = {"type": "BPE", "merges": [[start[:-1], start[-1]] for start in starts]}
    if kind == "wordpiece":
        model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
        model["max_input_chars_per_word"] = 100
    added = {"<|user|>": len(vocab), "<|end|>": len(vocab) + 1}
    rules = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    spec |= {
        "version": "1.0",
        "model": model | {"vocab": vocab},
        "added_tokens": [{"id": added[w], "content": w, "special": True} | rules for w in added],
    }
    write("tokenizer.json", json.dumps(spec))
    write("tokenizer_config.json", '{"eos_token": {"content": "<|end|>"}}')
    return vocab | added
