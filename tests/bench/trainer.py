"""The trainer's operations at GPT-2 124M's sizes, beside eager PyTorch with cuDNN's attention."""

import numpy as np

from llmcupy.kernels.arrays import BF16, Fp8
from llmcupy.kernels.attention import Attention
from llmcupy.kernels.dropout import Mask
from llmcupy.kernels.fast.backend import FastBackend
from llmcupy.kernels.layernorm import Branch, Norm
from llmcupy.kernels.runtime.device import fp8_arguments
from llmcupy.model.config import Config
from llmcupy.model.model import Model
from llmcupy.model.optimizer import Recipe
from llmcupy.model.parameters import initial_weights
from llmcupy.model.step import OPTIMIZERS
from llmcupy.model.stream import HEAD_ROWS
from llmcupy.model.tensors import Group

from . import Work, case

N, C, H, D, VOCAB, PADDED = 32768, 768, 12, 64, 50257, 50304


def tools(bench):
    """The back end, and makers of random bf16 and fp32 arrays."""
    return (
        FastBackend(bench.device),
        lambda *s: bench.random(s, BF16),
        lambda *s: bench.random(s, np.float32),
    )


def named(name):
    return Attention(Config(1, H, C, attention=name).weighting)


def gradient_of(torch, function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    dout = torch.randn_like(out)
    return lambda: torch.autograd.grad(out, inputs, dout, retain_graph=True)


def attention(bench, name, T, backward):
    (ops, bf16, fp32), B, kind = tools(bench), N // T, named(name)
    qkv, out, lse = bf16(B, T, 3, H, D), bf16(N, C), fp32(B, H, T)
    gradients = bf16(B, T, 3, H, D), fp32(3 * C), bf16(N, C)
    ops.attention_forward(out, lse, qkv, kind)

    def peer(torch, tensor):  # softmax in either case: PyTorch has no fused ReLU attention
        def attend(*qkv):
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
                return torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)

        parts = [part.transpose(1, 2) for part in tensor(qkv).unbind(2)]
        return gradient_of(torch, attend, *parts) if backward else lambda: attend(*parts)

    product = N * T * C  # of a triangle; the backward needs five, whatever it recomputes
    if not backward:
        return Work(
            lambda: ops.attention_forward(out, lse, qkv, kind), 4 * out.nbytes, 2 * product, peer
        )
    arguments = *gradients, out, lse, qkv, kind, False
    return Work(lambda: ops.attention_backward(*arguments), 8 * out.nbytes, 5 * product, peer)


for T in (1024, 4096, 8192):
    for name in ("softmax", "relu", "relu2"):
        for way in ("forward", "backward"):
            case(
                f"attention {way}, {name}, B={N // T} T={T}",
                name=name,
                T=T,
                backward=way == "backward",
            )(attention)


@case("fox forward and backward, B=4 T=8192, all tiles", skip=False)
@case("fox forward and backward, B=4 T=8192", skip=True)
def fox(bench, skip, B=4, T=8192):
    """The rates vary about their first values. FlexAttention is spared their gradient."""
    ops, bf16, fp32 = tools(bench)
    qkv, out, lse = bf16(B, T, 3, H, D), bf16(N, C), fp32(B, H, T)
    gradients = bf16(B, T, 3, H, D), None, bf16(N, C)
    slopes = 2 ** (-8 * np.arange(1, H + 1) / H)
    rates = bench.put(np.random.default_rng(0).exponential(slopes, (B, T, H)), np.float32)
    start, drates = bench.put([0], np.int32), fp32(B, T, H)
    kind = named("fox")._replace(sums=fp32(B, H, T, 2), dsums=fp32(B, H, T))
    if skip:
        kind = kind._replace(tiles=bench.device.empty((B, H, T // 64, T // 64), np.uint8))

    def run():
        ops.forget_forward(kind.sums, rates, start)
        ops.attention_forward(out, lse, qkv, kind)
        ops.attention_backward(*gradients, out, lse, qkv, kind, False)
        ops.forget_backward(drates, kind.dsums, rates)

    def peer(torch, tensor):
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        sums = tensor(rates).cumsum(1).mT.contiguous()
        causal = create_block_mask(lambda b, h, i, j: j <= i, None, None, T, T)
        flex = torch.compile(flex_attention, dynamic=False)
        parts = [x.transpose(1, 2).contiguous().requires_grad_() for x in tensor(qkv).unbind(2)]
        dout = torch.randn_like(parts[0])

        def faded(s, b, h, i, j):
            return s - (sums[b, h, i] - sums[b, h, j])

        return lambda: torch.autograd.grad(flex(*parts, faded, causal), parts, dout)

    return Work(run, 12 * out.nbytes, 7 * N * T * C, peer if skip else None)


@case("attention cached, one token after 1,023")
def cached_attention(bench):
    ops, bf16, _ = tools(bench)
    arguments = (
        bf16(1, C),
        bf16(1024, 2, H, D),
        bf16(1, 1, 3, H, D),
        bench.put([1023], np.int32),
        named("softmax"),
    )
    return Work(lambda: ops.attention_cached(*arguments), arguments[1].nbytes)


@case("plain softmax backward fp32 [96,1024,1024]", backward=True)
@case("plain softmax forward fp32 [96,1024,1024]", backward=False)
def softmax(bench, backward):
    ops, _, fp32 = tools(bench)
    out, scores = fp32(96, 1024, 1024), fp32(96, 1024, 1024)
    launch = ops.formula_backward if backward else ops.formula_forward
    kind = named("softmax")
    return Work(lambda: launch(out, scores, kind), out.nbytes * (3 + backward) // 2)


@case("layernorm backward with residual and dropout", backward=True, dropout=0.1)
@case("layernorm forward with residual and dropout", backward=False, dropout=0.1)
@case("layernorm backward with residual", backward=True)
@case("layernorm forward with residual", backward=False)
def layernorm(bench, backward, dropout=0.0):
    ops, bf16, fp32 = tools(bench)
    out, x, skip = (bf16(N, C) for _ in range(3))
    gain = bf16(C)
    arrays = Norm(x, fp32(N, 2), gain, gain, fp32(C), fp32(C))
    branch = Branch(gain, fp32(C))
    if dropout:
        mask = Mask(dropout, 0, 1024, bench.put([1, 2, 3], np.uint32))
        branch = branch._replace(mask=mask, dropped=bf16(N, C))

    def peer(torch, tensor):
        def norm(x, skip, gain, bias):
            return torch.nn.functional.layer_norm(x + skip, (C,), gain, bias)

        inputs = list(map(tensor, (x, skip, gain, gain)))
        return gradient_of(torch, norm, *inputs) if backward else lambda: norm(*inputs)

    def run():
        if backward:
            ops.residual_layernorm_backward(skip, out, skip, arrays, False, branch)
        else:
            ops.residual_layernorm_forward(out, arrays, skip, branch)

    passes = 5 if backward and dropout else 4
    return Work(run, passes * x.nbytes, peer=None if dropout else peer)


@case("matmul qkv with bias and rotary")
def qkv(bench):
    ops, bf16, fp32 = tools(bench)
    out, *inputs, table = (
        bf16(32, 1024, 3, H, D),
        bf16(N, C),
        bf16(3 * C, C),
        bf16(3 * C),
        fp32(1024, D // 2, 2),
    )

    def peer(torch, tensor):  # without the rotation
        tensors = list(map(tensor, inputs))
        return lambda: torch.nn.functional.linear(*tensors)

    return Work(
        lambda: ops.qkv_forward(out, *inputs, table), out.nbytes * 4 // 3, 6 * N * C * C, peer
    )


@case("matmul with GELU backward, and the weight gradient", backward=True)
@case("matmul with GELU forward", backward=False)
def mlp(bench, backward):
    ops, bf16, fp32 = tools(bench)
    gelu, slope, x, up, bias = (
        bf16(N, 4 * C),
        bf16(N, 4 * C),
        bf16(N, C),
        bf16(4 * C, C),
        bf16(4 * C),
    )
    down, flops = up.reshape(C, 4 * C), 8 * N * C * C

    def peer(torch, tensor):
        F, (X, U, G, W, b) = torch.nn.functional, map(tensor, (x, slope, gelu, up, bias))
        if backward:
            gelu_backward = torch.ops.aten.gelu_backward
            return lambda: (gelu_backward(X @ W.view(C, -1), U, approximate="tanh").sum(0), X.T @ G)
        return lambda: F.gelu(F.linear(X, W, b), approximate="tanh")

    dbias, ddown = fp32(4 * C), fp32(C, 4 * C)

    def run():
        if backward:
            ops.matmul(ddown, x.T, gelu)
            ops.matmul_gelu_backward(slope, dbias, x, down, "gelu", False)
        else:
            ops.matmul_gelu_forward(gelu, slope, x, up, bias, "gelu")

    return Work(run, (2 + backward) * gelu.nbytes, (1 + backward) * flops, peer)


@case("gelu backward on its own", name="gelu_backward")
@case("gelu forward on its own", name="gelu_forward")
def gelu(bench, name, size=N * 4 * C):
    a, b = (bench.random(size, BF16) for _ in range(2))
    launch = getattr(FastBackend(bench.device), name)
    return Work(lambda: launch(a, b), 3 * a.nbytes)


@case("FP8 cast of GELU's backward", mode="GELU_BACKWARD", columns=4 * C)
@case("FP8 cast of GELU", mode="GELU", columns=4 * C)
@case("FP8 cast of qkv's gradient", mode="CAST", columns=3 * C)
@case("FP8 cast of the residual stream", mode="CAST", columns=C)
@case("FP8 transposing of the logits' gradient", mode="TRANSPOSE", columns=PADDED, rows=HEAD_ROWS)
def fp8_cast(bench, mode, columns, rows=N):
    ops, bf16, fp32 = tools(bench)
    codes = bench.device.zeros((rows, columns), np.uint8)
    transposed = bench.device.zeros((columns, rows), np.uint8)
    out = Fp8("e5m2", codes, transposed, bench.put([1] * 4, np.float32), bench.put([0], np.float32))
    if mode == "TRANSPOSE":
        return Work(
            lambda: ops.launch_fp8("transpose_fp8", out, transposed, codes), 2 * codes.nbytes
        )
    inputs = [None, bf16(rows, columns), None]  # the column sums, the matrix and its factors
    if mode == "GELU_BACKWARD":
        inputs = [fp32(rows // 64, columns), bf16(rows, columns), bf16(rows, columns)]
    traffic = 2 * codes.nbytes + sum(x.nbytes for x in inputs if x is not None)
    arguments = *fp8_arguments(out), *inputs, 0
    return Work(lambda: ops.launch_fp8("to_fp8", out, *arguments, mode=mode), traffic)


@case("embedding forward")
def embedding(bench):
    ops, bf16, _ = tools(bench)
    tokens, start = bench.put(np.resize(bench.text, (32, 1024)), np.int32), bench.put([0], np.int32)
    out, wte = bf16(N, C), bf16(PADDED, C)

    def peer(torch, tensor):
        inputs = tensor(tokens), tensor(wte)
        return lambda: torch.nn.functional.embedding(*inputs)

    traffic = out.nbytes + len(np.unique(bench.text[:N])) * C * 2
    return Work(lambda: ops.embedding_forward(out, tokens, wte, None, start), traffic, peer=peer)


@case("adamw with clipping, 33M weights")
def adamw(bench, size=2**25):
    ops, bf16, fp32 = tools(bench)
    master, grads, (m, v) = fp32(size), fp32(size), bench.device.zeros((2, size), np.float32)
    settings = bench.put([1e-3, 0.1, 0.9, 0.95, 0.1, 0.05, 1e-8, 1, 1], np.float32)
    arguments = (
        bf16(size),
        master,
        m,
        v,
        fp32(1),
        grads,
        bench.put(np.ones(size // 128), np.uint8),
        settings,
    )

    def peer(torch, tensor):
        weight = tensor(master).requires_grad_()
        weight.grad, optimizer = tensor(grads), torch.optim.AdamW([weight], fused=True)
        return lambda: (torch.nn.utils.clip_grad_norm_([weight], 1), optimizer.step())

    return Work(lambda: ops.adamw(*arguments), 34 * size, peer=peer)


@case("update of GPT-2 124M, Muon", name="muon")
@case("update of GPT-2 124M, AdamW", name="adamw")
def update(bench, name):
    """The difference between the two is what Muon adds to a step."""
    ops, _, fp32 = tools(bench)
    config = Config(12, H, C)
    model = Model(config, ops, initial_weights(config, 0))
    grads, norm = Group(model.table, ops, ops.wide), fp32(1)
    grads.flat[...] = fp32(grads.flat.size)
    optimizer = OPTIMIZERS[name](model, Recipe(weight_decay=0.1))
    optimizer.prepare(0, 1e-4, 1e-4, 1.0)
    flops = 12 * 5 * 60 * C**3 if name == "muon" else 0  # of the plain iteration
    return Work(lambda: optimizer.update(grads, norm), 34 * grads.flat.size, flops)
