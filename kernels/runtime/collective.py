"""Summing gradients over ranks: NCCL between GPUs, MPI on the CPU and where ranks share a GPU."""

import socket
import sys
from typing import Any

import numpy as np

from llmcupy import Mistake
from llmcupy.kernels.arrays import Array
from llmcupy.kernels.backend import Backend


class GradientSum:
    """Through MPI and host memory."""

    on_host = True  # so it cannot be part of a CUDA graph

    def __init__(self, ops: Backend, comm: Any) -> None:
        self.ops = ops
        self.comm = comm
        self.ranks = int(comm.size)
        self.rank = int(comm.rank)

    def start(self, bucket: Array) -> None:
        """Replace a finished bucket with its sum over all ranks, at the latest by `finish`."""
        mine = self.ops.read(bucket)
        total = np.empty_like(mine)
        self.comm.Allreduce(mine, total)
        self.ops.write(bucket, total)

    def finish(self) -> None:
        """Make later work wait for the sums."""

    def close(self) -> None:
        """Free what the sums hold. Every graph that contains one must be gone."""


class NcclSum(GradientSum):
    """On a second stream, while the backward goes on with the layers below."""

    on_host = False

    def __init__(self, ops: Backend, comm: Any) -> None:
        from cupy import cuda
        from cupy.cuda import nccl

        super().__init__(ops, comm)
        if not nccl.available:
            cure = "pip install '.[nccl]' (PyTorch brings its own)"
            raise Mistake(f"several GPUs need NCCL, which CuPy cannot load: {cure}")
        try:
            meeting_point = comm.bcast(nccl.get_unique_id() if comm.rank == 0 else None)
            self.communicator = nccl.NcclCommunicator(self.ranks, meeting_point, comm.rank)
        except nccl.NcclError as error:
            raise Mistake(
                f"NCCL {nccl.get_version()} does not start ({error}). If it is PyTorch's, for "
                "CUDA 13, it needs driver 580: update the driver, or pip install '.[nccl]' in an "
                "environment without PyTorch. NCCL_DEBUG=INFO shows other causes"
            ) from error
        self.sum_of_floats = (nccl.NCCL_FLOAT32, nccl.NCCL_SUM)
        self.stream = cuda.Stream(non_blocking=True)
        self.main_stream = cuda.get_current_stream  # a function: a capture has its own stream

    def start(self, bucket: Any) -> None:
        self.stream.wait_event(self.main_stream().record())
        at = bucket.data.ptr
        self.communicator.allReduce(at, at, bucket.size, *self.sum_of_floats, self.stream.ptr)

    def finish(self) -> None:
        self.main_stream().wait_event(self.stream.record())

    def close(self) -> None:
        self.main_stream().synchronize()
        self.communicator.destroy()


def gradient_sum(ops: Backend, comm: Any) -> GradientSum:
    """`comm` is an mpi4py communicator. All its ranks make the same choice."""
    card = None
    if ops.is_gpu and sys.platform != "win32":  # which has no NCCL
        import cupy

        card = (socket.gethostname(), cupy.cuda.Device().pci_bus_id)
    cards = comm.allgather(card)
    if all(cards) and len(set(cards)) == len(cards):
        return NcclSum(ops, comm)
    return GradientSum(ops, comm)
