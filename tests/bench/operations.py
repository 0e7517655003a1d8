"""The library's operations, and the trainer's forms of them. The peers are eager PyTorch."""

import numpy as np

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.cuda import CudaBackend
from llmcupy.kernels.fast import embedding
from llmcupy.kernels.library.general import CudaGeneral
from llmcupy.kernels.library.hadamard import CudaHadamard

from . import Work, case

MODE = 0.5, 0.5, True  # of the residual add, as mp_size=2 gives it


@case("relu backward fp32 [96,1024,1024]", backward=True)
@case("relu forward fp32 [96,1024,1024]", backward=False)
def causal_relu(bench, backward, heads=96, seq=1024):
    out, *inputs = (bench.random((heads, seq, seq), np.float32) for _ in range(2 + backward))
    ops = CudaBackend(bench.device)
    launch = ops.relu_backward if backward else ops.relu_forward
    triangle = heads * seq * (seq + 1) // 2 * out.itemsize

    def peer(torch, tensor):
        x, scores = tensor(inputs[0]), tensor(inputs[-1])
        factor = (
            torch.ones_like(x[0]).tril()
            / 4
            / torch.arange(1, seq + 1, device=x.device).sqrt()[:, None]
        )
        return lambda: (
            torch.ops.aten.threshold_backward(x, scores, 0) if backward else x.relu()
        ).mul_(factor)

    return Work(
        lambda: launch(out, *inputs, 4.0, 0.5), out.nbytes + len(inputs) * triangle, peer=peer
    )


@case("rotary backward bf16 [32,12,1024,64]", backward=True)
@case("rotary forward bf16 [32,12,1024,64]", backward=False)
def general_rotary(bench, backward, shape=(32, 12, 1024, 64)):
    angles, arrays = (
        bench.random((shape[0], *shape[2:]), np.float32),
        [bench.random(shape, BF16) for _ in range(6)],
    )
    ops = CudaGeneral(bench.device)
    launch, count = (ops.rotary_backward, 4) if backward else (ops.rotary_forward, 2)
    outs, inputs = arrays[:count], arrays[count:]

    def peer(torch, tensor):
        radians, x = tensor(angles)[:, None], [tensor(array) for array in inputs]

        def run():
            cos, sin = radians.cos().bfloat16(), radians.sin().bfloat16()
            if backward:
                return [(dout * cos, dout * sin) for dout in x]
            return [torch.addcmul(x[i] * cos, x[i + 1], sin) for i in (0, 2)]

        return run

    return Work(
        lambda: launch(*outs, angles, *inputs), angles.nbytes + 6 * arrays[0].nbytes, peer=peer
    )


@case("rotary in place on qkv, bf16 [32,1024,3,12,64]")
def model_rotary(bench, shape=(32, 1024, 3, 12, 64)):
    qkv, angles = (
        bench.random(shape, BF16),
        np.random.default_rng(0).uniform(0, 7, (shape[1], shape[4] // 2)),
    )
    table = bench.put(np.stack([np.cos(angles), np.sin(angles)], -1), np.float32)
    ops = CudaBackend(bench.device)
    return Work(lambda: ops.rotary_forward(qkv, table), qkv.nbytes * 4 // 3 + table.nbytes)


@case("residual forward bf16 [32,1024,4096]")
def residual_forward(bench, shape=(32, 1024, 4096)):
    arrays = [bench.random(size, BF16) for size in [shape] * 3 + [shape[-1:]] * 2]

    def peer(torch, tensor):
        h, r, a, ba, bf = map(tensor, arrays)
        return lambda: h.add_((r + a).add_(ba + bf), alpha=0.5)

    ops = CudaGeneral(bench.device)
    return Work(
        lambda: ops.residual_forward(arrays[0], MODE, *arrays[1:]), 4 * arrays[0].nbytes, peer=peer
    )


@case("residual backward bf16 [32,1024,4096]")
def residual_backward(bench, shape=(32, 1024, 4096)):
    dout = bench.random(shape, BF16)
    outs = [
        bench.device.empty(*kind) for kind in [(shape, BF16)] * 3 + [(shape[-1:], np.float32)] * 2
    ]

    def peer(torch, tensor):
        d = tensor(dout)
        return lambda: (d.clone(), d / 2, d / 2, d.sum((0, 1), dtype=torch.float32) / 2)

    ops = CudaGeneral(bench.device)
    return Work(lambda: ops.residual_backward(*outs, dout, mode=MODE), 4 * dout.nbytes, peer=peer)


@case("embedding backward bf16 into fp32, 4,096 tokens", count=4096, dtype=np.float32)
@case("embedding backward bf16 into fp32, 32,768 tokens", dtype=np.float32)
@case("embedding backward bf16, 32,768 equal indices", equal=True)
@case("embedding backward bf16, 32,768 tokens")
def embedding_backward(bench, count=32768, dtype=BF16, equal=False, vocab=50304, width=768):
    tokens = np.resize(bench.text[: 1 if equal else count], count)
    dtable, dout = bench.random((vocab, width), dtype), bench.random((count, width), BF16)
    indices, touched = bench.put(tokens, np.int32), len(np.unique(tokens)) * width * dtable.itemsize

    def peer(
        torch, tensor
    ):  # makes a new gradient, and is not charged for adding it to the old one
        d, where = tensor(dout), tensor(indices).long()
        return lambda: torch.ops.aten.embedding_dense_backward(d, where, vocab, -1, False)

    traffic = dout.nbytes + indices.nbytes + 2 * touched
    return Work(lambda: embedding.backward(bench.device, dtable, dout, indices), traffic, peer=peer)


@case("hadamard update fp32 N=65,536 F=16 E=32", step="update")
@case("hadamard backward fp32 N=65,536 F=16 E=32", step="backward")
@case("hadamard forward fp32 N=65,536 F=16 E=32", step="forward")
def cross_hadamard(bench, step, rows=65536, fields=16, size=32):
    hadamard = CudaHadamard(bench.device)
    columns = fields * (3 * size + 1)
    x, dx, y = (
        bench.random((rows, width), np.float32) for width in [2 * fields * size] * 2 + [columns]
    )
    summary = bench.put(np.random.default_rng(0).uniform(1, 2, (3, columns)), np.float32)
    launch, traffic = {
        "forward": (lambda: hadamard.forward(y, x, summary, fields), x.nbytes + y.nbytes),
        "backward": (lambda: hadamard.backward(dx, y, x, summary, fields), 2 * x.nbytes + y.nbytes),
        "update": (lambda: hadamard.update(summary, x, fields, 0.9999999, 1e-4), x.nbytes),
    }[step]

    def peer(torch, tensor):
        (a, b), dout = (
            tensor(x).view(rows, fields, 2, size).unbind(2),
            tensor(y).view(rows, fields, -1),
        )
        n, total, squares = tensor(summary).view(3, fields, -1)

        def run():
            if step == "backward":
                ua, ub, up, udot = (dout * (n / squares).sqrt()).split(size, -1)
                through_product = up + udot
                return torch.cat(
                    [ua.addcmul(through_product, b), ub.addcmul(through_product, a)], -1
                )
            product = a * b
            z = torch.cat([a, b, product, product.sum(-1, keepdim=True)], -1).sub_(total / n)
            return (
                z.mul_((n / squares).sqrt())
                if step == "forward"
                else (z.mean(0), z.square_().mean(0))
            )

        return run

    return Work(launch, traffic, peer=peer)
