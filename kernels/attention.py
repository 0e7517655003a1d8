"""Causal attention on a GPU: plain in fp32, fused in bf16, and with a cache for sampling.

Each compiles the attention's formula into its kernels. `learned` and `dlearned` are (names, H) in
fp32, or None where the formula learns nothing.
"""

from typing import Any

import numpy as np

from . import qk_norm, relu, rotary, skipping
from .base import tree
from .formula_code import defines as formula_defines
from .interface import ALONE, Array, Attention, Fp8, Site
from .jobs import job_list
from .reference import by_head
from .runtime.device import TILE, TILE_BYTES, Device, Module, ceil_div, fp8_arguments
from .sums import column_sums
from .weights import formula_of

FUSED_HEAD_SIZES = tuple(range(16, 129, 16))
GROUPS = {"forward": 3, "dq": 2, "dkv": 2}  # warpgroups in a Hopper block, for heads up to 64
PACKED_GROUPS = GROUPS | {"dq": 3}  # the same where pair.cuh packs, which takes fewer registers
MAX_STAGES = 8
NOTES = 3  # numbers that attention_dq leaves on each query for attention_dkv
PLAIN_WARPS = 4


def with_formula(device: Device, name: str, kind: Attention, fast: bool, **defines: Any) -> Module:
    """Nothing is PACKED unless `defines` asks for it."""
    code = formula_defines(formula_of(kind)) | {"PACKED": False} | defines
    return device.module(name, FAST=fast, **code)


def site_arguments(site: Site, kind: Attention) -> tuple[Array | None, int, int]:
    if site.documents is None and formula_defines(formula_of(kind))["DOCUMENTS"]:
        raise ValueError("the formula reads same_doc, and was given no documents")
    return site.documents, site.layer, site.layers


def of_sequence(site: Site, b: int) -> Site:
    return site if site.documents is None else site._replace(documents=site.documents[b])


def is_relu(kind: Attention) -> bool:
    """Whether it is the attention that relu.cu computes on its own."""
    return kind.attention == "relu"


# ---- Plain: batched products around one kernel, a sequence at a time ----


def launch_plain(
    device: Device, name: str, kind: Attention, site: Site, *arrays: Array | None
) -> None:
    assert arrays[0] is not None
    H, T, _ = arrays[0].shape
    module = with_formula(device, "attention_plain", kind, fast=False, WARPS=PLAIN_WARPS)
    blocks = ceil_div(H * T, PLAIN_WARPS)
    arguments = *arrays, *site_arguments(site, kind), H, T, kind.score_scale
    module.launch(name, blocks, 32 * PLAIN_WARPS, *arguments)


def plain_weights(
    device: Device,
    q: Array,
    k: Array,
    kind: Attention,
    learned: Array | None = None,
    site: Site = ALONE,
) -> Array:
    """(H, T, T) for one sequence. Its q . k stay in the scratch memory named scores."""
    H, T, _ = q.shape
    scores = device.scratch("scores", (H, T, T), np.float32)
    weights = device.scratch("weights", (H, T, T), np.float32)
    device.matmul(scores, q, k.swapaxes(1, 2))
    if is_relu(kind):
        relu.forward(device, weights, scores, kind.score_scale, kind.alpha)
    else:
        launch_plain(device, "weights_forward", kind, site, weights, scores, learned)
    return weights


def plain_forward(
    device: Device,
    out: Array,
    qkv: Array,
    kind: Attention,
    learned: Array | None = None,
    site: Site = ALONE,
) -> None:
    B, T, _, H, D = qkv.shape
    outs = by_head(out.reshape(B, T, 1, H, D))
    for b, (q, k, v, y) in enumerate(zip(*by_head(qkv), *outs, strict=True)):
        device.matmul(y, plain_weights(device, q, k, kind, learned, of_sequence(site, b)), v)


def plain_backward(
    device: Device,
    dqkv: Array,
    dbias: Array,
    dout: Array,
    qkv: Array,
    table: Array | None,
    kind: Attention,
    add: bool,
    learned: Array | None = None,
    dlearned: Array | None = None,
    site: Site = ALONE,
) -> None:
    B, T, _, H, D = qkv.shape
    scores = device.scratch("scores", (H, T, T), np.float32)
    sums = learned_sums(device, B * T, dlearned)
    douts = by_head(dout.reshape(B, T, 1, H, D))
    for b, (q, k, v, dq, dk, dv, dy) in enumerate(
        zip(*by_head(qkv), *by_head(dqkv), *douts, strict=True)
    ):
        # The weights again, as keeping them would take B H T T numbers a layer.
        own_site = of_sequence(site, b)
        weights = plain_weights(device, q, k, kind, learned, own_site)
        device.matmul(dv, weights.swapaxes(1, 2), dy)

        # Their buffer takes their gradient, and then that of the scores.
        gradient = weights
        device.matmul(gradient, dy, v.swapaxes(1, 2))
        if is_relu(kind):
            relu.backward(device, gradient, gradient, scores, kind.score_scale, kind.alpha)
        else:
            own_sums = None if sums is None else sums[b * T : (b + 1) * T]
            arrays = gradient, own_sums, scores, learned
            launch_plain(device, "weights_backward", kind, own_site, *arrays)
        device.matmul(dq, gradient, k)
        device.matmul(dk, gradient.swapaxes(1, 2), q)
    if site.norms is not None:
        qk_norm.launch(device, "backward", dqkv, qkv, site.norms)
    if table is not None:
        rotary.rotate_qkv(device, dqkv, table, -1)
    column_sums(device, [dbias], dqkv.reshape(B * T, -1), add)
    add_up_learned(device, dlearned, sums, add)


def learned_sums(device: Device, shares: int, dlearned: Array | None) -> Array | None:
    """Room for the shares of the learned scalars' gradient, which are added in a fixed order."""
    if dlearned is None:
        return None
    return device.scratch("learned sums", (shares, dlearned.size), np.float32)


def add_up_learned(device: Device, dlearned: Array | None, sums: Array | None, add: bool) -> None:
    if dlearned is not None and sums is not None:
        column_sums(device, [dlearned.reshape(-1)], sums, add)


# ---- Fused: no T x T matrix is ever stored ----


def launch_fused(
    device: Device,
    name: str,
    qkv: Array,
    kind: Attention,
    arrays: tuple[Any, ...],
    scalars: tuple[Any, ...],
    products: int,
    tensors: int,
    site: Site = ALONE,
    **defines: bool,
) -> None:
    """`products` counts those of T x T x D and `tensors` those of B x T x C, for the profile."""
    B, T, _, H, D = qkv.shape
    formula = formula_of(kind)
    packed = device.hopper and formula_defines(formula)["PACKED"]
    groups = 1
    if device.hopper:
        groups = (PACKED_GROUPS if packed else GROUPS)[name] if D <= TILE else 2

    # Shared memory holds an output tile for each warpgroup, and as many stages as fit. A stage has
    # two heads' tiles or one for each warpgroup, and brings its notes, two barriers and a turn.
    stage_bytes = max(groups, 2) * ceil_div(D, TILE) * TILE_BYTES
    per_stage = stage_bytes + NOTES * TILE * 4 + 16 + 4
    outputs = groups * TILE_BYTES
    stages = min((device.shared_bytes - outputs) // per_stage, MAX_STAGES) if device.hopper else 2
    shared = stages * per_stage + outputs

    # A softmax of a formula takes the nearest keys first. Its peak is then high from the start, and
    # a far key that is masked or has faded gets a weight of exactly 0.
    order = "LATER" if name == "dkv" else "FIRST"
    if name == "forward" and formula.form == "softmax" and formula.body != tree.SCORE:
        order = "NEAREST"
    skips = skipping.skips(site)
    jobs, blocks = job_list(device, B, H, ceil_div(T, TILE), groups, name, deal=not skips)
    wanted = skipping.MAYBE if name == "forward" else skipping.USED
    plan = skipping.plan(device, site, jobs, groups, order, wanted) if skips else None

    kernel = f"attention_{name}"
    shape = {"HOPPER": device.hopper, "D": D, "RAGGED": T % TILE > 0, "GROUPS": groups}
    memory = {"STAGES": stages, "STAGE_BYTES": stage_bytes, "NOTES": NOTES, "SHARED_BYTES": shared}
    options = {"PACKED": packed, "ORDER": order, "SKIPS": skips, "QK_NORM": site.norms is not None}
    module = with_formula(device, kernel, kind, fast=True, **shape, **memory, **options, **defines)
    threads = 128 * (groups + device.hopper)
    arguments = *arrays, *site_arguments(site, kind), plan, jobs, len(jobs), B, T, H, *scalars
    flops = products * B * H * T * T * D
    traffic = tensors * qkv.nbytes // 3
    module.launch(kernel, blocks, threads, *arguments, shared=shared, flops=flops, traffic=traffic)


def fused_forward(
    device: Device,
    out: Array,
    lse: Array,
    qkv: Array,
    kind: Attention,
    learned: Array | None = None,
    site: Site = ALONE,
) -> None:
    if skipping.skips(site):
        skipping.judge(device, qkv, kind, learned, site)
    arrays = out, lse, qkv, site.tiles, learned
    scalars = ceil_div(qkv.shape[1], TILE), kind.score_scale
    cost = 2, 4
    launch_fused(device, "forward", qkv, kind, arrays, scalars, *cost, site, FP8=False)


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
    learned: Array | None = None,
    dlearned: Array | None = None,
    site: Site = ALONE,
    *,
    fp8: Fp8 | None = None,
) -> None:
    """Given `fp8`, the gradient goes there and not to dqkv."""
    B, T, _, H, D = qkv.shape
    tiles = ceil_div(T, TILE)
    scalars = tiles, kind.score_scale, *fp8_arguments(fp8)
    bias_sums = device.scratch("bias sums", (B * tiles, 3 * H * D), np.float32)
    sums = learned_sums(device, B * tiles * 4, dlearned)  # one share from each warp
    notes = device.scratch("notes", (B, H, tiles, NOTES, TILE), np.float32)

    for_dq = dqkv, bias_sums, sums, notes, dout, out, lse, qkv, table, learned, site.norms
    cost = 3, 6
    launch_fused(device, "dq", qkv, kind, for_dq, scalars, *cost, site, FP8=bool(fp8))

    # Wide heads take one launch for dk and one for dv.
    for_dkv = dqkv, bias_sums, notes, dout, qkv, table, learned, site.norms
    for dk, dv in [(True, True)] if D <= TILE else [(True, False), (False, True)]:
        cost = 1 + 2 * dk + dv, 3 + 2 * dk + dv
        wanted = {"WANT_DK": dk, "WANT_DV": dv, "FP8": bool(fp8)}
        launch_fused(device, "dkv", qkv, kind, for_dkv, scalars, *cost, site, **wanted)
    column_sums(device, [dbias], bias_sums, add)
    add_up_learned(device, dlearned, sums, add)


# ---- Cached: a few new tokens against all before them ----


def cached(
    device: Device,
    out: Array,
    cache: Array,
    qkv: Array,
    start: Array,
    kind: Attention,
    learned: Array | None = None,
    site: Site = ALONE,
) -> None:
    _, T, _, H, D = qkv.shape
    warps = 32 if D <= 128 else 1  # each warp has a row of D floats in shared memory
    shape = {"floatX": qkv.dtype, "D": D, "WARPS": warps}
    module = with_formula(device, "attention_cached", kind, fast=False, **shape)
    sizes = len(cache), T, H, kind.score_scale
    arguments = out, cache, qkv, learned, *site_arguments(site, kind), start, *sizes
    module.launch("attention_cached", (T, H), 32 * warps, *arguments)
