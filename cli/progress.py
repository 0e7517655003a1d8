"""The terminal: results on standard output; settings, progress and warnings on standard error."""

import codecs
import errno
import io
import math
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from . import Mistake, plots, session

LINE_SECONDS = 1.0  # between the plain lines that stand in for the bar where there is no terminal
STOP_SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"]  # those that the system has
READER_LEFT = (errno.EPIPE, errno.EINVAL)  # Windows reports a closed pipe as EINVAL
# A terminal obeys control codes, so a sample shows them spelled out, but for tab and new line.
ESCAPES = {code: f"\\x{code:02x}" for code in [*range(9), *range(11, 32), *range(127, 160)]}

lost_results: list[OSError] = []  # why standard output failed, unless its reader just left


def allow_any_text() -> None:
    """A sample or a file name must not end a run because the terminal cannot spell it."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def write(stream: TextIO, text: str) -> bool:
    """Whether the text was printed. A failure to print ends nothing: the stream falls silent."""
    if stream is None:  # closed before Python started
        return False
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        if stream is sys.stdout and error.errno not in READER_LEFT:
            lost_results.append(error)
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        return False
    return True


def note(text: str) -> None:
    with tqdm.external_write_mode():
        write(sys.stderr, text + "\n")


def result(text: str) -> None:
    with tqdm.external_write_mode():
        write(sys.stdout, text + "\n")


def explain(error: BaseException) -> tuple[str, int]:
    """The last words and the exit status: 2 for a mistake, 1 for a failure, 128 + a signal."""
    if os.environ.get("LLMCUPY_TRACEBACK"):
        write(sys.stderr, "".join(traceback.format_exception(error)))
    if isinstance(error, session.Stopped | KeyboardInterrupt):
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


def stream_text(prompt: str, tokens: Iterable[int], spell: Callable[[int], bytes]) -> float:
    """Print each character once all its bytes have come, and no stray byte. Returns tokens/s."""
    characters = codecs.getincrementaldecoder("utf-8")("ignore")
    times = []
    with tqdm.external_write_mode():
        if not write(sys.stdout, prompt):
            return 0
        for token in tokens:
            text = characters.decode(spell(token))
            if not write(sys.stdout, text.translate(ESCAPES)):
                return 0
            times.append(time.perf_counter())
        write(sys.stdout, "\n")
    if len(times) <= 2:  # the first two tokens load kernels
        return 0
    return (len(times) - 2) / (times[-1] - times[1])


class Progress:
    """A bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, start: int, steps: int) -> None:
        self.start = start
        self.steps = steps
        self.last_line = -math.inf
        self.bar = tqdm(
            initial=start, total=steps, unit="step", disable=None, leave=False, dynamic_ncols=True
        )

    def show(
        self,
        step: int,
        loss: float,
        tokens_per_s: float,
        utilisation: float | None = None,
        tiles: float | None = None,
    ) -> None:
        status = f"loss {loss:.4f}, {tokens_per_s:,.0f} tokens/s"
        if utilisation is not None:
            status += f", {utilisation:.0%} utilisation"
        if tiles is not None:
            status += f", {tiles:.0%} of the tiles"
        now = time.monotonic()
        if step == self.start:
            self.began = now  # after the first step, which compiles
        if not self.bar.disable:
            self.bar.set_postfix_str(status, refresh=False)
            self.bar.update()
        elif now - self.last_line >= LINE_SECONDS or step + 1 == self.steps:
            if step > self.start:
                left = (now - self.began) / (step - self.start) * (self.steps - step - 1)
                status += f", {tqdm.format_interval(left)} left"
            note(f"step {step + 1}/{self.steps}: {status}")
            self.last_line = now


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
        received.append(session.Stopped(number))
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


class Terminal(session.Report):
    """It also keeps the run's loss.png up to date."""

    note = staticmethod(note)
    result = staticmethod(result)
    sample = staticmethod(stream_text)
    signals = staticmethod(deferred_signals)

    @contextmanager
    def following(self, folder: Path, start: int, steps: int) -> Iterator[None]:
        self.progress = Progress(start, steps)
        with plots.live(folder) as self.redraw, self.progress.bar:
            yield

    def record(self, record: session.Record) -> None:
        step = record["step"]
        if "loss" in record:
            speed = record["tokens_per_s"]
            usage = record.get("utilisation"), record.get("tiles")
            return self.progress.show(step, record["loss"], speed, *usage)
        if "hellaswag" in record:
            result(f"step {step}: HellaSwag accuracy {record['hellaswag']:.4f}")
        elif "val_loss" in record:
            result(f"step {step}: validation loss {record['val_loss']:.4f}")
        self.redraw()
