"""`--watch 1`: what each layer's attention does, worked out on the host from its q and k."""

from collections.abc import Iterator

import numpy as np

from llmcupy.data import loader, shards
from llmcupy.kernels.arrays import Array
from llmcupy.kernels.attention import AttentionWeights, by_head, scores_of
from llmcupy.model.gpt2 import GPT2
from llmcupy.model.step import Trainer
from llmcupy.run.folder import Row

PAIRS = 2**16  # of a query and a key, for each head. This bounds the host's work


def attention_of(network: GPT2, layer: int, rows: Array) -> AttentionWeights:
    """For some queries of the last forward's first sequence. No kernel holds these weights."""
    read = network.ops.read
    part = network.blocks[layer].attention
    q, k, _ = by_head(read(part.qkv[:1]))
    scores = scores_of(q[:, :, rows].astype(np.float32), k.astype(np.float32))
    on_host = part.call
    if on_host.learned is not None:
        on_host = on_host._replace(learned=read(on_host.learned))
    if on_host.documents is not None:
        on_host = on_host._replace(documents=read(on_host.documents[:1]))
    if on_host.sums is not None:
        on_host = on_host._replace(sums=read(on_host.sums[:1]))
    return AttentionWeights(scores, on_host, rows)


def figures(attention: AttentionWeights) -> Row:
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


def watch(trainer: Trainer, tokens: shards.Tokens, has_stepped: bool) -> Iterator[Row]:
    """A row for each layer, from the first sequence of `tokens` and the last step's gradient."""
    batches = loader.validation_batches(tokens, trainer.stream.batch, trainer.stream.seq)
    trainer.losses(*next(batches))  # as a validation does, so with no dropout and no FP8
    # The middles of equal stretches. An odd number of them keeps out of step with a mask's period.
    length = min(len(tokens) - 1, trainer.stream.seq)
    count = min(length, max(PAIRS // length, 4) | 1)
    rows = ((np.arange(count) + 0.5) * length / count).astype(int)
    for layer in range(trainer.model.config.layers):
        attention = attention_of(trainer.network, layer, rows)
        record: Row = {name: float(value) for name, value in figures(attention).items()}
        if has_stepped:
            own = [g for name, g in trainer.grads.padded.items() if name.startswith(f"h.{layer}.")]
            squares = sum(float(np.vdot(g, g)) for g in map(trainer.ops.read, own))
            record["gradient_norm"] = trainer.share * squares**0.5
        for name, values in zip(attention.formula.learned, attention.learned, strict=True):
            record[f"learned_{name}"] = values.reshape(-1).tolist()
        yield {"layer": layer} | record
