"""What the loop in train.py works on. A step needs only `batch` and `learning_rates`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from . import checkpoint, formula, loader, models, optimizer, samples, scores, start
from .folder import RunFolder, resume_flags
from .ranks import Ranks
from .saving import Saver
from .session import REPORT, result
from .settings import Flags
from .utilisation import peak_tokens_per_s
from .watch import watch


class Run:
    def __init__(self, given: Flags, world: Ranks, run_folder: RunFolder) -> None:
        """Check the given settings and the data, then make the model and its trainer."""
        setup = start.set_up(given, world, run_folder)
        self.world = world
        self.folder = run_folder
        self.settings = setup.settings
        self.stored = setup.stored
        self.data = setup.data
        self.resumed = setup.saved is not None
        self.start = setup.saved.step if setup.saved else 0
        self.examples = setup.examples
        self.trainer = start.new_trainer(setup, world)
        self.saver = Saver(setup, self.trainer, run_folder)

        sources = (self.settings, self.trainer.model, self.data.tokenizer)
        self.sample_printer = cache(partial(samples.sample_printer, *sources, optional=True))

    def batch(self, step: int) -> loader.Batch:
        """This rank's share of the step's sequences: inputs and targets, each (sequences, T)."""
        s = self.settings
        if s.overfit:
            step = 0
        count = s.step_tokens // s.seq // self.world.size
        first = count * (step * self.world.size + self.world.rank)
        return loader.training_batch(self.data.train, first, count, s.seq, s.seed, s.shuffle)

    def learning_rates(self, step: int) -> tuple[float, float]:
        """AdamW's and Muon's, which follow one schedule."""
        s = self.settings
        schedule = (s.warmup, s.schedule, s.final_fraction)
        lr = optimizer.learning_rate(step, s.steps, s.learning_rate, *schedule)
        muon_lr = optimizer.learning_rate(step, s.steps, s.muon_lr or 0, *schedule)
        return lr, muon_lr

    def usage(self, tokens_per_s: float) -> dict[str, float]:
        """The share of attention's tiles that a step computed, and of the cards' peak, if known."""
        model = self.trainer.model
        tiles = self.trainer.tile_share()
        usage = {"tiles": tiles} if tiles else {}
        peak = peak_tokens_per_s(model.ops.description, model.config, self.settings.seq, tiles or 1)
        if peak:
            usage["utilisation"] = round(tokens_per_s / (peak * self.world.size), 4)
        return usage

    def has_validated(self, step: int) -> bool:
        """A run that stopped between a checkpoint and that step's validation makes up for it."""
        return self.world.gather(self.folder.validated_step == step)[0]

    def validate(self, step: int) -> None:
        s = self.settings
        if self.data.val and s.val_every:
            loss, _ = scores.mean_loss(self.trainer, self.data.val, s, self.world)
            self.require_finite(step, validation=loss)
            self.saver.keep_if_best(step, loss)
            self.folder.add(step=step, val_loss=loss)
        if self.examples and s.val_every:
            correct = scores.count_correct(self.trainer.model, self.examples, s, self.world)
            self.folder.add(step=step, hellaswag=correct / len(self.examples))
        if s.watch and s.val_every and self.world.rank == 0:
            for record in watch(self.trainer, self.data.val or self.data.train, step > self.start):
                self.folder.add(step=step, **record)
        self.folder.flush()

    def require_finite(self, step: int, **values: float) -> None:
        if all(map(math.isfinite, values.values())):
            return
        self.folder.flush()
        self.saver.save_best()
        self.folder.mark_diverged(step)
        shown = ", ".join(f"{name} {value:g}" for name, value in values.items())
        cure = self.cause_and_cure(step)
        # All ranks see the same values, and so stop together.
        self.world.agreed = FloatingPointError(f"step {step} is not finite ({shown}): {cure}")
        raise self.world.agreed

    def cause_and_cure(self, step: int) -> str:
        """Of a value that is not finite. Before the first update, no learning rate is to blame."""
        s = self.settings
        weighting = self.trainer.model.config.weighting
        cures = []
        if weighting.form == "sum" and weighting.offset == formula.tree.ZERO:
            cause = "divides by 0 in a row that sums to 0, or overflows"
            cures.append(f"{weighting.text} {cause}. Divide by (1e-6 + sum)")
        elif s.attention:
            cures.append(f"{weighting.text} likely overflows or divides by 0. Bound it")
        if step > 0:
            cures.append("start again with a lower -l or a longer -u")
        elif s.model not in models.SIZES:
            cures.append(f"check that the weights of {s.model} are finite and suit this attention")
        return ", or ".join(cures) or "attention's scores overflow: raise --temperature"

    @contextmanager
    def saved_on_failure(self, step: int) -> Iterator[None]:
        """Between two steps the weights are whole, so whatever goes wrong ends in a checkpoint."""
        try:
            yield
        except FloatingPointError:  # these weights are not worth keeping
            raise
        except (Exception, KeyboardInterrupt):
            if self.saver.saved_step != step:
                self.saver.save(step)
            self.folder.summary(step)
            raise

    def sample(self) -> None:
        if self.settings.sample_every and self.world.rank == 0:
            report_samples = self.sample_printer()
            report_samples()


Loop = Callable[[Run, list[Exception]], None]


def carry_out(loop: Loop, given: Flags, world: Ranks | None = None) -> Path:
    """Set up a run, hand it to train.py's `loop`, and return its folder. Call it in a `Session`."""
    world = world or Ranks()
    with RunFolder() as folder:
        run = Run(given, world, folder)
        s = run.settings
        if s.profile:
            result(run.trainer.profile(*run.batch(0)))
        elif world.gather(world.rank == 0 and not s.save and folder.reached(s.steps))[0]:
            result(f"{folder.path} is finished")  # with --save 0, only the log shows it
        else:
            try:
                with REPORT.get().signals() as signals, folder:  # closing the logs can fail too
                    if world.rank == 0:
                        folder.begin(run.stored, run.start if run.resumed else None)
                    loop(run, signals)
            except OSError as error:
                advice = ""
                if folder.claimed and checkpoint.latest_checkpoint(folder.path):
                    advice = f"; to go on from the last checkpoint, use {resume_flags(folder.path)}"
                raise RuntimeError(f"{error}{advice}") from error
    return folder.path
