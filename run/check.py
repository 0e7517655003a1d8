"""`check`: a tiny model's backward against finite differences, and each kernel against NumPy."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from llmcupy.data import loader
from llmcupy.kernels.arrays import Array
from llmcupy.kernels.backend import Backend
from llmcupy.model import parameters
from llmcupy.model.config import Config
from llmcupy.model.model import Model
from llmcupy.model.optimizer import Recipe
from llmcupy.model.step import Trainer
from llmcupy.run import models, plan, result
from llmcupy.run.settings import Given, settings_of

EXACT = Backend(np.float64)
# By an element's bytes. Rounding to bf16 errs by up to 2^-8, and an operation rounds a few times.
# fp32's own error is far smaller, but a score that it moves across a kink shows in a sum.
TOLERANCE = {2: 2**-6, 4: 2**-10}


def one_step(config: Config, ops: Any, seq: int, lr: float) -> tuple[Trainer, loader.Batch]:
    """From rough weights, as the first ones' zero biases and unit gains would hide mistakes."""
    rng = np.random.default_rng(0)
    weights = {}
    for name, tensor in parameters.tensors(config).items():
        deviation = 0.2 if tensor.group == "vector" else tensor.shape[-1] ** -0.5
        weights[name] = rng.normal(tensor.filled(), deviation)
        if name.endswith("learned"):  # a formula may have no value far from its scalars' start
            weights[name] = tensor.filled() + rng.uniform(0, 0.01, tensor.shape)
    weights["wte"] *= 32  # or biases make all keys alike, and rounding swamps their gradient
    weights["lnfw"] /= 32  # so that the logits stay small
    tokens = rng.integers(0, config.vocab, (2, seq + 1), np.int32)
    batch = tokens[:, :-1], tokens[:, 1:]
    trainer = Trainer(Model(config, ops, weights), 2, seq, Recipe(weight_decay=0.1))
    trainer.start_step(*batch, step=0, lr=lr)
    return trainer, batch


def rise(trainer: Trainer, batch: loader.Batch, name: str, nudge: Array) -> float:
    """The loss with `nudge` added to one tensor, less the loss with it taken off. On NumPy only."""
    weight = trainer.model.master.unpadded[name]
    weight += nudge
    above = trainer.losses(*batch).mean()
    weight -= 2 * nudge
    below = trainer.losses(*batch).mean()
    weight += nudge
    return float(above - below)


def wrong_gradients(config: Config) -> Iterator[str]:
    trainer, batch = one_step(config, EXACT, seq=16, lr=0)
    if not np.isfinite(trainer.finish_step()).all():
        raise FloatingPointError("the loss or its gradient is not finite: see to the formulas")
    gradients = trainer.grads.read()
    order = list(gradients)  # which ends at the loss. Learned scalars belong with attention
    for name in sorted(order, key=lambda name: -order.index(name.replace("learned", "qkvb"))):
        direction = np.random.default_rng(1).normal(size=gradients[name].shape)
        claimed = np.vdot(gradients[name], direction)
        # A long step may cross a kink, and a short one drowns in rounding. So any one may agree.
        for h in 1e-5, 1e-9, 1e-8, 1e-7, 1e-6:
            measured = rise(trainer, batch, name, h * direction) / (2 * h)
            if abs(claimed - measured) <= 1e-5 * np.linalg.norm(gradients[name]) + 1e-8:
                break
        else:
            yield f"{name}: the backward gives a slope of {claimed:.6g}, not {measured:.6g}"


def with_fields(arguments: dict[str, Any]) -> dict[str, Any]:
    """Some outputs are fields of an argument. Each back end has its own kind of logits."""
    fields = dict(arguments)
    for argument in arguments.values():
        fields |= argument._asdict() if hasattr(argument, "_asdict") else {}
        fields |= (
            {f"d{name}": x for name, x in argument.items()} if isinstance(argument, dict) else {}
        )
    fields.pop("logits", None)
    return fields


class Compared:
    """A back end that repeats each operation in float64, on copies. So no error can spread."""

    def __init__(self, ops: Backend) -> None:
        self.ops = ops
        self.device = EXACT.device  # whose graphs record nothing
        self.errors: list[tuple[str, float]] = []  # of each output, in the order of the calls

    def __getattr__(self, name: str) -> Any:
        own = getattr(self.ops, name)
        is_operation = callable(own) and name not in ("zeros", "write", "read")
        return partial(self.call, name) if is_operation else own

    def exact(self, value: Any) -> Any:
        if hasattr(value, "strides"):  # an array
            return self.ops.read(value).astype(int if value.dtype.kind in "iu" else np.float64)
        if isinstance(value, dict):
            return {name: self.exact(array) for name, array in value.items()}
        return type(value)(*map(self.exact, value)) if hasattr(value, "_asdict") else value

    def call(self, name: str, *args: Any, **keywords: Any) -> Any:
        given = inspect.signature(getattr(EXACT, name)).bind(*args, **keywords).arguments
        copies = {key: self.exact(value) for key, value in given.items()}
        if name == "head_backward":  # each back end keeps its own kind of logits for this
            EXACT.head_forward(copies["head"])
        getattr(EXACT, name)(**copies)
        given, copies = with_fields(given), with_fields(copies)
        arrays = [key for key in copies if isinstance(copies[key], np.ndarray)]
        outputs = [key for key in arrays if (copies[key] != self.exact(given[key])).any()]
        answer = getattr(self.ops, name)(*args, **keywords)
        for key in outputs:
            actual, expected = self.exact(given[key]), copies[key]
            if not np.isfinite(actual).all():
                raise FloatingPointError(f"{name}: {key} is not finite on {self.ops.description}")
            axes = (0, 1, 3, 4) if expected.ndim == 5 else None  # q, k and v each on its own
            # A scalar's gradient may cancel, and then errs by the size of its terms, which is dq's.
            floor = np.linalg.norm(copies["dqkv"][:, :, 0]) if key == "dlearned" else 1e-30
            error = abs(actual - expected).mean(axes) / (abs(expected).mean(axes) + floor)
            self.errors.append((f"{name}: {key}", np.max(error)))
        return answer


def wrong_kernels(config: Config, ops: Backend, seq: int) -> Iterator[str]:
    compared = Compared(ops)
    one_step(config, compared, seq, lr=0.01)
    names, errors = zip(*compared.errors, strict=True)
    loss = names.index("head_forward: losses")
    for place in sorted(range(len(names)), key=lambda place: abs(place - loss)):
        if not errors[place] <= TOLERANCE[ops.dtype.itemsize]:
            yield f"{names[place]} differs from NumPy's by {errors[place]:.2%}"


def check(given: Given) -> None:
    s = settings_of(given.flags | {"batch": 2})
    if s.model in models.SIZES:
        own = models.new_config(s.model, given.flags)
    else:
        own = models.open_model(s.model, given.flags).config
    config = replace(own, layers=2, heads=2, width=2 * own.head_size, vocab=101, end_of_text=0)
    config = replace(config, context=max(s.seq, 16))
    plan.require_memory(s, lambda batch: EXACT.working_bytes(2, s.seq, 2, config.width, 128), EXACT)
    checks = {f"the gradients of {config.formula}": wrong_gradients(config)}
    backends = [models.backend(s, config)]
    if not s.dtype and backends[0].dtype != np.float32:
        backends.append(models.backend(replace(s, dtype="fp32"), config))
    checks |= {ops.description: wrong_kernels(config, ops, s.seq) for ops in backends}
    failed = 0
    for title, finder in checks.items():
        faults = list(finder)
        result("\n    ".join([f"{title}: {'WRONG' if faults else 'right'}", *faults]))
        failed += bool(faults)
    if failed:
        raise RuntimeError(f"{failed} of {len(checks)} checks failed")
