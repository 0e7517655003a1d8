"""The embedding: each token's row of a table, and the gradient of that table."""

import numpy as np

from llmcupy.kernels.arrays import Array
from llmcupy.kernels.runtime.device import Launcher, ceil_div, pack_size

THREADS = 128


class Embedding:
    def embedding_forward(
        self, out: Array, tokens: Array, wte: Array, wpe: Array | None, start: Array
    ) -> None:
        """out = each token's row of wte + its position's row of wpe, counting from start[0]."""
        positions = 0 if wpe is None else wpe[start[0] : start[0] + tokens.shape[1]]
        out[...] = (wte[tokens] + positions).reshape(out.shape)

    def embedding_backward(self, dtable: Array, dout: Array, tokens: Array) -> None:
        """Add each row of dout (N, C) to its token's row of dtable."""
        np.add.at(dtable, tokens, dout)  # unlike +=, it counts a token each time that it occurs


class CudaEmbedding(Launcher, Embedding):
    def embedding_forward(
        self, out: Array, tokens: Array, wte: Array, wpe: Array | None, start: Array
    ) -> None:
        B, T = tokens.shape
        C = wte.shape[1]
        vec = pack_size(self.device, C, out)
        module = self.device.module("embedding", floatX=out.dtype, THREADS=THREADS, VEC=vec)
        arguments = out, tokens, wte, wpe, start, B, T, C
        module.launch("embedding_forward", B * T, THREADS, *arguments, traffic=2 * out.nbytes)

    def embedding_backward(self, dtable: Array, dout: Array, tokens: Array) -> None:
        N, C = dout.shape
        vec = pack_size(self.device, C, dout)
        module = self.device.module("embedding", floatX=dout.dtype, THREADS=THREADS, VEC=vec)
        grid = ceil_div(C, THREADS), 2 * self.device.multiprocessors
        module.launch(
            "embedding_backward", grid, THREADS, dtable, dout, tokens, N, C, traffic=dout.nbytes
        )
