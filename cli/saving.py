"""When a run's weights reach the disk: its checkpoints, and the best weights so far in best/."""

import math
from pathlib import Path

from . import Mistake, Trainer, checkpoint, parameters
from .flags import Flags
from .folder import RunFolder
from .plots import read_metrics
from .start import Setup, whole_best


def done_file(folder: Path, step: int) -> Path:
    """Says that a checkpoint is whole. llm.c's scripts wait for that of the last step."""
    return folder / f"DONE_{step:08d}"


def logged_loss(folder: Path, step: int) -> float:
    for record in read_metrics(folder):
        if record["step"] == step and "val_loss" in record:
            return float(record["val_loss"])
    raise Mistake(
        f"{folder / 'metrics.jsonl'} no longer has the loss of {folder / 'best'}, so worse weights "
        "could replace those: move that folder elsewhere first"
    )


class Saver:
    def __init__(self, setup: Setup, trainer: Trainer, folder: RunFolder) -> None:
        self.setup = setup
        self.trainer = trainer
        self.folder = folder
        self.writes = bool(setup.settings.save and folder.claimed)
        self.saved_step = setup.saved.step if setup.saved else None

        # The best weights wait on the device, and reach the disk only along with a checkpoint.
        self.best = None
        self.best_loss = math.inf
        self.best_step: int | None = None  # None while self.best holds nothing
        self.best_saved_in: Path | None = None
        if self.writes and setup.keeps_best:
            self.best = parameters.Parameters(setup.config, setup.ops, setup.ops.dtype)
            # The model reads a formula's scalars unrounded, so they wait in arrays of their own.
            for name, array in self.best.unpadded.items():
                if name.endswith(".learned"):
                    self.best.unpadded[name] = setup.ops.zeros(array.shape, setup.ops.wide)
            self.find_best(self.best)
        if self.writes and setup.saved:  # the run may have been killed just before this
            done_file(folder.path, setup.saved.step).touch()

    def find_best(self, best: parameters.Parameters) -> None:
        """Only a lower loss than that of the weights in best/ may replace them."""
        kept = whole_best(self.folder.path)
        if not kept:
            return
        if "val_loss" in kept.state:
            self.best_loss = kept.state["val_loss"]
        else:  # release 0.1.0 has it only in the log, which is about to be cut back
            self.best_loss = logged_loss(self.folder.path, kept.step)
            if kept.step > (self.saved_step or 0):
                best.write(kept.model().weights)
                self.best_step = kept.step
                self.save_best()
        self.folder.best = (self.best_loss, kept.step)

    def keep_if_best(self, step: int, loss: float) -> None:
        if self.best and loss < self.best_loss:
            model = self.trainer.model
            self.best.flat[...] = model.params.flat
            for name, array in self.best.unpadded.items():
                if name.endswith(".learned"):
                    array[...] = model.master.unpadded[name]
            self.best_loss = loss
            self.best_step = step
            self.best_saved_in = None
            if step == self.saved_step:
                self.save_best()

    def save(self, step: int) -> None:
        """The logs and best/ go first, but their failure must not cost the checkpoint."""
        if not self.writes:
            return
        self.folder.move_if_lost()
        try:
            self.folder.flush()
            self.folder.sync()
            self.save_best()
        finally:
            s = self.setup.settings
            state = self.setup.stored | {"position": step * s.step_tokens // s.seq}  # in sequences
            groups = {"weights": self.trainer.model.master, **self.trainer.state()}
            self.write(self.folder.path, step, state, **groups)
            self.saved_step = step
            done_file(self.folder.path, step).touch()

    def write(self, place: Path, step: int, state: Flags, **groups: checkpoint.Group) -> Path:
        tokenizer = self.setup.data.tokenizer
        return checkpoint.save_checkpoint(
            place, step, self.setup.config, tokenizer, state, **groups
        )

    def prune(self) -> None:
        """Delete what -nk and -nm do not keep."""
        if not self.writes:
            return
        self.folder.move_if_lost()
        s = self.setup.settings
        for step in checkpoint.prune_checkpoints(self.folder.path, s.keep, s.keep_every):
            done_file(self.folder.path, step).unlink(missing_ok=True)

    def save_best(self) -> None:
        self.folder.move_if_lost()
        place = self.folder.path / "best"
        if not self.best or self.best_step is None or self.best_saved_in == place:
            return
        newest = self.write(place, self.best_step, {"val_loss": self.best_loss}, weights=self.best)
        for path in checkpoint.checkpoints(place).values():
            if path != newest:
                path.unlink()
        self.best_saved_in = place
