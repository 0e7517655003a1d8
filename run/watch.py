"""`--watch 1`: what each layer's attention does, worked out on the host from its q and k."""

from collections.abc import Iterator

import numpy as np

from . import Site, Trainer, activations, gpt2, loader, reference, shards
from .session import Record

PAIRS = 2**16  # of a query and a key, for each head. This bounds the host's work


def attention_of(
    model: gpt2.GPT2, acts: activations.Activations, layer: int, rows: reference.Array
) -> reference.AttentionWeights:
    """For some queries of the first sequence in `acts`. The kernels never hold these weights."""
    read = model.ops.read
    q, k, _ = reference.by_head(read(acts.layers[layer].attention.qkv[:1]))
    q = q[:, :, rows].astype(np.float32)
    scalars = model.master.layers[layer].learned
    learned = None if scalars is None else read(scalars)
    documents = None if acts.documents is None else read(acts.documents[:1])
    site = Site(layer, model.config.layers, documents)
    return reference.AttentionWeights(q, k.astype(np.float32), model.config, learned, site, rows)


def figures(attention: reference.AttentionWeights) -> Record:
    """Over all heads and the chosen rows. Entropy and distance leave out rows of only zeros."""
    w = attention.w[0]
    distances = attention.variables["i"] - attention.variables["j"]
    shares = np.abs(w)
    shares /= shares.sum(-1, keepdims=True).clip(min=1e-37)
    live_rows = max(shares.sum(), 1)
    return {
        "zeros": 1 - np.count_nonzero(w != 0) / (len(w) * attention.past.sum()),
        "row_total": w.sum(-1).mean(),
        "entropy": abs(np.vdot(shares, np.log(shares + 1e-30))) / live_rows,
        "first_key": w[..., 0].mean(),
        "distance": np.vdot(shares.sum(0), distances) / live_rows,
        "max_score": attention.variables["s"][0].max(0)[attention.past].max(),
    }


def watch(trainer: Trainer, tokens: shards.Tokens, has_stepped: bool) -> Iterator[Record]:
    """A record for each layer, from the first sequence of `tokens` and the last step's gradient."""
    batches = loader.validation_batches(tokens, trainer.batch, trainer.acts.seq)
    trainer.losses(*next(batches))  # as a validation does, so with no dropout and no FP8
    # The middles of equal stretches. An odd number of them keeps out of step with a mask's period.
    length = min(len(tokens) - 1, trainer.acts.seq)
    count = min(length, max(PAIRS // length, 4) | 1)
    rows = ((np.arange(count) + 0.5) * length / count).astype(int)
    for layer in range(trainer.model.config.layers):
        attention = attention_of(trainer.model, trainer.acts, layer, rows)
        record: Record = {name: float(value) for name, value in figures(attention).items()}
        if has_stepped:
            own = [g for name, g in trainer.grads.padded.items() if name.startswith(f"h.{layer}.")]
            squares = sum(float(np.vdot(g, g)) for g in map(trainer.ops.read, own))
            record["gradient_norm"] = trainer.share * squares**0.5
        for name, values in zip(attention.formula.learned, attention.learned, strict=True):
            record[f"learned_{name}"] = values.reshape(-1).tolist()
        yield {"layer": layer} | record
