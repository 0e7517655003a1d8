"""From the flags that were given to the settings of a run: presets, resuming, and whether a batch fits."""

from collections.abc import Callable
from typing import Any

from .flags import CHANGEABLE, Settings, flag_name
from .progress import note

Flags = dict[str, Any]

# With no model named, a run is sized to show learning within a minute. A flag always wins.
GPU_SIZE: Flags = {"model": "d6", "batch": 16, "seq": 256}
CPU_SIZE: Flags = {"layers": 2, "heads": 2, "width": 64, "batch": 4, "seq": 64, "val_batches": 8}
GPU_SCHEDULE: Flags = {"steps": 400, "learning_rate": 1e-3, "warmup": 40, "final_fraction": 0.1, "val_every": 50}
CPU_SCHEDULE: Flags = {"steps": 200, "learning_rate": 5e-3, "warmup": 10, "final_fraction": 0.1, "val_every": 25}


def preset(given: Flags, is_gpu: bool, is_text: bool) -> Flags:
    """Shards mean serious work: they keep llm.c's schedule, and on a GPU its model too."""
    if given.keys() & {"model", "layers", "heads", "width"}:
        return {}
    if is_gpu:
        return GPU_SIZE | GPU_SCHEDULE if is_text else {}
    return CPU_SIZE | CPU_SCHEDULE if is_text else CPU_SIZE


def resumed(stored: Flags, given: Flags) -> Flags:
    for name, value in given.items():
        if name not in CHANGEABLE and value != stored.get(name, value):
            flag, was = flag_name(name), stored[name]
            raise ValueError(f"{flag} {value} contradicts the run in {given['output']} ({flag} {was}): drop the flag")
    if given.get("steps", -1) not in (-1, stored["steps"]):
        note(f"warning: -x goes from {stored['steps']} to {given['steps']}; the schedule follows the new length")
    dropped = {"device", "dtype", "kernels"} | ({"val_tokens"} if "val_batches" in given else set())
    return {name: value for name, value in stored.items() if name not in dropped} | given


def fit_step(settings: Settings, given: Flags, ranks: int, tokens: int) -> None:
    """Set -d and -x, and shrink a -b or -t that the user did not choose until the data holds one step."""
    s = settings
    if s.step_tokens is None:
        if "batch" not in given:
            s.batch = max(1, min(s.batch, (tokens - 1) // (s.seq * ranks)))
        if "seq" not in given:
            s.seq = max(1, min(s.seq, (tokens - 1) // (s.batch * ranks)))
        s.step_tokens = s.batch * s.seq * ranks
    elif "batch" not in given:
        s.batch = largest_batch(s, ranks, lambda batch: s.step_tokens % (batch * s.seq * ranks) == 0) or s.batch
    if s.step_tokens % (unit := s.batch * s.seq * ranks):
        below = s.step_tokens // unit * unit
        raise ValueError(
            f"-d {s.step_tokens} is not a multiple of {unit} (-b {s.batch} x -t {s.seq}"
            + (f" x {ranks} ranks" * (ranks > 1) + "): use " + f"-d {below} or " * (below > 0) + f"-d {below + unit}")
        )
    if tokens <= s.batch * s.seq * ranks:
        raise ValueError(
            f"{s.train_data or 'the default data'} has {tokens:,} training tokens, and one batch needs {unit + 1:,}: "
            "lower -b or -t, or give -i more data"
        )
    if s.steps == -1:
        s.steps = max(1, (tokens - 1) // s.step_tokens)


def largest_batch(settings: Settings, ranks: int, allowed: Callable[[int], bool]) -> int:
    return next((batch for batch in range(min(settings.batch, 4096), 0, -1) if allowed(batch)), 0)


def require_memory(settings: Settings, needed: Callable[[int], int], free: int, where: str) -> None:
    if needed(settings.batch) <= free:
        return
    sequences = (settings.step_tokens or 0) // settings.seq
    batch = largest_batch(settings, 1, lambda batch: sequences % batch == 0 and needed(batch) <= free)
    cure = f"-b {batch} fits" + f" (with -d {settings.step_tokens} a step stays the same)" * (sequences > 0)
    raise ValueError(
        f"-b {settings.batch} -t {settings.seq} needs {needed(settings.batch) / 2**30:,.1f} GiB of {where} memory and "
        f"{free / 2**30:,.1f} GiB is free: {cure if batch else 'not even -b 1 fits, so lower -t or the size of the model'}"
    )
