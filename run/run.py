"""What the loop in train.py works on. A step needs only `batch`, `scored`, `learning_rates`."""

import gc
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from llmcupy import Mistake
from llmcupy.data import loader, task
from llmcupy.kernels.arrays import Array
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.formula import tree
from llmcupy.kernels.runtime import collective
from llmcupy.model import optimizer, parameters
from llmcupy.model.formats import checkpoint
from llmcupy.model.model import Model
from llmcupy.model.step import Trainer
from llmcupy.run import RESULT, log, models, result, samples, saving, scores, start
from llmcupy.run.folder import RunFolder, read_metrics, resume_flags
from llmcupy.run.ranks import Ranks
from llmcupy.run.settings import Given
from llmcupy.run.utilisation import peak_tokens_per_s
from llmcupy.run.watch import watch

# A sampled softmax finds the common tokens in this much of the data, whichever is less.
COUNTED_TOKENS = 2**22
COUNTED_ROWS = 4096


class Stopped(Exception):
    """A request to stop, which is no failure: by a callback, or by the signal with this number."""


class Run:
    def __init__(self, setup: start.Setup, world: Ranks, folder: RunFolder) -> None:
        """Make the model and its trainer, as they are at the run's first step."""
        s = self.settings = setup.record.settings
        self.world = world
        self.folder = folder
        self.data = setup.data
        self.examples = setup.examples
        self.stops: list[Exception] = []  # a reason put here ends the loop, with a checkpoint
        self.resumed = setup.saved is not None
        self.start = setup.saved.step if setup.saved else 0
        if s.save and self.start < s.steps:
            copies = 4 if setup.keeps_best else 3  # the weights, up to two moments, and best/
            folder.require_room(4 * setup.record.parameters * copies)

        config = setup.record.config
        loaded = setup.loaded
        weights = loaded.weights if loaded else parameters.initial_weights(config, s.seed)
        model = Model(config, setup.ops, weights)
        across_ranks = collective.gradient_sum(setup.ops, world.comm) if world.comm else None
        trainer = self.trainer = Trainer(model, s.batch, s.seq, start.recipe(s), across_ranks)
        if across_ranks:
            world.on_leaving = trainer.close
        if trainer.softmax:
            rows = min(math.ceil(COUNTED_TOKENS / s.seq), COUNTED_ROWS)
            trainer.softmax.count(loader.training_batch(self.data.train, 0, rows, s.seq, seed=0)[1])
        if setup.saved:
            had_fp8 = "fp8.peaks" in setup.saved.file.names  # else FP8 starts as in a first step
            setup.saved.restore(**trainer.state() if had_fp8 else trainer.optimizer.state())
        self.saver = saving.Saver(setup, trainer, folder)

    def batch(self, step: int) -> loader.Batch:
        """This rank's share of the step's sequences: inputs and targets, each (sequences, T)."""
        s = self.settings
        rank, ranks = self.world.rank, self.world.size
        count = s.step_tokens // s.seq // ranks
        first = count * (rank if s.overfit else step * ranks + rank)
        inputs, targets = loader.training_batch(
            self.data.train, first, count, s.seq, s.seed, s.shuffle
        )
        if self.trainer.softmax:  # here, as the GPU is still busy with the last step
            self.trainer.softmax.prepare(targets, step, s.steps, rank, ranks)
        return inputs, targets

    def scored(self, targets: Array) -> int:
        """How many targets of the step count in its loss, on all ranks. In a text, all do."""
        if not isinstance(self.data.train, task.Task):
            return self.settings.step_tokens
        return sum(self.world.gather(int(np.count_nonzero(targets != loader.IGNORED))))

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
        sampled = self.trainer.sampled
        work = self.settings.seq, tiles or 1, sampled.size if sampled else None
        peak = peak_tokens_per_s(model.ops.description, model.config, *work)
        if peak:
            usage["utilisation"] = round(tokens_per_s / (peak * self.world.size), 4)
        return usage

    def has_validated(self, step: int) -> bool:
        """A run that stopped between a checkpoint and that step's validation makes up for it."""
        last = self.folder.history[-1:]
        return self.world.gather(any(row["step"] == step for row in last))[0]

    def validate(self, step: int) -> None:
        s = self.settings
        if self.data.val and s.val_every:
            loss, accuracy = scores.mean_loss(self.trainer, self.data.val, s, self.world)
            self.require_finite(step, validation=loss)
            self.saver.keep_if_best(step, loss)
            of_a_task = {} if accuracy is None else {"val_accuracy": accuracy}
            self.folder.add(step=step, val_loss=loss, **of_a_task)
        if self.examples and s.val_every:
            correct = scores.count_correct(self.trainer.model, self.examples, s, self.world)
            self.folder.add(step=step, hellaswag=correct / len(self.examples))
        if s.watch and s.val_every and self.world.rank == 0:
            for row in watch(self.trainer, self.data.val or self.data.train, step > self.start):
                self.folder.add(step=step, **row)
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
        if weighting.form == "sum" and weighting.offset == tree.ZERO:
            cause = "divides by 0 in a row that sums to 0, or overflows"
            cures.append(f"{weighting.text} {cause}. Divide by (1e-6 + sum)")
        elif self.trainer.model.config.attention not in models.ATTENTIONS:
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

    def finish(self, step: int, stop: Exception | None) -> None:
        if step == 0 and not self.resumed:  # -x 0 saves the first weights
            self.saver.save(step)
        self.folder.summary(step)
        is_too_late = isinstance(stop, Stopped) and step == self.settings.steps
        if stop and not is_too_late:
            raise stop

    def sample(self) -> None:
        if self.settings.sample_every and self.world.rank == 0 and log.isEnabledFor(RESULT):
            result("".join(self.samples.text()))

    @cached_property
    def samples(self) -> samples.Samples:
        words = None
        try:
            words = samples.known_tokenizer(self.data.tokenizer)
        except ConnectionError as error:  # training on shards has needed no tokenizer so far
            log.warning(f"sampling token ids in place of text, as {error}")
        return samples.Samples(self.settings, self.trainer.model, words)


Loop = Callable[[Run], None]


def carry_out(loop: Loop, given: Given, world: Ranks, opened: start.Opened) -> Path:
    """Set up a run, hand it to `loop`, and return its folder."""
    folder = RunFolder()
    try:
        with folder, np.errstate(all="ignore"):  # what is not finite gets our own message
            earlier: saving.Earlier = None, None
            if world.rank == 0 and not given.flags.get("profile"):
                folder.claim(given.flags.get("output"), given.flags.get("resume", False))
                earlier = saving.earlier_run(folder)
                for name, content in given.arrays.items():
                    given.add(name, folder.keep_arrays(name, content))
            before, latest = world.gather(earlier)[0]
            saved = checkpoint.Checkpoint(latest) if latest else None
            setup = start.set_up(given, world, opened, before, saved)
            if world.size == 1:  # the process may go on to other work
                folder.push(partial(free_memory, setup.ops))
            begin(loop, setup, world, folder)
    except OSError as error:
        if not (folder.writing or error is world.agreed):  # then of a file that a flag named
            raise
        advice = ""
        if folder.claimed and checkpoint.latest_checkpoint(folder.path):
            advice = f"; to go on from the last checkpoint, use {resume_flags(folder.path)}"
        raise RuntimeError(f"{error}{advice}") from error
    return folder.path


def begin(loop: Loop, setup: start.Setup, world: Ranks, folder: RunFolder) -> None:
    run = Run(setup, world, folder)
    s = run.settings
    rows = read_metrics(folder.path) if folder.claimed and not s.save else []
    if s.profile:
        result(run.trainer.profile(*run.batch(s.steps // 2)))
    elif world.gather(any(row["step"] == s.steps for row in rows))[0]:
        result(f"{folder.path} is finished")  # with --save 0, only the log shows it
    else:
        if folder.claimed:
            folder.begin(setup.record, run.start if run.resumed else None)
        loop(run)


def free_memory(ops: Backend, kind: object, error: BaseException | None, trace: object) -> None:
    """However a run ends, the GPU's memory goes back."""
    # A notebook keeps the last error, whose frames would keep every buffer.
    while error:
        if error.__traceback__ and isinstance(error, Mistake | MemoryError | KeyboardInterrupt):
            error.__traceback__.tb_next = None  # even a cleared frame holds its closure
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()
    with suppress(RuntimeError):  # a GPU that has failed would only say so again
        ops.device.close()
