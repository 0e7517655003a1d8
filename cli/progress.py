"""The terminal: results on standard output; settings, progress and warnings on standard error."""

import codecs
import math
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

LINE_SECONDS = 1.0  # between the plain lines that stand in for the bar when standard error is not a terminal


def note(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


def result(text: str) -> None:
    tqdm.write(text, file=sys.stdout)
    sys.stdout.flush()


def show_settings(**rows: str) -> None:
    note("\n".join(f"{name:<11}{text}" for name, text in rows.items()))


def stream_text(prompt: str, tokens: Iterable[int], spell: Callable[[int], bytes]) -> int:
    """Print each character once all its bytes have come, and never bytes that make none. Returns the token count."""
    characters, count = codecs.getincrementaldecoder("utf-8")("ignore"), 0
    with tqdm.external_write_mode():
        print(prompt, end="", flush=True)
        for token in tokens:
            print(characters.decode(spell(token)), end="", flush=True)
            count += 1
        print(flush=True)
    return count


class Progress:
    def __init__(self, start: int, steps: int) -> None:
        self.start, self.steps, self.last_line = start, steps, -math.inf
        self.bar = tqdm(initial=start, total=steps, unit="step", disable=None, leave=False, dynamic_ncols=True)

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
            print(f"step {step + 1}/{self.steps}: {status}", file=sys.stderr, flush=True)
            self.last_line = now


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM in a list, for the loop to stop between steps. A second Ctrl-C stops at once."""
    received: list[int] = []
    first = math.inf

    def collect(number: int, frame: object) -> None:
        nonlocal first
        # make, timeout and launchers pass on a signal that the process also got directly: that is still one.
        if number == signal.SIGINT and time.monotonic() > first + 1:
            raise KeyboardInterrupt
        first = min(first, time.monotonic())
        received.append(number)

    previous = {number: signal.signal(number, collect) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
