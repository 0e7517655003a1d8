"""Seeded random attention formulas of all three forms, which stay finite and of moderate size."""

import random
import re

import numpy as np

from llmcupy.kernels.attention import Attention
from llmcupy.model.config import Config

FORMS = ["bare", "sum", "softmax"]
FORGETTING = 102
SOFTPICK = "relu(exp(s) - 1) / (1e-6 + sum(abs(exp(s) - 1)))"
ALIBI = "softmax(s - (i - j) * 2**(-8 * (h + 1) / H))"
# The published formulas that have no name here, with windows that suit a test's lengths.
GALLERY = [
    "softmax(50 * tanh(s / 50))",
    "softmax(a * log(n) * s)",
    "softmax(where(i - j < 100, s, -inf))",
    "softmax(where(j < 4 or i - j < 100, s, -inf))",
    "softmax(where(layer % 2 == 0 or i - j < 128, s, -inf))",
    "softmax(where(i // 256 == j // 256, s, -inf))",
    "softmax(where((i - j) % 2 == 0 and i - j < 200, s, -inf))",
    "softmax(where(same_doc, s, -inf))",
    "softmax(s, sink=b)",
    "softmax(s, sink=0)",
    SOFTPICK,
]
LEAVES = ["s", "s", "s", "a", "b", "0.7", "j / n", "(i - j) / 50", "h / H", "1 / sqrt(n)"]
LEAVES += ["(layer + 1) / layers", "same_doc"]
# Between them, every function and operator of the language. X and Y stand for further pieces.
PIECES = [
    "X + Y",
    "X - Y",
    "-X",
    "X * tanh(Y)",
    "X / (1 + Y**2)",
    "relu(X)",
    "sqrt(1 + abs(X))",
    "exp(tanh(X))",
    "log(1 + softplus(X))",
    "sigmoid(X)",
    "min(X, Y + 0.3)",
    "max(X, Y - 0.3)",
    "tanh(X)**3",
    "(1 + abs(X))**sigmoid(Y)",
    "where(i - j < 9, X, Y)",
    "X * (j >= 2) + Y * (h <= 0) * (i > 3)",
    "X if (i - j) % 3 == 0 or i // 7 != j // 7 else Y",
    "X + (not same_doc and j > 1) * Y",
    "X * tanh(1 / (i - j)) + Y * sigmoid(2 / j - 1 / n)",
]
# These may overflow, or have poles and NaNs.
WILD = ["X + Y", "X - Y", "X * Y", "X / Y", "X**Y", "X**2", "X**-3", "X // Y", "X % Y", "-X"]
WILD += ["exp(9 * X)", "log(X)", "sqrt(X)", "abs(X)", "relu(X)", "X < Y", "X == Y", "X - inf"]
WILD += ["where(X, Y, X)", "(i - j) % 50", "max(X, Y)", "X >= Y"]

# A window, a gap, a first row with no key, a hidden head, masked first tokens, a growing window.
MASKS = ["i - j < 20", "i - j >= 8", "j < i", "h >= 1", "j >= 5", "i - j < sqrt(n)"]
MASKS += ["same_doc", "layer % 2 == 0 or j < 2 or i - j < 9", "i // 16 == j // 16"]
MASKED = {
    "softmax": ["where(M, X, -1e30)", "where(M, X, -3e38)", "X + log(M)", "where(M, X, -inf)"],
    "other": ["where(M, X, 0)", "(X) * (M)"],
}


def masked(rng, form, body):
    way = rng.choice(MASKED.get(form, MASKED["other"]))
    return way.replace("M", rng.choice(MASKS)).replace("X", body)


def piece(rng, depth, pieces=PIECES, leaves=LEAVES):
    if not depth:
        return rng.choice(leaves)
    return re.sub(
        "[XY]", lambda _: f"({piece(rng, depth - 1, pieces, leaves)})", rng.choice(pieces)
    )


def random_formula(form, seed):
    """Its text, and its learned scalars with their first values.

    An odd seed brings a mask, and every third a sink or a divisor's own term. From the seed
    FORGETTING on, they draw `forget`.
    """
    rng = random.Random(f"{form} {seed}")
    leaves = LEAVES + ["tanh(forget)", "forget / (9 + forget)"] * 4 * (int(seed) >= FORGETTING)
    body = f"{piece(rng, 2, PIECES, leaves)} + a * s"
    if int(seed) >= FORGETTING:
        body += rng.choice([" - forget", " - log(1 + forget)", " * exp(-forget)"])
    if form == "sum":
        body = f"softplus({body})"
    if int(seed) % 2:
        body = masked(rng, form, body)
    extra = int(seed) % 3 == 1
    if form == "bare":
        text = f"({body}) * {rng.choice(['1 / n', 'b / sqrt(n)', '0.1'])}"
    elif form == "sum":
        total = f"sum(softplus({piece(rng, 1, PIECES, leaves)} - b * s))" if extra else "sum"
        text = f"{body} / ({rng.choice(['c', 'c', '0.5'])} + {total})"
    else:
        text = f"softmax({body}, sink=c * (h + layer) / H)" if extra else f"softmax({body})"
    return text, scalars_in(text)


def scalars_in(text):
    starts = {"a": 0.8, "b": -0.6, "c": 1.3, "g": 2.0}
    return tuple(item for item in starts.items() if re.search(rf"\b{item[0]}\b", text))


def random_documents(rng, B, T, length=20):
    """Each token's document. Their lengths are random, with this mean."""
    return (rng.random((B, T)) < 1 / length).cumsum(1)


def attention_of(name):
    """Config's arguments for a name, a formula, or a random one such as "sum-3"."""
    form, _, seed = name.partition("-")
    if form in FORMS and seed.isdecimal():
        text, learn = random_formula(form, seed)
        return {"attention": text, "learn": learn}
    return {"attention": name, "learn": scalars_in(name)}


def randoms(seeds):
    return [f"{form}-{seed}" for form in FORMS for seed in seeds]


def random_rates(rng, B, T, H):
    """Of forgetting. Each head's are about a quarter of those of the head before."""
    return rng.exponential(size=(B, T, H)) * 4.0 ** -(np.arange(H) % 4 + 1)


def kind_of(name, H, D):
    return Config(1, H, H * D, temperature=0.7, alpha=0.6, rope=False, **attention_of(name))


def call_of(config, **fields):
    """The config's attention as the operations take it, in the second of three layers."""
    alpha = config.alpha if config.attention == "relu" else None
    return Attention(config.weighting, config.temperature, alpha, layer=1, layers=3, **fields)
