"""Summing gradients over ranks: NCCL between GPUs, MPI on the CPU and where ranks share a GPU."""

from __future__ import annotations

import socket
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


class NcclSum(GradientSum):
    """On a second stream, while the backward goes on with the layers below."""

    on_host = False

    def __init__(self, ops: Backend, comm: Any) -> None:
        from cupy import cuda
        from cupy.cuda import nccl

        super().__init__(ops, comm)
        if not nccl.available:
            raise ValueError("several GPUs need NCCL, which CuPy cannot load: pip install '.[mpi]'")
        meeting_point = comm.bcast(nccl.get_unique_id() if comm.rank == 0 else None)
        self.communicator = nccl.NcclCommunicator(self.ranks, meeting_point, comm.rank)
        self.sum_of_floats = nccl.NCCL_FLOAT32, nccl.NCCL_SUM
        self.stream, self.main_stream = cuda.Stream(non_blocking=True), cuda.get_current_stream

    def start(self, bucket: Array) -> None:
        self.stream.wait_event(self.main_stream().record())
        self.communicator.allReduce(
            bucket.data.ptr, bucket.data.ptr, bucket.size, *self.sum_of_floats, self.stream.ptr
        )

    def finish(self) -> None:
        self.main_stream().wait_event(self.stream.record())


def gradient_sum(ops: Backend, comm: Any) -> GradientSum:
    """`comm` is an mpi4py communicator. All its ranks make the same choice."""
    card = None
    if ops.is_gpu:
        import cupy

        card = socket.gethostname(), cupy.cuda.Device().pci_bus_id
    cards = comm.allgather(card)
    return (NcclSum if all(cards) and len(set(cards)) == len(cards) else GradientSum)(ops, comm)
