"""How good a model is: its loss on validation tokens, its accuracy on HellaSwag, and `eval`."""

import gc
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import Mistake, dataset, gpt2, hellaswag, loader, shards, tokenizer, training_bytes
from .folder import read_settings
from .length import trained_length
from .models import backend, open_model, with_context, with_delimiter
from .plan import count_validation, reading, require_memory
from .ranks import Ranks
from .session import note, result
from .settings import Flags, Settings, from_stored

LLMC_HELLASWAG = "dev/data/hellaswag/hellaswag_val.bin"
HELLASWAG_TOKENS = 16384  # of a batch, at most: enough to fill a GPU
PASSAGE = 64  # tokens, for --recall


def mean_loss(
    scorer: gpt2.Scorer, tokens: shards.Tokens, s: Settings, world: Ranks
) -> tuple[float, int]:
    """The loss and the number of tokens scored. Each rank takes its share."""
    failures: list[Exception] = []
    try:
        total, _, counts = position_sums(scorer, tokens, s, world)
    except (Mistake, OSError) as failure:  # all ranks must hear of it, so that rank 0 can save
        failures.append(failure)
    stop = world.agree(failures)
    if stop:
        raise stop
    count = sum(world.gather(int(counts.sum())))
    return sum(world.gather(total)) / count, count


def position_sums(
    scorer: gpt2.Scorer, tokens: shards.Tokens, s: Settings, world: Ranks
) -> tuple[float, NDArray[Any], NDArray[Any]]:
    """Of this rank's share: the sum of all losses, and each position's sum and number of them."""
    total = 0.0
    sums = np.zeros(s.seq)
    counts = np.zeros(s.seq, int)
    share = loader.validation_batches(tokens, s.batch, s.seq, s.val_tokens, world.rank, world.size)
    for inputs, targets in share:
        losses = scorer.losses(inputs, targets)
        total += float(losses.sum(dtype=np.float64))
        sums += losses.sum(axis=0)
        counts += (targets >= 0).sum(axis=0)
    return total, sums, counts


def open_hellaswag(
    s: Settings, description: tokenizer.Description | None
) -> list[hellaswag.Example]:
    """The examples of --hellaswag. -h 1 alone looks where llm.c does, and can do without."""
    if s.score_hellaswag == 0 or not (s.hellaswag or s.score_hellaswag):
        return []
    if not s.hellaswag and not Path(LLMC_HELLASWAG).exists():
        note(f"warning: no HellaSwag, as {LLMC_HELLASWAG} is missing; --hellaswag names a file")
        return []
    return hellaswag.read_hellaswag(s.hellaswag or LLMC_HELLASWAG, description)


def count_correct(
    model: gpt2.GPT2, examples: list[hellaswag.Example], s: Settings, world: Ranks
) -> int:
    """Of HellaSwag's examples. Each rank takes its share, in batches of a few shapes."""

    @lru_cache(maxsize=1)
    def scorer(rows: int, length: int) -> gpt2.Scorer:
        gc.collect()  # an earlier Scorer and its graph hold each other, and much memory
        return gpt2.Scorer(model, rows, length)

    def losses(inputs: NDArray[Any], targets: NDArray[Any]) -> NDArray[Any]:
        return scorer(*inputs.shape).losses(inputs, targets)

    tokens = min(s.batch * s.seq, HELLASWAG_TOKENS)
    correct = hellaswag.count_correct(examples, losses, tokens, s.seq, world.rank, world.size)
    return sum(world.gather(correct))


def own_validation(
    s: Settings, description: tokenizer.Description | None, vocab: int
) -> shards.Tokens:
    """The validation data of the run that -e names, or whose checkpoint or best/ it names."""
    path = Path(s.model).expanduser().absolute()
    folder = path.parent if path.is_file() else path
    if folder.name == "best":
        folder = folder.parent
    if not (folder / "settings.json").exists():
        raise Mistake("eval has nothing to score: give -j DATA or --hellaswag FILE")

    stored = read_settings(folder)
    run = replace(from_stored(stored["flags"]), output=str(folder))
    how = reading(run, stored)
    tokens: shards.Tokens | None
    if run.val_data:
        tokens = dataset.open_validation(run.val_data, description, vocab, how)
    else:
        tokens = dataset.open_data(run.train_data, None, description, vocab, reading=how).val
    own, plus, checksum = stored["data"]["val"].partition("+")
    is_same = tokens and own.startswith(tokens.fingerprint)
    if not (tokens and is_same) or (plus and tokens.checksum not in ("", plus + checksum)):
        raise Mistake(f"{folder} had no validation data, or that has changed since: give -j DATA")
    note(f"scoring the run's own validation data, from {tokens.name}")
    return tokens


def report_by_position(sums: NDArray[Any], counts: NDArray[Any]) -> None:
    """In stretches that double in length."""
    seq = int(np.count_nonzero(counts))
    doublings = [2**power for power in range(3, seq.bit_length()) if 2**power < seq]
    for first, end in pairwise([0, *doublings, seq]):
        count = counts[first:end].sum()
        loss = sums[first:end].sum() / count
        result(f"positions {first} to {end - 1}: loss {loss:.5f}, over {count:,} tokens")


def report_recall(scorer: gpt2.Scorer, tokens: shards.Tokens, passages: int = 64) -> None:
    """How much easier a passage at a sequence's end is when a copy of it stands earlier."""
    batch, seq = scorer.acts.inputs.shape
    text = tokens.read(0, min(len(tokens), 2**22))
    text = text[text != scorer.model.config.end_of_text]  # so that same_doc hides no copy
    needed = max(seq + 1, 16 * PASSAGE)
    if seq < 2 * PASSAGE or len(text) < needed:
        found = f"-t is {seq}, and {tokens.name} has {len(text):,}"
        raise Mistake(f"--recall needs -t {2 * PASSAGE} or more and {needed:,} tokens: {found}")
    rng = np.random.default_rng(0)
    starts = PASSAGE * rng.permutation(len(text) // PASSAGE)[:passages, None]
    # A context starts after its passage and may go round the text's end, but never reaches it.
    contexts = starts + PASSAGE + rng.integers(len(text) - seq, size=starts.shape)
    places = np.hstack([contexts + np.arange(seq + 1 - PASSAGE), starts + np.arange(PASSAGE)])

    def passage_losses(rows: NDArray[Any]) -> NDArray[Any]:
        batches = np.resize(rows, (-(-len(rows) // batch), batch, seq + 1))  # the last is filled up
        losses = [scorer.losses(ids[:, :-1], ids[:, 1:])[:, -PASSAGE:].mean(1) for ids in batches]
        return np.concatenate(losses)[: len(rows)]

    alone = passage_losses(text.take(places, mode="wrap"))
    for distance in sorted({min(PASSAGE << k, seq - PASSAGE) for k in range(seq.bit_length())}):
        rows = text.take(places, mode="wrap")
        rows[:, -distance - PASSAGE : -distance] = rows[:, -PASSAGE:]
        falls = alone - passage_losses(rows)
        fall = f"{falls.mean():.4f} ± {falls.std(ddof=1) / np.sqrt(len(rows)):.4f}"
        result(f"recall at distance {distance}: the loss falls by {fall} ({len(rows)} passages)")


def evaluate(given: Flags) -> None:
    s = replace(Settings(val_batches=-1), **given)
    config, weights, description = open_model(s)
    s.seq = given.get("seq") or trained_length(s.model, config)
    config = with_context(config, s.seq)
    ops = backend(s, config)
    tokens = None
    if s.val_data:
        description = tokenizer.with_end_of_text(description)
        tokens = dataset.open_validation(s.val_data, description, config.vocab, reading(s))
    elif s.by_position or s.recall or not s.hellaswag:
        tokens = own_validation(s, description, config.vocab)
    if tokens and s.attention:
        config = with_delimiter(config, description, tokens)
    examples = open_hellaswag(s, description)
    model = gpt2.GPT2(config, ops, weights)

    if tokens:
        count_validation(s)
        shallow = replace(config, layers=1)  # scoring keeps one layer's activations
        require_memory(s, lambda batch: training_bytes(shallow, ops, batch, s.seq), ops)
        scorer = gpt2.Scorer(model, s.batch, s.seq)
        if s.recall:  # first, as it may refuse the data
            report_recall(scorer, tokens)
        total, sums, counts = position_sums(scorer, tokens, s, Ranks())
        loss = total / counts.sum()
        result(f"loss {loss:.5f}, perplexity {np.exp(loss):.2f}, over {counts.sum():,} tokens")
        if s.by_position:
            report_by_position(sums, counts)
    if examples:
        correct = count_correct(model, examples, s, Ranks())
        accuracy = correct / len(examples)
        result(f"HellaSwag accuracy {accuracy:.4f} ({correct:,} of {len(examples):,})")
