"""Compare three attentions on multi-query associative recall (Arora et al., 2023).

A sequence gives each of some keys a value, and then asks for the values by their keys:

    inputs    c 7 a 2 b 5 a c a b b c
    targets   . . . . . . 2 7 2 5 5 7    a dot is -1, which is not scored
"""

import argparse

import numpy as np

from llmcupy.api import train

SYMBOLS = 32  # there are so many keys, and as many values, whose ids come after the keys'
BATCH = 32

parser = argparse.ArgumentParser(description="Train three attentions to recall values by key.")
parser.add_argument("--pairs", type=int, default=8, choices=range(1, SYMBOLS + 1), metavar="N")
parser.add_argument("--steps", type=int, default=1000)
args = parser.parse_args()
rng = np.random.default_rng(0)


def recall_task(examples: int) -> tuple[np.ndarray, np.ndarray]:
    inputs = np.empty((examples, 4 * args.pairs), int)
    targets = np.full_like(inputs, -1)
    half = 2 * args.pairs
    for row in range(examples):
        keys = rng.permutation(SYMBOLS)[: args.pairs]
        values = SYMBOLS + rng.integers(SYMBOLS, size=args.pairs)
        asked = rng.integers(args.pairs, size=half)
        inputs[row, 0:half:2] = keys
        inputs[row, 1:half:2] = values
        inputs[row, half:] = keys[asked]
        targets[row, half:] = values[asked]
    return inputs, targets


# A run is one epoch, so no sequence is seen twice.
data = {"train_data": recall_task(args.steps * BATCH), "val_data": recall_task(8 * BATCH)}
model = {"layers": 2, "heads": 2, "width": 64, "qk_norm": True, "temperature": 1}
recipe = {"optimizer": "muon", "learning_rate": 1e-3, "muon_lr": 3e-3, "batch": BATCH}
for attention in ("softmax", "relu", "relu2"):
    run = train(attention=attention, val_every=100, **data, **model, **recipe)
    curve = [f"{row['val_accuracy']:4.0%}" for row in run.history if "val_accuracy" in row]
    print(f"{attention:7} accuracy every 100 steps:", *curve)
