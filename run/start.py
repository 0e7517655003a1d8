"""Set-up: from the settings to a model and its trainer, with every check before any long work."""
# ruff: noqa: I001

import math
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from . import Backend, Config, Mistake, Trainer, checkpoint, collective, compat, dataset, files
from . import formula, gpt2, gpu_count, models, open_backend, optimizer, parameters, plan
from . import held_out, hellaswag, records, samples, scores, tokenizer, training_bytes
from .folder import RunFolder
from .ranks import Ranks
from .session import OPENED, note
from .settings import CHANGEABLE, Flags, Given, Settings


@dataclass
class Setup:
    """All that is decided about a run. Nothing changes it afterwards."""

    settings: Settings
    stored: Flags  # what settings.json and each checkpoint record
    config: Config
    data: dataset.Data
    ops: Backend
    saved: checkpoint.Checkpoint | None  # the checkpoint that the run goes on from
    loaded: files.StoredModel | None  # its model, or the one that -e names
    keeps_best: bool
    examples: list[hellaswag.Example]


def set_up(given: Flags, world: Ranks, folder: RunFolder) -> Setup:
    """No weights are made yet, so this alone can check a run that is to come."""
    given = given if isinstance(given, Given) else Given(given)

    # A flag wins over the run that is resumed, which wins over a preset.
    saved, before = find_earlier_run(given, world, folder)
    first_step = saved.step if saved else 0
    chosen = plan.resumed(before["flags"], given, first_step) if before else given
    asked = Settings(**chosen)
    if asked.attention:  # a wrong formula shows before any data is read
        models.with_attention(models.ANY_SIZE, asked)
    formula.activation_of(asked.mlp or "gelu")
    if asked.muon_lr and asked.optimizer != "muon":
        raise Mistake("--muon-lr needs --optimizer muon")
    is_gpu = asked.device == "cuda" or (asked.device == "auto" and gpu_count() > 0)
    was_on_gpu = before and not before["hardware"].startswith("CPU")
    needs_gpu = asked.dtype == "bf16" or (asked.dtype == "fp8" and was_on_gpu)
    if needs_gpu and not is_gpu and "dtype" not in given:
        chosen = chosen | {"dtype": None}  # a GPU's run can go on on the CPU
    if before and not was_on_gpu and not is_gpu:
        chosen = chosen | {"device": "cpu"}  # as its FP8, if any, was asked for there

    # The data and the model. A wrong -i shows before a model is downloaded.
    if world.size > 1 and "-" in (asked.train_data, asked.val_data):
        raise Mistake("standard input reaches only one rank: run `prepare -` on it first")
    reading = plan.reading(asked, before)
    shards = dataset.has_shards(asked.train_data, reading)
    loaded = None
    if saved:
        loaded = saved.model()
    elif asked.model not in models.SIZES:
        loaded = models.open_model(asked)
    description = models.choose_tokenizer(asked, loaded.tokenizer if loaded else None)
    if not reading.earlier:
        description = tokenizer.with_end_of_text(description)
    vocab = loaded.config.vocab if loaded else None
    if loaded and not before and not asked.val_data:
        data, reading = held_out.keep_cut(
            asked, reading, partial(open_data, asked, description, vocab)
        )
    else:
        data = open_data(asked, description, vocab, reading)

    # Together they settle what the flags left open.
    if loaded:
        defaults: Flags = {"seq": loaded.config.context}
    else:
        defaults = plan.preset(chosen, is_gpu, is_text=not shards)
    if asked.optimizer == "muon":
        defaults = defaults | (plan.MUON_FINE_TUNING if loaded else plan.MUON_SCHEDULE)
    settings = Settings(**defaults | chosen)
    plan.fit_step(settings, given, world.size, len(data.train), resuming=bool(before))
    if loaded:
        config = models.with_context(loaded.config, settings.seq)
    else:
        config = models.new_config(settings, data.vocab)
        models.warn_of_unused_alpha(Settings(**given), config)
    # A model that came with same_doc may well go on to a single text.
    if not saved and (shards or asked.attention or not loaded):
        config = models.with_delimiter(config, data.tokenizer, data.train)
    settings = models.spelled_out(settings, config, data.tokenizer)
    if settings.steps < first_step:
        raise Mistake(
            f"-x {given['steps']} ends at step {settings.steps}, and the run in {settings.output} "
            f"is at step {first_step}: drop the flag"
        )

    ops = models.backend(settings, config, world.local_rank)
    stored = plan.to_store(settings, before, data, reading, world)
    stored |= {"attention": config.formula, "typed": config.attention_flags}
    stored["hardware"] = ops.description + (", FP8 products" if settings.dtype == "fp8" else "")
    if len(kinds := dict.fromkeys(world.gather(stored["hardware"]))) > 1:
        cause = f"the ranks differ, so their weights would drift apart ({'; '.join(kinds)})"
        raise Mistake(f"{cause}: give all ranks the same kind of card")
    stored["starts"] = [*(before or {}).get("starts", []), first_step]  # such a step compiles
    if not before:  # compare labels a run by these
        stored["words"] = given.words
    elif "words" in before:
        changes = {name: given.words[name] for name in given if name in CHANGEABLE}
        stored["words"] = before["words"] | changes
    if saved and before:
        stored["weights"] = before.get("weights")
    elif loaded:
        stored["weights"] = fingerprint(loaded)
    keeps_best = bool(settings.save and settings.val_every and data.val and world.rank == 0)
    if settings.prompt:  # one that cannot be encoded shows now, not at the end
        words = tokenizer.load_tokenizer(data.tokenizer) if data.tokenizer else None
        samples.encode_prompt(settings.prompt, words)
    examples = scores.open_hellaswag(settings, data.tokenizer)
    setup = Setup(settings, stored, config, data, ops, saved, loaded, keeps_best, examples)

    size = sum(map(math.prod, parameters.shapes(config).values()))
    require_memory(setup, size, world)
    if settings.save and first_step < settings.steps:
        copies = 4 if keeps_best else 3  # the weights, up to two moments, and best/
        folder.require_room(4 * size * copies)
    plan.show(settings, config, size, data, stored["hardware"], world.size)
    plan.warn_of_idle_settings(settings, given, config)
    if before:
        plan.show_changes(before, stored)
    elif not shards and "steps" not in defaults | chosen:
        length = f"one epoch of this text, {settings.steps:,} steps"
        note(f"The run is {length}: -x sets another length.")
    return setup


def open_data(
    s: Settings, description: models.Description | None, vocab: int | None, how: records.Reading
) -> dataset.Data:
    """A sweep tokenizes its text once."""
    sources = s.train_data, s.val_data, description, vocab, how
    opened = OPENED.get({})
    if repr(sources) not in opened:
        opened[repr(sources)] = dataset.open_data(*sources)
    return cast(dataset.Data, opened[repr(sources)])


def find_earlier_run(
    given: Flags, world: Ranks, folder: RunFolder
) -> tuple[checkpoint.Checkpoint | None, Flags | None]:
    """Claim the folder, and return its last checkpoint and its run's record, where it has them."""
    latest = None
    before = None
    if world.rank == 0 and not given.get("profile"):
        folder.claim(given.get("output"), bool(given.get("resume")))
        latest = checkpoint.latest_checkpoint(folder.path)
        if latest:
            before = checkpoint.Checkpoint(latest).state
            if "flags" not in before:
                raise Mistake(f"{latest} holds only weights: give it to -e, and choose another -o")
        else:
            before = folder.stored()
            refuse_to_start_over(folder.path)
    latest, before = world.gather((latest, before))[0]
    return checkpoint.Checkpoint(latest) if latest else None, before


def refuse_to_start_over(path: Path) -> None:
    """Only a run that ended before its first checkpoint starts again from step 0."""
    best = whole_best(path)
    if any(path.glob("DONE_*")) or (best and compat.lacks_its_loss(best)):
        weights = f"; -e {path / 'best'} starts from its best weights" if best else ""
        raise Mistake(
            f"the checkpoints of the run in {path} are gone, and starting again would wipe its "
            f"logs: put one back, or choose another -o{weights}"
        )


def whole_best(folder: Path) -> checkpoint.Checkpoint | None:
    """What is in best/. A run can do without it, so damage there stops nothing."""
    path = checkpoint.latest_checkpoint(folder / "best")
    if not path:
        return None
    try:
        best = checkpoint.Checkpoint(path)
        best.model()
    except Mistake:
        note(f"warning: {path} is damaged; the best weights from here on will replace it")
        return None
    return best


def fingerprint(model: files.StoredModel) -> str:
    """Tells apart the states of one -e folder."""
    checksum = 0
    for name in parameters.shapes(model.config):
        checksum = zlib.crc32(np.ascontiguousarray(model.weights[name]).data, checksum)
    return f"{checksum:08x}"


def recipe(s: Settings) -> optimizer.Recipe:
    fp8 = s.dtype == "fp8"
    return optimizer.Recipe(
        s.beta1, s.beta2, s.clip, s.optimizer, s.dropout, s.seed, fp8, s.muon_beta
    )


def require_memory(setup: Setup, size: int, world: Ranks) -> None:
    """`size` is the number of weights."""
    s = setup.settings
    ops = setup.ops
    best_bytes = size * ops.dtype.itemsize if setup.keeps_best else 0

    def needed(batch: int) -> int:
        return training_bytes(setup.config, ops, batch, s.seq, recipe(s)) + best_bytes

    plan.require_memory(s, needed, ops, world.size)
    if ops.is_gpu and not setup.loaded:  # the first weights are drawn on the host
        plan.require_memory(s, lambda batch: 4 * size, open_backend("cpu"))


def new_trainer(setup: Setup, world: Ranks) -> Trainer:
    s = setup.settings
    loaded = setup.loaded
    weights = loaded.weights if loaded else parameters.initial_weights(setup.config, s.seed)
    model = gpt2.GPT2(setup.config, setup.ops, weights)
    across_ranks = collective.gradient_sum(setup.ops, world.comm) if world.comm else None
    trainer = Trainer(model, s.batch, s.seq, s.weight_decay, across_ranks, recipe(s))
    if across_ranks:
        world.on_leaving = trainer.close
    if setup.saved:
        had_fp8 = "fp8.peaks" in setup.saved.file.names  # else FP8 starts as in a first step
        setup.saved.restore(**trainer.state() if had_fp8 else trainer.optimizer.state())
    return trainer
