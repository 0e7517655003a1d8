"""How good a model is: its loss on validation tokens, its accuracy on HellaSwag, and `eval`."""

import gc
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmcupy import Mistake
from llmcupy.data import dataset, hellaswag, loader, shards, task, tokenizer
from llmcupy.model.formats import files
from llmcupy.model.model import Model, Scorer
from llmcupy.model.optimizer import Recipe
from llmcupy.model.step import training_bytes
from llmcupy.run import log, models, plan, result
from llmcupy.run.ranks import Ranks
from llmcupy.run.record import record_of, trained_length
from llmcupy.run.settings import Given, Settings, settings_of

LLMC_HELLASWAG = "dev/data/hellaswag/hellaswag_val.bin"
HELLASWAG_TOKENS = 16384  # of a batch, at most: enough to fill a GPU
PASSAGE = 64  # tokens, for --recall


def mean_loss(
    scorer: Scorer, tokens: shards.Tokens, s: Settings, world: Ranks
) -> tuple[float, float | None]:
    """The loss and, of a task, the accuracy. Each rank takes its share."""
    failures: list[Exception] = []
    try:
        total, _, counts, right = position_sums(scorer, tokens, s, world)
    except (Mistake, OSError) as failure:  # all ranks must hear of it, so that rank 0 can save
        failures.append(failure)
    stop = world.agree(failures)
    if stop:
        raise stop
    count = sum(world.gather(int(counts.sum())))
    accuracy = sum(world.gather(right)) / count if isinstance(tokens, task.Task) else None
    return sum(world.gather(total)) / count, accuracy


def position_sums(
    scorer: Scorer, tokens: shards.Tokens, s: Settings, world: Ranks
) -> tuple[float, NDArray[Any], NDArray[Any], int]:
    """Of this rank's share: the sum of all losses, each position's sum and number of them, and a
    task's right answers."""
    total = 0.0
    right = 0
    sums = np.zeros(s.seq)
    counts = np.zeros(s.seq, int)
    share = loader.validation_batches(tokens, s.batch, s.seq, s.val_tokens, world.rank, world.size)
    for inputs, targets in share:
        losses = scorer.losses(inputs, targets)
        total += float(losses.sum(dtype=np.float64))
        sums += losses.sum(axis=0)
        counts += (targets >= 0).sum(axis=0)
        if isinstance(tokens, task.Task):
            right += scorer.count_right(targets)
    return total, sums, counts, right


def open_hellaswag(
    s: Settings, description: tokenizer.Description | None
) -> list[hellaswag.Example]:
    """The examples of --hellaswag. -h 1 alone looks where llm.c does, and can do without."""
    if s.score_hellaswag == 0 or not (s.hellaswag or s.score_hellaswag):
        return []
    if not s.hellaswag and not Path(LLMC_HELLASWAG).exists():
        log.warning(f"no HellaSwag, as {LLMC_HELLASWAG} is missing; --hellaswag names a file")
        return []
    return hellaswag.read_hellaswag(s.hellaswag or LLMC_HELLASWAG, description)


def count_correct(
    model: Model, examples: list[hellaswag.Example], s: Settings, world: Ranks
) -> int:
    """Of HellaSwag's examples. Each rank takes its share, in batches of a few shapes."""

    @lru_cache(maxsize=1)
    def scorer(rows: int, length: int) -> Scorer:
        gc.collect()  # an earlier Scorer and its graph hold each other, and much memory
        return Scorer(model, model.stream(rows, length))

    def losses(inputs: NDArray[Any], targets: NDArray[Any]) -> NDArray[Any]:
        return scorer(*inputs.shape).losses(inputs, targets)

    tokens = min(s.batch * s.seq, HELLASWAG_TOKENS)
    correct = hellaswag.count_correct(examples, losses, tokens, s.seq, world.rank, world.size)
    return sum(world.gather(correct))


def own_validation(
    s: Settings, description: tokenizer.Description | None, vocab: int
) -> shards.Tokens:
    """The validation data of the run that -e names, or whose checkpoint or best/ it names."""
    record = record_of(s.model)
    if not record:
        raise Mistake("eval has nothing to score: give -j DATA or --hellaswag FILE")
    run = record.settings
    how = plan.reading(run, record)
    tokens: shards.Tokens | None
    if run.val_data:
        tokens = dataset.open_validation(run.val_data, description, vocab, how)
    else:
        tokens = dataset.open_data(run.train_data, None, description, vocab, reading=how).val
    own, plus, checksum = record.data["val"].partition("+")
    is_same = tokens and own.startswith(tokens.fingerprint)
    if not (tokens and is_same) or (plus and tokens.checksum not in ("", plus + checksum)):
        raise Mistake(f"{s.model} had no validation data, or that has changed since: give -j DATA")
    log.info(f"scoring the run's own validation data, from {tokens.name}")
    return tokens


def report_by_position(sums: NDArray[Any], counts: NDArray[Any]) -> None:
    """In stretches that double in length."""
    seq = int(np.flatnonzero(counts)[-1]) + 1
    doublings = [2**power for power in range(3, seq.bit_length()) if 2**power < seq]
    for first, end in pairwise([0, *doublings, seq]):
        count = counts[first:end].sum()
        if count:
            loss = sums[first:end].sum() / count
            result(f"positions {first} to {end - 1}: loss {loss:.5f}, over {count:,} tokens")


def report_recall(scorer: Scorer, tokens: shards.Tokens, passages: int = 64) -> None:
    """How much easier a passage at a sequence's end is when a copy of it stands earlier."""
    batch, seq = scorer.stream.inputs.shape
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


def load_for_use(given: Given) -> tuple[Settings, files.StoredModel]:
    """For `eval` and `sample`, whose -t is by default the length of training."""
    name = given.flags["model"]
    stored = models.open_model(name, given.flags)
    s = settings_of({"seq": trained_length(name, stored.config), "val_batches": -1} | given.flags)
    return s, stored._replace(config=models.with_context(stored.config, s.seq))


def evaluate(given: Given) -> None:
    s, (config, weights, description) = load_for_use(given)
    by_position = given.flags.get("by_position")
    recall = given.flags.get("recall")
    ops = models.backend(s, config)
    tokens = None
    if s.val_data:
        description = tokenizer.with_end_of_text(description)
        tokens = dataset.open_validation(s.val_data, description, config.vocab, plan.reading(s))
    elif by_position or recall or not s.hellaswag:
        tokens = own_validation(s, description, config.vocab)
    s = replace(s, seq=plan.with_rows(given.flags, s, tokens).get("seq", s.seq))
    config = models.with_context(config, s.seq)
    if tokens and "attention" in given.flags:
        config = models.with_documents(config, description, tokens)
    examples = open_hellaswag(s, description)
    model = Model(config, ops, weights)

    if tokens:
        s = plan.with_val_tokens(s)
        shallow = replace(config, layers=1)  # scoring keeps one layer's activations
        needed = partial(training_bytes, shallow, ops, seq=s.seq, recipe=Recipe())
        plan.require_memory(s, needed, ops)
        scorer = Scorer(model, model.stream(s.batch, s.seq))
        if recall:  # first, as it may refuse the data
            report_recall(scorer, tokens)
        total, sums, counts, right = position_sums(scorer, tokens, s, Ranks())
        loss = total / counts.sum()
        result(f"loss {loss:.5f}, perplexity {np.exp(loss):.2f}, over {counts.sum():,} tokens")
        if isinstance(tokens, task.Task):
            result(f"val_accuracy {right / counts.sum():.4f} ({right:,} of {counts.sum():,})")
        if by_position:
            report_by_position(sums, counts)
    if examples:
        correct = count_correct(model, examples, s, Ranks())
        accuracy = correct / len(examples)
        result(f"HellaSwag accuracy {accuracy:.4f} ({correct:,} of {len(examples):,})")
