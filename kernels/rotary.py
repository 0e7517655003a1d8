"""Rotary positions (RoFormer, Su et al., 2021).

Channel d of a head and channel d + D/2 make a pair, which turns by an angle that grows with the
token's position. Once q and k are both turned, their product depends only on their distance.
"""

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.runtime.device import Launcher, pack_size

THREADS = 128


def rotary_table(
    start: int, count: int, head_size: int, fraction: float = 1.0, base: float = 10000.0
) -> Array:
    """(count, D/2, 2): the cosine and sine of each pair's angle, for the positions from `start`."""
    turning = round(fraction * head_size)  # channels; the others stand still
    frequencies = np.zeros(head_size // 2)
    frequencies[: turning // 2] = base ** (-np.arange(0, turning, 2) / turning)
    angles = np.outer(np.arange(start, start + count), frequencies)
    return np.stack([np.cos(angles), np.sin(angles)], -1)


class Rotary:
    def rotary_forward(self, qkv: Array, table: Array) -> None:
        """Turn the q and k of qkv (B, T, 3, H, D), in place."""
        self.rotate(qkv, table, sign=1)

    def rotary_backward(self, dqkv: Array, table: Array) -> None:
        """The gradient of a rotation is the same rotation, the other way."""
        self.rotate(dqkv, table, sign=-1)

    def rotate(self, qkv: Array, table: Array, sign: int) -> None:
        cos = table[:, None, None, :, 0]
        sin = sign * table[:, None, None, :, 1]
        x1, x2 = np.split(qkv[:, :, :2], 2, axis=-1)
        turned = x1 * cos - x2 * sin
        x2[...] = x2 * cos + x1 * sin
        x1[...] = turned


class CudaRotary(Launcher, Rotary):
    def rotate(self, qkv: Array, table: Array, sign: int) -> None:
        B, T, _, H, D = qkv.shape
        vec = pack_size(self.device, D // 2, qkv, table)
        module = self.device.module("rotary", floatX=qkv.dtype, VEC=vec, THREADS=THREADS)
        traffic = qkv.nbytes * 4 // 3 + table.nbytes  # two parts in three are read and written
        module.launch("rotary_qkv", B * T, THREADS, qkv, table, B, T, H, D, sign, traffic=traffic)
