"""The trainer's operations at GPT-2 124M's sizes, beside eager PyTorch with cuDNN's attention."""

import numpy as np

from kernels.attention import launch_plain
from kernels.cuda import CudaBackend
from kernels.gelu import launch as launch_gelu
from kernels.interface import ALONE, Dropout, Fp8
from kernels.runtime.device import BF16
from model.activations import HEAD_ROWS
from model.config import Config
from model.gpt2 import GPT2
from model.optimizer import Recipe
from model.parameters import Parameters, initial_weights
from model.step import OPTIMIZERS

from . import Work, case

N, C, H, D, VOCAB, PADDED = 32768, 768, 12, 64, 50257, 50304


def tools(bench):
    """The back end, and makers of random bf16 and fp32 arrays."""
    return (
        CudaBackend(bench.device, BF16),
        lambda *s: bench.random(s, BF16),
        lambda *s: bench.random(s, np.float32),
    )


def gradient_of(torch, function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    dout = torch.randn_like(out)
    return lambda: torch.autograd.grad(out, inputs, dout, retain_graph=True)


def attention(bench, name, T, backward):
    (ops, bf16, fp32), B, kind = tools(bench), N // T, Config(1, H, C, attention=name)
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
    arguments = *gradients, out, lse, qkv, None, kind, False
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


@case("attention cached, one token after 1,023")
def cached_attention(bench):
    ops, bf16, _ = tools(bench)
    arguments = (
        bf16(1, C),
        bf16(1024, 2, H, D),
        bf16(1, 1, 3, H, D),
        bench.put([1023], np.int32),
        Config(1, H, C),
    )
    return Work(lambda: ops.attention_cached(*arguments), arguments[1].nbytes)


@case("plain softmax backward fp32 [96,1024,1024]", backward=True)
@case("plain softmax forward fp32 [96,1024,1024]", backward=False)
def softmax(bench, backward):
    out, scores = (bench.random((96, 1024, 1024), np.float32) for _ in range(2))
    name = "weights_backward" if backward else "weights_forward"
    arrays = (out, None, scores, None) if backward else (out, scores, None)
    traffic = out.nbytes * (3 + backward) // 2
    return Work(lambda: launch_plain(bench.device, name, Config(1, H, C), ALONE, *arrays), traffic)


@case("layernorm backward with residual", backward=True)
@case("layernorm forward with residual", backward=False)
def layernorm(bench, backward):
    ops, bf16, fp32 = tools(bench)
    out, x, skip, stats, gain, sums = (
        bf16(N, C),
        bf16(N, C),
        bf16(N, C),
        fp32(N, 2),
        bf16(C),
        fp32(3, C),
    )

    def peer(torch, tensor):
        def norm(x, skip, gain, bias):
            return torch.nn.functional.layer_norm(x + skip, (C,), gain, bias)

        inputs = list(map(tensor, (x, skip, gain, gain)))
        return gradient_of(torch, norm, *inputs) if backward else lambda: norm(*inputs)

    if backward:
        arguments = skip, *sums, out, skip, x, stats, gain, False
        return Work(lambda: ops.residual_layernorm_backward(*arguments), 4 * x.nbytes, peer=peer)
    return Work(
        lambda: ops.residual_layernorm_forward(out, stats, x, skip, gain, gain, gain),
        4 * x.nbytes,
        peer=peer,
    )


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

    if backward:
        arguments = slope, fp32(4 * C), fp32(C, 4 * C), x, gelu, down, False
        return Work(lambda: ops.matmul_gelu_backward(*arguments), 3 * gelu.nbytes, 2 * flops, peer)
    return Work(
        lambda: ops.matmul_gelu_forward(gelu, slope, x, up, bias), 2 * gelu.nbytes, flops, peer
    )


@case("gelu backward on its own", name="gelu_backward")
@case("gelu forward on its own", name="gelu_forward")
def gelu(bench, name, size=N * 4 * C):
    a, b = (bench.random(size, BF16) for _ in range(2))
    return Work(lambda: launch_gelu(bench.device, name, a, b), 3 * a.nbytes)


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
    inputs = [] if mode == "TRANSPOSE" else [bf16(rows, columns)]
    if mode == "GELU_BACKWARD":
        inputs += [bf16(rows, columns), fp32(rows // 64, columns)]
    traffic = 2 * codes.nbytes + sum(x.nbytes for x in inputs)
    return Work(lambda: ops.fp8.launch(mode, out, *inputs or [codes]), traffic)


@case("encoder forward")
def encoder(bench):
    ops, bf16, _ = tools(bench)
    tokens, start = bench.put(np.resize(bench.text, (32, 1024)), np.int32), bench.put([0], np.int32)
    out, wte = bf16(N, C), bf16(PADDED, C)

    def peer(torch, tensor):
        inputs = tensor(tokens), tensor(wte)
        return lambda: torch.nn.functional.embedding(*inputs)

    traffic = out.nbytes + len(np.unique(bench.text[:N])) * C * 2
    return Work(lambda: ops.encoder_forward(out, tokens, wte, None, start), traffic, peer=peer)


@case(f"cross-entropy with its gradient, {HEAD_ROWS} rows")
def cross_entropy(bench):
    ops, bf16, fp32 = tools(bench)
    losses, logits, targets = (
        fp32(HEAD_ROWS),
        bf16(HEAD_ROWS, PADDED),
        bench.put(bench.text[:HEAD_ROWS], np.int32),
    )

    def peer(torch, tensor):
        x, y = tensor(logits).requires_grad_(), tensor(targets).long()
        return lambda: torch.autograd.grad(torch.nn.functional.cross_entropy(x, y), x)

    return Work(
        lambda: ops.cross_entropy(losses, logits, targets, VOCAB, 1 / N),
        2 * logits.nbytes,
        peer=peer,
    )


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
    model = GPT2(config, ops, initial_weights(config, 0))
    grads, norm = Parameters(config, ops, ops.wide), fp32(1)
    grads.flat[...] = fp32(grads.flat.size)
    optimizer = OPTIMIZERS[name](model, 0.1, Recipe())
    optimizer.prepare(0, 1e-4, 1e-4, 1.0)
    flops = 12 * 5 * 60 * C**3 if name == "muon" else 0  # of the plain iteration
    return Work(lambda: optimizer.update(model, grads, norm), 34 * grads.flat.size, flops)


@case("layernorm backward with residual and dropout", backward=True)
@case("layernorm forward with residual and dropout", backward=False)
def layernorm_with_dropout(bench, backward):
    ops, bf16, fp32 = tools(bench)
    out, x, skip = (bf16(N, C) for _ in range(3))
    stats, gain, sums = fp32(N, 2), bf16(C), fp32(3, C)
    dropout = Dropout(0.1, 0, 1024, bench.put([1, 2, 3], np.uint32), bf16(N, C))
    if backward:
        arguments = skip, *sums, out, skip, x, stats, gain, False, dropout
        return Work(lambda: ops.residual_layernorm_backward(*arguments), 5 * x.nbytes)
    arguments = out, stats, x, skip, gain, gain, gain, dropout
    return Work(lambda: ops.residual_layernorm_forward(*arguments), 4 * x.nbytes)
