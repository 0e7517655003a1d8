"""llmcupy from Python: `train` gives a `Run`, and `load` a `Model`. docs/python.md shows both."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING or not __package__:  # in a clone
    from data import tokenizer
    from kernels import Backend, open_backend
    from model import Mistake, activations, decoder, gpt2, sampling
    from model.formats import checkpoint, files
    from model.formats.load import load_model
    from run import folder, length, run, session, watch
    from train import train as loop
else:  # installed, as llmcupy
    from .data import tokenizer
    from .kernels import Backend, open_backend
    from .model import Mistake, activations, decoder, gpt2, sampling
    from .model.formats import checkpoint, files
    from .model.formats.load import load_model
    from .run import folder, length, run, session, watch
    from .train import train as loop

__all__ = ["Model", "Run", "load", "train"]

Ids = Sequence[int] | NDArray[np.integer[Any]]
Floats = NDArray[np.float32]


def train(*, callback: Callable[[session.Record], object] | None = None, **settings: Any) -> Run:
    """The keywords are the long flags. `callback` gets each row, and a true answer ends the run."""
    if wrong := settings.keys() & {"format", "by_position", "recall", "paths", "profile"}:
        raise Mistake(f"{min(wrong)} is no setting of train")
    if not (callback is None or callable(callback)):
        raise Mistake(f"callback must be a function of a row, not {callback!r}")

    def follow(started: run.Run, signals: list[Exception]) -> None:
        def record(row: session.Record) -> None:
            if callback and callback(row):
                signals.append(session.Stopped())

        report.record = record
        try:
            loop(started, signals)
        except session.Stopped as stop:
            stop.__traceback__ = None  # whose frames would keep the GPU's memory
            log.warning("warning: the callback gave a true answer, which ended the run early")

    report: Any = session.Report()
    log = logging.getLogger("llmcupy")
    report.note = lambda text: (log.warning if text[:7].lower() == "warning" else log.info)(text)
    report.notice = log.warning
    try:
        with session.Session(report):
            return Run(run.carry_out(follow, settings).absolute(), settings.get("device", "auto"))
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
        if last and folder.read_settings(path)["flags"]["save"]:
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
    seq = length.trained_length(os.fspath(name), stored.config)
    return Model(stored, open_backend(device, dtype, stored.config.head_size), seq)


class Model:
    """Each call computes in buffers of its own, and returns a copy on the host."""

    def __init__(self, stored: files.StoredModel, ops: Backend, seq: int | None = None) -> None:
        self.config = stored.config
        self.seq = seq or self.config.context  # the length of training
        self._ops = ops
        self._network = gpt2.GPT2(stored.config, ops, stored.weights)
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
        acts = self._forward(ids, keep_layers=False)
        logits = self._ops.zeros((len(ids), self.config.padded_vocab), self._ops.dtype)
        self._ops.matmul_forward(logits, acts.lnf, self._network.params.wte)
        return np.array(self._ops.read(logits)[:, : self.config.vocab], np.float32)

    def attention(self, ids: Ids) -> Floats:
        """(layers, heads, T, T): the weight that the query of each row gives each key."""
        acts = self._forward(ids, keep_layers=True)
        maps = np.empty((self.config.layers, self.config.heads, len(ids), len(ids)), np.float32)
        for layer in range(self.config.layers):
            maps[layer] = watch.attention_of(self._network, acts, layer, np.arange(len(ids))).w[0]
        return maps

    def losses(self, ids: Ids) -> Floats:
        """(T - 1,): the loss of each token after the first, in nats."""
        tokens = self._batch(ids, targets=1)
        scorer = gpt2.Scorer(self._network, 1, len(ids) - 1)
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
        counts = {"tokens": tokens, "top_k": top_k, "seed": 0 if seed is None else seed}
        for name, count in counts.items():
            if not isinstance(count, Integral) or count < 0:
                raise Mistake(f"{name} must be a whole number from 0, not {count!r}")
        seq = self.seq if seq is None else seq
        if not isinstance(seq, Integral) or seq < 1:
            raise Mistake(f"seq must be a whole number from 1, not {seq!r}")
        numbers = isinstance(temperature, Real) and isinstance(top_p, Real)
        if not (numbers and temperature >= 0 and 0 <= top_p <= 1):
            raise Mistake("temperature must be a number from 0, and top_p one from 0 to 1")
        vocab = self.config.vocab
        if isinstance(prompt, str):
            prompt_ids = self.encode(prompt) or [self._tokenizer.start]
            vocab = min(vocab, self._tokenizer.vocab)  # any further tokens have no spelling
        else:
            prompt_ids = checked(prompt, vocab, at_least=1)

        stop = self._tokenizer.end_of_text if stop_at_end else None
        cache = decoder.Decoder(self._network, min(seq, len(prompt_ids) + tokens))
        sampler = sampling.Sampler(vocab, seed, temperature, top_k, top_p)
        sample = list(sampler.generate(cache, prompt_ids, tokens, stop))
        return self.decode(sample) if isinstance(prompt, str) else sample

    @cached_property
    def _tokenizer(self) -> tokenizer.Tokenizer:
        if not self._description or not self._description["name"]:
            raise Mistake("this model has no known tokenizer: give it token ids")
        return tokenizer.load_tokenizer(self._description)

    def _batch(self, ids: Ids, targets: int = 0) -> NDArray[Any]:
        """The ids as a batch of one. Those at the end that are only `targets` need no position."""
        tokens = checked(ids, self.config.vocab, at_least=1 + targets)
        if len(tokens) - targets > self.config.context and not self.config.rope:
            raise Mistake(f"{len(ids)} tokens are beyond {self.config.context} learned positions")
        return np.array([tokens])

    def _forward(self, ids: Ids, keep_layers: bool) -> activations.Activations:
        """As in training, each layer can keep its buffers. Otherwise they share one set."""
        tokens = self._batch(ids)
        acts = activations.Activations(self.config, self._ops, 1, len(ids), training=keep_layers)
        acts.write_tokens(tokens, targets=tokens)  # which no head will read
        self._network.forward(acts)
        return acts


def checked(ids: Ids, vocab: int, at_least: int) -> list[int]:
    """A kernel would read any id's row without a word, so they are checked here."""
    array = np.asarray(ids)
    if array.ndim != 1 or len(array) < at_least or (len(array) and array.dtype.kind not in "iu"):
        raise Mistake(f"ids must be one list of {at_least} or more integers, as encode(text) gives")
    if ((array < 0) | (array >= vocab)).any():
        raise Mistake(f"ids must be from 0 to {vocab - 1}, the model's vocabulary")
    return list(array.tolist())
