"""The launcher of embedding_sorted.cu."""

import math

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.runtime.device import Device, Module, ceil_div, pack_size

SORTERS = 1024  # threads in a block of the sort
DIGIT_BITS = 8  # of an index, sorted in one pass
THREADS = 128  # in a block of the sum
PIECE = 32  # sorted indices that one thread sums
JOINERS = 8  # warps that share the pieces of a long run


def sort(device: Device, module: Module, indices: Array, vocab: int) -> tuple[Array, Array | None]:
    """The indices in order, and where each one stood before."""
    count = indices.size
    span = SORTERS * ceil_div(count, SORTERS * device.multiprocessors)  # of one block
    keys = indices
    order = None
    # Each pass reads what the last one wrote, so two sets of buffers take turns.
    for turn, shift in enumerate(range(0, vocab.bit_length(), DIGIT_BITS)):
        unsorted = keys, order
        keys = device.scratch(f"embedding keys {turn % 2}", (count,), indices.dtype)
        order = device.scratch(f"embedding order {turn % 2}", (count,), np.int32)
        arguments = keys, order, *unsorted, count, vocab, span, shift
        module.launch("embedding_sort", ceil_div(count, span), SORTERS, *arguments)
    return keys, order


def backward(device: Device, dtable: Array, dout: Array, indices: Array, axis: int = 0) -> None:
    """Adds to dtable the gradient of take(table, indices, axis), for axis >= 0.

    It skips an index out of range.
    """
    if indices.size == 0 or dtable.size == 0:
        return
    outer = math.prod(dtable.shape[:axis])
    vocab = dtable.shape[axis]
    width = math.prod(dtable.shape[axis + 1 :])
    pieces = ceil_div(indices.size, PIECE)
    sizes = outer, vocab, width, indices.size, pieces

    vec = pack_size(device, width, dout, dtable)
    types = dict(floatX=dout.dtype, floatT=dtable.dtype, intX=indices.dtype)
    sorting = dict(SORTERS=SORTERS, DIGITS=2**DIGIT_BITS)
    summing = dict(VEC=vec, THREADS=THREADS, PIECE=PIECE, JOINERS=JOINERS)
    module = device.module("embedding_sorted", **types, **sorting, **summing)
    keys, order = sort(device, module, indices, vocab)

    # Sum each piece. The traffic leaves out the table, as it is not known how many rows change.
    partial = device.scratch("embedding sums", (outer, pieces, 2, width), np.float32)
    blocks = ceil_div(outer * pieces * width, THREADS * vec)
    arrays = dtable, partial, dout, keys, order
    module.launch("embedding_sum", blocks, THREADS, *arrays, *sizes, traffic=dout.nbytes)

    # Join the runs that cross from one piece into the next.
    blocks = outer * (pieces - 1) * ceil_div(width, 32 * vec)
    arguments = dtable, partial, keys, *sizes
    module.launch("embedding_join", blocks, 32 * JOINERS, *arguments, traffic=partial.nbytes // 2)
