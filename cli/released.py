"""The names that release 0.1.0 had in train.py, found where they are now."""

from typing import Any

from . import commands, models, samples, scores, start


def moved_from_train(name: str) -> Any:
    for module in (commands, models, samples, scores, start):
        if not name.startswith("_") and hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module 'train' has no attribute {name!r}")
