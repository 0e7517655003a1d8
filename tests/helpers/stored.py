"""Random stored models, and the means to run and compare them."""

import numpy as np

from llmcupy import api
from llmcupy.kernels.choice import open_backend
from llmcupy.model.config import Config
from llmcupy.model.formats.files import StoredModel
from llmcupy.model.parameters import shapes

CLASSIC = Config(layers=2, heads=2, width=8, vocab=257, context=6, rope=False)


def random_model(config=CLASSIC, tokenizer=None):
    """Large weights and no zero bias, so that any mix-up shows in the loss."""
    rng = np.random.default_rng(0)
    weights = {
        name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes(config).items()
    }
    for name in weights:
        if name.endswith("learned"):  # they may be divisors
            weights[name] = 1 + abs(weights[name])
    return StoredModel(config, weights, tokenizer)


def on_cpu(stored):
    return api.Model(stored, open_backend("cpu"))


def assert_same(loaded, stored):
    assert (loaded.config, loaded.tokenizer) == (stored.config, stored.tokenizer)
    np.testing.assert_equal(loaded.weights, stored.weights)
