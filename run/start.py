"""Set-up: from the given flags to a run's record, with every check before any long work.

A flag wins over the run that is resumed, which wins over a preset. No weights are made here, so a
sweep can check all its runs first.
"""

import os
import zlib
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from llmcupy import VERSION, Mistake
from llmcupy.data import dataset, hellaswag, records, task, tokenizer
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.choice import open_backend
from llmcupy.model import parameters
from llmcupy.model.formats.checkpoint import Checkpoint
from llmcupy.model.formats.files import StoredModel
from llmcupy.model.optimizer import Recipe
from llmcupy.model.step import training_bytes
from llmcupy.run import banner, fast_recipe, held_out, log, models, plan, samples, scores
from llmcupy.run.ranks import Ranks
from llmcupy.run.record import Record
from llmcupy.run.settings import CHANGEABLE, Given, Settings, settings_of

Opened = dict[str, dataset.Data]  # by what was asked for, so that a sweep tokenizes its text once


@dataclass(frozen=True)
class Setup:
    record: Record
    data: dataset.Data
    ops: Backend
    examples: list[hellaswag.Example]
    saved: Checkpoint | None  # the checkpoint that the run goes on from
    loaded: StoredModel | None  # its model, or the one that -e names

    @property
    def keeps_best(self) -> bool:
        s = self.record.settings
        return bool(s.save and s.val_every and self.data.val)


def set_up(
    given: Given,
    world: Ranks,
    opened: Opened,
    before: Record | None = None,
    saved: Checkpoint | None = None,
) -> Setup:
    """`before` is the run that is resumed, and `saved` its last checkpoint, if it has one."""
    flags = given.flags
    s = plan.resumed(before, given) if before else settings_of(flags)
    if world.size > 1 and "-" in (s.train_data, s.val_data):
        raise Mistake("standard input reaches only one rank: run `prepare -` on it first")
    if s.tensorboard and not find_spec("tensorboardX"):
        raise Mistake("--tensorboard 1 needs an extra: pip install '.[tensorboard]'")
    has_shards = dataset.has_shards(s.train_data, plan.reading(s, before))
    if not before:
        flags = plan.presets(flags, is_text=not has_shards) | flags
        s = settings_of(flags)

    # The model. A wrong -i has shown before it is downloaded, and a wrong formula shows before
    # any data is read.
    loaded = saved.model() if saved else None
    if not saved and s.model not in models.SIZES:
        loaded = models.open_model(s.model, flags, like=before.config if before else None)
    if loaded:
        config = loaded.config
    else:
        config = before.config if before else models.new_config(s.model, flags)
    if loaded and not before and "seq" not in flags:
        s = replace(s, seq=config.context)

    # The data settles the size of a step, and a new model's vocabulary.
    data, reading = open_data(s, loaded, before, opened)
    fixed = plan.with_rows(given.flags, s, data.train, data.val)
    s = replace(s, seq=fixed.get("seq", s.seq))
    s = plan.fit_step(s, fixed, world.size, len(data.train), resuming=bool(before))
    first_step = saved.step if saved else 0
    if s.steps < first_step:
        ours = f"{given.words['steps']} ends at step {s.steps}"
        raise Mistake(f"{ours}, and the run in {s.output} is at step {first_step}: drop the flag")
    if not loaded:
        config = replace(config, vocab=data.vocab, context=models.SIZES[s.model][-1] or s.seq)
    config = models.with_context(config, s.seq)
    # A model that came with same_doc may well go on to a single text.
    if not saved and (has_shards or "attention" in flags or not loaded):
        config = models.with_documents(config, data.tokenizer, data.train)
    if s.prompt:  # one that cannot be encoded shows now, not at the end
        samples.encode_prompt(s.prompt, samples.known_tokenizer(data.tokenizer))

    ops = models.backend(s, config, world.local_rank)
    if s.recipe == "fast" and not (before or s.dtype) and fast_recipe.can_use_fp8(s, config, ops):
        s = replace(s, dtype="fp8")
    is_cut = data.text and data.val
    record = Record(
        settings=as_stored(s, data),
        config=config,
        data=fingerprints(s, data),
        reading={"earlier": reading.earlier, "held_out": len(data.val or ()) if is_cut else None},
        hardware=ops.description + (", FP8 products" if s.dtype == "fp8" else ""),
        weights=fingerprint(loaded) if loaded and not saved else None,
        words=given.words,
        starts=[first_step],
        version=VERSION,
        code=code_checksum(),
    )
    require_like_ranks(record, world)
    if before:
        record = continued(before, record)

    setup = Setup(record, data, ops, scores.open_hellaswag(s, data.tokenizer), saved, loaded)
    require_memory(setup, world)
    banner.show(record, data, world.size)
    banner.warn_of_idle_flags(record, given.flags)
    if not (before or has_shards or "steps" in flags):
        log.info(f"The run is one epoch of this data, {s.steps:,} steps: -x sets another length.")
    return setup


def open_data(
    s: Settings, loaded: StoredModel | None, before: Record | None, opened: Opened
) -> tuple[dataset.Data, records.Reading]:
    """The tokens, and how they were read."""
    reading = plan.reading(s, before)
    description = models.choose_tokenizer(s.tokenizer, loaded.tokenizer if loaded else None)
    if not reading.earlier:
        description = tokenizer.with_end_of_text(description)
    vocab = loaded.config.vocab if loaded else s.vocab
    if s.vocab and not (task.is_task(s.train_data) and s.vocab == vocab):
        raise Mistake("--vocab sizes a new model for arrays or an .npz: drop it")

    def read(how: records.Reading) -> dataset.Data:
        sources = s.train_data, s.val_data, description, vocab, how
        if repr(sources) not in opened:
            opened[repr(sources)] = dataset.open_data(*sources)
        return opened[repr(sources)]

    if loaded and not before and not s.val_data:
        return held_out.keep_cut(s, reading, read)
    return read(reading), reading


def as_stored(s: Settings, data: dataset.Data) -> Settings:
    """With whole paths, so that the run can go on from any working folder."""
    for name in ("train_data", "val_data", "hellaswag"):
        path = getattr(s, name)
        if path and path != "-":
            s = replace(s, **{name: os.path.abspath(os.path.expanduser(path))})
    return replace(s, tokenizer=data.tokenizer["name"] if data.tokenizer else None)


def fingerprints(s: Settings, data: dataset.Data) -> dict[str, str]:
    val = "None:0"
    if data.val:
        scored = banner.scored_tokens(s.val_tokens, data)
        val = f"{data.val.fingerprint}:{scored}{data.val.checksum}"
    return {"train": data.train.fingerprint + data.train.checksum, "val": val}


def fingerprint(model: StoredModel) -> str:
    """Tells apart the states of one -e folder."""
    checksum = 0
    for name in parameters.shapes(model.config):
        checksum = zlib.crc32(np.ascontiguousarray(model.weights[name]).data, checksum)
    return f"{checksum:08x}"


@cache
def code_checksum() -> str:
    """Of the code that computes a step, so that a sweep notices an edit to it."""
    root = Path(__file__).parent.parent
    paths = [root / "train.py"]
    for name in ("kernels", "model"):
        for ending in ("py", "cu", "cuh"):
            paths += (root / name).rglob(f"[!.]*.{ending}")
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in sorted(paths))):08x}"


def require_like_ranks(record: Record, world: Ranks) -> None:
    if any(theirs != record.data for theirs in world.gather(record.data)):
        raise Mistake("-i and -j give the ranks different tokens: put the same files on every node")
    if len(kinds := dict.fromkeys(world.gather(record.hardware))) > 1:
        cause = f"the ranks differ, so their weights would drift apart ({'; '.join(kinds)})"
        raise Mistake(f"{cause}: give all ranks the same kind of card")


def continued(before: Record, now: Record) -> Record:
    """The record of a resumed run, which must have the data that it had."""
    s = now.settings
    if before.with_checksums([now]).data != now.with_checksums([before]).data:
        cure = f"name its data, or start a new run from it with -e {s.output} and another -o"
        if before.reading["earlier"]:
            cure += " (also if its release misread a file, or trained on a held-out one)"
        raise Mistake(f"-i and -j give other tokens than the run in {s.output} had: {cure}")
    if s.steps != before.settings.steps:
        change = f"-x goes from {before.settings.steps} to {s.steps}"
        log.warning(f"{change}; the schedule follows the new length")
    if now.hardware != before.hardware:
        log.warning(f"the run was on {before.hardware}, and goes on on {now.hardware}")
    changes = {name: words for name, words in now.words.items() if name in CHANGEABLE}
    words = before.words | changes if before.words else {}
    starts = before.starts + now.starts
    return replace(now, weights=now.weights or before.weights, words=words, starts=starts)


def recipe(s: Settings) -> Recipe:
    return Recipe(
        weight_decay=s.weight_decay,
        beta1=s.beta1,
        beta2=s.beta2,
        clip=s.clip,
        optimizer=s.optimizer,
        dropout=s.dropout,
        seed=s.seed,
        fp8=s.dtype == "fp8",
        muon_beta=s.muon_beta,
        muon_even=s.muon_even,
        sampled_softmax=s.sampled_softmax,
    )


def require_memory(setup: Setup, world: Ranks) -> None:
    s = setup.record.settings
    ops = setup.ops
    best_bytes = setup.record.parameters * ops.dtype.itemsize if setup.keeps_best else 0

    def needed(batch: int) -> int:
        return training_bytes(setup.record.config, ops, batch, s.seq, recipe(s)) + best_bytes

    plan.require_memory(s, needed, ops, world.size)
    if ops.is_gpu and not setup.loaded:  # the first weights are drawn on the host
        plan.require_memory(s, lambda batch: 4 * setup.record.parameters, open_backend("cpu"))
