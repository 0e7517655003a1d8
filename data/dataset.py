"""From -i and -j to training and validation tokens, and the tokenizer that they agree on."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from . import Mistake
from .download import fetch
from .prepare import held_out
from .shards import SHARDS, Shard, Tokens, open_shard
from .text import find_files, tokenize
from .tokenizer import NAMED, Description, Ids, Tokenizer, load_tokenizer

SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
TEXT_LIMIT = 256 << 20  # bytes; text is tokenized at every start and kept in memory
Found = tuple[list[Shard], list[Path]]  # shards or texts, never both


@dataclass
class Data:
    train: Tokens
    val: Tokens | None  # None for shards without -j
    tokenizer: Description | None  # None if the ids cannot be turned into text
    vocab: int


def open_data(
    train: str | None,
    val: str | None,
    tokenizer: Description | None = None,
    vocab: int | None = None,
    found: Found | None = None,
) -> Data:
    """`tokenizer` is the loaded model's or the flag's, and `vocab` the loaded model's. None leaves it to the data.
    `found` is find_training(train), from a caller that has already looked."""
    train_shards, train_texts = found or find_training(train)
    val_shards, val_texts = find_data(val, validation=True) if val else ([], [])
    if train and not val:
        val_shards = [open_shard(path) for path in folder_shards(train, validation=True)]
    has_text = bool(train_texts or val_texts or not train)
    tokenizer, vocab, encoder = agree(train_shards + val_shards, has_text, tokenizer, vocab)
    name, val_name = train or "", val or ""
    if encoder and val_texts:
        val_shards = [in_memory(val_name, encode_files(val_name, val_texts, encoder))]
    if encoder and not train_shards:
        name, ids = (
            (name, encode_files(name, train_texts, encoder)) if train else default_text(encoder)
        )
        cut = 0 if val else held_out(len(ids), name)
        train_shards, val_shards = (
            [in_memory(name, ids[cut:])],
            val_shards or [in_memory(name, ids[:cut])],
        )
    elif both := {shard.name for shard in train_shards} & {shard.name for shard in val_shards}:
        print(f"Warning: {min(both)} is both training and validation data", file=sys.stderr)
    validation = scorable(val or name, val_shards, vocab) if val_shards else None
    return Data(Tokens(name, train_shards, vocab), validation, tokenizer, vocab)


def open_validation(val: str, tokenizer: Description | None, vocab: int) -> Tokens:
    """All of -j, for scoring a loaded model."""
    shards, texts = find_data(val, validation=True)
    *_, encoder = agree(shards, bool(texts), tokenizer, vocab)
    return scorable(
        val, [in_memory(val, encode_files(val, texts, encoder))] if encoder else shards, vocab
    )


def folder_shards(pattern: str, validation: bool) -> list[Path]:
    """The shards directly in a folder, told apart by "train" and "val" in their names."""
    paths = sorted(
        path for path in Path(pattern).expanduser().glob("[!.]*") if path.suffix.lower() in SHARDS
    )
    val = [
        path
        for path in paths
        if re.search(r"(?<![a-z])val(id|idation)?(?![a-z])", path.stem.lower())
    ]
    rest = [path for path in paths if path not in val]
    return val if validation else [path for path in rest if "train" in path.stem.lower()] or rest


def find_training(pattern: str | None) -> Found:
    return find_data(pattern, validation=False) if pattern else ([], [])


def find_data(pattern: str, validation: bool) -> Found:
    paths = (
        folder_shards(pattern, validation)
        or folder_shards(pattern, not validation)
        or find_files(pattern)
    )
    texts = [path for path in paths if path.suffix.lower() not in SHARDS]
    if 0 < len(texts) < len(paths):
        raise Mistake(
            f"{pattern} matches both token shards and {texts[0]}; narrow it, or name the folder"
        )
    if (size := sum(path.stat().st_size for path in texts)) > TEXT_LIMIT:
        raise Mistake(
            f"{pattern} is {size >> 20:,} MiB of text; above {TEXT_LIMIT >> 20} MiB, run `prepare` first"
        )
    return [] if texts else [open_shard(path) for path in paths], texts


def agree(
    shards: list[Shard], has_text: bool, tokenizer: Description | None, vocab: int | None
) -> tuple[Description | None, int, Tokenizer | None]:
    """The one tokenizer and vocabulary of the model, the flag and the shards, loaded only if there is text."""
    source = "the model or --tokenizer"
    for shard in shards:
        if tokenizer and shard.tokenizer and shard.tokenizer != tokenizer:
            theirs, ours = (
                f"{t['name'] or 'its own'}, {t['vocab']:,} tokens"
                for t in (shard.tokenizer, tokenizer)
            )
            raise Mistake(
                f"{shard.name} has another tokenizer ({theirs}) than {source} ({ours}); prepare it with that"
            )
        if shard.tokenizer and not tokenizer:
            tokenizer, source = shard.tokenizer, shard.name
    if shards and not tokenizer and not vocab:
        tokenizer = NAMED["gpt2"]  # as llm.c and nanoGPT assume
    if tokenizer and vocab and tokenizer["vocab"] > vocab:
        raise Mistake(
            f"{source} has {tokenizer['vocab']:,} tokens and the model only {vocab:,}; use its own tokenizer"
        )
    known = tokenizer if tokenizer and tokenizer["name"] else None
    if has_text and not known and (tokenizer or vocab):
        raise Mistake(
            "text needs a tokenizer, and none is known for this vocabulary; give token shards or --tokenizer"
        )
    encoder = load_tokenizer(known) if has_text else None
    if encoder:
        tokenizer = known = encoder.describe()
    return known, vocab or (tokenizer or NAMED["gpt2"])["vocab"], encoder


def in_memory(name: str, ids: Ids) -> Shard:
    return Shard(name, len(ids), lambda: ids)


def encode_files(name: str, paths: list[Path], tokenizer: Tokenizer) -> Ids:
    try:
        parts = list(tokenize(paths, tokenizer))
    except UnicodeError as error:
        raise Mistake(f"{name}: {error}") from None
    if not parts:
        raise Mistake(f"{name} is empty; give a file with text in it")
    return np.concatenate(parts)


def scorable(name: str, shards: list[Shard], vocab: int) -> Tokens:
    if len(tokens := Tokens(name, shards, vocab)) < 2:
        raise Mistake(
            f"{name} has {len(tokens)} validation tokens, and a loss needs two; give -j more data"
        )
    return tokens


def default_text(tokenizer: Tokenizer) -> tuple[str, Ids]:
    try:
        name, text = (
            "Tiny Shakespeare",
            fetch("tinyshakespeare.txt", SHAKESPEARE_SHA256, SHAKESPEARE_URL).decode(),
        )
    except ConnectionError as error:
        from pydoc_data.topics import topics

        print(
            f"Training on Python's own documentation in place of Tiny Shakespeare: {error}",
            file=sys.stderr,
        )
        # The topics repeat whole sections, which would leak into validation.
        name, text = (
            "Python's documentation",
            "\n\n".join(dict.fromkeys("\n".join(topics.values()).split("\n\n"))),
        )
    return name, np.array([tokenizer.start, *tokenizer.encode(text)], np.uint16)
