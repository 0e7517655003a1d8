"""Whole steps of GPT-2 124M at each length of sequence, with and without tiles to leave out."""

import importlib.util
import statistics
import time
from dataclasses import replace

import numpy as np

from llmcupy.kernels.fast.backend import FastBackend
from llmcupy.kernels.formula.names import default_temperature
from llmcupy.model.config import Config
from llmcupy.model.formats.load import load_model
from llmcupy.model.model import Model
from llmcupy.model.optimizer import Recipe
from llmcupy.model.parameters import initial_weights
from llmcupy.model.step import Trainer

TOKENS = 32768  # in a step
LENGTHS = [1024, 2048, 4096, 8192, 16384, 32768]
WINDOW = 512
ATTENTIONS = {
    "softmax": "softmax",
    f"window of {WINDOW}": f"softmax(where(i - j < {WINDOW}, s, -inf))",
    "alibi": "alibi",
    "relu2-alibi": "relu2-alibi",
}


def tokens_per_s(step):
    """From the median step, after some that compile."""
    seconds = []
    for _ in range(11):
        began = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - began)
    return TOKENS / statistics.median(seconds[3:])


def batch(text, T):
    tokens = np.resize(text, TOKENS + 1).astype(np.int64)
    return tokens[:-1].reshape(-1, T), tokens[1:].reshape(-1, T)


def ours(model, text, T):
    trainer = Trainer(model, TOKENS // T, T, Recipe())
    inputs, targets = batch(text, T)

    def step():
        trainer.start_step(inputs, targets, 0, lr=0)
        trainer.finish_step()

    return tokens_per_s(step)


def flex(text, T, layers=12):
    """The same model and window in PyTorch: autocast, fused AdamW, each block compiled."""
    import torch
    from torch import nn
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def in_window(b, h, i, j):
        return (j <= i) & (i - j < WINDOW)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.to_qkv = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 2304))
            self.project = nn.Linear(768, 768)
            up, down = nn.Linear(768, 3072), nn.Linear(3072, 768)
            self.mlp = nn.Sequential(nn.LayerNorm(768), up, nn.GELU("tanh"), down)

        def forward(self, x, cos, sin, mask):
            def turned(heads):
                a, b = heads.chunk(2, -1)
                return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(heads.dtype)

            q, k, v = self.to_qkv(x).unflatten(-1, (3, 12, 64)).permute(2, 0, 3, 1, 4)
            y = flex_attention(turned(q), turned(k), v, block_mask=mask)
            x = x + self.project(y.transpose(1, 2).flatten(2))
            return x + self.mlp(x)

    torch.compiler.reset()
    with torch.device("cuda"):
        inputs, targets = map(torch.tensor, batch(text, T))
        angles = torch.outer(torch.arange(T), 10000 ** -torch.arange(0, 1, 1 / 32))
        blocks = [torch.compile(Block(), dynamic=False) for _ in range(layers)]
        table, norm = nn.Embedding(50304, 768), nn.LayerNorm(768)
    nn.init.normal_(table.weight, std=0.02)
    shared = angles.cos(), angles.sin(), create_block_mask(in_window, None, None, T, T, "cuda")
    weights = list(nn.ModuleList([table, norm, *blocks]).parameters())
    optimizer = torch.optim.AdamW(weights, lr=1e-5, fused=True)

    @torch.compile(dynamic=False)
    def loss_of(x):
        logits = norm(x).flatten(0, 1) @ table.weight.T
        return nn.functional.cross_entropy(logits, targets.flatten())

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            x = table(inputs)
            for block in blocks:
                x = block(x, *shared)
            loss = loss_of(x)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return tokens_per_s(step)


def measure(device, text, trained):
    """Each curve's tokens/s. What a fading attention skips depends on its `trained` weights."""
    stored = {model.config.attention: model for model in map(load_model, trained)}
    plain = Config(12, 12, 768)
    new_weights = initial_weights(plain, 0)
    curves = {}
    for name, attention in ATTENTIONS.items():
        temperature = default_temperature(attention)
        config, weights = replace(plain, attention=attention, temperature=temperature), new_weights
        if attention in stored:
            config, weights, _ = stored[attention]
            name += ", trained"
        model = Model(config, FastBackend(device), weights)
        curves[name] = []
        for T in LENGTHS:
            curves[name].append(ours(model, text, T))
            device.close()
    if importlib.util.find_spec("torch"):
        curves[f"window of {WINDOW}, FlexAttention"] = [flex(text, T) for T in LENGTHS]
    return curves


def report(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), dpi=130, layout="constrained")
    panel = figure.subplots()
    print(f"{'T':32}" + "".join(f"{T:10}" for T in LENGTHS))
    for name, rates in curves.items():
        print(f"{name:32}" + "".join(f"{rate:10,.0f}" for rate in rates))
        style = "s--" if "Flex" in name else "o-"
        panel.plot(LENGTHS, np.array(rates) / 1000, style, markersize=4, label=name)
    panel.set_xscale("log", base=2)
    panel.set_xticks(LENGTHS, map(str, LENGTHS))
    panel.set(xlabel=f"tokens in a sequence ({TOKENS:,} in a step)", ylim=0)
    panel.set_ylabel("thousands of tokens/s")
    panel.grid(alpha=0.3)
    panel.legend(frameon=False, loc="lower left")
    figure.savefig(path)
