"""From -i and -j to training and validation tokens, and the tokenizer that they agree on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from . import Mistake, files, notice
from .copies import Copies, Sieve
from .download import fetch
from .files import SHARDS
from .prepare import NOTHING_LEFT, held_out
from .records import USUAL, Reading
from .roles import TRAINING
from .shards import HEADER_BYTES, Shard, Tokens, open_shard
from .text import separator_of, tokenize
from .tokenizer import GPT2_FILES, NAMED, Description, Ids, Tokenizer, can_read, load_tokenizer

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
    text: Tokens | None = None  # all of both, if `val` is the start of the same text


def open_data(
    train: str | None,
    val: str | None,
    tokenizer: Description | None = None,
    vocab: int | None = None,
    reading: Reading = USUAL,
) -> Data:
    """`tokenizer` is the loaded model's or the flag's, and `vocab` the loaded model's; None leaves
    them to the data."""
    train_paths, val_paths = choose_files(train, val, reading)
    name = train or ""
    val_name = val or name
    train_shards, train_texts = open_files(name, train_paths)
    val_shards, val_texts = open_files(val_name, val_paths)
    if not (train or val or tokenizer or vocab):
        tokenizer = default_tokenizer()
    has_text = bool(train_texts or val_texts or not train)
    tokenizer, vocab, encoder = agree(train_shards + val_shards, has_text, tokenizer, vocab)

    # Text becomes a shard in memory. Validation comes first, so that its copies are known.
    copies = Copies()
    if encoder and val_texts:
        ids = encode_files(val_name, val_texts, encoder, reading, copies.hold_out)
        val_shards = [in_memory(val_name, ids)]
    if not train_shards and encoder:
        if train:
            is_own = {path.resolve() for path in val_texts} >= {p.resolve() for p in train_texts}
            sieve = None if is_own else copies.leave_out
            ids = encode_files(name, train_texts, encoder, reading, sieve)
            if val and not len(ids):  # -j names a copy of this very text
                is_own = True
                ids = encode_files(name, train_texts, encoder, reading)
            if is_own:
                notice(f"Warning: {name} is both training and validation data")
        else:
            name, ids = default_text(encoder, reading)
        train_shards = [in_memory(name, ids)]
    elif not reading.earlier:
        unseen = [shard for shard in train_shards if not is_among(shard, val_shards)]
        if val and not unseen:
            notice(f"Warning: {train_shards[0].name} is both training and validation data")
        else:
            train_shards = unseen
    if not sum(shard.count for shard in train_shards):
        raise Mistake(f"{name} {NOTHING_LEFT}")

    # With no other validation data, a text's start is held out.
    training = Tokens(name, train_shards, vocab)
    if not val_shards and not train_shards[0].layout:
        return cut_at(training, reading.held_out or held_out(len(training), name), tokenizer)
    validation = scorable(val or name, val_shards, vocab) if val_shards else None
    return Data(training, validation, tokenizer, vocab)


def cut_at(text: Tokens, cut: int, tokenizer: Description | None) -> Data:
    """A text in memory as validation tokens, up to `cut`, and training tokens."""
    ids = text.shards[0].load()
    cut = min(cut, len(ids) - 1)
    train = Tokens(text.name, [in_memory(text.name, ids[cut:])], text.vocab)
    val = scorable(text.name, [in_memory(text.name, ids[:cut])], text.vocab)
    return Data(train, val, tokenizer, text.vocab, text)


def open_validation(
    val: str, tokenizer: Description | None, vocab: int, reading: Reading = USUAL
) -> Tokens:
    """All of -j, for scoring a loaded model."""
    _, paths = choose_files(None, val, reading)
    shards, texts = open_files(val, paths)
    _, _, encoder = agree(shards, bool(texts), tokenizer, vocab)
    if encoder:
        shards = [in_memory(val, encode_files(val, texts, encoder, reading))]
    return scorable(val, shards, vocab)


def choose_files(train: str | None, val: str | None, reading: Reading) -> files.Split:
    """The training files and the validation files. Those that are neither get a notice."""
    roles = files.survey([train], reading) if train else {}
    val_roles = files.survey([val], reading) if val else {}
    train_paths: list[Path] = []
    val_paths = files.choose_validation(val_roles) if val else []
    if train:
        train_paths, val_paths = files.split(roles, val_paths)

    # A file that is validated on is not trained on, unless there is nothing else.
    validated = {path.resolve() for path in val_paths}
    train_paths = [path for path in train_paths if path.resolve() not in validated] or train_paths
    files.report(roles | val_roles, train_paths + val_paths)
    return train_paths, val_paths


def has_shards(pattern: str | None, reading: Reading = USUAL) -> bool:
    """A quick look at -i: whether it is there, and whether it is shards or text."""
    if not pattern:
        return False
    roles = files.survey([pattern], reading)
    shards, _ = open_files(pattern, files.having(roles, TRAINING))
    return bool(shards)


def open_files(pattern: str, paths: list[Path]) -> Found:
    texts = [path for path in paths if path.suffix.lower() not in SHARDS]
    if not texts:
        return [open_shard(path) for path in paths], []
    if len(texts) < len(paths):
        raise Mistake(f"{pattern} matches both token shards and {texts[0]}; narrow it")
    check_size(pattern, sum(path.stat().st_size for path in texts if path.is_file()))
    return [], texts


def is_among(shard: Shard, others: list[Shard]) -> bool:
    """Whether one of them has the same tokens. Their starts nearly always tell."""
    start = min(shard.count, 4096)
    return any(
        shard.count == other.count
        and np.array_equal(shard.read(0, start), other.read(0, start))
        and np.array_equal(shard.load(), other.load())
        for other in others
    )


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
    name: str, paths: list[Path], tokenizer: Tokenizer, reading: Reading, sieve: Sieve | None = None
) -> Ids:
    parts = []
    count = 0
    try:
        for part in tokenize(paths, tokenizer, reading=reading, sieve=sieve):
            parts.append(part)
            count += len(part)
            check_size(name, count)  # a compressed file or a pipe shows its size only now
    except UnicodeError as error:
        raise Mistake(f"{name}: {error}") from None
    return np.concatenate(parts) if parts else np.empty(0, tokenizer.dtype)


def scorable(name: str, shards: list[Shard], vocab: int) -> Tokens:
    tokens = Tokens(name, shards, vocab)
    if len(tokens) < 2:
        found = "has one validation token" if len(tokens) else "is empty"
        raise Mistake(f"{name} {found}, and a loss needs two tokens; add more")
    return tokens


def default_tokenizer() -> Description:
    """For the bare command, which is only a demonstration and must run offline."""
    try:
        fetch("vocab.json", *GPT2_FILES["vocab.json"], hub=True)
    except ConnectionError as error:
        notice(f"Using the byte tokenizer in place of GPT-2's: {error}")
        return NAMED["bytes"]
    return NAMED["gpt2"]


def default_text(tokenizer: Tokenizer, reading: Reading) -> tuple[str, Ids]:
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
    documents = [text]
    if reading.separator and not reading.earlier:
        documents = [part for part in text.split(separator_of(reading)) if part.strip()]
    ids = [token for part in documents for token in [tokenizer.start, *tokenizer.encode(part)]]
    return name, np.array(ids, tokenizer.dtype)
