"""The language of attention formulas: what it means, its slopes, and what it refuses."""

import math
import random
import re
import tracemalloc

import numpy as np
import pytest

from llmcupy import Mistake
from llmcupy.kernels.formula import code as formula_code
from llmcupy.kernels.formula import parser, tree, values
from llmcupy.kernels.formula.derivatives import derivative
from llmcupy.kernels.formula.names import formula_of, parse_learned
from llmcupy.kernels.formula.parser import parse, parse_activation
from llmcupy.kernels.formula.values import evaluate
from llmcupy.model.config import Config

from ..formulas import ALIBI, FORMS, PIECES, random_formula

# The language once more, in Python's own arithmetic, for formulas that these tests wrote.
PYTHON = {
    "relu": lambda x: max(x, 0),
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "softplus": lambda x: math.log(1 + math.exp(x)),
    "where": lambda condition, a, b: a if condition else b,
    **{name: getattr(math, name) for name in ("exp", "sqrt", "tanh")},
    "log": lambda x: math.log(x) if x else -math.inf,
}
SEEDS = range(40)


def places(seed):
    rng = np.random.default_rng(seed)
    for _ in range(5):
        i = int(rng.integers(30))
        j = int(rng.integers(i + 1))
        h, layer, same_doc = rng.integers([3, 4, 2]).tolist()
        place = {"s": rng.normal(), "i": i, "j": j, "n": i + 1, "h": h, "H": 3}
        yield place | {"layer": layer, "layers": 4, "same_doc": same_doc}


def value(node, place, learned=()):
    return float(evaluate(node, place | {"s": np.float64(place["s"])}, learned))


@pytest.mark.parametrize("form", FORMS)
def test_a_tree_means_what_python_means(form):
    for seed in SEEDS:
        text, learn = random_formula(form, seed)
        parsed = parse(text, tuple(dict(learn)))
        assert parsed.form == form
        starts = list(dict(learn).values())
        for place in places(seed):
            names = PYTHON | place | dict(learn) | {"inf": math.inf, "sum": lambda x: 2.5 + x}
            names["softmax"] = lambda x, sink=-math.inf: x + math.exp(sink)
            body, term, offset = (
                value(part, place, starts) for part in (parsed.body, parsed.term, parsed.offset)
            )
            ours = body + math.exp(offset) if form == "softmax" else body
            if form == "sum":
                ours /= offset + 2.5 + term
            if form == "sum" and parsed.term == parsed.body:
                names["sum"] = 2.5 + body
            names |= {name: np.float64(names[name]) for name in "ij"}  # so that 1 / 0 is inf
            with np.errstate(divide="ignore"):
                assert ours == pytest.approx(eval(text, names), rel=1e-12, abs=1e-14), text


@pytest.mark.parametrize("form", FORMS)
def test_slopes_by_finite_differences(form):
    step = 1e-6
    for seed in SEEDS:
        text, learn = random_formula(form, seed)
        body = parse(text, tuple(dict(learn))).body
        leaves = [tree.SCORE, *map(tree.learned, range(len(learn)))]
        for place in places(seed):
            point = np.array([place["s"], *dict(learn).values()])
            for leaf, nudge in zip(leaves, step * np.eye(len(point)), strict=True):
                above, below = (
                    value(body, place | {"s": x[0]}, x[1:]) for x in (point + nudge, point - nudge)
                )
                if above == below == -math.inf:  # a hidden key
                    continue
                ours = value(derivative(body, leaf), place, point[1:])
                assert ours == pytest.approx((above - below) / (2 * step), rel=1e-6, abs=1e-8), text


def test_the_random_formulas_use_the_whole_language():
    def ops(node):
        return {node.op}.union(*map(ops, node.args))

    seen = set()
    for seed in SEEDS:
        text, learn = random_formula("bare", seed)
        seen |= ops(parse(text, tuple(dict(learn))).body)
    assert seen == {*values.MEANINGS, "number", "variable", "learned"}


@pytest.mark.parametrize(
    ("text", "s", "expected", "slope"),
    [
        ("relu(s)", 0, 0, 0),
        ("relu(s)**2", -1, 0, 0),
        ("relu(s)**3", 2, 8, 12),
        ("sqrt(relu(s))", -1, 0, 0),
        ("relu(s)**0.5", -1, 0, 0),
        ("sqrt(s + abs(s))", -1, 0, 0),
        ("tanh(exp(s))", 1000, 1, 0),
        ("s + 1 / (1 + exp(s))", 1000, 1000, 1),
        ("where(s < 5, exp(s), 0)", 1000, 0, 0),
        ("where(s > 0, log(s), 0)", -1, 0, 0),
        ("-s**2", 3, -9, -6),
        ("2**-s", 1, 0.5, -0.5 * math.log(2)),
        ("0 < s <= 1", 2, 0, 0),
        ("0 < s <= 1", 1, 1, 0),
        ("softplus(s)", 1000, 1000, 1),
        ("s % 3", -1, 2, 1),
        ("7 % s", 3, 1, -2),
        ("s // -2", 3, -2, 0),
        ("s and 3", 2, 1, 0),
        ("0 or s", -5, 1, 0),
        ("not s", 0, 1, 0),
        ("1 != s == 2", 2, 1, 0),
        ("2 * s if s > 0 else -inf", 1, 2, 2),
    ],
)
def test_edges(text, s, expected, slope):
    body = parse(text).body
    assert value(body, {"s": s}) == pytest.approx(expected)
    assert value(derivative(body, tree.SCORE), {"s": s}) == pytest.approx(slope)


@pytest.mark.parametrize("text", ["x / (1 + exp(-1.702 * x))", "x * (1 + exp(-3 * x))**-1"])
def test_a_slope_is_right_in_fp32_where_exp_overflows(text):
    slope = derivative(parse_activation(text), tree.SCORE)
    x = np.linspace(-120, 120, 2401)
    narrow = evaluate(slope, {"s": x.astype(np.float32)})
    np.testing.assert_allclose(narrow, evaluate(slope, {"s": x}), atol=1e-5)


def test_a_long_formula_takes_no_more_memory_for_more_scores():
    slope = derivative(parse(" * ".join(["tanh(s + j)", "(s - i)"] * 15)).body, tree.SCORE)
    s = np.random.default_rng(0).normal(size=(2, 1000, 1000)).astype(np.float32)
    variables = {"s": s, "i": np.arange(1000)[:, None] / 999, "j": np.arange(1000) / 999}
    tracemalloc.start()
    values = evaluate(slope, variables)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * s.nbytes
    last_rows = variables | {"s": s[:, -9:], "i": variables["i"][-9:]}
    np.testing.assert_array_equal(values[:, -9:], evaluate(slope, last_rows))


@pytest.mark.parametrize("text", ["relu(s)", "min(s, 1)", "max(0, s)", "softplus(s)"])
def test_nan_stays_nan(text):
    assert math.isnan(value(parse(text).body, {"s": math.nan}))


def test_a_row_factor_times_its_rest_is_the_whole():
    for text in [*(random_formula("bare", seed)[0] for seed in SEEDS), "-relu(s)**2 / (b * j + 1)"]:
        names = tuple(name for name in "ab" if name in re.findall(r"\w+", text))
        body = parse(text, names).body
        for node in (body, derivative(body, tree.SCORE)):
            factor, rest = formula_code.split(node)
            assert not factor.uses(tree.SCORE, tree.variable("j"), formula_code.PRODUCT)
            for place in places(0):
                place |= {"scale": 0.25, "x": 4 * place["s"]}
                parts = [value(part, place, [0.8, 0.6]) for part in (factor, rest, node)]
                assert parts[0] * parts[1] == pytest.approx(parts[2])


def test_shared_branches_are_written_once():
    def length(depth):
        parsed = parse("log(2 + " * depth + "s" + ")" * depth)
        assert math.isfinite(value(derivative(parsed.body, tree.SCORE), {"s": 0.5}))
        return len(formula_code.defines(parsed)["GRAD_VALUES"])

    assert length(30) < 3.3 * length(10)


def test_a_scalar_that_only_a_comparison_reads_has_no_slope():
    body = parse("softmax(where(i - j < w, s, -1e30))", ("w",)).body
    assert derivative(body, tree.learned(0)) == tree.ZERO


def test_positions_are_compared_in_fp32():
    body = parse("0.1 * j <= 0.3").body
    assert 0.1 * 3 > 0.3 and value(body, {"s": 0, "j": 3}) == 1


@pytest.mark.parametrize("name", ["layer", "layers", "same_doc", "inf", "sink", "alibi"])
def test_a_learned_name_hides_a_newer_word(name):
    for text in name, f"softmax({name} * s)":
        assert formula_of(text, (name,)).body == parse(text.replace(name, "a"), ("a",)).body


def test_the_mlps_activation_has_only_x():
    assert value(parse_activation("relu(x)**2"), {"s": 3}) == 9
    with pytest.raises(Mistake, match="s cannot stand here, at character 5"):
        parse_activation("x * s")


def test_spelling_does_not_matter():
    assert parse(" relu( s )**2.0/(sum\t+ 1)\n") == formula_of("relu2")
    assert parse("relu(s) / n**0.5") == formula_of("relu")
    assert parse("s / sum(s)") == parse("s / (sum + 0)")
    assert parse("s if j else 0") == parse("where(j, s, 0)")
    assert formula_of("relu", alpha=0.25) != formula_of("relu")


@pytest.mark.parametrize(
    ("text", "problem", "character"),
    [
        ("relu(s)^2", "a power is", 8),
        ("gelu(s)", "gelu is unknown", 1),
        ("s + beta", "beta is unknown", 5),
        ("2 * softmax(s)", "softmax cannot stand here", 5),
        ("s / (1 + sum) + 1", "sum cannot stand here", 10),
        ("s / (n + sum)", "C must be a number", 6),
        ("max(s)", "takes 2", 1),
        ("relu(x=s)", "takes 1", 1),
        ("s is 1", "not part of the language", 1),
        ("s << 2", "not part of the language", 1),
        ("softmax(s, 0)", "softmax takes F and", 1),
        ("softmax(s, base=2)", "softmax takes F and", 1),
        ("softmax(s, sink=j)", "the sink must be", 17),
        ("softmax(s, sink=same_doc)", "the sink must be", 17),
        ("s / sum(s, s)", "sum cannot stand here", 5),
        ("s / (1 + sum(sum))", "sum cannot stand here", 14),
        ("s if j", "expected 'else'", 1),
        (" or ".join(["s"] * 70), "nests more than", 1),
        ("s + True", "not part of the language", 5),
        ("s + 1j", "not part of the language", 5),
        ("s.real", "not part of the language", 1),
        ("s * 1e999", "a number is at most", 5),
        ("relu(s", "never closed", 5),
        ("s \N{MINUS SIGN} 1", "is not allowed", 3),
        ("s # */ }", "is not allowed", 3),
        ("__import__('os')", "is not allowed", 12),
        ("-" * 400 + "s", "nests more than", 66),
    ],
)
def test_a_mistake_gets_its_place_and_the_allowed_names(text, problem, character):
    with pytest.raises(Mistake, match=problem) as caught:
        Config(1, 1, 16, attention=text)
    assert f"at character {character} of" in str(caught.value)
    assert "s i j n h H" in str(caught.value) and "softplus" in str(caught.value)


@pytest.mark.parametrize(
    ("attention", "learn", "problem"),
    [
        ("s" + " " * 500, (), "at most 500"),
        ("reul2", (), "relu2, sigmoid"),
        ("s", [("a", 1)], "does not use"),
        ("softmax", [("a", 1)], "does not use"),
        ("s * n", [("n", 1)], "cannot be learned"),
        ("s", [("a; b", 1)], "cannot be learned"),
        ("s", [(name, 1) for name in "abcdefgkl"], "at most 8"),
    ],
)
def test_other_mistakes(attention, learn, problem):
    with pytest.raises(Mistake, match=problem):
        Config(1, 1, 16, attention=attention, learn=learn)


@pytest.mark.parametrize("text", ["a", "a=", "a=x", "a=1,a=2", "a=nan", "a=1,"])
def test_learn_wants_names_and_numbers(text):
    with pytest.raises(Mistake, match="--learn"):
        parse_learned(text)


def test_a_name_brings_scalars_whose_starts_can_be_changed():
    config = Config(1, 1, 16, attention="consmax", learn=parse_learned("g = 50"))
    assert config.learn == (("b", 2), ("g", 50))
    assert config.attention_flags == '--attention "exp(s - b) / g" --temperature 1 --learn b=2,g=50'


def test_fuzzed_text_is_refused_or_becomes_plain_arithmetic():
    """No other error escapes, and none of the text reaches CUDA."""
    rng = random.Random(0)
    starts = [
        ALIBI,
        "relu(s)**2 / (1 + sum)",
        *(p.replace("X", "s").replace("Y", "j") for p in PIECES),
    ]
    scraps = [
        *"()*/+-<>=!%,. sjn019e_\0\n\\\"';#{é\x1b",
        "**",
        "sum",
        "lambda",
        " if ",
        "1e38",
        "0x1F",
    ]
    accepted = 0
    for _ in range(6000):
        text = rng.choice(starts)
        for _ in range(rng.randint(1, 3)):
            cut = rng.randrange(len(text) + 1)
            scrap = rng.choice(scraps) * rng.choice([0, 1, 1, 1, 200])
            text = text[:cut] + scrap + text[cut + rng.randint(0, 2) :]
        try:
            parsed = parse(text)
        except Mistake as error:
            assert str(error).replace("\n", "").isprintable()
            continue
        accepted += 1
        value(derivative(parsed.body, tree.SCORE), next(places(0)))
        code = " ".join(map(str, formula_code.defines(parsed).values()))
        words = set(re.findall(r"\b[A-Za-z_]\w*", code))
        words -= {*parser.RESERVED, "const", "float", "return", "language", "at", "x"}
        words -= {"scale", "divide", "power", "last_relu", "distance", "exact"}
        words -= {"add", "subtract", "multiply", "fmaf", "constants", "out", "INF"}
        words -= {"floor_divide", "modulo", *parser.MAY_BE_HIDDEN}
        words -= {"BARE", "SUM", "SOFTMAX", "True", "False"}
        assert all(word[0] == "t" and word[1:].isdecimal() for word in words), text
    assert accepted > 300
