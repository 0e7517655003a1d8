"""A run that starts from another's weights must not validate on what that one trained on.

A text's first tenth is held out. If the text has grown since, its tenth reaches into what the first
run trained on, so the new run cuts the text where the first did.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from . import Mistake, checkpoint, dataset, folder, plan, records
from .settings import Flags, Settings


def record_of(model: str) -> Flags:
    """That of the run whose weights -e names; empty for any other model."""
    path = Path(model).expanduser()
    file = path if path.is_file() else checkpoint.latest_checkpoint(path)
    if not file or file.suffix != ".safetensors":
        return {}
    state = checkpoint.Checkpoint(file).state
    if "flags" in state and "data" in state:
        return state
    with suppress(Mistake):  # best/ has only weights, and may have been moved from its run
        return folder.read_settings(file.absolute().parent.parent) if "val_loss" in state else {}
    return {}


def keep_cut(
    s: Settings, how: records.Reading, open_data: Callable[[records.Reading], dataset.Data]
) -> tuple[dataset.Data, records.Reading]:
    """The data for a new run of the loaded model, and how it was read."""
    first = record_of(s.model)
    if not first:
        return open_data(how), how
    theirs = plan.reading(s, first)
    path = os.path.abspath(os.path.expanduser(s.train_data or ""))
    is_same_path = bool(s.train_data) and path == first["flags"]["train_data"]
    if is_same_path and theirs.earlier:
        how = replace(how, earlier=True)
    data = open_data(how)
    fingerprint, _, scored = first["data"]["val"].partition("+")[0].partition(":")
    if not (data.text and data.val) or data.val.fingerprint == fingerprint:
        return data, how

    name = data.train.name
    if first["flags"]["val_data"] or not (theirs.held_out or theirs.earlier):
        is_all_trained = data.text.fingerprint == first["data"]["train"][:16]
        if is_same_path or is_all_trained:
            raise Mistake(f"{s.model} was trained on all of {name}: give -j other text")
        return data, how

    # An earlier release did not record its cut, but the tokens that it scored lie before it.
    cut = theirs.held_out or int(scored) + 1
    is_exact = theirs.held_out or int(scored) != first["flags"]["val_tokens"]
    kept = dataset.cut_at(data.text, cut, data.tokenizer)
    if (kept.val and kept.val.fingerprint == fingerprint) or (is_same_path and not is_exact):
        return kept, how
    if is_same_path:
        raise Mistake(
            f"the start of {name}, which {s.model} held out, has changed, and may now be text that "
            "it trained on: give -j other text, or rename the file if it is all new"
        )
    return data, how
