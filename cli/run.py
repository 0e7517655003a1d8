"""What the loop in train.py works on. A step needs only `batch` and `learning_rate`."""

import math
from functools import cache

from . import loader, optimizer, samples, scores, start
from .flags import Flags
from .folder import RunFolder
from .ranks import Ranks
from .saving import Saver


class Run:
    def __init__(self, given: Flags, world: Ranks, run_folder: RunFolder) -> None:
        """Check the given flags and the data, then make the model and its trainer."""
        setup = start.set_up(given, world, run_folder)
        self.world = world
        self.folder = run_folder
        self.settings = setup.settings
        self.stored = setup.stored
        self.data = setup.data
        self.resumed = setup.saved is not None
        self.start = setup.saved.step if setup.saved else 0
        self.trainer = start.new_trainer(setup, world)
        self.saver = Saver(setup, self.trainer, run_folder)

        sources = (self.settings, self.trainer.model, self.data.tokenizer)
        self.sample_printer = cache(lambda: samples.sample_printer(*sources, optional=True))
        if self.settings.prompt:
            self.sample_printer()  # a prompt that cannot be encoded shows now, not at the end

    def batch(self, step: int) -> loader.Batch:
        """This rank's share of the step's sequences: inputs and targets, each (sequences, T)."""
        s = self.settings
        if s.overfit:
            step = 0
        count = s.step_tokens // s.seq // self.world.size
        first = count * (step * self.world.size + self.world.rank)
        return loader.training_batch(self.data.train, first, count, s.seq, s.seed, bool(s.shuffle))

    def learning_rate(self, step: int) -> float:
        s = self.settings
        return optimizer.learning_rate(
            step, s.steps, s.learning_rate, s.warmup, s.schedule, s.final_fraction
        )

    def validate(self, step: int) -> None:
        if not (self.data.val and self.settings.val_every):
            return
        loss, _ = scores.mean_loss(self.trainer, self.data.val, self.settings, self.world)
        self.require_finite(step, validation=loss)
        self.saver.keep_if_best(step, loss)
        self.folder.add(step=step, val_loss=loss)
        self.folder.flush()

    def require_finite(self, step: int, **values: float) -> None:
        if all(map(math.isfinite, values.values())):
            return
        self.folder.flush()
        self.save_best()
        shown = ", ".join(f"{name} {value:g}" for name, value in values.items())
        raise FloatingPointError(
            f"step {step} is not finite ({shown}): start again with a lower -l or a longer -u"
        )

    def save(self, step: int) -> None:
        self.saver.save(step)

    def save_best(self) -> None:
        self.saver.save_best()

    def sample(self) -> None:
        if self.settings.sample_every and self.world.rank == 0:
            print_sample = self.sample_printer()
            print_sample()
