"""The processes of one run. An MPI launcher starts them; a single process needs no MPI at all."""

import os
import sys
import time
from typing import Any, TypeVar

T = TypeVar("T")

# Where each launcher says how many ranks it started, innermost first: Open MPI, MPICH and its kin, srun, torchrun.
SIZE_VARIABLES = [
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
    "WORLD_SIZE",
]
PATIENCE = 2.0  # seconds that a failed rank waits to learn whether all the others failed with it


class Ranks:
    rank, size, local_rank = 0, 1, 0
    comm: Any = None

    def join(self) -> None:
        sizes = {
            name: int(os.environ[name])
            for name in SIZE_VARIABLES
            if os.environ.get(name, "").isdecimal()
        }
        variable, started = next((item for item in sizes.items() if item[1] > 1), (None, None))
        if not started and (
            sizes or "PMIX_RANK" not in os.environ
        ):  # PMIx alone gives a rank but no size
            return
        launch = f"started as one of several ranks ({variable or 'PMIX_RANK'} is set)"
        if variable == "WORLD_SIZE":
            raise ValueError(
                f"{launch}, but torchrun and its kin are not supported: use mpiexec -n {started} or srun"
            )
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise ValueError(
                f"{launch}, which needs an MPI library and `pip install '.[mpi]'` ({error})"
            ) from error
        world = MPI.COMM_WORLD
        if started not in (None, world.size):
            raise ValueError(
                f"{launch}, but MPI joined {world.size} of {started}: use the mpiexec of the library that mpi4py "
                "loads, or srun with --mpi=pmix or --mpi=pmi2"
            )
        if world.size > 1:
            self.comm, self.rank, self.size = world, world.rank, world.size
            self.local_rank = world.Split_type(MPI.COMM_TYPE_SHARED).rank
            self.failures = (
                world.Dup()
            )  # of its own, so that it never pairs with a collective of a healthy rank

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return list(self.comm.allgather(value)) if self.comm else [value]

    def first(self, values: list[T]) -> T | None:
        """The first value of the lowest rank that has any, on every rank."""
        for theirs in self.gather(values[:1]):
            if theirs:
                return theirs[0]
        return None

    def fail(self, message: str, status: int) -> int:
        """Say it once if all ranks failed together; else take down the others, which would wait for ever."""
        together = True
        if self.comm:
            barrier, deadline = self.failures.Ibarrier(), time.monotonic() + PATIENCE
            while not (together := barrier.Test()) and time.monotonic() < deadline:
                time.sleep(0.01)
        if self.rank == 0 or not together:
            print(
                message if together else f"rank {self.rank}: {message}", file=sys.stderr, flush=True
            )
        if not together:
            time.sleep(0.2)  # lets the launcher pass the message on
            self.comm.Abort(status)
        return status
