"""The launcher of qk_norm.cu."""

from .interface import QK_NORM_EPSILON, Array
from .runtime.device import Device, ceil_div, pack_size

THREADS = 256


def launch(device: Device, name: str, qkv: Array, *others: Array) -> None:
    """`name` is forward or backward."""
    B, T, _, H, D = qkv.shape
    vec = pack_size(device, D, qkv)
    lanes = min(32, 1 << (D // vec - 1).bit_length())  # a power of two
    sizes = {"THREADS": THREADS, "D": D, "VEC": vec, "TEAM": lanes}
    module = device.module("qk_norm", floatX=qkv.dtype, EPSILON=f"{QK_NORM_EPSILON}f", **sizes)
    blocks = ceil_div(B * T * 2 * H * lanes, THREADS)
    traffic = qkv.nbytes * 4 // 3
    module.launch(f"qk_norm_{name}", blocks, THREADS, qkv, *others, B * T, H, traffic=traffic)
