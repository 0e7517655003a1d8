"""Text to token ids and back. Text is always text: a literal <|endoftext|> never becomes the end-of-text token."""

import json
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .download import fetch

Description = dict[str, Any]  # "name", "vocab" and, for nanoGPT's tokenizer, "characters"
Ids = NDArray[np.integer[Any]]
NAMED: dict[str, Description] = {
    "gpt2": {"name": "gpt2", "vocab": 50257},
    "bytes": {"name": "bytes", "vocab": 257},
}

OPENAI = "https://openaipublic.blob.core.windows.net/gpt-2/encodings/main/"
GPT2_FILES = {
    "vocab.json": (
        "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
        OPENAI + "encoder.json",
    ),
    "merges.txt": (
        "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
        OPENAI + "vocab.bpe",
    ),
}
GPT2_WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
END_OF_TEXT = "<|endoftext|>"
# vocab.json spells a visible byte as itself, and the other bytes as the characters from 256 on.
INVISIBLE = [*range(33), *range(127, 161), 173]
SPELLING = {byte: 256 + index for index, byte in enumerate(INVISIBLE)}


class Tokenizer:
    """One token per UTF-8 byte, and end-of-text. The other tokenizers replace the table and the encoding."""

    name = "bytes"
    end_of_text: int | None = 256
    start = 256  # what stands before a document, and in for an empty prompt

    def __init__(self) -> None:
        self.pieces = [bytes([byte]) for byte in range(256)] + [END_OF_TEXT.encode()]

    @property
    def vocab(self) -> int:
        return len(self.pieces)

    def describe(self) -> Description:
        return {"name": self.name, "vocab": self.vocab}

    def encode_array(self, text: str) -> Ids:
        return np.frombuffer(text.encode(errors="replace"), np.uint8)

    def encode(self, text: str) -> list[int]:
        return list(self.encode_array(text).tolist())

    def huggingface_files(self) -> dict[str, bytes]:
        """What `AutoTokenizer` needs beside an exported model."""
        vocab = {
            piece.decode("latin-1").translate(SPELLING): token
            for token, piece in enumerate(self.pieces)
        }
        return {"vocab.json": json.dumps(vocab).encode(), "merges.txt": b"#version: 0.2\n"}


class GPT2Tokenizer(Tokenizer):
    name = "gpt2"
    end_of_text = start = 50256

    def __init__(self) -> None:
        import tiktoken

        vocab = json.loads(fetch("vocab.json", *GPT2_FILES["vocab.json"], hub=True))
        unspell = {character: byte for byte, character in SPELLING.items()}
        self.pieces = [
            word.translate(unspell).encode("latin-1") for word in sorted(vocab, key=vocab.get)
        ]
        ranks = {
            piece: token for token, piece in enumerate(self.pieces[:-1])
        }  # GPT-2's ids are its merge order
        self.encoding = tiktoken.Encoding(
            "gpt2", pat_str=GPT2_WORDS, mergeable_ranks=ranks, special_tokens={}
        )

    def encode_array(self, text: str) -> Ids:
        return np.array(self.encoding.encode_ordinary(text), np.uint16)

    def huggingface_files(self) -> dict[str, bytes]:
        return {name: fetch(name, *source, hub=True) for name, source in GPT2_FILES.items()}


class CharacterTokenizer(Tokenizer):
    """nanoGPT's: one token per character of the training text, and no end-of-text."""

    name = "characters"
    end_of_text = None

    def __init__(self, characters: str) -> None:
        self.ids = {character: token for token, character in enumerate(characters)}
        self.pieces = [character.encode(errors="replace") for character in characters]
        self.start = self.ids.get("\n", 0)

    def describe(self) -> Description:
        return super().describe() | {"characters": "".join(self.ids)}

    def encode_array(self, text: str) -> Ids:
        if unknown := set(text) - self.ids.keys():
            raise UnicodeError(
                f"the model's characters lack {''.join(sorted(unknown))[:40]!r}; leave those out"
            )
        return np.array([self.ids[character] for character in text], np.uint16)

    def huggingface_files(self) -> dict[str, bytes]:
        model = {"type": "BPE", "vocab": self.ids, "merges": []}
        files = {
            "tokenizer.json": {
                "version": "1.0",
                "added_tokens": [],
                "model": model,
                "decoder": {"type": "Fuse"},
            },
            "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
        }
        return {name: json.dumps(content).encode() for name, content in files.items()}


def load_tokenizer(description: Description | None) -> Tokenizer:
    """The described tokenizer. None is for new data: GPT-2's if it can be had, else bytes."""
    if description and description["name"] == "characters":
        return CharacterTokenizer(description["characters"])
    if description and description["name"] == "bytes":
        return Tokenizer()
    try:
        return GPT2Tokenizer()
    except ConnectionError as error:
        if description:
            raise ConnectionError(f"GPT-2's tokenizer is needed: {error}") from None
        print(f"Using the byte tokenizer in place of GPT-2's: {error}", file=sys.stderr)
        return Tokenizer()
