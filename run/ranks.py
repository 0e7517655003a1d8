"""The processes of one run. An MPI launcher starts them; a single process needs no MPI at all."""

import math
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from llmcupy import Mistake
from llmcupy.run import log

T = TypeVar("T")

# Where each launcher says how many ranks it started, innermost first.
SIZE_VARIABLES = [
    "OMPI_COMM_WORLD_SIZE",  # Open MPI
    "PMI_SIZE",  # MPICH and its kin
    "MV2_COMM_WORLD_SIZE",  # MVAPICH
    "SLURM_STEP_NUM_TASKS",  # srun
    "WORLD_SIZE",  # torchrun
]
PATIENCE = 2.0  # seconds that a failed rank waits to learn whether all the others failed with it


def launcher_variables() -> dict[str, int | None]:
    """Those that say that this process is one of several, each with the number if it tells it."""
    names = [name for name in SIZE_VARIABLES if os.environ.get(name, "").isdecimal()]
    sizes = {name: int(os.environ[name]) for name in names}

    # The shell of `srun -n 4 --pty` is itself a task of four, and what is typed there is not.
    # A launcher that is started from that shell gives its ranks no terminal to read.
    is_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    if "SLURM_PTY_PORT" in os.environ and os.isatty(0) and not is_task:
        return {}
    if not sizes and "PMIX_RANK" in os.environ:  # PMIx alone gives a rank but no size
        return {"PMIX_RANK": None}
    return {name: size for name, size in sizes.items() if size > 1}


class Ranks:
    rank = 0
    size = 1
    local_rank = 0  # among the ranks on this node
    comm: Any = None
    agreed: Exception | None = None  # a reason to stop that every rank knows
    on_leaving: Callable[[], None] | None = None

    def join(self) -> None:
        variables = launcher_variables()
        if not variables:
            return
        variable, started = next(iter(variables.items()))
        inherited = [name for name in (*SIZE_VARIABLES, "PMIX_RANK") if name in os.environ]

        def refusal(problem: str) -> Mistake:
            return Mistake(
                f"started as one of several ranks ({variable} is set), {problem}. "
                f"To run as one process, first `unset {' '.join(inherited)}`"
            )

        if variable == "WORLD_SIZE":
            cure = f"use mpiexec -n {started} or srun"
            raise refusal(f"but torchrun and its kin are not supported: {cure}")
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            needs = "an MPI library and `pip install '.[mpi]'`"
            raise refusal(f"which needs {needs} ({error})") from error
        world = MPI.COMM_WORLD
        if started not in (None, world.size):
            raise refusal(
                f"but MPI joined {world.size} of {started}: use the mpiexec of the library "
                "that mpi4py loads, or srun with --mpi=pmix or --mpi=pmi2"
            )
        if world.size > 1:
            self.comm = world
            self.rank = world.rank
            self.size = world.size
            self.local_rank = world.Split_type(MPI.COMM_TYPE_SHARED).rank
            self.failures = world.Dup()  # so that it never pairs with a healthy rank's collective

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return list(self.comm.allgather(value)) if self.comm else [value]

    def agree(self, reasons: list[Exception]) -> Exception | None:
        """The first reason to stop of the lowest rank that has any, on every rank."""
        for theirs in self.gather(reasons[:1]):
            if theirs:
                self.agreed = theirs[0]
                return self.agreed
        return None

    def fail(self, message: str, status: int, error: BaseException | None = None) -> int:
        """Say it once if all failed together; else end the others, which would wait for ever."""
        # On an agreed stop, rank 0 takes as long as its checkpoint needs.
        agreed = error and self.agreed and self.agreed in (error, error.__cause__)
        patience = math.inf if agreed else PATIENCE
        if self.comm and not self.all_failed(patience):
            log.error(f"rank {self.rank}: {message}")
            time.sleep(0.2)  # lets the launcher pass the message on
            self.comm.Abort(status)
        elif self.rank == 0:
            log.error(message)
        return status

    def all_failed(self, patience: float) -> bool:
        barrier = self.failures.Ibarrier()
        deadline = time.monotonic() + patience
        while not barrier.Test():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def leave(self) -> None:
        """For when all ranks end together, well or not."""
        if self.on_leaving:
            self.on_leaving()
        self.on_leaving = self.agreed = None  # both hold the run's memory
