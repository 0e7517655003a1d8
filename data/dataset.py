"""From -i and -j to training and validation tokens, and the tokenizer that they agree on."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from llmcupy import Mistake
from llmcupy.data import files, notice
from llmcupy.data.copies import Copies, Document, Sieve
from llmcupy.data.download import fetch
from llmcupy.data.files import SHARDS
from llmcupy.data.prepare import NOTHING_LEFT, held_out
from llmcupy.data.records import USUAL, Reading
from llmcupy.data.roles import TRAINING
from llmcupy.data.shards import HEADER_BYTES, Shard, Tokens, in_memory, open_shard
from llmcupy.data.task import Task, is_task, largest_id, read_npz
from llmcupy.data.text import cut_documents, file_documents, tokenize
from llmcupy.data.tokenizer import (
    NAMED,
    Description,
    Ids,
    Tokenizer,
    can_read,
    gpt2_file,
    load_tokenizer,
)

CHAR_RNN = "https://raw.githubusercontent.com/karpathy/char-rnn/master"
SHAKESPEARE_URL = f"{CHAR_RNN}/data/tinyshakespeare/input.txt"
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
TEXT_LIMIT = 256 << 20  # bytes or tokens; text is tokenized at every start and kept in memory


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
    if is_task(train) or is_task(val):
        return open_task(train or "", val, tokenizer, vocab)
    train_paths, val_paths = choose_files(train, val, reading)
    name = train or ""
    val_name = val or name
    train_shards, train_texts = open_files(name, train_paths)
    val_shards, val_texts = open_files(val_name, val_paths)
    if not (train or val or tokenizer or vocab):
        tokenizer = default_tokenizer()
    has_text = bool(train_texts or val_texts or not train)
    tokenizer, vocab, encoder = agree(train_shards + val_shards, has_text, tokenizer, vocab)

    def encode(name: str, paths: list[Path], sieve: Sieve | None) -> list[Shard]:
        assert encoder
        return [encode_text(name, file_documents(paths, encoder, reading, sieve), encoder)]

    # Text becomes a shard in memory. Validation comes first, so that its copies are known.
    copies = Copies()
    if val_texts:
        val_shards = encode(val_name, val_texts, copies.hold_out)
    if encoder and not train:
        name, text = default_text()
        documents = cut_documents(name, [io.StringIO(text)], reading, encoder)
        unseen = [encode_text(name, documents, encoder)]
    elif set(map(Path.resolve, train_paths)) <= set(map(Path.resolve, val_paths)):
        unseen = []
    elif train_texts:
        unseen = encode(name, train_texts, copies.leave_out)
    else:
        held = [] if reading.earlier else val_shards
        unseen = [one for one in train_shards if not any(same_tokens(one, two) for two in held)]
    if val and train and not sum(shard.count for shard in unseen):  # the user's own choice
        notice(f"{train_paths[0]} is both training and validation data")
        unseen = train_shards or encode(name, train_texts, None)
    if not sum(shard.count for shard in unseen):
        raise Mistake(f"{name} {NOTHING_LEFT}")

    # With no other validation data, a text's start is held out.
    training = Tokens(name, unseen, vocab)
    if not val_shards and not train_shards:
        return cut_at(training, reading.held_out or held_out(len(training), name), tokenizer)
    validation = scorable(val or name, val_shards, vocab) if val_shards else None
    return Data(training, validation, tokenizer, vocab)


def open_task(
    train: str, val: str | None, tokenizer: Description | None, vocab: int | None
) -> Data:
    names = [train, val] if val else [train]
    if not all(map(is_task, names)):
        raise Mistake("only one of -i and -j holds inputs and targets: give both as arrays or .npz")
    arrays = {name: read_npz(name) for name in names}
    if not (tokenizer or vocab):
        vocab = 1 + max(map(largest_id, arrays.values()))
    tokenizer, vocab, _ = agree([], False, tokenizer, vocab)
    training = Task(train, arrays[train], vocab)
    validation = Task(val, arrays[val], vocab) if val else None
    if validation:
        held = set(map(bytes, validation.inputs))
        is_unseen = np.array([bytes(row) not in held for row in training.inputs])
        if not is_unseen.any():  # the user's own choice
            notice(f"{train} is both training and validation data")
        elif not is_unseen.all():
            notice(f"Leaving out {(~is_unseen).sum():,} row(s) of {train}: they are in {val} too")
            training = Task(train, (training.inputs[is_unseen], training.targets[is_unseen]), vocab)
    return Data(training, validation, tokenizer, vocab)


def cut_at(text: Tokens, cut: int, tokenizer: Description | None) -> Data:
    """A text in memory as validation tokens, up to `cut`, and training tokens."""
    ids = text.shards[0].read(0, len(text))
    cut = min(cut, len(ids) - 1)
    train = Tokens(text.name, [in_memory(text.name, ids[cut:])], text.vocab)
    val = scorable(text.name, [in_memory(text.name, ids[:cut])], text.vocab)
    return Data(train, val, tokenizer, text.vocab, text)


def open_validation(
    val: str, tokenizer: Description | None, vocab: int, reading: Reading = USUAL
) -> Tokens:
    """All of -j, for scoring a loaded model."""
    if is_task(val):
        return Task(val, read_npz(val), vocab)
    _, paths = choose_files(None, val, reading)
    shards, texts = open_files(val, paths)
    _, _, encoder = agree(shards, bool(texts), tokenizer, vocab)
    if encoder:
        shards = [encode_text(val, file_documents(texts, encoder, reading, None), encoder)]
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
    if not pattern or is_task(pattern):
        return False
    roles = files.survey([pattern], reading)
    shards, _ = open_files(pattern, files.having(roles, TRAINING))
    return bool(shards)


def open_files(pattern: str, paths: list[Path]) -> tuple[list[Shard], list[Path]]:
    """Shards or texts, never both."""
    texts = [path for path in paths if path.suffix.lower() not in SHARDS]
    if not texts:
        return [open_shard(path) for path in paths], []
    if len(texts) < len(paths):
        raise Mistake(f"{pattern} matches both token shards and {texts[0]}; narrow it")
    check_size(pattern, sum(path.stat().st_size for path in texts if path.is_file()))
    return [], texts


def same_tokens(one: Shard, other: Shard) -> bool:
    """It reads no further than to the first difference."""
    windows = ((start, min(4096, one.count - start)) for start in range(0, one.count, 4096))
    alike = (np.array_equal(one.read(*window), other.read(*window)) for window in windows)
    return one.count == other.count and all(alike)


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
        if foreign and not theirs and shard.dtype == "<u2" and shard.offset == HEADER_BYTES:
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
        tokenizer = known = encoder.description
    return known, vocab or (tokenizer or NAMED["gpt2"])["vocab"], encoder


def label(tokenizer: Description) -> str:
    return f"{tokenizer['name'] or 'its own'}, {tokenizer['vocab']:,} tokens"


def encode_text(name: str, documents: Iterable[Document], tokenizer: Tokenizer) -> Shard:
    parts: list[Ids] = [np.empty(0, tokenizer.dtype)]
    count = 0
    for part in tokenize(documents, tokenizer):
        parts.append(part)
        count += len(part)
        check_size(name, count)  # a compressed file or a pipe shows its size only now
    return in_memory(name, np.concatenate(parts))


def scorable(name: str, shards: list[Shard], vocab: int) -> Tokens:
    tokens = Tokens(name, shards, vocab)
    if len(tokens) < 2:
        found = "has one validation token" if len(tokens) else "is empty"
        raise Mistake(f"{name} {found}, and a loss needs two tokens; add more")
    return tokens


def default_tokenizer() -> Description:
    """For the bare command, which is only a demonstration and must run offline."""
    try:
        gpt2_file("vocab.json")
    except ConnectionError as error:
        notice(f"Using the byte tokenizer in place of GPT-2's: {error}")
        return NAMED["bytes"]
    return NAMED["gpt2"]


def default_text() -> tuple[str, str]:
    """Its name, and the text."""
    try:
        content = fetch("tinyshakespeare.txt", SHAKESPEARE_SHA256, SHAKESPEARE_URL)
    except ConnectionError as error:
        from pydoc_data.topics import topics

        notice(f"Training on Python's own documentation in place of Tiny Shakespeare: {error}")

        # The topics repeat whole paragraphs, which would leak into validation.
        paragraphs = "\n".join(topics.values()).split("\n\n")
        return "Python's documentation", "\n\n".join(dict.fromkeys(paragraphs))
    return "Tiny Shakespeare", content.decode()
