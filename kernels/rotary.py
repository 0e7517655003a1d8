"""The launchers of rotary.cu."""

from collections.abc import Sequence

from .interface import Array
from .runtime.device import Device, ceil_div, pack_size

THREADS = 128


def rotate_qkv(device: Device, qkv: Array, table: Array, sign: int) -> None:
    """Turns the q and k of qkv (B, T, 3, H, D) in place; a `sign` of -1 turns them back.

    The table (T, D/2, 2) holds the cosines and sines.
    """
    batch, seq, _, heads, size = qkv.shape
    vec = pack_size(device, size // 2, qkv, table)
    module = device.module("rotary", floatX=qkv.dtype, VEC=vec, THREADS=THREADS)
    traffic = qkv.nbytes * 4 // 3 + table.nbytes  # two parts in three are read and written
    arguments = qkv, table, batch, seq, heads, size, sign
    module.launch("rotary_qkv", batch * seq, THREADS, *arguments, traffic=traffic)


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
    plane = seq * size  # the values of one head
    vec = pack_size(device, plane, *arrays)
    module = device.module("rotary", floatX=arrays[0].dtype, VEC=vec, THREADS=THREADS)
    blocks = ceil_div(batch * plane, THREADS * vec)
    module.launch(kernel, blocks, THREADS, *arrays, batch, heads, plane)
