"""A run's folder: its lock, settings, logs and plot."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from . import plots
from .plots import Record, read_metrics

FILES = ["settings.json", "main.log", "metrics.jsonl"]


def read_settings(folder: Path) -> dict[str, Any]:
    path = folder / "settings.json"
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        if {"flags", "attention", "data"} <= stored.keys():
            return stored
    except (OSError, ValueError, AttributeError):
        pass
    raise ValueError(f"{folder} is not the folder of an llmcupy run ({path.name} is missing or damaged): name another")


def replace_text(path: Path, text: str) -> None:
    """A crash or a full disk leaves the old file or the new one, whole."""
    partial = path.with_name("." + path.name)
    with partial.open("w", encoding="utf-8", newline="\n") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def llmc_line(record: Record) -> str:
    line = "s:{step} trl:{loss:.4f} lr:{lr:.6f} norm:{norm:.2f}\n" if "loss" in record else "s:{step} tel:{val_loss:.4f}\n"
    return line.format_map(record)


class RunFolder(ExitStack):
    """Locked from `claim` to the end of the `with`. Only rank 0 claims it; on other ranks nothing is written."""

    path: Path
    writing = False

    def claim(self, output: str | None, resume: bool) -> None:
        try:
            if output is None:
                Path("runs").mkdir(exist_ok=True)
                output = os.path.relpath(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs"))
                self.callback(self.remove_if_unused)
            elif not os.path.exists(output):
                os.makedirs(output, exist_ok=True)
                self.callback(self.remove_if_unused)
            self.path = Path(output)
            tempfile.TemporaryFile(dir=output).close()
            self.enter_context(FileLock(self.path / ".lock", blocking=False))
        except Timeout:
            self.pop_all()
            raise ValueError(f"another run is using {output}: wait for it to end, or choose another -o") from None
        except OSError as error:
            self.pop_all()
            raise ValueError(f"cannot write to {output or 'runs'} ({error.strerror}): choose another -o") from None
        if self.holds_run() and not resume:
            raise ValueError(f"{output} already holds a run: add -y 1 to go on with it, or choose another -o")

    def holds_run(self) -> bool:
        return any((self.path / name).exists() for name in FILES) or any(self.path.glob("*.safetensors"))

    def remove_if_unused(self) -> None:
        if not self.holds_run():
            with suppress(OSError):
                (self.path / ".lock").unlink(missing_ok=True)
                self.path.rmdir()

    def begin(self, stored: dict[str, Any], history: list[Record], tensorboard: bool) -> None:
        """Start the logs from `history`, which leaves out whatever a killed run logged after its last checkpoint."""
        replace_text(self.path / "settings.json", json.dumps(stored, indent=2) + "\n")
        replace_text(self.path / "metrics.jsonl", "".join(json.dumps(record) + "\n" for record in history))
        replace_text(self.path / "main.log", "".join(map(llmc_line, history)))
        self.logs = [self.enter_context((self.path / name).open("a", buffering=1, newline="\n")) for name in FILES[1:]]
        self.board = None
        if tensorboard:
            from tensorboardX import SummaryWriter

            first = max((record["step"] + 1 for record in history if "loss" in record), default=0)
            self.board = self.enter_context(SummaryWriter(str(self.path / "tensorboard"), purge_step=first))
        # A session of its own keeps Ctrl-C from it; it ends when its input closes, even if this process is killed.
        command = [sys.executable, plots.__file__, str(self.path)]
        self.plotter = self.enter_context(subprocess.Popen(command, 0, stdin=subprocess.PIPE, start_new_session=True))
        self.callback(self.redraw)
        self.writing = True

    def history(self, step: int) -> list[Record]:
        """What had been logged when the checkpoint of `step` was written: validation comes before it, training after."""
        return [record for record in read_metrics(self.path) if record["step"] < step + ("val_loss" in record)]

    def log(self, record: Record) -> None:
        if not self.writing:
            return
        self.logs[0].write(llmc_line(record))
        self.logs[1].write(json.dumps(record) + "\n")
        if self.board:
            for name in record.keys() - {"step"}:
                self.board.add_scalar(name, record[name], record["step"])
        if "val_loss" in record:
            self.redraw()

    def redraw(self) -> None:
        assert self.plotter.stdin
        with suppress(OSError):  # a lost picture is no reason to lose the run
            self.plotter.stdin.write(b"\n")

    def sync(self) -> None:
        """Before a checkpoint, so that after a power cut the logs reach at least as far as it does."""
        for log in self.logs:
            os.fsync(log.fileno())
