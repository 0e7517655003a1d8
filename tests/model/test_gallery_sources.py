"""Lines of docs/attention.md against the definitions in their sources."""

import math
import re
import shlex

import numpy as np
import pytest

from llmcupy.kernels.library import causal_attention

from ..helpers import ROOT

PAGE = (ROOT / "docs/attention.md").read_text(encoding="utf-8")
T = 4


def flags_of(title):
    """The flags of each line that the gallery has under a title."""
    entry = re.search(rf"# \d+\. {title}.*\n(?:    #  .*\n)*((?:    python .*\n)+)", PAGE)
    lines = [shlex.split(line)[2:] for line in entry[1].splitlines()]
    return [dict(zip(words[::2], words[1::2], strict=True)) for words in lines]


def weights(text, heads=1, score=0.0):
    """(heads, queries, keys), where every score is the same. Value j is the unit vector j."""
    qkv = np.zeros((1, T, 3, heads, T))
    qkv[0, :, :2] = math.sqrt(score / math.sqrt(T))
    qkv[0, :, 2] = np.eye(T)[:, None]
    return causal_attention(qkv, text)[0][0].swapaxes(0, 1)


def alibi_slopes(heads):
    """A geometric series down to 2^-8 for a power of two. Any further heads lie between those."""
    power = 2 ** int(math.log2(heads))
    steps = [*range(1, power + 1), *np.arange(heads - power) + 0.5]
    return 2.0 ** (-8 * np.array(steps) / power)


@pytest.mark.parametrize(("line", "heads"), [(0, 8), (0, 12), (0, 15), (1, 4), (1, 16)])
def test_alibi_has_the_authors_slopes(line, heads):
    found = weights(flags_of("ALiBi")[line]["--attention"], heads)
    slopes = np.log(found[:, 1, 1] / found[:, 1, 0])
    np.testing.assert_allclose(slopes, alibi_slopes(heads), rtol=1e-4)


def test_the_name_alibi_keeps_its_own_slopes():
    found = weights("alibi", 12)
    slopes = np.log(found[:, 1, 1] / found[:, 1, 0])
    np.testing.assert_allclose(slopes, 2 ** (-8 * np.arange(1, 13) / 12), rtol=1e-4)


def test_sigmoid_has_one_bias_for_all_queries():
    found = weights(flags_of("Sigmoid")[0]["--attention"])[0]
    np.testing.assert_allclose(found, np.tril(np.ones((T, T))) / 1025, rtol=1e-5)


def test_qk_norm_starts_at_the_authors_gain():
    """Normalised, a score is sqrt(64) times a cosine."""
    (flags,) = flags_of("QK-norm")
    gain = float(flags["--learn"].removeprefix("a="))
    assert gain * math.sqrt(64) == pytest.approx(math.log2(1024**2 - 1024), abs=0.01)


def test_the_formula_for_twice_the_weights_gives_them():
    once, twice = re.search(r"twice the weights of `(.+?)`, write\s+`(.+?)`", PAGE).groups()
    np.testing.assert_allclose(weights(twice, score=1), 2 * weights(once, score=1), rtol=1e-6)
    assert weights(once, score=1)[0, 0, 0] == pytest.approx(0.5)
