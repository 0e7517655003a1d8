"""A run's folder: its lock, its settings.json and its logs."""

import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from llmcupy import Mistake
from llmcupy.files import write_whole
from llmcupy.model.formats import checkpoint
from llmcupy.run import log, result
from llmcupy.run.record import Record, read_record

Row = dict[str, Any]  # a line of metrics.jsonl

OF_A_RUN = ["settings.json", "main.log", "metrics.jsonl", "*.safetensors", "best/*.safetensors"]
ALSO_WRITTEN = ["loss.png", "watch.png", "best", "tensorboard", "done_*"]
ROOT = Path(__file__).resolve().parent.parent
SOURCE = ["data", "docs", "examples", "kernels", "model", "run", "tests"]


def refuse_source(output: Path) -> None:
    """In a clone, `-o run` and `-o model` are easy to type."""
    path = output.resolve()
    is_ours = path == ROOT or any(path.is_relative_to(ROOT / name) for name in SOURCE)
    if is_ours or (path / "__init__.py").exists():
        raise Mistake(f"-o {output} lies among source files: choose another, as runs/NAME")


def not_ours(path: Path) -> Mistake:
    cure = "move it, or choose another -o"
    return Mistake(f"{path} is in the way, and is not ours to replace: {cure}")


def read_metrics(folder: Path) -> list[Row]:
    """The whole lines of metrics.jsonl: a crash can leave a torn one at the end."""
    path = folder / "metrics.jsonl"
    if not path.exists():
        return []
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        row = None
        with suppress(ValueError):
            row = json.loads(line)
        if not (isinstance(row, dict) and "step" in row):
            raise Mistake(f"{path}, line {number}, is damaged: delete that line")
        rows.append(row)
    return rows


def json_line(row: Row) -> str:
    return json.dumps(row) + "\n"


def llmc_line(row: Row) -> str:
    if "loss" in row:
        return "s:{step} trl:{loss:.4f} lr:{lr:.6f} norm:{norm:.2f}\n".format_map(row)
    if "layer" in row:  # of --watch, which llm.c has no line for
        return ""
    if "hellaswag" in row:
        return "s:{step} eval:{hellaswag:.4f}\n".format_map(row)
    return "s:{step} tel:{val_loss:.4f}\n".format_map(row)


LOGS = {"main.log": llmc_line, "metrics.jsonl": json_line}


def resume_flags(path: Path) -> str:
    """In the quotes of this system's shell."""
    words = ["-y", "1", "-o", str(path)]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


class RunFolder(ExitStack):
    """Locked from `claim` to the end of the `with`. Only rank 0 claims it; others write nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.path = Path()
        self.claimed = False
        self.writing = False
        self.history: list[Row] = []  # what the logs hold
        self.queue: list[Row] = []  # and what they are still to get
        self.best = (math.inf, 0)  # the lowest validation loss, and its step
        self.on_row: Callable[[Row], None] = lambda row: None  # hears of each row that is logged

    def claim(self, output: str | None, resume: bool) -> None:
        if resume and not output:
            raise Mistake("-y 1 needs -o, the folder of the run to go on with")
        if not output:
            output = os.path.join("runs", time.strftime("%Y%m%d-%H%M%S-") + os.urandom(2).hex())
        self.path = Path(output)
        if not self.holds_run():
            for path in sorted(self.path.glob("*")):
                if any(fnmatch(path.name.lower(), name) for name in ALSO_WRITTEN):
                    raise not_ours(path)
        self.lock(output)
        if self.holds_run() and not resume:
            cure = "add -y 1 to go on with it, or choose another -o"
            raise Mistake(f"{output} already holds a run: {cure}")

    def lock(self, output: str) -> None:
        self.path = Path(output)
        lock = self.path / ".lock"
        if not self.holds_run():
            refuse_source(self.path)
        is_new = not self.path.exists()
        try:
            if lock.is_file() and lock.stat().st_size:  # locking would empty it
                raise not_ours(lock)
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=output).close()
            held = FileLock(lock, timeout=0)
            held.acquire()
        except Timeout:
            cure = "wait for it to end, or choose another -o"
            raise Mistake(f"another run is using {output}: {cure}") from None
        except OSError as error:
            cause = f"cannot write to {output} ({error.strerror})"
            raise Mistake(f"{cause}: choose another -o") from None
        if is_new:
            self.callback(self.remove_if_unused)
        self.callback(held.release)
        self.claimed = True

    def holds_run(self) -> bool:
        return any(any(self.path.glob(pattern)) for pattern in OF_A_RUN)

    def remove_if_unused(self) -> None:
        if not self.holds_run():
            with suppress(OSError):
                (self.path / ".lock").unlink(missing_ok=True)
                self.path.rmdir()

    def keep_arrays(self, name: str, content: bytes) -> Path:
        """Its name follows from its content, so that other data never replaces it."""
        path = self.path / f"{name}_{zlib.crc32(content):08x}.npz"
        if not path.exists():  # a run that is refused leaves nothing behind
            self.callback(lambda: None if self.writing else path.unlink(missing_ok=True))
        write_whole(path, [content])
        return path

    def require_room(self, needed: int) -> None:
        """`needed` is for one checkpoint. The one before it goes only once it is whole."""
        if not checkpoint.latest_checkpoint(self.path):
            needed *= 2
        if self.claimed and needed > (free := shutil.disk_usage(self.path).free):
            raise Mistake(
                f"saving a checkpoint needs {needed / 2**20:,.0f} MiB, and {self.path} has "
                f"{free / 2**20:,.0f} MiB free: make room, or choose another -o"
            )

    def begin(self, record: Record, start: int | None) -> None:
        """Open the logs, cut back to the checkpoint of step `start` and its validation, if any."""
        # Beside a copied checkpoint, it may be anyone's. A damaged one is simply written anew.
        with suppress(OSError, json.JSONDecodeError, UnicodeDecodeError):
            json.loads((self.path / "settings.json").read_bytes())
            read_record(self.path)
        self.record = record
        if start is not None:
            for row in read_metrics(self.path):
                if row["step"] < start or (row["step"] == start and "loss" not in row):
                    self.remember(row)
        going_on = "" if start is None else f", going on from step {start:,}"
        log.info(f"folder     {self.path}{going_on}")
        self.files = self.enter_context(ExitStack())
        self.open_logs(start or 0)
        self.writing = True

    def write_record(self, record: Record) -> None:
        text = json.dumps(record.as_json(), indent=2) + "\n"
        write_whole(self.path / "settings.json", [text.encode()])

    def open_logs(self, step: int) -> None:
        self.write_record(self.record)
        self.logs = {}
        for name, line in LOGS.items():
            write_whole(self.path / name, (line(row).encode() for row in self.history))
            file = (self.path / name).open("a", buffering=1, newline="\n")
            self.logs[name] = self.files.enter_context(file)

        self.board = None
        if self.record.settings.tensorboard:
            from tensorboardX import SummaryWriter

            # purge_step hides what a killed run wrote from there on, that step's validation too.
            writer = SummaryWriter(str(self.path / "tensorboard"), purge_step=step)
            self.board = self.files.enter_context(writer)
        for row in self.history:
            if row["step"] == step:
                self.add_to_board(row)

    def remember(self, row: Row) -> None:
        self.history.append(row)
        if "val_loss" in row:
            self.best = min(self.best, (row["val_loss"], row["step"]))

    def add_to_board(self, row: Row) -> None:
        if self.board:
            layer = f"/layer_{row['layer']}" if "layer" in row else ""
            for name in row.keys() - {"step", "layer"}:  # a learned scalar comes for each head
                self.board.add_scalar(name + layer, np.mean(row[name]), row["step"])

    def move_if_lost(self) -> None:
        """If the folder was removed or moved, another run may be there now: go on in a new one."""
        if not self.writing:
            return
        for file in self.logs.values():
            with suppress(OSError):
                if os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):
                    return
        with suppress(OSError):
            self.files.close()
        lost = self.path
        self.claim(f"{os.path.abspath(lost)}-rescued-{os.urandom(2).hex()}", resume=False)
        self.open_logs(0)
        log.warning(f"{lost} was removed or moved, so this run goes on in {self.path}")

    def add(self, **row: float) -> None:
        """Only queues, as the GPU is idle at that moment."""
        if self.writing:
            self.queue.append(row)

    def flush(self) -> None:
        while self.queue:
            row = self.queue.pop(0)
            for name, line in LOGS.items():
                self.logs[name].write(line(row))
            self.remember(row)
            self.add_to_board(row)
            if "loss" not in row:
                self.move_if_lost()
            self.on_row(row)

    def sync(self) -> None:
        """Before a checkpoint, so that after a power cut the logs reach as far as it does."""
        for file in self.logs.values():
            os.fsync(file.fileno())

    def mark_diverged(self, step: int) -> None:
        """For `compare`, which could not tell such a run from an unfinished one."""
        if self.writing:
            self.move_if_lost()
            self.write_record(replace(self.record, diverged=step))

    def summary(self, step: int) -> None:
        if not self.writing:
            return
        loss, best_step = self.best
        if loss < math.inf:
            is_kept = best_step in checkpoint.checkpoints(self.path / "best")
            kept = f", kept in {self.path / 'best'}" if is_kept else ""
            result(f"best validation loss {loss:.4f} at step {best_step}{kept}")
        s = self.record.settings
        if s.save:
            hint = f"; go on with {resume_flags(self.path)}" if step < s.steps else ""
            result(f"the checkpoint of step {step} is in {self.path}{hint}")
