"""How good a model is: its loss on validation tokens, and its accuracy on HellaSwag."""

from functools import cache

import numpy as np

from . import gpt2, hellaswag, loader, shards
from .flags import Settings
from .progress import counted
from .ranks import Ranks


def mean_loss(
    scorer: gpt2.Scorer, tokens: shards.Tokens, s: Settings, world: Ranks
) -> tuple[float, int]:
    """The loss and the number of tokens scored. Each rank takes its share."""
    total = 0.0
    count = 0
    share = loader.validation_batches(tokens, s.batch, s.seq, s.val_tokens, world.rank, world.size)
    for inputs, targets in share:
        total += float(scorer.losses(inputs, targets).sum(dtype=np.float64))
        count += int((targets >= 0).sum())
    total = sum(world.gather(total))
    count = sum(world.gather(count))
    return total / count, count


def count_correct(model: gpt2.GPT2, examples: list[hellaswag.Example], seq: int) -> int:
    scorer = cache(lambda rows, length: gpt2.Scorer(model, rows, length))
    correct = 0
    for example in counted(examples):
        longest = len(example.context) + max(map(len, example.endings))
        length = min(seq, 1 << longest.bit_length())  # few shapes, little padding
        inputs, targets = example.rows(length)
        losses = scorer(*inputs.shape).losses(inputs, targets).sum(1) / (targets >= 0).sum(1)
        correct += losses.argmin() == example.label
    return correct
