"""A run's folder: its lock, settings, logs and plot."""

import json
import math
import os
import shlex
import shutil
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from . import plots
from .plots import Record, read_metrics
from .progress import Progress, note, result

FILES = ["settings.json", "main.log", "metrics.jsonl"]


def read_settings(folder: Path) -> dict[str, Any]:
    path = folder / "settings.json"
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        if {"flags", "attention", "data"} <= stored.keys():
            return stored
    except (OSError, ValueError, AttributeError):
        pass
    raise ValueError(
        f"{folder} is not the folder of an llmcupy run ({path.name} is missing or damaged): name another"
    )


def replace_text(path: Path, text: str) -> None:
    """A crash or a full disk leaves the old file or the new one, whole."""
    partial = path.with_name("." + path.name)
    with partial.open("w", encoding="utf-8", newline="\n") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def llmc_line(record: Record) -> str:
    line = (
        "s:{step} trl:{loss:.4f} lr:{lr:.6f} norm:{norm:.2f}"
        if "loss" in record
        else "s:{step} tel:{val_loss:.4f}"
    )
    return line.format_map(record) + "\n"


class RunFolder(ExitStack):
    """Locked from `claim` to the end of the `with`. Only rank 0 claims it; on other ranks nothing is written."""

    def __init__(self) -> None:
        super().__init__()
        self.path, self.claimed, self.writing = Path(), False, False
        self.best = math.inf, 0  # the lowest validation loss, and its step
        self.queue: list[Record] = []

    def claim(self, output: str | None, resume: bool) -> None:
        if resume and not output:
            raise ValueError("-y 1 needs -o, the folder of the run to go on with")
        output = output or os.path.join(
            "runs", time.strftime("%Y%m%d-%H%M%S-") + os.urandom(2).hex()
        )
        self.path, self.claimed = Path(output), True
        try:
            if not self.path.exists():
                self.path.mkdir(parents=True, exist_ok=True)
                self.callback(self.remove_if_unused)
            tempfile.TemporaryFile(dir=output).close()
            self.enter_context(FileLock(self.path / ".lock", blocking=False))
        except Timeout:
            self.pop_all()
            raise ValueError(
                f"another run is using {output}: wait for it to end, or choose another -o"
            ) from None
        except OSError as error:
            self.pop_all()
            raise ValueError(
                f"cannot write to {output} ({error.strerror}): choose another -o"
            ) from None
        if self.holds_run() and not resume:
            raise ValueError(
                f"{output} already holds a run: add -y 1 to go on with it, or choose another -o"
            )

    def holds_run(self) -> bool:
        return any((self.path / name).exists() for name in FILES) or any(
            self.path.glob("*.safetensors")
        )

    def remove_if_unused(self) -> None:
        if not self.holds_run():
            with suppress(OSError):
                (self.path / ".lock").unlink(missing_ok=True)
                self.path.rmdir()

    def require_room(self, needed: int) -> None:
        if self.claimed and needed > (free := shutil.disk_usage(self.path).free):
            sizes = f"{needed / 2**20:,.0f} MiB, and {self.path} has {free / 2**20:,.0f} MiB free"
            raise ValueError(f"a checkpoint needs {sizes}: make room, or choose another -o")

    def stored(self) -> dict[str, Any] | None:
        return read_settings(self.path) if self.holds_run() else None

    def reached(self, step: int) -> bool:
        return any(record["step"] == step for record in read_metrics(self.path))

    def begin(self, stored: dict[str, Any], start: int | None) -> None:
        """Cut the logs back to the checkpoint of step `start`, if any, which holds that step's validation."""
        records = [] if start is None else read_metrics(self.path)
        history = [
            record for record in records if record["step"] < (start or 0) + ("val_loss" in record)
        ]
        self.best = min(
            [
                self.best,
                *(
                    (record["val_loss"], record["step"])
                    for record in history
                    if "val_loss" in record
                ),
            ]
        )
        replace_text(self.path / "settings.json", json.dumps(stored, indent=2) + "\n")
        replace_text(
            self.path / "metrics.jsonl", "".join(json.dumps(record) + "\n" for record in history)
        )
        replace_text(self.path / "main.log", "".join(map(llmc_line, history)))
        self.logs = [
            self.enter_context((self.path / name).open("a", buffering=1, newline="\n"))
            for name in FILES[1:]
        ]
        self.flags, self.board = stored["flags"], None
        if self.flags["tensorboard"]:
            from tensorboardX import SummaryWriter

            # purge_step hides what a killed run wrote from there on, so that step's validation is written again.
            self.board = self.enter_context(
                SummaryWriter(str(self.path / "tensorboard"), purge_step=start or 0)
            )
            if history and history[-1]["step"] == start:
                self.board.add_scalar("val_loss", history[-1]["val_loss"], start)
        self.plotter = self.enter_context(plots.live(self.path))
        note(
            f"folder     {self.path}" + ("" if start is None else f", going on from step {start:,}")
        )
        self.progress = Progress(start or 0, self.flags["steps"])
        self.callback(self.progress.bar.close)
        self.writing = True

    def add(self, **record: float) -> None:
        """Only queues, as the GPU is idle at that moment."""
        if self.writing:
            self.queue.append(record)

    def flush(self) -> None:
        while self.queue:
            record = self.queue.pop(0)
            self.logs[0].write(llmc_line(record))
            self.logs[1].write(json.dumps(record) + "\n")
            for name in record.keys() - {"step"}:
                if self.board:
                    self.board.add_scalar(name, record[name], record["step"])
            if "loss" in record:
                self.progress.show(record["step"], record["loss"], record["tokens_per_s"])
            else:
                self.best = min(self.best, (record["val_loss"], record["step"]))
                result(f"step {record['step']}: validation loss {record['val_loss']:.4f}")
                self.plotter()

    def sync(self) -> None:
        """Before a checkpoint, so that after a power cut the logs reach at least as far as it does."""
        for log in self.logs:
            os.fsync(log.fileno())

    def summary(self, step: int) -> None:
        if not self.writing:
            return
        self.progress.bar.close()
        if self.best[0] < math.inf:
            kept = f", kept in {self.path / 'best'}" if self.flags["save"] else ""
            result(f"best validation loss {self.best[0]:.4f} at step {self.best[1]}{kept}")
        if self.flags["save"]:
            hint = (
                f"; go on with -y 1 -o {shlex.quote(str(self.path))}"
                if step < self.flags["steps"]
                else ""
            )
            result(f"the checkpoint of step {step} is in {self.path}{hint}")
