"""When a run's weights reach the disk: its checkpoints, and the best weights so far in best/."""

import json
import math
import time
from contextlib import suppress
from pathlib import Path

from llmcupy import Mistake
from llmcupy.model.formats import checkpoint
from llmcupy.model.step import Trainer
from llmcupy.model.tensors import Group
from llmcupy.run import log
from llmcupy.run.folder import Row, RunFolder, read_metrics
from llmcupy.run.record import Record, from_json, read_record
from llmcupy.run.settings import Flags
from llmcupy.run.start import Setup

Earlier = tuple[Record | None, Path | None]  # a run's record and its last checkpoint

# After this long without a checkpoint comes an interim one, which lasts only until the next.
INTERIM_SECONDS = 600


def earlier_run(folder: RunFolder) -> Earlier:
    """Only a run that ended before its first checkpoint starts again from step 0."""
    path = folder.path
    latest = checkpoint.latest_checkpoint(path)
    if latest:
        state = checkpoint.Checkpoint(latest).state
        if "flags" not in state:
            raise Mistake(f"{latest} holds only weights: give it to -e, and choose another -o")
        return from_json(state), latest
    before = read_record(path) if folder.holds_run() else None
    best = whole_best(path)
    if any(path.glob("DONE_*")) or (best and "val_loss" not in best.state):  # format 1
        weights = f"; -e {path / 'best'} starts from its best weights" if best else ""
        raise Mistake(
            f"the checkpoints of the run in {path} are gone, and starting again would wipe its "
            f"logs: put one back, or choose another -o{weights}"
        )
    return before, None


def whole_best(folder: Path) -> checkpoint.Checkpoint | None:
    """What is in best/. A run can do without it, so damage there stops nothing."""
    path = checkpoint.latest_checkpoint(folder / "best")
    if not path:
        return None
    try:
        best = checkpoint.Checkpoint(path)
        best.model()
    except Mistake:
        log.warning(f"{path} is damaged; the best weights from here on will replace it")
        return None
    return best


def is_interim(path: Path) -> bool:
    with suppress(Mistake, OSError, KeyError):  # a file that cannot be read is left alone
        return "interim" in json.loads(checkpoint.CheckedFile(path).metadata["state"])
    return False


def best_loss(best: checkpoint.Checkpoint, rows: list[Row]) -> float:
    """That of a checkpoint in best/. Format 1 has it only in the run's log."""
    for row in [best.state, *(row for row in rows if row["step"] == best.step)]:
        if "val_loss" in row:
            return float(row["val_loss"])
    place = best.file.path.parent
    cause = f"{place.parent / 'metrics.jsonl'} no longer has the loss of {place}"
    raise Mistake(
        f"{cause}, so worse weights could replace those: move that folder elsewhere first"
    )


def done_file(folder: Path, step: int) -> Path:
    """Says that a checkpoint is whole. llm.c's scripts wait for that of the last step."""
    return folder / f"DONE_{step:08d}"


class Saver:
    def __init__(self, setup: Setup, trainer: Trainer, folder: RunFolder) -> None:
        self.record = setup.record
        self.tokenizer = setup.data.tokenizer
        self.trainer = trainer
        self.folder = folder
        self.writes = setup.record.settings.save and folder.claimed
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
            self.best = Group(trainer.model.table, setup.ops, setup.ops.dtype)
            # The model reads some tensors unrounded, so they wait in arrays of their own.
            for name, tensor in trainer.model.table.items():
                if tensor.exact:
                    self.best.unpadded[name] = setup.ops.zeros(tensor.shape, setup.ops.wide)
            self.find_best(self.best)
        if self.writes and setup.saved:  # the run may have been killed just before this
            done_file(folder.path, setup.saved.step).touch()

    def find_best(self, best: Group) -> None:
        """Only a lower loss than that of the weights in best/ may replace them."""
        kept = whole_best(self.folder.path)
        if not kept:
            return
        self.best_loss = best_loss(kept, read_metrics(self.folder.path))
        if "val_loss" not in kept.state and kept.step > (self.saved_step or 0):
            best.write(kept.model().weights)  # the log is about to be cut back, so save them anew
            self.best_step = kept.step
            self.save_best()
        self.folder.best = (self.best_loss, kept.step)

    def keep_if_best(self, step: int, loss: float) -> None:
        if self.best and loss < self.best_loss:
            model = self.trainer.model
            self.best.flat[...] = model.params.flat
            for name, array in self.best.unpadded.items():
                if model.table[name].exact:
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
            s = self.record.settings
            state = self.record.as_json()
            state["position"] = step * s.step_tokens // s.seq  # in sequences
            if interim:
                state["interim"] = True
                self.interims.add(step)
            groups = {"weights": self.trainer.model.master, **self.trainer.state()}
            self.write(self.folder.path, step, state, **groups)
            self.saved_step = step
            self.saved_at = time.monotonic()
            done_file(self.folder.path, step).touch()

    def write(self, place: Path, step: int, state: Flags, **groups: Group) -> Path:
        config = self.record.config
        return checkpoint.save_checkpoint(place, step, config, self.tokenizer, state, **groups)

    def prune(self) -> None:
        """Delete earlier interim checkpoints, and what -nk and -nm do not keep."""
        if not self.writes:
            return
        self.folder.move_if_lost()
        s = self.record.settings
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
        state = {"val_loss": self.best_loss, "seq": self.record.settings.seq}
        newest = self.write(place, self.best_step, state, weights=self.best)
        for path in checkpoint.checkpoints(place).values():
            if path != newest:
                path.unlink()
        self.best_saved_in = place
