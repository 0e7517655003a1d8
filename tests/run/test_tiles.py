"""A run that leaves out tiles says so, and has the losses of one that does not."""

import pytest

from llmcupy.kernels.fast.backend import FastBackend
from llmcupy.model.config import Config
from llmcupy.run.utilisation import peak_tokens_per_s

from ..helpers.running import TINY, call, logged, workspace  # noqa: F401

WINDOW = "softmax(where(layer == 0 or i - j < 9, s, -inf))"


@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_a_run_logs_its_share_of_tiles_and_keeps_its_losses(device, dtype, monkeypatch):
    monkeypatch.setattr("llmcupy.run.models.open_backend", lambda *arguments: FastBackend(device))
    line = f"{TINY} --heads 1 -b 1 -t 192 -x 2 -m 1 --dtype {dtype} --attention"
    assert "92% of the tiles" in call(line, WINDOW, "-o", "sparse").stderr
    assert logged("sparse", "tiles") == [(0, 0.9167), (1, 0.9167)]  # 6 and 5, of 6 a layer

    monkeypatch.setenv("LLMCUPY_SKIP_TILES", "0")
    assert "tiles" not in call(line, WINDOW, "-o", "dense").stderr
    for name in "loss", "norm", "val_loss":
        assert logged("sparse", name) == logged("dense", name) != []


def test_utilisation_counts_no_skipped_tile():
    def operations(tiles):
        card = "NVIDIA H100 80GB HBM3, bf16, Hopper kernels"
        return 989e12 / peak_tokens_per_s(card, Config(12, 12, 768), 8192, tiles)

    assert operations(1) - operations(0.25) == pytest.approx(0.75 * 6 * 12 * 8192 * 768)


def test_utilisation_counts_only_the_tokens_that_are_scored():
    card = "NVIDIA H100 80GB HBM3, bf16, Hopper kernels"
    sampled = peak_tokens_per_s(card, Config(12, 12, 768), 1024, scored=4096)
    assert sampled == peak_tokens_per_s(card, Config(12, 12, 768, vocab=4096), 1024)
