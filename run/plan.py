"""What the flags leave open: presets, a resumed run's settings, and a batch that fits."""

import os
from collections.abc import Callable
from importlib.util import find_spec

from . import USUAL, Backend, Config, Mistake, dataset, records, tokenizer
from .models import ANY_SIZE, fixed_scalars, with_attention, with_options
from .ranks import Ranks
from .session import note
from .settings import CHANGEABLE, FLAGS, TRAINING, Flags, Settings, flag_name, from_stored

MAX_STEP_TOKENS = 1 << 28

# With no model named, a run is sized to show learning within a minute. A flag always wins.
GPU_SIZE: Flags = {"model": "d6", "batch": 16, "seq": 256}
CPU_SIZE: Flags = {"layers": 2, "heads": 2, "width": 64, "batch": 4, "seq": 64, "val_batches": 8}
SHORT_RUN: Flags = {"steps": 300, "final_fraction": 0.1, "val_every": 50}
GPU_SCHEDULE = SHORT_RUN | {"learning_rate": 1e-3, "warmup": 30}
CPU_SCHEDULE = SHORT_RUN | {"learning_rate": 5e-3, "warmup": 10}

# What --optimizer muon brings for the flags left out, with any model; docs/performance.md has the
# search. AdamW's usual 3e-4 would starve the embeddings.
MUON_SCHEDULE: Flags = {"learning_rate": 1e-2, "muon_lr": 1e-2, "beta1": 0.8, "beta2": 0.99}
MUON_SCHEDULE |= {"warmup": 20, "schedule": "trapezoid", "final_fraction": 0.0}

# Those rates would undo what a loaded model has learned.
MUON_FINE_TUNING: Flags = MUON_SCHEDULE | {"learning_rate": 3e-4, "muon_lr": 1e-3}

DEFAULTS = {"on a GPU": GPU_SIZE | GPU_SCHEDULE, "on a CPU": CPU_SIZE | CPU_SCHEDULE}  # for -h
DEFAULTS["with Muon"] = MUON_SCHEDULE
DEFAULTS["with Muon on a loaded model"] = MUON_FINE_TUNING


def preset(given: Flags, is_gpu: bool, is_text: bool) -> Flags:
    """Shards mean serious work: they keep llm.c's schedule, and on a GPU its model too."""
    if given.keys() & {"model", "layers", "heads", "width"}:
        return {}
    if is_gpu:
        return GPU_SIZE | GPU_SCHEDULE if is_text else {}
    return CPU_SIZE | CPU_SCHEDULE if is_text else CPU_SIZE


def resumed(stored: Flags, given: Flags, step: int) -> Flags:
    """The flags of a run that has come to `step`, with those changes that it can take."""
    own = from_stored(stored)
    stored = {name: getattr(own, name) for name in TRAINING}
    run = f"the run in {given.get('output')}"

    # One attention has many spellings, so it is compared as a formula.
    old = with_attention(ANY_SIZE, own)
    spelling = {name: given[name] for name in ("relu", "attention", "learn") if name in given}
    new = with_attention(old, Settings(**spelling))
    if (new.weighting, new.learn) != (old.weighting, old.learn):
        shown = " ".join(f"{flag_name(name)} {value}" for name, value in spelling.items())
        raise Mistake(f"{shown} contradicts {run} ({old.attention_flags}): drop that")
    given = {name: value for name, value in given.items() if name not in spelling}

    # So are the options, of which the run keeps only those that are not the usual ones.
    old = with_options(Config(1, own.heads or 1, own.width or 2, rope=False), own)
    for name in given.keys() & {"rope", *USUAL}:
        value = given.pop(name)
        if with_options(old, Settings(**{name: value})) != old:
            was = f"{old.positions} positions {old.option_flags}".strip()
            raise Mistake(f"{flag_name(name)} {value} contradicts {run} ({was}): drop the flag")

    for name, value in given.items():
        if name not in CHANGEABLE and value != stored[name]:
            flag = flag_name(name)
            was = f"{flag} {stored[name]}"
            raise Mistake(f"{flag} {value} contradicts {run} ({was}): drop the flag")
    if 0 <= given.get("steps", -1) < step:
        raise Mistake(f"-x {given['steps']} contradicts {run}, at step {step}: drop the flag")
    if stored["tokenizer"] not in tokenizer.NAMED:  # the checkpoint or the data brings it
        del stored["tokenizer"]
    del stored["device"]  # belongs to the machine, not to the run
    return stored | given


def reading(s: Settings, before: Flags | None = None) -> records.Reading:
    """How files become tokens, in a new run or in the one with the record `before`."""
    kept = before.get("reading", {"earlier": True}) if before else {}
    return records.Reading(s.text_field, s.separator, **kept)


def same_data(one: Flags, other: Flags) -> bool:
    """Of two records' "data". A checksum follows a +, and counts only where both have one."""
    pairs = [(one[key].split("+"), other[key].split("+")) for key in ("train", "val")]
    return all(a == b for ours, theirs in pairs for a, b in zip(ours, theirs, strict=False))


def with_checksums(record: Flags, others: list[Flags]) -> Flags:
    """Releases up to 0.3.0 stored no checksum. Such a record takes that of the others' data."""
    data = dict(record["data"])
    for key, own in record["data"].items():
        found = {one["data"][key] for one in others if one["data"][key].startswith(own + "+")}
        if len(found) == 1:
            data[key] = found.pop()
    return record | {"data": data}


def show_changes(before: Flags, after: Flags) -> None:
    """What a resumed run does differently, from its record then and now."""
    old_steps = before["flags"]["steps"]
    new_steps = after["flags"]["steps"]
    if new_steps != old_steps:
        change = f"-x goes from {old_steps} to {new_steps}"
        note(f"warning: {change}; the schedule follows the new length")
    if after["hardware"] != before["hardware"]:
        note(f"warning: the run was on {before['hardware']}, and goes on on {after['hardware']}")


def warn_of_idle_settings(s: Settings, given: Flags, config: Config) -> None:
    """Of what was asked for, and will not happen."""
    for name in fixed_scalars(config.weighting):
        note(f"warning: {name} will never be learnt, as the formula gives it a gradient of 0")
    if 0 < s.steps < s.warmup:
        note(f"warning: -x {s.steps} ends inside the warm-up, -u {s.warmup}, and never reaches -l")
    for names, is_idle, cause in [
        ("final_fraction", s.schedule == "constant" and s.final_fraction < 1, "-k constant"),
        ("schedule", s.schedule != "constant" and s.final_fraction == 1, "-q 1"),
        ("checkpoint_every keep keep_every", not s.save, "--save 0"),
        ("hellaswag score_hellaswag watch", not s.val_every, "-v 0"),
        ("muon_beta", s.optimizer != "muon", "--optimizer adamw"),
        ("prompt", not s.sample_every, "-s 0"),
    ]:
        for name in names.split():
            if is_idle and name in given:
                note(f"warning: {flag_name(name)} does nothing with {cause}")


def count_validation(s: Settings) -> None:
    """From -m to --val-tokens, which stays the same when a run goes on with another -b."""
    if s.val_tokens is None and s.val_batches > 0:
        s.val_tokens = s.val_batches * s.batch * s.seq


def batch_shape(s: Settings, ranks: int) -> str:
    shape = f"-b {s.batch} x -t {s.seq}"
    return f"{shape} x {ranks} ranks" if ranks > 1 else shape


def fit_step(s: Settings, given: Flags, ranks: int, tokens: int, resuming: bool = False) -> None:
    """Set -d and -x. A -b or -t that the user left out shrinks until the data holds one batch."""
    if s.step_tokens is None:
        if "batch" not in given:
            s.batch = max(1, min(s.batch, (tokens - 1) // (s.seq * ranks)))
        if "seq" not in given:
            s.seq = max(1, min(s.seq, (tokens - 1) // (s.batch * ranks)))
        s.step_tokens = s.batch * s.seq * ranks
    elif "batch" not in given:
        s.batch = largest_batch(s, ranks) or s.batch
    require_whole_batches(s, ranks, resuming)

    batch_tokens = s.batch * s.seq * ranks
    if tokens <= batch_tokens:
        raise Mistake(
            f"{s.train_data or 'the default data'} has {tokens:,} training tokens, and one batch "
            f"({batch_shape(s, ranks)}) needs {batch_tokens + 1:,}: "
            "lower -b or -t, or give -i more data"
        )
    if s.step_tokens > MAX_STEP_TOKENS:
        reason = "as a step's tokens are loaded at once"
        raise Mistake(f"-d is at most {MAX_STEP_TOKENS}, {reason}: lower it")
    if s.steps == -1:
        s.steps = max(1, (tokens - 1) // s.step_tokens)
    count_validation(s)


def require_whole_batches(s: Settings, ranks: int, resuming: bool) -> None:
    """A step is a whole number of micro-batches on each rank."""
    unit = s.batch * s.seq * ranks
    if s.step_tokens % unit == 0:
        return
    below = s.step_tokens // unit * unit
    sizes = () if resuming else (below, below + unit)  # a run keeps its -d
    cures = [f"-d {size}" for size in sizes if size]
    batch = largest_batch(s, ranks)
    if batch:
        cures.append(f"-b {batch}")
    if not cures:
        cures.append(f"a number of ranks that divides {s.step_tokens // s.seq}")
    cause = f"-d {s.step_tokens} is not a multiple of {unit} ({batch_shape(s, ranks)})"
    raise Mistake(f"{cause}: use {' or '.join(cures)}")


def largest_batch(s: Settings, ranks: int, fits: Callable[[int], bool] = lambda _: True) -> int:
    """Up to -b, and dividing the step; 0 if there is none."""
    for batch in range(min(s.batch, 4096), 0, -1):
        divides = (s.step_tokens or 0) % (batch * s.seq * ranks) == 0
        if divides and fits(batch):
            return batch
    return 0


def require_memory(s: Settings, needed: Callable[[int], int], ops: Backend, ranks: int = 1) -> None:
    """`needed` gives the bytes for a value of -b."""
    free, _ = ops.memory()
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


def scored_tokens(s: Settings, data: dataset.Data) -> int:
    return min(len(data.val) - 1, s.val_tokens or len(data.val)) if data.val else 0


def to_store(
    s: Settings, before: Flags | None, data: dataset.Data, how: records.Reading, world: Ranks
) -> Flags:
    """What settings.json and each checkpoint record. Data goes by fingerprint, so it may move."""
    ours = {"train": data.train.fingerprint + data.train.checksum, "val": "None:0"}
    if data.val:
        ours["val"] = f"{data.val.fingerprint}:{scored_tokens(s, data)}{data.val.checksum}"
    if any(theirs != ours for theirs in world.gather(ours)):
        raise Mistake("-i and -j give the ranks different tokens: put the same files on every node")
    if before and not same_data(before["data"], ours):
        cure = f"name its data, or start a new run from it with -e {s.output} and another -o"
        if how.earlier:
            cure += " (also if its release misread a file, or trained on a held-out one)"
        raise Mistake(f"-i and -j give other tokens than the run in {s.output} had: {cure}")
    if s.tensorboard and not find_spec("tensorboardX"):
        raise Mistake("--tensorboard 1 needs an extra: pip install '.[tensorboard]'")

    # Whole paths let the run go on from any working folder.
    flags = {name: getattr(s, name) for name in TRAINING}
    for name in ("train_data", "val_data", "hellaswag"):
        if flags[name] and flags[name] != "-":
            flags[name] = os.path.abspath(os.path.expanduser(flags[name]))
    kept = {"earlier": how.earlier, "held_out": len(data.val) if data.text and data.val else None}
    return {"flags": flags, "data": ours, "reading": kept}


def show(
    s: Settings, config: Config, size: int, data: dataset.Data, device: str, ranks: int
) -> None:
    """The banner."""
    sizes = f"{s.layers} layers, {s.heads} heads, width {s.width}, vocabulary {config.vocab:,}"
    positions = config.positions.replace("none", "no")
    validation = f"validating on {scored_tokens(s, data):,}"
    if not s.val_every:
        validation = "no validation"
    elif not data.val:
        validation = "no validation without -j"
    shape = batch_shape(s, ranks)
    micro_batches = s.step_tokens // (s.batch * s.seq * ranks)
    if micro_batches > 1:
        shape += f" x {micro_batches} micro-batches"
    epochs = s.steps * s.step_tokens / len(data.train)
    schedule = f"-l {s.learning_rate:g} -u {s.warmup} -k {s.schedule} -q {s.final_fraction:g}"
    name = "Muon" if s.optimizer == "muon" else "AdamW"
    changes = ""
    for rare in ("muon_lr", "muon_beta", "beta1", "beta2", "clip", "dropout"):
        if getattr(s, rare) != FLAGS[rare].default:
            changes += f" {flag_name(rare)} {getattr(s, rare):g}"

    note(f"model      {sizes}: {size:,} parameters")
    note(f"attention  {config.formula}, {positions} positions")
    note(f"           {config.attention_flags} {config.option_flags}".rstrip())
    note(f"data       {data.train.name}: {len(data.train):,} tokens; {validation}")
    note(f"steps      {s.steps:,} of {s.step_tokens:,} tokens ({shape}): {epochs:.2f} epochs")
    note(f"optimizer  {name}, {schedule} -c {s.weight_decay:g}{changes}")
    note(f"device     {device}")
