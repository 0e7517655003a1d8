"""From -i and -j to training and validation tokens, and the tokenizer that they agree on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from . import Mistake, files, notice
from .download import fetch
from .files import SHARDS, Roles, find_files, folder_shards
from .prepare import held_out
from .records import USUAL, Reading
from .shards import HEADER_BYTES, Shard, Tokens, open_shard
from .text import tokenize
from .tokenizer import NAMED, Description, Ids, Tokenizer, can_read, load_tokenizer

CHAR_RNN = "https://raw.githubusercontent.com/karpathy/char-rnn/master"
SHAKESPEARE_URL = f"{CHAR_RNN}/data/tinyshakespeare/input.txt"
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
TEXT_LIMIT = 256 << 20  # bytes or tokens; text is tokenized at every start and kept in memory
Found = tuple[list[Shard], list[Path]]  # shards or texts, never both


@dataclass
class Data:
    train: Tokens
    val: Tokens | None  # None for shards without any for validation
    tokenizer: Description | None  # None if the ids cannot be turned into text
    vocab: int


def open_data(
    train: str | None,
    val: str | None,
    tokenizer: Description | None = None,
    vocab: int | None = None,
    found: Found | None = None,
    reading: Reading = USUAL,
) -> Data:
    """`tokenizer` is the loaded model's or the flag's, and `vocab` the loaded model's; None leaves
    them to the data. `found` is accepted from callers of `find_training`, and not needed."""
    train_paths, val_paths = choose_files(train, val, reading)
    name = train or ""
    val_name = val or name
    train_shards, train_texts = open_files(name, train_paths, reading)
    val_shards, val_texts = open_files(val_name, val_paths, reading)
    has_text = bool(train_texts or val_texts or not train)
    tokenizer, vocab, encoder = agree(train_shards + val_shards, has_text, tokenizer, vocab)

    # Text becomes a shard in memory. With no other validation data, its start is held out.
    if encoder and val_texts:
        val_shards = [in_memory(val_name, encode_files(val_name, val_texts, encoder, reading))]
    if encoder and not train_shards:
        if train:
            ids = encode_files(name, train_texts, encoder, reading)
        else:
            name, ids = default_text(encoder)
        cut = 0 if val_shards else held_out(len(ids), name)
        train_shards = [in_memory(name, ids[cut:])]
        val_shards = val_shards or [in_memory(name, ids[:cut])]
    validation = scorable(val or name, val_shards, vocab) if val_shards else None
    return Data(Tokens(name, train_shards, vocab), validation, tokenizer, vocab)


def open_validation(
    val: str, tokenizer: Description | None, vocab: int, reading: Reading = USUAL
) -> Tokens:
    """All of -j, for scoring a loaded model."""
    _, paths = choose_files(None, val, reading)
    shards, texts = open_files(val, paths, reading)
    _, _, encoder = agree(shards, bool(texts), tokenizer, vocab)
    if encoder:
        shards = [in_memory(val, encode_files(val, texts, encoder, reading))]
    return scorable(val, shards, vocab)


def survey(pattern: str, validation: bool, reading: Reading) -> Roles:
    """The role of each file, today or in an old run. That never had its own logs to read."""
    if not reading.old_run:
        return files.survey([pattern], reading)
    paths = folder_shards(pattern, validation) or folder_shards(pattern, not validation)
    log = Path(reading.old_run, "metrics.jsonl").resolve()
    paths = paths or [path for path in find_files(pattern) if path.resolve() != log]
    return dict.fromkeys(paths, files.TRAINING)


def choose_files(train: str | None, val: str | None, reading: Reading) -> files.Split:
    """The training files and the validation files. Those that are neither get a notice."""
    roles = survey(train, False, reading) if train else {}
    train_paths, val_paths = files.split(roles) if train else ([], [])
    if val:
        val_roles = survey(val, True, reading)
        val_paths = files.choose(val_roles, validation=True)
        roles |= val_roles
    elif train and reading.old_run:
        val_paths = folder_shards(train, validation=True)

    # A file that is validated on is not trained on, unless there is nothing else.
    validated = {path.resolve() for path in val_paths}
    unseen = [path for path in train_paths if path.resolve() not in validated]
    if train_paths and not unseen:
        notice(f"Warning: {train_paths[0]} is both training and validation data")
    elif not reading.old_run:
        train_paths = unseen
    files.report(roles, train_paths + val_paths)
    return train_paths, val_paths


def find_training(pattern: str | None, reading: Reading = USUAL) -> Found:
    """A quick look at -i: whether it is there, and whether it is shards or text."""
    return find_data(pattern, False, reading) if pattern else ([], [])


def find_data(pattern: str, validation: bool, reading: Reading = USUAL) -> Found:
    paths = files.choose(survey(pattern, validation, reading), validation)
    return open_files(pattern, paths, reading)


def open_files(pattern: str, paths: list[Path], reading: Reading) -> Found:
    texts = [path for path in paths if path.suffix.lower() not in SHARDS]
    if not texts:
        return [open_shard(path, reading) for path in paths], []
    if len(texts) < len(paths):
        raise Mistake(f"{pattern} matches both token shards and {texts[0]}; narrow it")
    check_size(pattern, sum(path.stat().st_size for path in texts if path.is_file()))
    return [], texts


def check_size(name: str, size: int) -> None:
    if size > TEXT_LIMIT:
        raise Mistake(f"{name} is over {TEXT_LIMIT >> 20} MiB of text; run `prepare` on it first")


def agree(
    shards: list[Shard], has_text: bool, tokenizer: Description | None, vocab: int | None
) -> tuple[Description | None, int, Tokenizer | None]:
    """The one tokenizer and vocabulary of model, flag and shards. It is loaded only for text."""
    source = "the model or --tokenizer"
    for shard in shards:
        # llm.c's header stands for GPT-2's ids, which counts against a tokenizer from elsewhere.
        theirs = shard.tokenizer
        foreign = tokenizer and tokenizer["name"] in (None, "tokenizer.json")
        if foreign and not theirs and shard.layout == (np.dtype("<u2"), HEADER_BYTES):
            theirs = NAMED["gpt2"]
        if theirs and not tokenizer:
            tokenizer = theirs
            source = shard.name
        elif theirs and tokenizer and not can_read(tokenizer, theirs):
            raise Mistake(
                f"{shard.name} has another tokenizer ({label(theirs)}) than {source} "
                f"({label(tokenizer)}); prepare it with that, or if those are its ids, "
                'say so in a shards.json beside it: {"tokenizer": "PATH"}'
            )

    if shards and not tokenizer and not vocab:
        tokenizer = NAMED["gpt2"]  # as llm.c and nanoGPT assume
    if tokenizer and vocab and tokenizer["vocab"] > vocab:
        raise Mistake(f"{source} has {label(tokenizer)} and the model only {vocab:,}; use its own")
    known = tokenizer if tokenizer and tokenizer["name"] else None
    if has_text and not known and (tokenizer or vocab):
        raise Mistake("text needs a tokenizer, and the model's is not known; give --tokenizer PATH")
    encoder = load_tokenizer(known) if has_text else None
    if encoder:
        tokenizer = known = encoder.describe()
    return known, vocab or (tokenizer or NAMED["gpt2"])["vocab"], encoder


def label(tokenizer: Description) -> str:
    return f"{tokenizer['name'] or 'its own'}, {tokenizer['vocab']:,} tokens"


def in_memory(name: str, ids: Ids) -> Shard:
    return Shard(name, len(ids), lambda: ids)


def encode_files(
    name: str, paths: list[Path], tokenizer: Tokenizer, reading: Reading = USUAL
) -> Ids:
    parts = []
    count = 0
    try:
        for part in tokenize(paths, tokenizer, reading=reading):
            parts.append(part)
            count += len(part)
            check_size(name, count)  # a compressed file or a pipe shows its size only now
    except UnicodeError as error:
        raise Mistake(f"{name}: {error}") from None
    if not parts:
        raise Mistake(f"{name} is empty; give a file with text in it")
    return np.concatenate(parts)


def scorable(name: str, shards: list[Shard], vocab: int) -> Tokens:
    tokens = Tokens(name, shards, vocab)
    if len(tokens) < 2:
        raise Mistake(f"{name} has {len(tokens)} validation tokens, and a loss needs two; add more")
    return tokens


def default_text(tokenizer: Tokenizer) -> tuple[str, Ids]:
    try:
        name = "Tiny Shakespeare"
        text = fetch("tinyshakespeare.txt", SHAKESPEARE_SHA256, SHAKESPEARE_URL).decode()
    except ConnectionError as error:
        from pydoc_data.topics import topics

        notice(f"Training on Python's own documentation in place of Tiny Shakespeare: {error}")
        name = "Python's documentation"

        # The topics repeat whole paragraphs, which would leak into validation.
        paragraphs = "\n".join(topics.values()).split("\n\n")
        text = "\n\n".join(dict.fromkeys(paragraphs))
    return name, np.array([tokenizer.start, *tokenizer.encode(text)], tokenizer.dtype)
