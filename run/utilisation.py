"""How much of a card's peak a run uses, which llm.c calls MFU."""

import math
import re

from llmcupy.model.config import Config
from llmcupy.model.parameters import tensors

# NVIDIA's figures for dense bf16 products with fp32 sums, in TFLOP/s, by the card's whole name.
PEAKS = {
    r"A100[- ](SXM4-\d+GB|PCIE-40GB|80GB PCIe)": 312,
    r"H100 80GB HBM3|H200": 989,
    r"H100 PCIe": 756,
    r"H[12]00 NVL": 835,
    r"L40S": 362,
    r"GeForce RTX 4090": 165,
    r"B200": 2250,
}


def peak_tokens_per_s(
    description: str, config: Config, seq: int, tiles: float = 1, scored: int | None = None
) -> float:
    """If one card did only the model's matmuls, at bf16's peak. 0 if unknown, and in fp32.

    A sampled softmax has `scored` tokens in place of the vocabulary.
    """
    # A weight of a matmul takes 6 operations a token, forward and backward.
    matrices = [tensor.shape for tensor in tensors(config).values() if tensor.group == "matrix"]
    weights = sum(map(math.prod, matrices)) + (scored or config.vocab) * config.width
    attention = 6 * config.layers * seq * config.width * tiles  # skipped tiles are no work
    for name, peak in PEAKS.items():
        if re.match(f"NVIDIA ({name}), bf16", description):
            return peak * 1e12 / (6 * weights + attention)
    return 0
