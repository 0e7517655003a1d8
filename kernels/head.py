"""The launchers of head.cu and matmul_exp.cu. head.cuh explains P and the rows' factors."""

import numpy as np

from llmcupy.kernels import matmul
from llmcupy.kernels.interface import Array, Fp8, Head
from llmcupy.kernels.runtime.device import Device, Module, ceil_div, pack_size

THREADS = 128
PATCH = 128
LOGIT_ROWS = 1024  # whose fp32 logits are stored at a time, where the matmul is cuBLASLt's


def module_of(device: Device, head: Head) -> Module:
    vec = pack_size(device, head.x.shape[1], head.x)
    sizes = {"THREADS": THREADS, "VEC": vec, "PADDED": head.logits.shape[1]}
    return device.module("head", floatX=head.logits.dtype, **sizes)


def forward(device: Device, head: Head, fused: bool, fp8: tuple[Fp8, Fp8] | None = None) -> Array:
    """The losses. head.logits get their gradient, but for the rows' factors, which this returns."""
    rows, padded = head.logits.shape
    module = module_of(device, head)
    patches = device.scratch("bias sums", (rows, padded // PATCH, 2), np.float32)
    exponents = device.scratch("head exponents", (rows,), np.float32)
    factors = device.scratch("head factors", (rows,), np.float32)
    outputs = head.logits, patches, exponents

    if fused:
        inputs = matmul.operands(*fp8 or (head.x, head.weight))
        sizes = {"C": head.x.shape[1], "PADDED": padded, "FP8": bool(fp8)}
        product = device.module("matmul_exp", **sizes, **matmul.LAYOUT)
        arguments = *outputs, *inputs, head.targets, head.vocab, rows
        matmul.run(product, "matmul_exp", *inputs[:2], *arguments)
    else:
        x, weight = (fp8[0].codes, fp8[1].codes) if fp8 else (head.x, head.weight)
        for first in range(0, rows, LOGIT_ROWS):
            piece = slice(first, first + LOGIT_ROWS)
            logits = device.scratch("logits", head.logits[piece].shape, np.float32)
            device.matmul(logits, x[piece], weight.T, fp8=fp8)
            pieces = [output[piece] for output in outputs]
            arguments = *pieces, logits, head.targets[piece], head.vocab, len(logits)
            module.launch("head_exp", ceil_div(logits.size, 4 * THREADS), THREADS, *arguments)

    arguments = head.losses, factors, *outputs, head.targets, rows, head.scale
    module.launch("head_losses", rows, THREADS, *arguments, traffic=patches.nbytes)
    return factors


def backward(
    device: Device, head: Head, factors: Array, dx: Array, dweight: Array, add: bool
) -> None:
    module = module_of(device, head)
    blocks = ceil_div(dx.size, THREADS * int(module.defines["VEC"]))
    scaled_x = dx  # which is free until its own matmul
    module.launch("head_scale", blocks, THREADS, scaled_x, head.x, factors, *dx.shape)
    device.matmul(dweight, head.logits.T, scaled_x, add=add)
    device.matmul(dx, head.logits, head.weight)
    module.launch("head_scale", blocks, THREADS, dx, dx, factors, *dx.shape)
