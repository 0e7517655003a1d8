"""The terminal: results on standard output; settings, progress and warnings on standard error."""

import errno
import logging
import math
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from tqdm import tqdm

from llmcupy import Mistake
from llmcupy.run import RESULT, log, result
from llmcupy.run.cli import plots
from llmcupy.run.folder import Row
from llmcupy.run.run import Loop, Run, Stopped

LINE_SECONDS = 1.0  # between the plain lines that stand in for the bar where there is no terminal
FIRST_DRAWING = 10.0  # seconds into a run. A shorter run draws loss.png only at its end
DRAWING_SHARE = 0.02  # of a run's time, at most
STOP_SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"]  # those that the system has
READER_LEFT = (errno.EPIPE, errno.EINVAL)  # Windows reports a closed pipe as EINVAL
# A terminal obeys control codes, so they are spelled out, but for tab and new line.
ESCAPES = {code: f"\\x{code:02x}" for code in [*range(9), *range(11, 32), *range(127, 160)]}

lost_results: list[OSError] = []  # why standard output failed, unless its reader just left


def write(stream: TextIO, text: str) -> bool:
    """Whether the text was printed. A failure to print ends nothing: the stream falls silent."""
    if stream is None:  # closed before Python started
        return False
    try:
        stream.write(text.translate(ESCAPES))
        stream.flush()
    except OSError as error:
        if stream is sys.stdout and error.errno not in READER_LEFT:
            lost_results.append(error)
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        return False
    return True


class Printer(logging.Handler):
    """Prints what the logger hears, above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        stream = sys.stdout if record.levelno == RESULT else sys.stderr
        with tqdm.external_write_mode():
            write(stream, f"{prefix}{record.getMessage()}\n")


@contextmanager
def printing() -> Iterator[None]:
    printer = Printer()
    level = log.level
    log.addHandler(printer)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(printer)
        log.setLevel(level)


def explain(error: BaseException) -> tuple[str, int]:
    """The last words and the exit status: 2 for a mistake, 1 for a failure, 128 + a signal."""
    if os.environ.get("LLMCUPY_TRACEBACK"):
        write(sys.stderr, "".join(traceback.format_exception(error)))
    if isinstance(error, Stopped | KeyboardInterrupt):
        number = signal.Signals(error.args[0] if error.args else signal.SIGINT)
        return f"stopped by {number.name}", 128 + number
    if isinstance(error, MemoryError):
        return f"error: out of memory ({error}): lower -b or -t", 1
    if isinstance(error, Mistake | OSError):
        return f"error: {error}", 2
    if isinstance(error, ModuleNotFoundError):
        return f"error: {error}: run `make train`, or first `pip install .`", 2
    if isinstance(error, FloatingPointError | RuntimeError):
        return f"error: {error}", 1
    return f"error: {error!r}. This is a bug in llmcupy; LLMCUPY_TRACEBACK=1 shows where", 1


class Progress:
    """Follows a run: with a bar on a terminal, elsewhere a line now and then, and in loss.png."""

    def __init__(self, run: Run) -> None:
        self.folder = run.folder
        self.start = run.start
        self.steps = run.settings.steps
        self.next_line = -math.inf
        self.next_drawing = time.monotonic() + FIRST_DRAWING
        self.bar = tqdm(
            initial=run.start,
            total=self.steps,
            unit="step",
            disable=None,
            leave=False,
            dynamic_ncols=True,
        )

    def show(self, row: Row) -> None:
        if "loss" in row:
            return self.show_step(row)
        if "hellaswag" in row:
            result(f"step {row['step']}: HellaSwag accuracy {row['hellaswag']:.4f}")
        elif "val_loss" in row:
            accuracy = f", accuracy {row['val_accuracy']:.4f}" if "val_accuracy" in row else ""
            result(f"step {row['step']}: validation loss {row['val_loss']:.4f}{accuracy}")
        if time.monotonic() >= self.next_drawing:
            self.draw()

    def show_step(self, row: Row) -> None:
        step = row["step"]
        status = f"loss {row['loss']:.4f}, {row['tokens_per_s']:,.0f} tokens/s"
        if "utilisation" in row:
            status += f", {row['utilisation']:.0%} utilisation"
        if "tiles" in row:
            status += f", {row['tiles']:.0%} of the tiles"
        now = time.monotonic()
        if step == self.start:
            self.began = now  # after the first step, which compiles
        if not self.bar.disable:
            self.bar.set_postfix_str(status, refresh=False)
            self.bar.update()
        elif now >= self.next_line or step + 1 == self.steps:
            if step > self.start:
                left = (now - self.began) / (step - self.start) * (self.steps - step - 1)
                status += f", {tqdm.format_interval(left)} left"
            write(sys.stderr, f"step {step + 1}/{self.steps}: {status}\n")
            self.next_line = now + LINE_SECONDS

    def draw(self) -> None:
        began = time.monotonic()
        try:
            plots.draw_run(self.folder.path, self.folder.history, self.folder.record.config.formula)
        except (OSError, ValueError) as error:  # a lost picture is no reason to lose the run
            log.warning(f"a picture was not redrawn: {error}")
        self.next_drawing = began + (time.monotonic() - began) / DRAWING_SHARE


def follow(loop: Loop, run: Run) -> None:
    """Carry out the loop with its progress shown."""
    progress = Progress(run)
    run.folder.on_row = progress.show
    try:
        with progress.bar:
            loop(run)
    finally:
        if run.folder.writing:
            progress.draw()


@contextmanager
def deferred_signals() -> Iterator[list[Exception]]:
    """Collect requests to stop, for the loop to obey between steps. A second Ctrl-C is at once."""
    received: list[Exception] = []
    first = math.inf

    def collect(number: int, frame: object) -> None:
        nonlocal first
        # make, timeout and launchers pass on a signal that we also got directly: that is still one.
        if number == signal.SIGINT and time.monotonic() > first + 1:
            raise KeyboardInterrupt
        received.append(Stopped(number))
        if first == math.inf:
            first = time.monotonic()
            with suppress(RuntimeError):  # the signal came in the middle of another write
                write(sys.stderr, "\nstopping after this step; Ctrl-C again stops at once\n")

    previous = {}
    for name in STOP_SIGNALS:
        number = getattr(signal, name, None)
        if number is None:
            continue
        under_nohup = name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            previous[number] = signal.signal(number, collect)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
