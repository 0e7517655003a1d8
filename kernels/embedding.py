"""The launcher of embedding.cu."""

import math

import numpy as np

from .device import Device, ceil_div, pack_size
from .reference import Array

SORTERS, THREADS, PIECE, JOINERS = 1024, 128, 32, 8  # as in embedding.cu


def backward(device: Device, dtable: Array, dout: Array, indices: Array, axis: int = 0) -> None:
    """Adds to dtable the gradient of take(table, indices, axis), for axis >= 0. It skips an index out of range."""
    outer, vocab, width = (
        math.prod(dtable.shape[:axis]),
        dtable.shape[axis],
        math.prod(dtable.shape[axis + 1 :]),
    )
    count, pieces = indices.size, ceil_div(indices.size, PIECE)
    if not count * dtable.size:
        return
    vec = pack_size(device, width, dout, dtable)
    module = device.module(
        "embedding", floatX=dout.dtype, floatT=dtable.dtype, intX=indices.dtype, VEC=vec
    )

    keys, order = indices, None
    span = SORTERS * ceil_div(count, SORTERS * device.multiprocessors)
    for turn, shift in enumerate(range(0, vocab.bit_length(), 8)):
        unsorted = keys, order
        keys = device.scratch(f"embedding keys {turn % 2}", (count,), indices.dtype)
        order = device.scratch(f"embedding order {turn % 2}", (count,), np.int32)
        module.launch(
            "embedding_sort",
            ceil_div(count, span),
            SORTERS,
            keys,
            order,
            *unsorted,
            count,
            vocab,
            span,
            shift,
        )

    partial = device.scratch("embedding sums", (outer, pieces, 2, width), np.float32)
    sizes = outer, vocab, width, count, pieces
    module.launch(  # how many of the table's rows are touched is not known here, so the traffic leaves them out
        "embedding_sum",
        ceil_div(outer * pieces * width, THREADS * vec),
        THREADS,
        dtable,
        partial,
        dout,
        keys,
        order,
        *sizes,
        traffic=dout.nbytes,
    )
    blocks = outer * (pieces - 1) * ceil_div(width, 32 * vec)
    module.launch(
        "embedding_join",
        blocks,
        32 * JOINERS,
        dtable,
        partial,
        keys,
        *sizes,
        traffic=partial.nbytes // 2,
    )
