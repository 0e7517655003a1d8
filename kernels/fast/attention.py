"""The launchers of FlashAttention, with the formula compiled in. No T x T matrix is ever stored."""

import math
from typing import Any

import numpy as np

from llmcupy.kernels.arrays import Array, Fp8, Gradient
from llmcupy.kernels.attention import Attention, formula_arguments, with_formula
from llmcupy.kernels.fast import skipping
from llmcupy.kernels.fast.jobs import job_list
from llmcupy.kernels.formula import code, tree
from llmcupy.kernels.runtime.device import TILE, TILE_BYTES, Device, ceil_div, fp8_arguments
from llmcupy.kernels.sums import sum_columns

HEAD_SIZES = tuple(range(16, 129, 16))
GROUPS = {"forward": 3, "dq": 2, "dkv": 2}  # consumer warpgroups on Hopper, for heads up to 64
PACKED_GROUPS = GROUPS | {"dq": 3}  # the same where pair.cuh packs, which takes fewer registers
MAX_STAGES = 8
STATS = 3  # numbers that attention_dq leaves on each query for attention_dkv


def launch(
    device: Device,
    name: str,
    qkv: Array,
    attention: Attention,
    arrays: tuple[Any, ...],
    cost: tuple[int, int],
    fp8: Fp8 | None = None,
    **defines: bool,
) -> None:
    """For the profile, `cost` counts the matmuls of T x T x D and the tensors of B x T x C."""
    B, T, _, H, D = qkv.shape
    tiles = ceil_div(T, TILE)
    formula = attention.formula
    # The gradient of `forget` is a difference of sums from two kernels, which must be in fp32.
    forgets = formula.uses(tree.FORGET)
    packed = (
        device.hopper and code.defines(formula)["PACKED"] and (name == "forward" or not forgets)
    )
    groups = 1
    if device.hopper:
        groups = (PACKED_GROUPS if packed else GROUPS)[name] if D <= TILE else 2

    # Shared memory holds an output tile for each warpgroup, and as many stages as fit. A stage has
    # two heads' tiles or one for each warpgroup, and its statistics, two barriers and a turn.
    stage_bytes = max(groups, 2) * ceil_div(D, TILE) * TILE_BYTES
    per_stage = stage_bytes + (STATS + 2 * forgets) * TILE * 4 + 16 + 4
    outputs = groups * TILE_BYTES
    stages = min((device.shared_bytes - outputs) // per_stage, MAX_STAGES) if device.hopper else 2
    shared = stages * per_stage + outputs

    # A softmax of a formula takes the nearest keys first. Its running maximum is then high from the
    # start, and a far key that is masked or has faded gets a weight of exactly 0.
    order = "LATER" if name == "dkv" else "FIRST"
    if name == "forward" and formula.form == "softmax" and formula.body != tree.SCORE:
        order = "NEAREST"
    skips = skipping.skips(attention)
    jobs, blocks = job_list(device, B, H, tiles, groups, name, deal=not skips)
    wanted = skipping.MAYBE if name == "forward" else skipping.USED
    plan = skipping.plan(device, attention, jobs, groups, order, wanted) if skips else None

    kernel = f"attention_{name}"
    shape = {"HOPPER": device.hopper, "D": D, "RAGGED": T % TILE > 0, "GROUPS": groups}
    memory = {"STAGES": stages, "STAGE_BYTES": stage_bytes, "STATS": STATS, "SHARED_BYTES": shared}
    options = {"FAST": True, "PACKED": packed, "ORDER": order, "SKIPS": skips, "FP8": bool(fp8)}
    options["QK_NORM"] = attention.norms is not None
    options["GAINS"] = attention.log_gains is not None and name != "dkv"
    module = with_formula(device, kernel, attention, **shape, **memory, **options, **defines)
    sizes = len(jobs), B, T, H, tiles, 1 / (math.sqrt(D) * attention.temperature)
    arguments = *arrays, *formula_arguments(attention), plan, jobs, *sizes
    if name != "forward":
        arguments += fp8_arguments(fp8)
    threads = 128 * (groups + device.hopper)
    flops = cost[0] * B * H * T * T * D
    traffic = cost[1] * qkv.nbytes // 3
    module.launch(kernel, blocks, threads, *arguments, shared=shared, flops=flops, traffic=traffic)


def forward(device: Device, out: Array, lse: Array, qkv: Array, attention: Attention) -> None:
    if skipping.skips(attention):
        skipping.judge(device, qkv, attention)
    arrays = out, lse, qkv, attention.tiles, attention.log_gains
    launch(device, "forward", qkv, attention, arrays, cost=(2, 4))


def backward(
    device: Device,
    dqkv: Array,
    dbias: Array | None,
    dout: Array,
    out: Array,
    lse: Array,
    qkv: Array,
    attention: Attention,
    add: bool,
    fp8: Fp8 | None,
    dq_to: Gradient | None,
) -> None:
    B, T, _, H, D = qkv.shape
    tiles = ceil_div(T, TILE)
    # Each tile leaves its share of the bias's gradient, and each warp its share of the scalars'.
    bias_sums = device.scratch("partial sums", (B * tiles, 3 * H * D), np.float32)
    scalars = len(attention.formula.learned) * H
    learned_sums = device.scratch("learned sums", (B * tiles * 4, scalars), np.float32)
    stats = device.scratch("stats", (B, H, tiles, STATS, TILE), np.float32)
    shared = bias_sums, stats, dout, qkv, attention.rotary, attention.norms, attention.dsums

    dq, dq_fp8 = dqkv, fp8
    if dq_to is not None:
        dbias = dq_to.dbias[: H * D]
        dq, dq_fp8 = (dqkv, dq_to.values) if isinstance(dq_to.values, Fp8) else (dq_to.values, None)
    gains = attention.log_gains, attention.dlog_gains, dout
    launch(
        device, "dq", qkv, attention, (learned_sums, *gains, out, lse, dq, *shared), (3, 6), dq_fp8
    )
    # Wide heads take one launch for dk and one for dv.
    for dk, dv in [(True, True)] if D <= TILE else [(True, False), (False, True)]:
        cost = 1 + 2 * dk + dv, 3 + 2 * dk + dv
        launch(device, "dkv", qkv, attention, (dqkv, *shared), cost, fp8, WANT_DK=dk, WANT_DV=dv)
    if dbias is not None:
        sum_columns(device, [dbias], bias_sums, add)
    if attention.dlearned is not None:
        sum_columns(device, [attention.dlearned], learned_sums, add)
