"""llmcupy from Python: `train` gives a `Run`, and `load` a `Model`. docs/python.md shows both."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

if not __package__:
    import clone  # noqa: F401

from llmcupy import Mistake
from llmcupy.data import task, tokenizer
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.choice import open_backend
from llmcupy.model import gpt2, model
from llmcupy.model.formats import checkpoint, files
from llmcupy.model.formats.load import load_model
from llmcupy.run import folder, log, ranks, record, run, samples, watch
from llmcupy.run.settings import MODEL, SETTINGS, Settings, keywords
from llmcupy.train import train as loop

__all__ = ["Model", "Run", "load", "train"]

Ids = Sequence[int] | NDArray[np.integer[Any]]
Floats = NDArray[np.float32]


def train(*, callback: Callable[[folder.Row], object] | None = None, **settings: Any) -> Run:
    """The keywords are the long flags. `callback` gets each row, and a true answer ends the run."""
    for name in settings:
        if name not in SETTINGS | MODEL or name == "profile":
            raise Mistake(f"{name} is no setting: those are the long flags, with underscores")
    if not (callback is None or callable(callback)):
        raise Mistake(f"callback must be a function of a row, not {callback!r}")

    arrays = {}
    for name in ("train_data", "val_data"):
        if not isinstance(settings.get(name), str | os.PathLike | None):
            arrays[name] = task.as_npz(name, settings.pop(name))
    given = keywords(**settings)
    given.arrays = arrays

    def follow(started: run.Run) -> None:
        stops = started.stops

        def on_row(row: folder.Row) -> None:
            if callback and callback(dict(row)):
                stops.append(run.Stopped())

        started.folder.on_row = on_row
        try:
            loop(started)
        except run.Stopped as stop:
            stop.__traceback__ = None  # whose frames would keep the GPU's memory
            log.warning("the callback gave a true answer, which ended the run early")

    try:
        path = run.carry_out(follow, given, ranks.Ranks(), opened={})
        return Run(path.absolute(), settings.get("device", "auto"))
    except OSError as error:  # before the first step, so of a file that was named
        raise Mistake(str(error)) from None


class Run:
    def __init__(self, path: Path, device: str) -> None:
        self.folder = path
        self.history = folder.read_metrics(path)
        self._device = device
        # The folder may go on without us, so we remember which checkpoint is this run's.
        self._saved = None
        last = checkpoint.latest_checkpoint(path)
        if last and record.read_record(path).settings.save:
            self._saved = last, checkpoint.Checkpoint(last).file.metadata

    @cached_property
    def model(self) -> Model:
        """From its last checkpoint, and only when asked for, as it takes the GPU's memory."""
        if not self._saved:
            raise Mistake("this run was trained with save=0, so it has no model: leave that out")
        path, metadata = self._saved  # which has the checksums of the weights
        if not path.exists() or checkpoint.Checkpoint(path).file.metadata != metadata:
            raise Mistake(f"this run's weights are gone: {path} was deleted or replaced since")
        return load(path, self._device)


def load(name: str | os.PathLike[str], device: str = "auto", dtype: str = "fp32") -> Model:
    """The model that `-e name` would load. `device` is auto, cpu or cuda; `dtype` fp32 or bf16."""
    if device not in ("auto", "cpu", "cuda") or dtype not in ("fp32", "bf16"):
        choices = "device is auto, cpu or cuda, and dtype is fp32 or bf16"
        raise Mistake(f"{choices}, not {device!r} and {dtype!r}")
    if not isinstance(name, str | os.PathLike):
        raise Mistake(f"name must be a string or a path, not {name!r}")
    stored = load_model(os.fspath(name))
    seq = record.trained_length(os.fspath(name), stored.config)
    return Model(stored, open_backend(device, dtype, stored.config.head_size), seq)


class Model:
    """Each call computes in buffers of its own, and returns a copy on the host."""

    def __init__(self, stored: files.StoredModel, ops: Backend, seq: int | None = None) -> None:
        self.config = stored.config
        self.seq = seq or self.config.context  # the length of training
        self._ops = ops
        self._model = model.Model(stored.config, ops, stored.weights)
        self._description = stored.tokenizer
        learned = [stored.weights.get(f"h.{n}.learned") for n in range(self.config.layers)]
        scalars = np.array(learned, np.float32)  # (layers, scalars, heads), if there are any
        self.learned = {name: scalars[:, k] for k, (name, _) in enumerate(self.config.learn)}

    def encode(self, text: str) -> list[int]:
        """The text's token ids, with nothing put before or after them."""
        if not isinstance(text, str):
            raise Mistake(f"text must be a string, not {type(text).__name__}")
        return self._tokenizer.encode(text)

    def decode(self, ids: Ids) -> str:
        return self._tokenizer.decode(checked(ids, self._tokenizer.vocab, at_least=0))

    def logits(self, ids: Ids) -> Floats:
        """(T, vocabulary): row t predicts the token after ids[t]."""
        network = self._forward(ids, keep_layers=False)
        logits = self._ops.zeros((len(ids), self.config.padded_vocab), self._ops.wide)
        self._ops.matmul(logits, network.x, network.wte.value.T)
        return np.array(self._ops.read(logits)[:, : self.config.vocab], np.float32)

    def attention(self, ids: Ids) -> Floats:
        """(layers, heads, T, T): the weight that the query of each row gives each key."""
        network = self._forward(ids, keep_layers=True)
        maps = np.empty((self.config.layers, self.config.heads, len(ids), len(ids)), np.float32)
        for layer in range(self.config.layers):
            maps[layer] = watch.attention_of(network, layer, np.arange(len(ids))).w[0]
        return maps

    def losses(self, ids: Ids) -> Floats:
        """(T - 1,): the loss of each token after the first, in nats."""
        tokens = self._batch(ids, targets=1)
        scorer = model.Scorer(self._model, self._model.stream(1, len(ids) - 1))
        losses = scorer.losses(tokens[:, :-1], tokens[:, 1:])
        return np.array(losses[0], np.float32)

    def generate(
        self,
        prompt: str | Ids = "",
        tokens: int = 64,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_at_end: bool = False,
        seq: int | None = None,
    ) -> str | list[int]:
        """What follows the prompt: text for text, ids for ids. With no seed, calls differ."""
        s = Settings(
            sample_tokens=tokens,
            sample_temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=secrets.randbits(62) if seed is None else seed,
            stop_at_end=bool(stop_at_end),
            seq=self.seq if seq is None else seq,
        )
        if isinstance(prompt, str):
            ids = samples.encode_prompt(prompt, self._tokenizer)
        else:
            ids = checked(prompt, self.config.vocab, at_least=1)
        words = self._tokenizer if isinstance(prompt, str) or stop_at_end else None
        sample = list(samples.Samples(s, self._model, words, ids).tokens())
        return self.decode(sample) if isinstance(prompt, str) else sample

    @cached_property
    def _tokenizer(self) -> tokenizer.Tokenizer:
        if not self._description or not self._description["name"]:
            raise Mistake("this model has no known tokenizer: give it token ids")
        return tokenizer.load_tokenizer(self._description)

    def _batch(self, ids: Ids, targets: int = 0) -> NDArray[Any]:
        """The ids as a batch of one, with at least so many `targets` after the first."""
        tokens = checked(ids, self.config.vocab, at_least=1 + targets)
        return np.array([tokens])

    def _forward(self, ids: Ids, keep_layers: bool) -> gpt2.GPT2:
        """As in training, each layer can keep its buffers. Otherwise they share one set."""
        tokens = self._batch(ids)
        stream = self._model.stream(1, len(ids), gradients={} if keep_layers else None)
        stream.write_tokens(tokens, targets=tokens)  # which no head will read
        network = gpt2.GPT2(stream)
        network.forward()
        return network


def checked(ids: Ids, vocab: int, at_least: int) -> list[int]:
    """A kernel would read any id's row without a word, so they are checked here."""
    array = np.asarray(ids)
    if array.ndim != 1 or len(array) < at_least or (len(array) and array.dtype.kind not in "iu"):
        raise Mistake(f"ids must be one list of {at_least} or more integers, as encode(text) gives")
    if ((array < 0) | (array >= vocab)).any():
        raise Mistake(f"ids must be from 0 to {vocab - 1}, the model's vocabulary")
    return list(array.tolist())
