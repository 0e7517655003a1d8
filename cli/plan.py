"""From the flags that were given to the settings of a run: presets, resuming, and whether a batch fits."""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .flags import CHANGEABLE, TRAINING, Settings, flag_name
from .progress import note
from .ranks import Ranks

if TYPE_CHECKING:
    from data.dataset import Data
    from kernels import Backend
    from model.config import Config

Flags = dict[str, Any]
MAX_STEP_TOKENS = 1 << 28

# With no model named, a run is sized to show learning within a minute. A flag always wins.
GPU_SIZE: Flags = {"model": "d6", "batch": 16, "seq": 256}
CPU_SIZE: Flags = {"layers": 2, "heads": 2, "width": 64, "batch": 4, "seq": 64, "val_batches": 8}
GPU_SCHEDULE: Flags = {
    "steps": 300,
    "learning_rate": 1e-3,
    "warmup": 30,
    "final_fraction": 0.1,
    "val_every": 50,
}
CPU_SCHEDULE: Flags = {
    "steps": 300,
    "learning_rate": 5e-3,
    "warmup": 10,
    "final_fraction": 0.1,
    "val_every": 50,
}


def preset(given: Flags, is_gpu: bool, is_text: bool) -> Flags:
    """Shards mean serious work: they keep llm.c's schedule, and on a GPU its model too."""
    if given.keys() & {"model", "layers", "heads", "width"}:
        return {}
    if is_gpu:
        return GPU_SIZE | GPU_SCHEDULE if is_text else {}
    return CPU_SIZE | CPU_SCHEDULE if is_text else CPU_SIZE


def resumed(stored: Flags, given: Flags, step: int) -> Flags:
    for name, value in given.items():
        if name not in CHANGEABLE.split() and value != stored.get(name, value):
            flag, was = flag_name(name), stored[name]
            raise ValueError(
                f"{flag} {value} contradicts the run in {given['output']} ({flag} {was}): drop the flag"
            )
    if 0 <= given.get("steps", -1) < step:
        raise ValueError(
            f"-x {given['steps']} contradicts the run in {given['output']}, at step {step}: drop the flag"
        )
    if given.get("steps", -1) not in (-1, stored["steps"]):
        note(
            f"warning: -x goes from {stored['steps']} to {given['steps']}; the schedule follows the new length"
        )
    return {
        name: value for name, value in stored.items() if name not in ("device", "dtype", "kernels")
    } | given


def count_validation(s: Settings) -> None:
    """From -m to --val-tokens, which stays the same when a run goes on with another -b."""
    if s.val_tokens is None and s.val_batches > 0:
        s.val_tokens = s.val_batches * s.batch * s.seq


def fit_step(s: Settings, given: Flags, ranks: int, tokens: int) -> None:
    """Set -d and -x, and shrink a -b or -t that the user did not choose until the data holds one batch."""
    if s.step_tokens is None:
        if "batch" not in given:
            s.batch = max(1, min(s.batch, (tokens - 1) // (s.seq * ranks)))
        if "seq" not in given:
            s.seq = max(1, min(s.seq, (tokens - 1) // (s.batch * ranks)))
        s.step_tokens = s.batch * s.seq * ranks
    elif "batch" not in given:
        s.batch = largest_batch(s, ranks, lambda batch: True) or s.batch
    unit, shape = (
        s.batch * s.seq * ranks,
        f"-b {s.batch} x -t {s.seq}" + f" x {ranks} ranks" * (ranks > 1),
    )
    if s.step_tokens % unit:
        below, batch = s.step_tokens // unit * unit, largest_batch(s, ranks, lambda batch: True)
        cures = (
            [f"-d {below}"] * (below > 0) + [f"-d {below + unit}"] + [f"-b {batch}"] * (batch > 0)
        )
        raise ValueError(
            f"-d {s.step_tokens} is not a multiple of {unit} ({shape}): use {' or '.join(cures)}"
        )
    if tokens <= unit:
        raise ValueError(
            f"{s.train_data or 'the default data'} has {tokens:,} training tokens, and one batch ({shape}) needs "
            f"{unit + 1:,}: lower -b or -t, or give -i more data"
        )
    if s.step_tokens > MAX_STEP_TOKENS:
        raise ValueError(
            f"-d is at most {MAX_STEP_TOKENS}, as a step's tokens are loaded at once: lower it"
        )
    if s.steps == -1:
        s.steps = max(1, (tokens - 1) // s.step_tokens)
    count_validation(s)


def largest_batch(s: Settings, ranks: int, fits: Callable[[int], bool]) -> int:
    """Up to -b, and dividing the step; 0 if there is none."""
    sizes = range(min(s.batch, 4096), 0, -1)
    return next(
        (
            batch
            for batch in sizes
            if (s.step_tokens or 0) % (batch * s.seq * ranks) == 0 and fits(batch)
        ),
        0,
    )


def require_memory(s: Settings, needed: Callable[[int], int], ops: Backend, ranks: int = 1) -> None:
    free, where = ops.memory()[0], "GPU" if ops.is_gpu else "host"
    if needed(s.batch) > free:
        cure = "not even -b 1 fits, so lower -t or the size of the model"
        if batch := largest_batch(s, ranks, lambda batch: needed(batch) <= free):
            cure = (
                f"-b {batch} fits"
                + f" (add -d {s.step_tokens} to keep the size of a step)" * bool(s.step_tokens)
            )
        sizes = f"{needed(s.batch) / 2**30:,.1f} GiB of {where} memory and {free / 2**30:,.1f} GiB is free"
        raise ValueError(f"-b {s.batch} -t {s.seq} needs {sizes}: {cure}")


def scored_tokens(s: Settings, data: Data) -> int:
    return min(len(data.val) - 1, s.val_tokens or len(data.val)) if data.val else 0


def to_store(s: Settings, before: Flags | None, data: Data, world: Ranks) -> Flags:
    """What settings.json and each checkpoint record. The data goes by fingerprint, so it may move."""
    prints = {
        "train": data.train.fingerprint,
        "val": f"{data.val and data.val.fingerprint}:{scored_tokens(s, data)}",
    }
    if any(theirs != prints for theirs in world.gather(prints)):
        raise ValueError(
            "-i and -j give the ranks different tokens: put the same files on every node"
        )
    if before and before["data"] != prints:
        raise ValueError(
            f"-i and -j give other tokens than the run in {s.output} had: name its data, or a new -o"
        )
    if s.tensorboard and not find_spec("tensorboardX"):
        raise ValueError("--tensorboard 1 needs an extra: pip install '.[tensorboard]'")
    flags = {name: getattr(s, name) for name in TRAINING}
    for name in ("train_data", "val_data"):
        flags[name] = flags[name] and os.path.abspath(os.path.expanduser(flags[name]))
    return {"flags": flags, "data": prints}


def show(s: Settings, config: Config, size: int, data: Data, device: str, ranks: int) -> None:
    parts = f"-b {s.batch} x -t {s.seq}" + f" x {ranks} ranks" * (ranks > 1)
    if (micro_batches := s.step_tokens // (s.batch * s.seq * ranks)) > 1:
        parts += f" x {micro_batches} micro-batches"
    validation = (
        f"validating on {scored_tokens(s, data):,}" if data.val else "no validation without -j"
    )
    note(f"""\
model      {s.layers} layers, {s.heads} heads, width {s.width}, vocabulary {config.vocab:,}: {size:,} parameters
attention  {config.formula}, {"rotary" if s.rope else "learned"} positions
data       {data.train.name}: {len(data.train):,} tokens; {validation if s.val_every else "no validation"}
steps      {s.steps:,} of {s.step_tokens:,} tokens ({parts}): {s.steps * s.step_tokens / len(data.train):.2f} epochs
optimizer  AdamW, -l {s.learning_rate:g} -u {s.warmup} -k {s.schedule} -q {s.final_fraction:g} -c {s.weight_decay:g}
device     {device}""")
