"""When a run's weights reach the disk: its checkpoints, and the best weights so far in best/."""

from . import checkpoint, optimizer, parameters
from .folder import RunFolder
from .start import Setup


class Saver:
    def __init__(self, setup: Setup, trainer: optimizer.Trainer, folder: RunFolder) -> None:
        self.settings = setup.settings
        self.stored = setup.stored
        self.config = setup.config
        self.tokenizer = setup.data.tokenizer
        self.trainer = trainer
        self.folder = folder

        # The best weights wait on the device, and reach the disk only along with a checkpoint.
        self.best = None
        self.unsaved_best: int | None = None
        if setup.keeps_best:
            self.best = parameters.Parameters(setup.config, setup.ops, setup.ops.dtype)

    def keep_if_best(self, step: int, loss: float) -> None:
        if self.best and loss < self.folder.best[0]:
            self.best.flat[...] = self.trainer.model.params.flat
            self.unsaved_best = step

    def save(self, step: int) -> None:
        s = self.settings
        if not (s.save and self.folder.claimed):
            return
        self.folder.sync()
        self.save_best()
        state = self.stored | {"position": step * s.step_tokens // s.seq}  # in sequences
        groups = {"weights": self.trainer.model.master, "m": self.trainer.m, "v": self.trainer.v}
        checkpoint.save_checkpoint(
            self.folder.path, step, self.config, self.tokenizer, state, **groups
        )
        checkpoint.prune_checkpoints(self.folder.path, s.keep, s.keep_every)

    def save_best(self) -> None:
        if not self.best or self.unsaved_best is None:
            return
        place = self.folder.path / "best"
        newest = checkpoint.save_checkpoint(
            place, self.unsaved_best, self.config, self.tokenizer, {}, weights=self.best
        )
        for path in checkpoint.checkpoints(place).values():
            if path != newest:
                path.unlink()
        self.unsaved_best = None
