"""Shares fused attention's work among blocks. A job is a few neighbouring tiles of one head's rows.

Jobs differ in length, so the longest go first, each to the block with the least work so far. That
is done among only as many heads as give each block a few jobs, so that a head's tiles are still in
the L2 cache when its next job wants them.
"""

import heapq

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.runtime.device import Device, ceil_div

Job = tuple[int, int, int, int]  # batch, head, first tile, end of the stream
START_UP = 2  # what starting a job costs, in steps of its stream


def in_order(B: int, H: int, tiles: int, groups: int, name: str, multiprocessors: int) -> list[Job]:
    # Keys meet the queries from their own tile on; queries meet the keys up to theirs.
    starts = range(0, tiles, groups)
    if name == "dkv":
        spans = [(start, tiles) for start in starts]
    else:
        spans = [(tiles - start - groups, tiles - start) for start in starts]

    # Each kernel starts with the heads that the one before has just left in the cache.
    heads = [(batch, head) for batch in range(B) for head in range(H)]
    if name != "dq":
        heads.reverse()

    rounds = max(len(heads) * len(spans) // (2 * multiprocessors), 1)
    together = ceil_div(len(heads), rounds)
    jobs: list[Job] = []
    for first in range(0, len(heads), together):
        for span in spans:
            jobs += [(*head, *span) for head in heads[first : first + together]]
    return jobs


def job_list(
    device: Device, B: int, H: int, tiles: int, groups: int, name: str, deal: bool = True
) -> tuple[Array, int]:
    """A table of jobs on the device, and how many blocks take turns in it. Zeros are no job.

    Unless it is to `deal` them out, the blocks take them in order as they become free.
    """
    key = ("jobs", B, H, tiles, groups, name, deal)
    if key in device.tables:
        return device.tables[key]
    jobs = in_order(B, H, tiles, groups, name, device.multiprocessors)
    blocks = min(len(jobs), device.multiprocessors) if device.hopper else len(jobs)

    loads = [(0, block, 0) for block in range(blocks)]  # a heap of (work, block, jobs so far)
    placed = {} if deal else dict(enumerate(jobs))
    for job in jobs if deal else []:
        load, block, turn = loads[0]
        placed[turn * blocks + block] = job
        _, _, first, end = job
        steps = end - first if name == "dkv" else end
        heapq.heapreplace(loads, (load + steps + START_UP, block, turn + 1))

    table = device.empty((max(placed) + 1, 4), np.int32)
    device.write(table, np.array([placed.get(slot, (0, 0, 0, 0)) for slot in range(len(table))]))
    device.tables[key] = table, blocks
    return table, blocks
