"""Causal attention on a GPU, twice: plain in fp32, to read and to change, and fused in bf16, to be fast."""

import heapq
from functools import cache
from typing import Any

import numpy as np

from . import relu, rotary
from .device import Device, ceil_div
from .reference import Array, Attention, by_head
from .sums import column_sums

FUSED_HEAD_SIZES = (64, 128)
TILE_BYTES = 64 * 64 * 2
GROUPS = {"forward": 3, "dq": 2, "dkv": 2}  # warpgroups in a Hopper block at head size 64
MAX_STAGES = 8


def plain_weights(device: Device, q: Array, k: Array, kind: Attention) -> Array:
    """(H, T, T) for one sequence. A new variant starts here, and in plain_backward."""
    H, T, _ = q.shape
    weights = device.scratch("weights", (H, T, T), np.float32)
    device.matmul(weights, q, k.swapaxes(1, 2))
    if kind.attention == "relu":
        relu.forward(device, weights, weights, kind.score_scale, kind.alpha)
    else:
        device.module("softmax").launch(
            "softmax_forward", ceil_div(H * T, 4), 128, weights, H * T, T, kind.score_scale
        )
    return weights


def plain_forward(device: Device, out: Array, qkv: Array, kind: Attention) -> None:
    B, T, _, H, D = qkv.shape
    for q, k, v, y in zip(*by_head(qkv), *by_head(out.reshape(B, T, 1, H, D)), strict=True):
        device.matmul(y, plain_weights(device, q, k, kind), v)


def plain_backward(
    device: Device,
    dqkv: Array,
    dbias: Array,
    dout: Array,
    qkv: Array,
    table: Array | None,
    kind: Attention,
    add: bool,
) -> None:
    B, T, _, H, D = qkv.shape
    gradient = device.scratch(
        "dweights", (H, T, T), np.float32
    )  # of the weights, then of the scores
    sequences = zip(
        *by_head(qkv), *by_head(dqkv), *by_head(dout.reshape(B, T, 1, H, D)), strict=True
    )
    for q, k, v, dq, dk, dv, dy in sequences:
        weights = plain_weights(
            device, q, k, kind
        )  # again, as keeping them would take B H T T numbers a layer
        device.matmul(dv, weights.swapaxes(1, 2), dy)
        device.matmul(gradient, dy, v.swapaxes(1, 2))
        if kind.attention == "relu":
            relu.backward(device, gradient, gradient, weights, kind.score_scale, kind.alpha)
        else:
            arguments = gradient, weights, H * T, T, kind.score_scale
            device.module("softmax").launch("softmax_backward", ceil_div(H * T, 4), 128, *arguments)
        device.matmul(dq, gradient, k)
        device.matmul(dk, gradient.swapaxes(1, 2), q)
    if table is not None:
        rotary.rotate_qkv(device, dqkv, table, -1)
    column_sums(device, [dbias], dqkv.reshape(B * T, -1), add)


def is_relu(kind: Attention) -> bool:
    if kind.attention not in ("softmax", "relu"):
        raise ValueError(
            f"{kind.attention} attention has no fused or cached kernel: use --dtype fp32 -s 0"
        )
    return kind.attention == "relu"


@cache
def job_list(
    device: Device, B: int, H: int, tiles: int, groups: int, name: str
) -> tuple[Array, int]:
    """Rows of (batch, head, first tile, end of the stream), and how many blocks take turns in that list.

    Jobs differ in length, so the longest go first, each to the block with the least work so far; but only among as many
    heads as give each block a few, so that a head's tiles are still in the L2 cache when its next job wants them.
    """
    by_key = name == "dkv"
    spans = [
        (at, tiles) if by_key else (tiles - at - groups, tiles - at)
        for at in range(0, tiles, groups)
    ]
    heads = list(np.ndindex(B, H))[
        :: 1 if name == "dq" else -1
    ]  # from where the kernel before left off
    rounds = max(len(heads) * len(spans) // (2 * device.multiprocessors), 1)
    together = ceil_div(len(heads), rounds)
    jobs = [
        (*head, *span)
        for at in range(0, len(heads), together)
        for span in spans
        for head in heads[at:][:together]
    ]
    blocks = min(len(jobs), device.multiprocessors) if device.hopper else len(jobs)
    loads = [(0, block, 0) for block in range(blocks)]
    placed = {}
    for *head, first, end in jobs:
        load, block, turn = loads[0]
        placed[turn * blocks + block] = *head, first, end
        heapq.heapreplace(loads, (load + (end - first if by_key else end) + 2, block, turn + 1))
    table = device.empty((max(placed) + 1, 4), np.int32)
    device.write(table, np.array([placed.get(slot, (0, 0, 0, 0)) for slot in range(len(table))]))
    return table, blocks


def launch_fused(
    device: Device,
    name: str,
    qkv: Array,
    kind: Attention,
    arrays: tuple[Any, ...],
    scalars: tuple[Any, ...],
    products: int,
    tensors: int,
    **defines: bool,
) -> None:
    """`products` counts those of T x T x D and `tensors` those of B x T x C, for the profile."""
    B, T, _, H, D = qkv.shape
    groups = (GROUPS[name] if D == 64 else 2) if device.hopper else 1
    stage_bytes, other_bytes = (
        max(groups, 2) * D // 64 * TILE_BYTES + 512 + 16,
        groups * TILE_BYTES,
    )  # as attention.cuh
    stages = (
        min((device.shared_bytes - other_bytes) // stage_bytes, MAX_STAGES) if device.hopper else 2
    )
    shape = {
        "HOPPER": device.hopper,
        "D": D,
        "RELU": is_relu(kind),
        "GROUPS": groups,
        "STAGES": stages,
    }
    jobs, blocks = job_list(device, B, H, ceil_div(T, 64), groups, name)
    device.module(f"attention_{name}", **shape, **defines).launch(
        f"attention_{name}",
        blocks,
        128 * (groups + device.hopper),
        *arrays,
        jobs,
        len(jobs),
        B,
        T,
        H,
        *scalars,
        shared=stages * stage_bytes + other_bytes,
        flops=products * B * H * T * T * D,
        traffic=tensors * qkv.nbytes // 3,
    )


def fused_forward(device: Device, out: Array, lse: Array, qkv: Array, kind: Attention) -> None:
    arrays = out, lse, qkv
    launch_fused(
        device, "forward", qkv, kind, arrays, (kind.score_scale, kind.alpha), products=2, tensors=4
    )


def fused_backward(
    device: Device,
    dqkv: Array,
    dbias: Array,
    dout: Array,
    out: Array,
    lse: Array,
    qkv: Array,
    table: Array | None,
    kind: Attention,
    add: bool,
) -> None:
    B, T, _, H, D = qkv.shape
    tiles = ceil_div(T, 64)
    sums = device.scratch("bias sums", (B * tiles, 3 * H * D), np.float32)
    notes = device.scratch("notes", (B, H, tiles, 2, 64), np.float32)
    arrays: tuple[Any, ...] = dqkv, sums, notes, dout, out, lse, qkv, table
    launch_fused(
        device,
        "dq",
        qkv,
        kind,
        arrays,
        (tiles, kind.score_scale, kind.alpha),
        products=3,
        tensors=6,
    )
    for dk, dv in [(True, True)] if D == 64 else [(True, False), (False, True)]:
        arrays, scalars = (dqkv, sums, notes, dout, qkv, table), (tiles, kind.score_scale)
        launch_fused(
            device,
            "dkv",
            qkv,
            kind,
            arrays,
            scalars,
            1 + 2 * dk + dv,
            3 + 2 * dk + dv,
            WANT_DK=dk,
            WANT_DV=dv,
        )
    column_sums(device, [dbias], sums, add)


def cached(
    device: Device, out: Array, cache: Array, qkv: Array, start: Array, kind: Attention
) -> None:
    _, T, _, H, D = qkv.shape
    module = device.module("attention_cached", floatX=qkv.dtype, D=D, RELU=is_relu(kind))
    arguments = out, cache, qkv, start, len(cache), T, H, kind.score_scale, kind.alpha
    module.launch("attention_cached", (T, H), 1024 if D <= 128 else 32, *arguments)
