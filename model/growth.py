"""--grow-at N: before step N, training runs only every third layer and the last.

A young model has little use for depth, and so gets its first steps at less cost. A layer that waits
has projections of 0 and adds nothing to the stream, so the model is whole at every step.
"""

from llmcupy.model.model import Model
from llmcupy.model.tensors import Weights

STRIDE = 3
COPY = False
PROJECTIONS = ("attprojw", "fcprojw")


def late_layers(layers: int) -> tuple[int, ...]:
    return tuple(layer for layer in range(layers - 1) if layer % STRIDE)


def silence_late_layers(weights: Weights, layers: int) -> None:
    for layer in late_layers(layers):
        for name in PROJECTIONS:
            weights[f"h.{layer}.{name}"][...] = 0


def wake_late_layers(model: Model) -> None:
    """Each starts from what the trained layer below it has learned, but for what it writes."""
    for layer in late_layers(model.config.layers) if COPY else ():
        for name in model.table:
            own = name.removeprefix(f"h.{layer}.")
            if own != name and own not in (*PROJECTIONS, "attprojb", "fcprojb"):
                for group in model.master, model.params:
                    group.padded[name][...] = group.padded[f"h.{layer - layer % STRIDE}.{own}"]
