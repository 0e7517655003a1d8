"""The launcher of sums.cu."""

from collections.abc import Sequence

import numpy as np

from .device import Device, ceil_div, pack_size
from .reference import Array


def column_sums(device: Device, outs: Sequence[Array | None], x: Array, add: bool) -> None:
    """x is one to three matrices (rows, width). The fp32 sum of each one's rows goes to its output, if not None."""
    rows, width = x.shape[-2:]
    vec = pack_size(device, width, x)
    module, blocks = device.module("sums", floatX=x.dtype, VEC=vec), ceil_div(width, 8 * vec)
    slabs = min(rows // 1024, ceil_div(4 * device.multiprocessors, max(blocks, 1)))
    if (
        slabs > 1 and len(outs) == 1
    ):  # too few columns to fill the GPU, so the rows are shared out first
        partial = device.scratch("slab sums", (slabs, width), np.float32)
        module.launch(
            "column_sums",
            (blocks, slabs),
            512,
            partial,
            None,
            None,
            x,
            1,
            rows,
            width,
            slabs,
            False,
        )
        return column_sums(device, outs, partial, add)
    module.launch(
        "column_sums",
        (blocks, 1, len(outs)),
        512,
        *(*outs, None, None)[:3],
        x,
        len(outs),
        rows,
        width,
        1,
        add,
    )
