"""What surrounds any work of run/: who hears of it, and the freeing of its memory."""

import gc
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from . import LISTENER, Backend, Mistake

Record = dict[str, Any]  # a line of metrics.jsonl


class Stopped(Exception):
    """A request to stop, which is no failure: by a callback, or by the signal with this number."""


class Report:
    """Hears all that a run has to say, and stays silent. cli/progress.py has one that prints."""

    def note(self, text: str) -> None:
        """A setting, a notice or a warning."""

    def notice(self, text: str) -> None:
        """Of something in the data that the user may not expect."""
        self.note(text)

    def result(self, text: str) -> None:
        """A line of what was asked for."""

    def record(self, record: Record) -> None:
        """Each step and each validation, once it is logged."""

    def sample(self, prompt: str, tokens: Iterable[int], spell: Callable[[int], bytes]) -> float:
        """Draws the tokens, if it wants them, and returns their number a second."""
        return 0

    def following(self, folder: Path, start: int, steps: int) -> AbstractContextManager[object]:
        """Lasts while the logs in that folder are open."""
        return nullcontext()

    def signals(self) -> AbstractContextManager[list[Exception]]:
        """Lasts while the loop runs. An exception put in the list ends it, with a checkpoint."""
        return nullcontext([])


# Each thread has its own.
REPORT = ContextVar("report", default=Report())  # noqa: B039
BACKENDS: ContextVar[list[Backend]] = ContextVar("backends")  # those that the session opened
OPENED: ContextVar[dict[str, Any]] = ContextVar("opened")  # data, which inner sessions share


def note(text: str) -> None:
    REPORT.get().note(text)


def result(text: str) -> None:
    REPORT.get().result(text)


class Session(ExitStack):
    """The work in its `with` speaks to `report`. However that ends, the GPU's memory goes back."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.backends: list[Backend] = []
        self.callback(BACKENDS.reset, BACKENDS.set(self.backends))
        self.callback(OPENED.reset, OPENED.set(OPENED.get({})))
        self.callback(REPORT.reset, REPORT.set(report))
        self.callback(LISTENER.reset, LISTENER.set(report.notice))
        self.enter_context(np.errstate(all="ignore"))  # what is not finite gets our own message
        self.push(self.free)

    def free(self, kind: object, error: BaseException | None, trace: object) -> None:
        # A notebook keeps the last error, whose frames would keep every buffer.
        while error:
            if error.__traceback__ and isinstance(error, Mistake | MemoryError | KeyboardInterrupt):
                error.__traceback__.tb_next = None  # even a cleared frame holds its closure
            traceback.clear_frames(error.__traceback__)
            error = error.__context__
        gc.collect()
        for ops in self.backends:
            with suppress(RuntimeError):  # a GPU that has failed would only say so again
                ops.close()
