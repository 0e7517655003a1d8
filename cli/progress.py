"""The terminal: results on standard output; settings, progress and warnings on standard error."""

import codecs
import io
import math
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO, TypeVar

from tqdm import tqdm

LINE_SECONDS = (
    1.0  # between the plain lines that stand in for the bar when standard error is not a terminal
)
T = TypeVar("T")


class Stopped(Exception):
    """By the signal with this number."""


def allow_any_text() -> None:
    """A sample or a file name must not end a run because the terminal cannot spell it."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def write(stream: TextIO, text: str) -> bool:
    try:
        stream.write(text)
        stream.flush()
    except (
        BrokenPipeError
    ):  # Ctrl-C ends a `| tee` first, and the checkpoint is still to be written
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return False
    return True


def note(text: str) -> None:
    with tqdm.external_write_mode():
        write(sys.stderr, text + "\n")


def result(text: str) -> None:
    with tqdm.external_write_mode():
        write(sys.stdout, text + "\n")


def explain(error: BaseException) -> tuple[str, int]:
    """The last words and the exit status: 2 for a user's mistake, 1 for a failed run, 128 + N after signal N."""
    if os.environ.get("LLMCUPY_TRACEBACK"):
        traceback.print_exception(error)
    if isinstance(error, Stopped | KeyboardInterrupt):
        number = signal.Signals(error.args[0] if error.args else signal.SIGINT)
        return f"stopped by {number.name}", 128 + number
    if isinstance(error, MemoryError):
        return f"error: out of memory ({error}): lower -b or -t", 1
    if isinstance(error, ValueError | OSError | FloatingPointError | RuntimeError):
        return f"error: {error}", 2 if isinstance(error, ValueError | OSError) else 1
    return f"error: {error!r}; LLMCUPY_TRACEBACK=1 shows where", 1


def counted(items: list[T]) -> Iterable[T]:
    return tqdm(items, disable=None, leave=False)


def stream_text(prompt: str, tokens: Iterable[int], spell: Callable[[int], bytes]) -> float:
    """Print a character once all its bytes have come, and never bytes that make none. Returns tokens/s."""
    characters, times = codecs.getincrementaldecoder("utf-8")("ignore"), []
    with tqdm.external_write_mode():
        for token in tokens if write(sys.stdout, prompt) else []:
            if not write(sys.stdout, characters.decode(spell(token))):
                break
            times.append(time.perf_counter())
        write(sys.stdout, "\n")
    return (
        (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else 0
    )  # the first two tokens load kernels


class Progress:
    def __init__(self, start: int, steps: int) -> None:
        self.start, self.steps, self.last_line = start, steps, -math.inf
        self.bar = tqdm(
            initial=start, total=steps, unit="step", disable=None, leave=False, dynamic_ncols=True
        )

    def show(self, step: int, loss: float, tokens_per_s: float) -> None:
        status, now = f"loss {loss:.4f}, {tokens_per_s:,.0f} tokens/s", time.monotonic()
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
    """Collect Ctrl-C and SIGTERM in a list, for the loop to stop between steps. A second Ctrl-C stops at once."""
    received: list[Exception] = []
    first = math.inf

    def collect(number: int, frame: object) -> None:
        nonlocal first
        # make, timeout and launchers pass on a signal that the process also got directly: that is still one.
        if number == signal.SIGINT and time.monotonic() > first + 1:
            raise KeyboardInterrupt
        first = min(first, time.monotonic())
        received.append(Stopped(number))

    previous = {
        number: signal.signal(number, collect) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
