"""What the flags leave open: presets, a resumed run's settings, and a batch that fits."""

from collections.abc import Callable
from dataclasses import replace

from llmcupy import Mistake
from llmcupy.data import records, shards, task, tokenizer
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.runtime.driver import gpu_count
from llmcupy.run import fast_recipe, models
from llmcupy.run.record import Record
from llmcupy.run.settings import CHANGEABLE, SETTINGS, Flags, Given, Settings

MAX_STEP_TOKENS = 1 << 28

# With no model named, a run is sized to show learning within a minute. A flag always wins.
GPU_SIZE: Flags = {"model": "d6", "batch": 16, "seq": 256}
CPU_SIZE: Flags = {"layers": 2, "heads": 2, "width": 64, "batch": 4, "seq": 64, "val_batches": 8}
SHORT_RUN: Flags = {"steps": 300, "final_fraction": 0.1, "val_every": 50}
GPU_SCHEDULE = SHORT_RUN | {"learning_rate": 1e-3, "warmup": 30}
CPU_SCHEDULE = SHORT_RUN | {"learning_rate": 5e-3, "warmup": 10}

# A task is scored on all of -j, and has no text to sample.
TASK: Flags = {"val_batches": -1, "sample_every": 0}

# What --optimizer muon brings for the flags left out, with any model; docs/performance.md has the
# search. AdamW's usual 3e-4 would starve the embeddings.
MUON_SCHEDULE: Flags = {"learning_rate": 1e-2, "muon_lr": 1e-2, "beta1": 0.8, "beta2": 0.99}
MUON_SCHEDULE |= {"warmup": 20, "schedule": "trapezoid", "final_fraction": 0.0}

# Those rates would undo what a loaded model has learned.
MUON_FINE_TUNING: Flags = MUON_SCHEDULE | {"learning_rate": 3e-4, "muon_lr": 1e-3}


def uses_gpu(device: str) -> bool:
    return device == "cuda" or (device == "auto" and gpu_count() > 0)


def presets(flags: Flags, is_text: bool) -> Flags:
    """Shards mean serious work: they keep llm.c's schedule, and on a GPU its model too."""
    defaults: Flags = {}
    on_gpu = uses_gpu(flags.get("device", "auto"))
    if not flags.keys() & {"model", "layers", "heads", "width"}:
        if on_gpu:
            defaults = GPU_SIZE | GPU_SCHEDULE if is_text else {}
        else:
            defaults = CPU_SIZE | CPU_SCHEDULE if is_text else CPU_SIZE
    if task.is_task(flags.get("train_data")):
        defaults = defaults | TASK

    recipe: Flags = {}
    if flags.get("recipe") == "fast":
        recipe = fast_recipe.beside(flags)
        if on_gpu:
            defaults = {"batch": fast_recipe.batch_on_a_gpu(flags)} | defaults

    if (recipe | flags).get("optimizer") == "muon":
        is_new = flags.get("model", Settings.model) in models.SIZES
        defaults = defaults | (MUON_SCHEDULE if is_new else MUON_FINE_TUNING)
    elif "muon_lr" in flags:
        raise Mistake("--muon-lr needs --optimizer muon")
    return defaults | recipe


def resumed(before: Record, given: Given) -> Settings:
    """The settings of an earlier run, with those changes that it can take."""
    s = before.settings
    was_on_gpu = not before.hardware.startswith("CPU")
    if uses_gpu(given.flags.get("device", "auto")):  # the device belongs to the machine
        s = replace(s, device="auto")
    elif was_on_gpu:  # a GPU's run can go on on the CPU, in fp32
        s = replace(s, device="auto", dtype=None)
    else:
        s = replace(s, device="cpu")
    if s.tokenizer not in tokenizer.NAMED:  # the checkpoint or the data brings it
        s = replace(s, tokenizer=None)
    s = replace(s, **{name: value for name, value in given.flags.items() if name in SETTINGS})

    old = before.facts()
    new = replace(before, settings=s, config=models.configured(before.config, given.flags)).facts()
    for name, words in given.words.items():
        if name not in CHANGEABLE and new[name] != old[name]:
            was = old[name].words or "which has no such flag"
            raise Mistake(f"{words} contradicts the run in {s.output} ({was}): drop the flag")
    return s


def reading(s: Settings, before: Record | None = None) -> records.Reading:
    """How files become tokens, in a new run or in an earlier one."""
    return records.Reading(s.text_field, s.separator, **before.reading if before else {})


def with_rows(flags: Flags, s: Settings, *sets: shards.Tokens | None) -> Flags:
    """The given flags. A task's rows give -t, as if it had been typed."""
    for data in sets:
        if isinstance(data, task.Task):
            flags = {"seq": data.seq} | flags
            if flags["seq"] != data.seq:
                cause = f"{data.name} has rows of {data.seq} tokens, and -t is {flags['seq']}"
                raise Mistake(f"{cause}: the rows of -i and -j need one length, which gives -t")
            if s.shuffle == 2 or flags.get("recall") or (s.val_tokens or data.seq) < data.seq:
                cure = f"use no --shuffle 2, --recall, or --val-tokens under {data.seq}"
                raise Mistake(f"the rows of {data.name} cannot be cut: {cure}")
    return flags


def with_val_tokens(s: Settings) -> Settings:
    """From -m to --val-tokens, which stays the same when a run goes on with another -b."""
    if s.val_tokens is None and s.val_batches > 0:
        return replace(s, val_tokens=s.val_batches * s.batch * s.seq)
    return s


def batch_shape(s: Settings, ranks: int) -> str:
    shape = f"-b {s.batch} x -t {s.seq}"
    return f"{shape} x {ranks} ranks" if ranks > 1 else shape


def fit_step(s: Settings, flags: Flags, ranks: int, tokens: int, resuming: bool) -> Settings:
    """Set -d and -x. A -b or -t that the user left out shrinks until the data holds one batch."""
    if s.step_tokens is None:
        if "batch" not in flags:
            s = replace(s, batch=max(1, min(s.batch, (tokens - 1) // (s.seq * ranks))))
        if "seq" not in flags:
            s = replace(s, seq=max(1, min(s.seq, (tokens - 1) // (s.batch * ranks))))
        s = replace(s, step_tokens=s.batch * s.seq * ranks)
    elif "batch" not in flags:
        s = replace(s, batch=largest_batch(s, ranks) or s.batch)

    # A step is a whole number of micro-batches on each rank.
    unit = s.batch * s.seq * ranks
    if s.step_tokens % unit:
        below = s.step_tokens // unit * unit
        sizes = () if resuming else (below, below + unit)  # a run keeps its -d
        cures = [f"-d {size}" for size in sizes if size]
        if batch := largest_batch(s, ranks):
            cures.append(f"-b {batch}")
        cure = " or ".join(cures) or f"a number of ranks that divides {s.step_tokens // s.seq}"
        cause = f"-d {s.step_tokens} is not a multiple of {unit} ({batch_shape(s, ranks)})"
        raise Mistake(f"{cause}: use {cure}")
    if tokens <= unit:
        raise Mistake(
            f"{s.train_data or 'the default data'} has {tokens:,} training tokens, and one batch "
            f"({batch_shape(s, ranks)}) needs {unit + 1:,}: lower -b or -t, or give -i more data"
        )
    if s.step_tokens > MAX_STEP_TOKENS:
        reason = "as a step's tokens are loaded at once"
        raise Mistake(f"-d is at most {MAX_STEP_TOKENS}, {reason}: lower it")
    if s.steps == -1:
        s = replace(s, steps=max(1, (tokens - 1) // s.step_tokens))
    return with_val_tokens(s)


def largest_batch(s: Settings, ranks: int, fits: Callable[[int], bool] = lambda _: True) -> int:
    """Up to -b, and dividing the step; 0 if there is none."""
    for batch in range(min(s.batch, 4096), 0, -1):
        divides = (s.step_tokens or 0) % (batch * s.seq * ranks) == 0
        if divides and fits(batch):
            return batch
    return 0


def require_memory(s: Settings, needed: Callable[[int], int], ops: Backend, ranks: int = 1) -> None:
    """`needed` gives the bytes for a value of -b."""
    free, _ = ops.device.memory()
    if needed(s.batch) <= free:
        return
    batch = largest_batch(s, ranks, lambda batch: needed(batch) <= free)
    if not batch:
        cure = "not even -b 1 fits, so lower -t or the size of the model"
    elif s.step_tokens:
        cure = f"-b {batch} fits (add -d {s.step_tokens} to keep the size of a step)"
    else:
        cure = f"-b {batch} fits"
    where = "GPU" if ops.is_gpu else "host"
    raise Mistake(
        f"-b {s.batch} -t {s.seq} needs {needed(s.batch) / 2**30:,.1f} GiB of {where} memory "
        f"and {free / 2**30:,.1f} GiB is free: {cure}"
    )
