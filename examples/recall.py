"""Compare three attentions on multi-query associative recall (Arora et al., 2023).

A sequence gives each of some keys a value, and then asks for the keys in another order:

    inputs    c 7 a 2 b 5 a 2 c 7 b 5
    targets   . . . . . . 2 . 7 . 5 .      a dot is -1, which is not scored
"""

import argparse

import numpy as np

from llmcupy.api import train

parser = argparse.ArgumentParser(description="Train three attentions to recall keys' values.")
parser.add_argument("--pairs", type=int, default=8, help="keys in a sequence")
parser.add_argument("--steps", type=int, default=600)
args = parser.parse_args()

KEYS = 32  # ids from 0. The values' ids follow theirs
VALUES = 32
BATCH = 64
rng = np.random.default_rng(0)


def recall_task(examples: int) -> tuple[np.ndarray, np.ndarray]:
    keys = rng.random((examples, KEYS)).argsort()[:, : args.pairs]  # no key comes twice
    values = KEYS + rng.integers(VALUES, size=keys.shape)
    given = np.stack([keys, values], axis=-1)  # (examples, pairs, 2)
    asked = np.array([rng.permutation(pairs) for pairs in given])
    inputs = np.hstack([given, asked]).reshape(examples, -1)
    targets = np.full_like(inputs, -1)
    targets[:, 2 * args.pairs :: 2] = asked[..., 1]  # at each key that is asked for, its value
    return inputs, targets


data = {"train_data": recall_task(args.steps * BATCH), "val_data": recall_task(1024)}
model = {"layers": 2, "heads": 2, "width": 64}
recipe = {"optimizer": "muon", "batch": BATCH, "val_every": 50}
for attention in ("softmax", "relu", "relu2"):
    run = train(attention=attention, **data, **model, **recipe)
    accuracy = run.history[-1]["val_accuracy"]
    print(f"{attention:8} {accuracy:6.1%} right, in {run.folder}")
