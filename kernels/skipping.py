"""Leaving out fused attention's dead tiles: the launchers of attention_bounds.cu and _plan.cu."""

import os

import numpy as np

from .formula_code import defines, tile_defines
from .interface import Array, Attention, Site
from .runtime.device import Device, ceil_div
from .weights import formula_of

THREADS = 256
SHORT = 16  # tiles. Jobs up to this length are too short to hold up a launch
MAYBE = 1  # states of attention_jobs.cuh
USED = 4


def skips(site: Site) -> bool:
    return site.tiles is not None and os.environ.get("LLMCUPY_SKIP_TILES") != "0"


def judge(device: Device, qkv: Array, kind: Attention, learned: Array | None, site: Site) -> None:
    """Before the forward, fill site.tiles with what the formula says of each tile."""
    assert site.tiles is not None
    B, T, _, H, D = qkv.shape
    tiles = site.tiles.shape[-1]
    code = defines(formula_of(kind)) | tile_defines(formula_of(kind))
    sizes = {"THREADS": THREADS, "D": D, "GROUPS": 1, "ORDER": "FIRST"}
    module = device.module("attention_bounds", FAST=True, **code | sizes)

    extremes = device.scratch("extremes", (B, tiles, H, 4), np.uint32)
    arguments = extremes, qkv, site.documents, B, T, H, tiles
    module.launch("find_extremes", B * tiles * H, THREADS, *arguments, traffic=qkv.nbytes * 2 // 3)
    place = site.layer, site.layers, B, H, tiles, kind.score_scale
    blocks = ceil_div(site.tiles.size, THREADS)
    module.launch("judge_tiles", blocks, THREADS, site.tiles, extremes, learned, *place)


def plan(device: Device, site: Site, jobs: Array, groups: int, order: str, wanted: int) -> Array:
    """For one launch: the forward computes the tiles that MAYBE count, the backward those USED."""
    assert site.tiles is not None
    B, H, tiles, _ = site.tiles.shape
    count = len(jobs)
    memory = device.scratch("plan", (2 + count * (2 + 2 * groups + tiles),), np.int32)
    sizes = {"THREADS": THREADS, "SHORT": SHORT, "GROUPS": groups, "ORDER": order}
    module = device.module("attention_plan", **sizes)
    blocks = ceil_div(32 * count, THREADS)
    arguments = memory, site.counts, site.tiles, jobs, count, B, H, tiles, wanted
    module.launch("list_tiles", blocks, THREADS, *arguments)
    if tiles > SHORT:
        module.launch("longest_first", blocks, THREADS, memory, count, tiles)
    return memory
