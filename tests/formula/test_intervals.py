"""An interval holds every value and slope of a formula, and a dead tile has only zeros."""

import random
import re

import numpy as np
import pytest

from llmcupy.kernels.formula import intervals, tiles, tree
from llmcupy.kernels.formula.derivatives import derivative
from llmcupy.kernels.formula.names import NAMED, formula_of
from llmcupy.kernels.formula.parser import parse
from llmcupy.kernels.formula.tiles import can_skip, is_dead
from llmcupy.kernels.formula.values import evaluate

from ..formulas import FORGETTING, FORMS, WILD, piece, random_formula

SIDE = 8  # of a tile here
LEAVES = [tree.SCORE, tree.FORGET, *map(tree.learned, range(3))]


def random_tiles(rng, count=48):
    """The limits of some tiles, and every pair within them, with scores that reach the limit."""
    query = rng.integers(1, 40, (count, 1, 1)) * SIDE
    key = query - SIDE * rng.integers(1, query // SIDE + 1)
    limit = 10 ** rng.uniform(-2, 1.7, query.shape)
    same_low, same_high = np.sort(rng.integers(0, 2, (2, *query.shape)), axis=0)
    shared = {"h": rng.integers(0, 4, query.shape), "H": 4, "layer": 1, "layers": 3}
    limits = {"i_low": query, "i_high": query + SIDE - 1, "j_low": key, "j_high": key + SIDE - 1}
    limits |= {"same_low": same_low, "same_high": same_high}
    limits |= {"s_limit": limit, "diagonal_limit": limit, "s": limit}

    i = query + np.arange(SIDE)[:, None]
    shares = rng.uniform(-1.3, 1.3, (count, SIDE, SIDE)).clip(-1, 1)
    shares[:, 0, 0] = 0
    pairs = {"i": i, "n": i + 1, "j": key + np.arange(SIDE), "s": limit * shares}
    pairs["same_doc"] = rng.integers(same_low, same_high + 1, shares.shape)
    limits["forget_low"], limits["forget_high"] = np.sort(
        10 ** rng.uniform(-2, 3, (2, *query.shape)), axis=0
    )
    pairs["forget"] = rng.uniform(limits["forget_low"], limits["forget_high"], shares.shape)
    return limits | shared, pairs | shared, list(rng.normal(size=(3, *query.shape)))


def share_known(node, rng):
    """Checks the bounds, and returns how many of them were numbers."""
    limits, pairs, learned = random_tiles(rng)
    span = intervals.interval(node, tiles.ranges())
    low, high = (evaluate(bound, limits, learned) for bound in span)
    values = evaluate(node, pairs, learned)
    unknown = np.isnan(low) & np.isnan(high)
    assert (unknown | (low <= values) & (values <= high)).all()
    return 1 - unknown.mean()


@pytest.mark.parametrize("form", FORMS)
def test_an_interval_holds_every_value_and_slope(form):
    rng = np.random.default_rng(0)
    known = []
    for seed in [*range(30), *range(FORGETTING, FORGETTING + 10)]:
        text, learn = random_formula(form, seed)
        parsed = parse(text, tuple(dict(learn)))
        for part in {parsed.body, parsed.term}:
            for node in {part, *(derivative(part, leaf) for leaf in LEAVES)}:
                known.append(share_known(node, rng))
    assert np.mean(known) > 0.9  # bounds that were all NaN would hold anything


def test_poles_overflows_and_nans_are_held_or_unknown():
    rng = np.random.default_rng(0)
    known = []
    for seed in range(400):
        text = f"{piece(random.Random(seed), 2, WILD)} + 0 * a * b"
        known.append(share_known(parse(text, ("a", "b")).body.args[0], rng))
    assert 0.4 < np.mean(known) < 1


@pytest.mark.parametrize(
    ("text", "some_die"),
    [
        ("relu2-alibi", True),
        ("relu2-fox", True),
        ("fox", True),
        ("softmax(s + forget)", False),
        ("relu(a * s - (i - j) * softplus(b))**1.5", True),
        ("softmax(s - (i - j) * 2**-h)", True),
        ("softmax(where(i // 20 == j // 20, s, -1e30))", True),
        ("softmax(s if j < 4 or (i - j) % 100 < 30 else -inf, sink=b)", True),
        ("sigmoid(s) * same_doc / (1 + sum)", True),
        ("relu(s - (i - j)) / (1 + sum(relu(s - (i - j) / 4)))", True),
        ("relu(s - (i - j)) / (1e-6 + sum(abs(exp(s) - 1)))", False),  # zero weights feed the sum
        ("softmax(where(i - j >= 400, s, -1e30))", False),  # all of a row's keys weigh the same
        ("a * s * (j < 0)", True),
    ],
)
def test_a_dead_tile_adds_nothing(text, some_die):
    parsed = formula_of(text, tuple(n for n in "ab" if n in formula_words(text)))
    limits, pairs, learned = random_tiles(np.random.default_rng(0), 400)
    dead = evaluate(is_dead(parsed), limits, learned).reshape(-1) != 0
    assert dead.any() == some_die

    def on_dead_tiles(node, **changes):
        values = evaluate(node, pairs | changes, learned)
        return np.broadcast_to(values, pairs["s"].shape)[dead]

    if parsed.form == "softmax":
        own_key = on_dead_tiles(parsed.body, j=pairs["i"], same_doc=1, forget=0, s=-limits["s"])
        assert not np.exp((on_dead_tiles(parsed.body) - own_key).astype(np.float32)).any()
        return
    for part in parsed.body, parsed.term:
        for node in part, *(derivative(part, leaf) for leaf in LEAVES):
            assert not on_dead_tiles(node).any()


def formula_words(text):
    return re.findall(r"\w+", text)


def test_a_weight_of_0_with_a_slope_is_alive():
    parsed = parse("a * sigmoid(s - (i - j))", ("a",))
    limits, _, _ = random_tiles(np.random.default_rng(0))
    assert not evaluate(is_dead(parsed), limits, [0.0]).any()


def test_only_masks_and_positions_bring_skipping():
    texts = [*NAMED, "softmax(where(h < 2, s, -inf))", "softmax(s, sink=0)", "s * (s > 1)"]
    skipping = [text for text in texts if can_skip(formula_of(text))]
    assert skipping == [
        "alibi",
        "relu-alibi",
        "relu2-alibi",
        "fox",
        "relu2-fox",
        "softmax(where(h < 2, s, -inf))",
    ]
