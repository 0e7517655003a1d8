"""The launchers of rotary.cu."""

from collections.abc import Sequence

from .device import Device, ceil_div, pack_size
from .reference import Array

THREADS = 128  # as in rotary.cu


def rotate_qkv(device: Device, qkv: Array, table: Array, sign: int) -> None:
    """In place on the q and k of qkv (B, T, 3, H, D), by the table (T, D/2, 2) of cosines and sines."""
    batch, seq, _, heads, size = qkv.shape
    module = device.module("rotary", floatX=qkv.dtype, VEC=pack_size(device, size // 2, qkv, table))
    traffic = qkv.nbytes * 4 // 3 + table.nbytes
    module.launch(
        "rotary_qkv",
        batch * seq,
        THREADS,
        qkv,
        table,
        batch,
        seq,
        heads,
        size,
        sign,
        traffic=traffic,
    )


def forward(device: Device, outs: Sequence[Array], angles: Array, inputs: Sequence[Array]) -> None:
    """(out_q, out_k) from (q, q_rot, k, k_rot), all (B, H, T, D), and angles (B, T, D)."""
    launch(device, "rotary_forward", *outs, angles, *inputs)


def backward(
    device: Device, gradients: Sequence[Array], angles: Array, douts: Sequence[Array]
) -> None:
    """(dq, dq_rot, dk, dk_rot) from (dout_q, dout_k)."""
    launch(device, "rotary_backward", *gradients, angles, *douts)


def launch(device: Device, kernel: str, *arrays: Array) -> None:
    batch, heads, seq, size = arrays[0].shape
    vec = pack_size(device, seq * size, *arrays)
    module = device.module("rotary", floatX=arrays[0].dtype, VEC=vec)
    module.launch(
        kernel,
        ceil_div(batch * seq * size, THREADS * vec),
        THREADS,
        *arrays,
        batch,
        heads,
        seq * size,
    )
