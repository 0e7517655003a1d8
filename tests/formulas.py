"""Seeded random attention formulas of all three forms, which stay finite and of moderate size."""

import random
import re

from model.config import Config

FORMS = ["bare", "sum", "softmax"]
ALIBI = "softmax(s - (i - j) * 2**(-8 * (h + 1) / H))"
LEAVES = ["s", "s", "s", "a", "b", "0.7", "j / n", "(i - j) / 50", "h / H", "1 / sqrt(n)"]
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
]

# A window, a gap, a first row with no key, a hidden head, masked first tokens, a growing window.
MASKS = ["i - j < 20", "i - j >= 8", "j < i", "h >= 1", "j >= 5", "i - j < sqrt(n)"]
MASKED = {
    "softmax": ["where(M, X, -1e30)", "where(M, X, -3e38)", "X + log(M)"],
    "other": ["where(M, X, 0)", "(X) * (M)"],
}


def masked(rng, form, body):
    way = rng.choice(MASKED.get(form, MASKED["other"]))
    return way.replace("M", rng.choice(MASKS)).replace("X", body)


def piece(rng, depth):
    if not depth:
        return rng.choice(LEAVES)
    return re.sub("[XY]", lambda _: f"({piece(rng, depth - 1)})", rng.choice(PIECES))


def random_formula(form, seed):
    """Its text, and its learned scalars with their first values. An odd seed brings a mask."""
    rng = random.Random(f"{form} {seed}")
    body = f"{piece(rng, 2)} + a * s"
    if form == "sum":
        body = f"softplus({body})"
    if int(seed) % 2:
        body = masked(rng, form, body)
    if form == "bare":
        text = f"({body}) * {rng.choice(['1 / n', 'b / sqrt(n)', '0.1'])}"
    elif form == "sum":
        text = f"{body} / ({rng.choice(['c', 'c', '0.5'])} + sum)"
    else:
        text = f"softmax({body})"
    starts = {"a": 0.8, "b": -0.6, "c": 1.3}
    return text, tuple(item for item in starts.items() if re.search(rf"\b{item[0]}\b", text))


def attention_of(name):
    """Config's arguments for a name, a formula, or a random one such as "sum-3"."""
    form, _, seed = name.partition("-")
    if form in FORMS and seed.isdecimal():
        text, learn = random_formula(form, seed)
        return {"attention": text, "learn": learn}
    return {"attention": name}


def randoms(seeds):
    return [f"{form}-{seed}" for form in FORMS for seed in seeds]


def kind_of(name, H, D):
    return Config(1, H, H * D, temperature=0.7, alpha=0.6, rope=False, **attention_of(name))
