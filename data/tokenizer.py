"""Text to token ids and back. To a tokenizer, a literal <|endoftext|> is ordinary text."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmcupy import Mistake
from llmcupy.data import import_extra
from llmcupy.data.download import fetch

# What a checkpoint keeps of a tokenizer: "name" and "vocab"; for nanoGPT's also "characters", and
# for a tokenizer.json also "json" and "end_of_text". A name of None tells only the size.
Description = dict[str, Any]
Ids = NDArray[np.integer[Any]]
NAMED: dict[str, Description] = {
    "gpt2": {"name": "gpt2", "vocab": 50257},
    "bytes": {"name": "bytes", "vocab": 257},
}

LLAMA3_VOCAB = 128256
LLAMA3_BEGIN = 128000  # llm.c puts it before each document. The next id is end-of-text.

GPT2_SHA256 = {
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
}
GPT2_WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
END_OF_TEXT = "<|endoftext|>"
# How other tokenizers spell a token that ends a document, and one that begins it.
ENDS = r"(?i)[<\[]\W?(eos|eod|eot|/s|sep|end.?of.?(text|sentence|document))\W?[>\]]"
BEGINS = r"(?i)[<\[]\W?(bos|sos|s|cls|(begin|start).?of.?(text|sentence|document))\W?[>\]]"
# vocab.json spells a visible byte as itself, and the other bytes as the characters from 256 on.
INVISIBLE = [*range(33), *range(127, 161), 173]
SPELLING = {byte: 256 + index for index, byte in enumerate(INVISIBLE)}
UNSPELLING = {character: byte for byte, character in SPELLING.items()}


class Tokenizer:
    """One token per UTF-8 byte, and end-of-text. The others replace `load` and the encoding."""

    end_of_text: int | None = 256
    start = 256  # what stands before a document, and in for an empty prompt
    word_end = r"\S"  # no token spans such a character and a space or line end after it

    def __init__(self, description: Description = NAMED["bytes"]) -> None:
        self.description = description
        self.vocab: int = description["vocab"]
        self.dtype = "<u2" if self.vocab <= 1 << 16 else "<u4"
        self.pieces = self.load()

    def load(self) -> list[bytes]:
        """Gets ready to encode, and returns the bytes of each token."""
        return [bytes([byte]) for byte in range(256)] + [END_OF_TEXT.encode()]

    def encode_array(self, text: str) -> Ids:
        return np.frombuffer(text.encode(errors="replace"), np.uint8)

    def encode_rest(self, text: str) -> Ids:
        """The tokens of a text that goes on from an earlier piece of its document."""
        return self.encode_array(text)

    def encode(self, text: str) -> list[int]:
        return list(self.encode_array(text).tolist())

    def decode(self, ids: list[int]) -> str:
        return b"".join(self.pieces[token] for token in ids).decode(errors="replace")

    def huggingface_files(self) -> dict[str, bytes]:
        """What `AutoTokenizer` needs beside an exported model."""
        words = [piece.decode("latin-1").translate(SPELLING) for piece in self.pieces]
        vocab = {word: token for token, word in enumerate(words)}
        return {"vocab.json": json.dumps(vocab).encode(), "merges.txt": b"#version: 0.2\n"}


def gpt2_file(name: str) -> bytes:
    return fetch(name, GPT2_SHA256[name], "openai-community/gpt2")


class GPT2Tokenizer(Tokenizer):
    end_of_text = start = 50256

    def load(self) -> list[bytes]:
        import tiktoken

        vocab = json.loads(gpt2_file("vocab.json"))
        words = sorted(vocab, key=vocab.get)
        pieces = [word.translate(UNSPELLING).encode("latin-1") for word in words]

        # GPT-2's ids are also the order of its merges. The last, end-of-text, is no merge.
        ranks = {piece: token for token, piece in enumerate(pieces[:-1])}
        self.encoding = tiktoken.Encoding(
            "gpt2", pat_str=GPT2_WORDS, mergeable_ranks=ranks, special_tokens={}
        )
        return pieces

    def encode_array(self, text: str) -> Ids:
        return np.array(self.encoding.encode_ordinary(text), np.uint16)

    def huggingface_files(self) -> dict[str, bytes]:
        return {name: gpt2_file(name) for name in GPT2_SHA256}


class CharacterTokenizer(Tokenizer):
    """nanoGPT's: one token per character of the training text, and no end-of-text."""

    end_of_text = None

    def load(self) -> list[bytes]:
        characters = self.description["characters"]
        self.ids = {character: token for token, character in enumerate(characters)}
        self.start = self.ids.get("\n", 0)
        return [character.encode(errors="replace") for character in characters]

    def encode_array(self, text: str) -> Ids:
        if unknown := set(text) - self.ids.keys():
            shown = "".join(sorted(unknown))[:40]
            raise Mistake(f"the text has {shown!r}, which the model's characters lack; remove them")
        return np.array([self.ids[character] for character in text], np.uint16)

    def huggingface_files(self) -> dict[str, bytes]:
        model = {"type": "BPE", "vocab": self.ids, "merges": []}
        spec = {"version": "1.0", "added_tokens": [], "model": model, "decoder": {"type": "Fuse"}}
        return json_files(json.dumps(spec), eos_token=None)


class JsonTokenizer(Tokenizer):
    """A Hugging Face tokenizer.json, run by the `tokenizers` library."""

    word_end = r"[^\W_]"  # some join punctuation with the line end after it

    def load(self) -> list[bytes]:
        self.end_of_text = self.description["end_of_text"]
        self.start = self.end_of_text or 0
        self.library = parse_tokenizer(self.description["json"], self.end_of_text)

        # Special tokens are ordinary text: an argument in tokenizers 1, and a setting before it.
        self.encode_batch = self.library.encode_batch
        if hasattr(self.library, "encode_special_tokens"):
            self.library.encode_special_tokens = True
        else:
            self.encode_batch = partial(self.encode_batch, encode_special_tokens=True)
        return [self.piece(token) for token in range(self.vocab)]

    def piece(self, token: int) -> bytes:
        # A token may read differently at the start of a text, so take it as it reads after itself.
        text = self.decode([token, token])[len(self.decode([token])) :]
        word: str = self.library.id_to_token(token)
        if "\ufffd" not in text or "\ufffd" in word:
            return text.encode()
        if re.fullmatch("<0x..>", word):  # part of a character, as SentencePiece spells it
            return bytes.fromhex(word[3:5])
        return word.translate(UNSPELLING).encode("latin-1", "replace")  # or as GPT-2 does

    def encode_array(self, text: str) -> Ids:
        text = text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair
        (encoded,) = self.encode_batch([text], add_special_tokens=False)  # frees the GIL
        return np.array(encoded.ids, self.dtype)

    def encode_rest(self, text: str) -> Ids:
        # Some put a space before every text. Let a word take that place, and drop its tokens.
        word = "a" if text[0] in " \n" else ""
        return self.encode_array(word + text)[len(self.encode_array(word)) :]

    def decode(self, ids: list[int]) -> str:
        return str(self.library.decode(ids, skip_special_tokens=False))

    def huggingface_files(self) -> dict[str, bytes]:
        eos_token = None if self.end_of_text is None else self.library.id_to_token(self.end_of_text)
        return json_files(self.description["json"], eos_token)


def json_files(text: str, eos_token: str | None) -> dict[str, bytes]:
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos_token}
    return {"tokenizer.json": text.encode(), "tokenizer_config.json": json.dumps(config).encode()}


def parse_tokenizer(text: str, end_of_text: int | None) -> Any:
    """The library's tokenizer. Of its added tokens, only end-of-text counts as special."""
    tokenizers = import_extra("tokenizers", "tokenizers", "a tokenizer.json")
    try:
        spec = json.loads(text) | {"truncation": None, "padding": None}
        for added in spec.get("added_tokens", []):
            added["special"] = added["id"] == end_of_text
        library = tokenizers.Tokenizer.from_str(json.dumps(spec))
        return library.compile() if hasattr(library, "compile") else library  # from version 1 on
    except Exception as error:  # the library raises a bare Exception
        raise Mistake(f"not a tokenizer.json ({error}); give --tokenizer a whole one") from None


@lru_cache(maxsize=2)
def words_of(text: str) -> dict[str, int]:
    """The ids in a tokenizer.json, without its added tokens."""
    words = json.loads(text)["model"]["vocab"]
    is_unigram = isinstance(words, list)  # of pieces with their scores
    return {word: token for token, (word, _) in enumerate(words)} if is_unigram else dict(words)


def vocab_of(text: str) -> dict[str, int]:
    try:
        added = json.loads(text).get("added_tokens", [])
        return words_of(text) | {token["content"]: token["id"] for token in added}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Mistake(f"the tokenizer.json is damaged ({error!r}); get a whole one") from None


def spelled_like(pattern: str, words: Iterable[str]) -> list[str]:
    return list(filter(re.compile(pattern).fullmatch, words))


@lru_cache(maxsize=1)  # every shard of a folder asks for the same one
def describe_json(text: str, config: str) -> Description:
    """Before each document goes a token that ends a text, else one that begins it."""

    def configured(key: str) -> list[str]:
        found = re.search(rf'"{key}":\s*(\{{[^}}]*"content":\s*)?("(\\.|[^"])*")', config)
        return [json.loads(found[2])] if found else []

    vocab = vocab_of(text)
    choices = [configured("eos_token"), [END_OF_TEXT], ["<|end_of_text|>"], ["</s>"]]
    choices += [configured("bos_token"), spelled_like(ENDS, vocab), spelled_like(BEGINS, vocab)]
    clear = (vocab[words[0]] for words in choices if len(words) == 1 and words[0] in vocab)
    size = max(vocab.values(), default=0) + 1
    return dict(name="tokenizer.json", vocab=size, json=text, end_of_text=next(clear, None))


def with_end_of_text(description: Description | None) -> Description | None:
    """A stored tokenizer.json may lack one, as format 3 knew few of its spellings."""
    if not description or "json" not in description or description["end_of_text"] is not None:
        return description
    return description | {"end_of_text": describe_json(description["json"], "")["end_of_text"]}


def document_marks(description: Description | None, vocab: int) -> list[int]:
    """The tokens that may stand between documents in shards, the tokenizer's own first."""
    if not (description and description["name"]):
        return [LLAMA3_BEGIN, LLAMA3_BEGIN + 1] if vocab == LLAMA3_VOCAB else []
    if description["name"] in NAMED:
        return [description["vocab"] - 1]
    if "json" not in description:
        return []
    ids = vocab_of(description["json"])
    marks = [ids[word] for word in spelled_like(BEGINS, ids) + spelled_like(ENDS, ids)]
    own = description["end_of_text"]
    return marks if own is None else [own, *marks]


def describe_tokenizer(name: str) -> Description:
    """What --tokenizer names: gpt2, bytes, a tokenizer.json or a folder with one."""
    if name in NAMED:
        return NAMED[name]
    path = Path(name).expanduser()
    if path.is_dir():
        path = path / "tokenizer.json"
    if not path.is_file():
        raise FileNotFoundError(f"no tokenizer at {path}; give gpt2, bytes or a tokenizer.json")
    config = path.with_name("tokenizer_config.json")
    settings = config.read_text("utf-8-sig", "replace") if config.exists() else ""
    return describe_json(path.read_text("utf-8-sig", "replace"), settings)


def same_ids(ours: Description, theirs: Description) -> bool:
    """Whether two descriptions agree. Beside a tokenizer.json, a bare size is taken at that."""
    if ours["vocab"] == theirs["vocab"] and "json" in ours and "json" in theirs:
        return words_of(ours["json"]) == words_of(theirs["json"])
    is_its_size = "json" in ours and theirs == {"name": None, "vocab": ours["vocab"]}
    return ours == theirs or is_its_size


def can_read(ours: Description, theirs: Description) -> bool:
    """Whether their ids mean the same to us: also GPT-2's, if ours only adds tokens to those."""
    if theirs == NAMED["gpt2"] and "json" in ours:
        return {"Ġthe": 262, "Ġgazed": 50255}.items() <= words_of(ours["json"]).items()
    return same_ids(ours, theirs)


def load_tokenizer(description: Description | None) -> Tokenizer:
    """The described tokenizer. None is for new data, which gets GPT-2's."""
    kinds = {"bytes": Tokenizer, "gpt2": GPT2Tokenizer, "characters": CharacterTokenizer}
    kinds["tokenizer.json"] = JsonTokenizer
    chosen = description or NAMED["gpt2"]
    if chosen["name"] not in kinds:
        raise Mistake("this model's tokenizer is not known; give its tokenizer.json to --tokenizer")
    try:
        return kinds[chosen["name"]](chosen)
    except ConnectionError as error:
        other = "" if description else "; or give --tokenizer bytes, which needs no download"
        raise ConnectionError(f"GPT-2's tokenizer is needed: {error}{other}") from None
