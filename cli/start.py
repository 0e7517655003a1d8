"""Set-up: from the flags to a model and its trainer, with every check before any long work."""

import math
from dataclasses import dataclass

from . import (
    Backend,
    Config,
    checkpoint,
    collective,
    dataset,
    files,
    gpt2,
    gpu_count,
    models,
    named_size,
    open_backend,
    optimizer,
    parameters,
    plan,
    tokenizer,
)
from .flags import Flags, Settings
from .folder import RunFolder
from .ranks import Ranks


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


def set_up(given: Flags, world: Ranks, folder: RunFolder) -> Setup:
    # A flag wins over the run that is resumed, which wins over a preset.
    saved, before = find_earlier_run(given, world, folder)
    first_step = saved.step if saved else 0
    chosen = plan.resumed(before["flags"], given, first_step) if before else given
    asked = Settings(**chosen)

    # The data and the model. A wrong -i shows before a model is downloaded.
    found = dataset.find_training(asked.train_data)
    loaded = None
    if saved:
        loaded = saved.model()
    elif not named_size(asked.model):
        loaded = models.open_model(asked)
    data = open_data(asked, found, loaded)

    # Together they settle what the flags left open.
    if loaded:
        defaults = {"seq": loaded.config.context}
    else:
        is_gpu = asked.device == "cuda" or (asked.device == "auto" and gpu_count() > 0)
        defaults = plan.preset(chosen, is_gpu, is_text=not found[0])
    settings, config = resolve(defaults | chosen, given, data, loaded, world)

    ops = models.backend(settings, config, world.local_rank)
    stored = plan.to_store(settings, before, data, world)
    stored |= {"attention": config.formula, "hardware": ops.description}
    keeps_best = bool(settings.save and settings.val_every and data.val and world.rank == 0)
    setup = Setup(settings, stored, config, data, ops, saved, loaded, keeps_best)

    size = sum(map(math.prod, parameters.shapes(config).values()))
    require_memory(setup, size, world)
    if settings.save and first_step < settings.steps:
        copies = 4 if keeps_best else 3  # the weights, two moments, and best/
        folder.require_room(4 * size * copies)
    plan.show(settings, config, size, data, ops.description, world.size)
    return setup


def find_earlier_run(
    given: Flags, world: Ranks, folder: RunFolder
) -> tuple[checkpoint.Checkpoint | None, Flags | None]:
    """Claim the folder, and return its last checkpoint and its run's record, where it has them."""
    latest = None
    before = None
    if world.rank == 0 and not given.get("profile"):
        folder.claim(given.get("output"), bool(given.get("resume")))
        latest = checkpoint.latest_checkpoint(folder.path)
        before = checkpoint.Checkpoint(latest).state if latest else folder.stored()
    latest, before = world.gather((latest, before))[0]
    return checkpoint.Checkpoint(latest) if latest else None, before


def open_data(s: Settings, found: dataset.Found, loaded: files.StoredModel | None) -> dataset.Data:
    description = tokenizer.NAMED.get(s.tokenizer or "")
    vocab = None
    if loaded:
        description = loaded.tokenizer or description
        vocab = loaded.config.vocab
    return dataset.open_data(s.train_data, s.val_data, description, vocab, found)


def resolve(
    chosen: Flags, given: Flags, data: dataset.Data, loaded: files.StoredModel | None, world: Ranks
) -> tuple[Settings, Config]:
    """The settings with nothing left open, and the model that they describe."""
    settings = Settings(**chosen)
    plan.fit_step(settings, given, world.size, len(data.train))
    if loaded:
        config = models.with_context(loaded.config, settings.seq)
    else:
        config = models.new_config(settings, data.vocab)
    settings = models.spelled_out(settings, config)
    settings.tokenizer = data.tokenizer["name"] if data.tokenizer else None
    return settings, config


def require_memory(setup: Setup, size: int, world: Ranks) -> None:
    """`size` is the number of weights."""
    s = setup.settings
    ops = setup.ops
    best_bytes = size * ops.dtype.itemsize if setup.keeps_best else 0

    def needed(batch: int) -> int:
        return optimizer.training_bytes(setup.config, ops, batch, s.seq) + best_bytes

    plan.require_memory(s, needed, ops, world.size)
    if ops.is_gpu and not setup.loaded:  # the first weights are drawn on the host
        plan.require_memory(s, lambda batch: 4 * size, open_backend("cpu"))


def new_trainer(setup: Setup, world: Ranks) -> optimizer.Trainer:
    s = setup.settings
    if setup.loaded:
        weights = setup.loaded.weights
    else:
        weights = parameters.initial_weights(setup.config, s.seed)
    model = gpt2.GPT2(setup.config, setup.ops, weights)
    across_ranks = collective.gradient_sum(setup.ops, world.comm) if world.comm else None
    trainer = optimizer.Trainer(model, s.batch, s.seq, s.weight_decay, across_ranks)
    if setup.saved:
        setup.saved.restore(m=trainer.m, v=trainer.v)
    return trainer
