"""When a run's weights reach the disk: its checkpoints, and the best weights so far in best/."""

import json
import math
import time
from contextlib import suppress
from pathlib import Path

from . import Mistake, Trainer, checkpoint, compat, parameters
from .folder import RunFolder, read_metrics
from .settings import Flags
from .start import Setup, whole_best

# After this long without a checkpoint comes an interim one, which lasts only until the next.
INTERIM_SECONDS = 600


def is_interim(path: Path) -> bool:
    with suppress(Mistake, OSError, KeyError):  # a file that cannot be read is left alone
        return "interim" in json.loads(checkpoint.CheckedFile(path).metadata["state"])
    return False


def done_file(folder: Path, step: int) -> Path:
    """Says that a checkpoint is whole. llm.c's scripts wait for that of the last step."""
    return folder / f"DONE_{step:08d}"


class Saver:
    def __init__(self, setup: Setup, trainer: Trainer, folder: RunFolder) -> None:
        self.setup = setup
        self.trainer = trainer
        self.folder = folder
        self.writes = bool(setup.settings.save and folder.claimed)
        self.saved_step = setup.saved.step if setup.saved else None
        self.saved_at = time.monotonic()
        found = checkpoint.checkpoints(folder.path) if self.writes else {}
        self.interims = {step for step, path in found.items() if is_interim(path)}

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
        self.best_loss = compat.best_loss(kept, read_metrics(self.folder.path))
        if compat.lacks_its_loss(kept) and kept.step > (self.saved_step or 0):
            best.write(kept.model().weights)  # the log is about to be cut back, so save them anew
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

    def is_overdue(self) -> bool:
        """Only rank 0 writes, and it needs no other rank for that, so its clock alone decides."""
        return self.writes and time.monotonic() - self.saved_at >= INTERIM_SECONDS

    def save(self, step: int, interim: bool = False) -> None:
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
            if interim:
                state["interim"] = True
                self.interims.add(step)
            groups = {"weights": self.trainer.model.master, **self.trainer.state()}
            self.write(self.folder.path, step, state, **groups)
            self.saved_step = step
            self.saved_at = time.monotonic()
            done_file(self.folder.path, step).touch()

    def write(self, place: Path, step: int, state: Flags, **groups: checkpoint.Group) -> Path:
        config = self.setup.config
        tokenizer = self.setup.data.tokenizer
        return checkpoint.save_checkpoint(place, step, config, tokenizer, state, **groups)

    def prune(self) -> None:
        """Delete earlier interim checkpoints, and what -nk and -nm do not keep."""
        if not self.writes:
            return
        self.folder.move_if_lost()
        s = self.setup.settings
        found = checkpoint.checkpoints(self.folder.path)
        deleted = [step for step in found if step in self.interims and step != self.saved_step]
        for step in deleted:
            found[step].unlink()
        if self.saved_step not in self.interims:  # which pushes out none that was asked for
            deleted += checkpoint.prune_checkpoints(self.folder.path, s.keep, s.keep_every)
        for step in deleted:
            done_file(self.folder.path, step).unlink(missing_ok=True)

    def save_best(self) -> None:
        self.folder.move_if_lost()
        place = self.folder.path / "best"
        if not self.best or self.best_step is None or self.best_saved_in == place:
            return
        state = {"val_loss": self.best_loss, "seq": self.setup.settings.seq}
        newest = self.write(place, self.best_step, state, weights=self.best)
        for path in checkpoint.checkpoints(place).values():
            if path != newest:
                path.unlink()
        self.best_saved_in = place
