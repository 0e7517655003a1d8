"""A run's folder: its lock, settings and logs."""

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
from contextlib import ExitStack, suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from . import Mistake, checkpoint, compat, files
from .session import REPORT, Record, note, result

FILES = ["settings.json", "main.log", "metrics.jsonl"]
ALSO_WRITTEN = ["loss.png", "watch.png", "best", "tensorboard", "DONE_*", ".loss.png", ".watch.png"]
ROOT = Path(__file__).resolve().parent.parent
SOURCE = ["cli", "data", "docs", "examples", "formula", "kernels", "model", "run", "tests"]


def refuse_source(output: Path) -> None:
    """In a clone, `-o run` and `-o model` are easy to type."""
    path = output.resolve()
    is_ours = path == ROOT or any(path.is_relative_to(ROOT / name) for name in SOURCE)
    if is_ours or (path / "__init__.py").exists():
        raise Mistake(f"-o {output} lies among source files: choose another, as runs/NAME")


def not_ours(path: Path) -> Mistake:
    return Mistake(
        f"{path} is in the way, and is not ours to replace: move it, or choose another -o"
    )


@cache
def code_checksum() -> str:
    """Of the code that computes a step, so that a sweep notices an edit to it."""
    paths = [ROOT / "train.py"]
    for name in ("formula", "kernels", "model"):
        paths += [
            path for end in ("py", "cu", "cuh") for path in (ROOT / name).rglob(f"[!.]*.{end}")
        ]
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in sorted(paths))):08x}"


def read_settings(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, AttributeError):
        stored: dict[str, Any] = json.loads((folder / "settings.json").read_bytes())
        if {"flags", "attention", "data"} <= stored.keys():
            return stored
    cause = "settings.json is missing or damaged"
    raise Mistake(f"{folder} is not the folder of an llmcupy run ({cause}): name another")


def read_metrics(folder: Path) -> list[Record]:
    """The whole lines of metrics.jsonl: a crash can leave a torn one at the end."""
    path = folder / "metrics.jsonl"
    if not path.exists():
        return []
    records = []
    lines = path.read_bytes().decode(errors="replace").removeprefix("\ufeff").split("\n")
    for number, line in enumerate(lines[:-1], 1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if not (isinstance(record, dict) and "step" in record):
            raise Mistake(f"{path}, line {number}, is damaged: delete that line")
        records.append(record)
    return records


def replace_text(path: Path, text: str) -> None:
    """A crash or a full disk leaves the old file or the new one, whole."""
    files.write_whole(path, [text.encode()])


def llmc_line(record: Record) -> str:
    if "loss" in record:
        return "s:{step} trl:{loss:.4f} lr:{lr:.6f} norm:{norm:.2f}\n".format_map(record)
    if "layer" in record:  # of --watch, which llm.c has no line for
        return ""
    if "hellaswag" in record:
        return "s:{step} eval:{hellaswag:.4f}\n".format_map(record)
    return "s:{step} tel:{val_loss:.4f}\n".format_map(record)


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
        self.best = (math.inf, 0)  # the lowest validation loss, and its step
        self.validated_step: int | None = None  # of the last validation in the logs
        self.queue: list[Record] = []

    def claim(self, output: str | None, resume: bool) -> None:
        if resume and not output:
            raise Mistake("-y 1 needs -o, the folder of the run to go on with")
        if not output:
            output = os.path.join("runs", time.strftime("%Y%m%d-%H%M%S-") + os.urandom(2).hex())
        self.path = Path(output)
        if not self.holds_run():
            for path in sorted(self.path.glob("*")):
                if any(fnmatch(path.name.lower(), name.lower()) for name in ALSO_WRITTEN):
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
        self.claimed = True
        try:
            if lock.is_file() and lock.stat().st_size:  # locking would empty it
                raise not_ours(lock)
            if not self.path.exists():
                self.path.mkdir(parents=True, exist_ok=True)
                self.callback(self.remove_if_unused)
            tempfile.TemporaryFile(dir=output).close()
            self.enter_context(FileLock(lock, timeout=0))
        except Timeout:
            self.pop_all()
            cure = "wait for it to end, or choose another -o"
            raise Mistake(f"another run is using {output}: {cure}") from None
        except OSError as error:
            self.pop_all()
            cause = f"cannot write to {output} ({error.strerror})"
            raise Mistake(f"{cause}: choose another -o") from None

    def holds_run(self) -> bool:
        patterns = [*FILES, "*.safetensors", "best/*.safetensors"]
        return any(any(self.path.glob(pattern)) for pattern in patterns)

    def remove_if_unused(self) -> None:
        if not self.holds_run():
            with suppress(OSError):
                (self.path / ".lock").unlink(missing_ok=True)
                self.path.rmdir()

    def require_room(self, needed: int) -> None:
        """`needed` is for one checkpoint. The one before it goes only once it is whole."""
        if not checkpoint.latest_checkpoint(self.path):
            needed *= 2
        if self.claimed and needed > (free := shutil.disk_usage(self.path).free):
            raise Mistake(
                f"saving a checkpoint needs {needed / 2**20:,.0f} MiB, and {self.path} has "
                f"{free / 2**20:,.0f} MiB free: make room, or choose another -o"
            )

    def stored(self) -> dict[str, Any] | None:
        return read_settings(self.path) if self.holds_run() else None

    def reached(self, step: int) -> bool:
        return any(record["step"] == step for record in read_metrics(self.path))

    def begin(self, stored: dict[str, Any], start: int | None) -> None:
        """Open the logs, cut back to the checkpoint of step `start` and its validation, if any."""
        # Beside a copied checkpoint, it may be anyone's. A damaged one is simply written anew.
        with suppress(OSError, json.JSONDecodeError, UnicodeDecodeError):
            json.loads((self.path / "settings.json").read_bytes())
            read_settings(self.path)
        self.record = stored | {"version": compat.VERSION, "code": code_checksum()}
        self.flags = stored["flags"]
        history = []
        if start is not None:
            for record in read_metrics(self.path):
                if record["step"] < start or (record["step"] == start and "loss" not in record):
                    history.append(record)
        going_on = "" if start is None else f", going on from step {start:,}"
        note(f"folder     {self.path}{going_on}")
        self.next_step = start or 0
        self.files = self.enter_context(ExitStack())
        self.open_logs(history, self.next_step)
        self.writing = True

    def open_logs(self, history: list[Record], step: int) -> None:
        replace_text(self.path / "settings.json", json.dumps(self.record, indent=2) + "\n")
        lines = [json.dumps(record) + "\n" for record in history]
        replace_text(self.path / "metrics.jsonl", "".join(lines))
        replace_text(self.path / "main.log", "".join(map(llmc_line, history)))
        self.logs = []
        for name in ("main.log", "metrics.jsonl"):
            log = (self.path / name).open("a+", buffering=1, newline="\n")
            self.logs.append(self.files.enter_context(log))

        self.board = None
        if self.flags["tensorboard"]:
            from tensorboardX import SummaryWriter

            # purge_step hides what a killed run wrote from there on, that step's validation too.
            writer = SummaryWriter(str(self.path / "tensorboard"), purge_step=step)
            self.board = self.files.enter_context(writer)
        for record in history:
            self.remember(record)
            if record["step"] == step:
                self.add_to_board(record)
        following = REPORT.get().following(self.path, self.next_step, self.flags["steps"])
        self.files.enter_context(following)

    def remember(self, record: Record) -> None:
        if "loss" not in record:
            self.validated_step = record["step"]
        if "val_loss" in record:
            self.best = min(self.best, (record["val_loss"], record["step"]))

    def add_to_board(self, record: Record) -> None:
        if self.board:
            layer = f"/layer_{record['layer']}" if "layer" in record else ""
            for name in record.keys() - {"step", "layer"}:  # a learned scalar comes for each head
                self.board.add_scalar(name + layer, np.mean(record[name]), record["step"])

    def move_if_lost(self) -> None:
        """If the folder was removed or moved, another run may be there now: go on in a new one."""
        if not self.writing:
            return
        for log in self.logs:
            with suppress(OSError):
                if os.path.samestat(os.fstat(log.fileno()), os.stat(log.name)):
                    return

        history = []
        with suppress(OSError, ValueError):  # an open file can still be read, though it has no name
            self.logs[1].seek(0)
            history = [json.loads(line) for line in self.logs[1]]
        with suppress(OSError):
            self.files.close()
        lost = self.path
        self.claim(f"{os.path.abspath(lost)}-rescued-{os.urandom(2).hex()}", resume=False)
        self.open_logs(history, 0)
        note(f"warning: {lost} was removed or moved, so this run goes on in {self.path}")

    def add(self, **record: float) -> None:
        """Only queues, as the GPU is idle at that moment."""
        if self.writing:
            self.queue.append(record)

    def flush(self) -> None:
        while self.queue:
            record = self.queue.pop(0)
            self.logs[0].write(llmc_line(record))
            self.logs[1].write(json.dumps(record) + "\n")
            self.remember(record)
            self.add_to_board(record)
            if "loss" in record:
                self.next_step = record["step"] + 1
            else:
                self.move_if_lost()
            REPORT.get().record(record)

    def sync(self) -> None:
        """Before a checkpoint, so that after a power cut the logs reach as far as it does."""
        for log in self.logs:
            os.fsync(log.fileno())

    def mark_diverged(self, step: int) -> None:
        """For `compare`, which could not tell such a run from an unfinished one."""
        if self.writing:
            self.move_if_lost()
            text = json.dumps(self.record | {"diverged": step}, indent=2)
            replace_text(self.path / "settings.json", text + "\n")

    def summary(self, step: int) -> None:
        if not self.writing:
            return
        loss, best_step = self.best
        if loss < math.inf:
            kept = ""
            if best_step in checkpoint.checkpoints(self.path / "best"):
                kept = f", kept in {self.path / 'best'}"
            result(f"best validation loss {loss:.4f} at step {best_step}{kept}")
        if self.flags["save"]:
            hint = f"; go on with {resume_flags(self.path)}" if step < self.flags["steps"] else ""
            result(f"the checkpoint of step {step} is in {self.path}{hint}")
