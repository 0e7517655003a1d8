"""Summing gradients over ranks: NCCL between GPUs, MPI on the CPU and where ranks share a GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from . import Array, Backend


class GradientSum:
    """Through MPI and host memory."""

    on_host = True  # so it cannot be part of a CUDA graph

    def __init__(self, ops: Backend, comm: Any) -> None:
        self.ops, self.comm, self.ranks = ops, comm, int(comm.size)

    def start(self, bucket: Array) -> None:
        """Replace a finished bucket with its sum over all ranks, at the latest by `finish`."""
        mine = self.ops.read(bucket)
        total = np.empty_like(mine)
        self.comm.Allreduce(mine, total)
        self.ops.write(bucket, total)

    def finish(self) -> None:
        pass


def gradient_sum(ops: Backend, comm: Any) -> GradientSum:
    return GradientSum(ops, comm)
