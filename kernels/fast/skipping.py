"""Leaving out fused attention's dead tiles: the launchers of attention_bounds.cu and _plan.cu."""

import math
import os

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.attention import Attention, with_formula
from llmcupy.kernels.formula.code import tile_defines
from llmcupy.kernels.runtime.device import Device, ceil_div

THREADS = 256
SHORT = 16  # tiles. Jobs up to this length are too short to hold up a launch
MAYBE = 1  # states of attention_jobs.cuh
USED = 4


def skips(attention: Attention) -> bool:
    return attention.tiles is not None and os.environ.get("LLMCUPY_SKIP_TILES") != "0"


def judge(device: Device, qkv: Array, attention: Attention) -> None:
    """Before the forward, fill attention.tiles with what the formula says of each tile."""
    assert attention.tiles is not None
    B, T, _, H, D = qkv.shape
    tiles = attention.tiles.shape[-1]
    sizes = {"THREADS": THREADS, "D": D, "GROUPS": 1, "ORDER": "FIRST"}
    module = with_formula(
        device, "attention_bounds", attention, FAST=True, **tile_defines(attention.formula), **sizes
    )

    extremes = device.scratch("extremes", (B, tiles, H, 4), np.uint32)
    arguments = extremes, qkv, attention.documents, B, T, H, tiles
    module.launch("find_extremes", B * tiles * H, THREADS, *arguments, traffic=qkv.nbytes * 2 // 3)
    place = (
        attention.layer,
        attention.layers,
        B,
        H,
        tiles,
        1 / (math.sqrt(D) * attention.temperature),
    )
    blocks = ceil_div(attention.tiles.size, THREADS)
    module.launch(
        "judge_tiles",
        blocks,
        THREADS,
        attention.tiles,
        extremes,
        attention.learned,
        attention.sums,
        *place,
    )


def plan(
    device: Device, attention: Attention, jobs: Array, groups: int, order: str, wanted: int
) -> Array:
    """For one launch: the forward computes the tiles that MAYBE count, the backward those USED."""
    assert attention.tiles is not None
    B, H, tiles, _ = attention.tiles.shape
    count = len(jobs)
    memory = device.scratch("plan", (2 + count * (2 + 2 * groups + tiles),), np.int32)
    sizes = {"THREADS": THREADS, "SHORT": SHORT, "GROUPS": groups, "ORDER": order}
    module = device.module("attention_plan", **sizes)
    blocks = ceil_div(32 * count, THREADS)
    arguments = memory, attention.counts, attention.tiles, jobs, count, B, H, tiles, wanted
    module.launch("list_tiles", blocks, THREADS, *arguments)
    if tiles > SHORT:
        module.launch("longest_first", blocks, THREADS, memory, count, tiles)
    return memory
