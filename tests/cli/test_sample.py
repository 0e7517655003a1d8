"""Picking tokens, and `sample`."""

import numpy as np
import pytest

from llmcupy.model.sampling import Sampler, first_past

from ..helpers.running import FOR_GPU, TINY, call, workspace  # noqa: F401

TOKENS, CHANCES = [700, 3, 256, 255], np.array([0.5, 0.3, 0.15, 0.05])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, CHANCES),
        ({"top_k": 10**9}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 1e-29}, [1, 0, 0, 0]),
        ({"top_k": 2}, [5, 3, 0, 0]),
        ({"top_p": 0.85}, [10, 6, 3, 0]),
        ({"top_p": 0.45}, [1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.82}, [5, 3, 0, 0]),  # of the three, the first two hold 0.84
    ],
)
def test_tokens_come_as_often_as_they_should(options, expected):
    logits = np.full(768, -80, np.float32)
    logits[TOKENS], logits[701:] = np.log(CHANCES), 50  # padding, however likely, is never picked
    sampler, draws = Sampler(701, seed=0, **options), 3000
    counts = np.bincount([sampler.pick(logits) for _ in range(draws)], minlength=701)[TOKENS]
    chances = np.array(expected) / sum(expected)
    assert counts.sum() == draws
    assert (abs(counts - draws * chances) <= 4 * np.sqrt(draws * chances * (1 - chances))).all()


def test_no_mass_lands_on_a_weight_of_zero():
    weights = np.zeros(1000, np.float32)
    weights[[300, 600]] = 1
    assert [first_past(weights, mass) for mass in (0, 0.99, 1, 2, 2.01)] == [
        300,
        300,
        600,
        600,
        600,
    ]


def test_broken_logits_are_reported():
    with pytest.raises(FloatingPointError):
        Sampler(3, seed=0).pick(np.array([1, np.nan, 2], np.float32))


def test_half_a_character_is_never_printed(monkeypatch):
    call(f"{TINY} -x 0 -o run")
    tokens = [*"é🙂".encode(), 0xA9, *b"!", *"🙂".encode()[:2]]
    monkeypatch.setattr(Sampler, "generate", lambda *arguments: tokens)
    assert call("sample -e run --device cpu --prompt", "> ").stdout == "> é🙂!\n"


@pytest.mark.parametrize(
    "line",
    [f"{TINY} --width 32", pytest.param(f"{FOR_GPU} -t 16", marks=pytest.mark.gpu)],
    ids=["cpu", "cuda"],
)
@pytest.mark.parametrize("flags", ["-r 0 --rope 0", "-r 1"])
def test_a_model_recites_what_it_learnt_far_past_its_context(line, flags, tmp_path):
    (tmp_path / "text.txt").write_text("abcdefgé " * 200, "utf-8")
    call(f"{line} {flags} -x 120 -b 8 -u 10 -q 0 -v 0 -o run")
    device = "cuda" if "cuda" in line else "cpu"
    greedy = f"sample -e run -g 60 --sample-temperature 0 --device {device} --prompt"
    shown = call(greedy, "abc")
    assert shown.stdout == "abcdefgé " * 6 + "abc\n" and "tokens/s" in shown.stderr
    shown = call(greedy, "abcdefgé " * 3)
    assert (
        shown.stdout == "abcdefgé " * 9 + "\n"
        and "only the last 16 of the prompt's 30" in shown.stderr
    )


def test_top_k_and_top_p_reach_the_sampler():
    call(f"{TINY} -x 5 -o run")

    def sample(flags):
        return call(f"sample -e run --device cpu -g 40 {flags}").stdout

    greedy = sample("--sample-temperature 0")
    assert sample("--top-k 1") == sample("--top-p 0.001") == greedy != sample("")


def test_the_seed_decides_a_sample():
    call(f"{TINY} -x 5 -o run")
    texts = [
        call(f"sample -e run --device cpu --top-p 0.9 --top-k 999 --seed {seed}").stdout
        for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]
    assert (
        call("sample -e run --device cpu -g 0 --prompt <|endoftext|>").stdout == "<|endoftext|>\n"
    )
