"""A run that starts from another's weights must not validate on what that one trained on.

A text's first tenth is held out. If the text has grown since, its tenth reaches into what the first
run trained on, so the new run cuts the text where the first did.
"""

import os
from collections.abc import Callable
from dataclasses import replace

from llmcupy import Mistake
from llmcupy.data import dataset, records
from llmcupy.run import plan
from llmcupy.run.record import record_of
from llmcupy.run.settings import Settings


def keep_cut(
    s: Settings, how: records.Reading, open_data: Callable[[records.Reading], dataset.Data]
) -> tuple[dataset.Data, records.Reading]:
    """The data for a new run of the loaded model, and how it was read."""
    first = record_of(s.model)
    if not first:
        return open_data(how), how
    theirs = plan.reading(s, first)
    path = os.path.abspath(os.path.expanduser(s.train_data or ""))
    is_same_path = bool(s.train_data) and path == first.settings.train_data
    if is_same_path and theirs.earlier:
        how = replace(how, earlier=True)
    data = open_data(how)
    fingerprint, _, scored = first.data["val"].partition("+")[0].partition(":")
    if not (data.text and data.val) or data.val.fingerprint == fingerprint:
        return data, how

    name = data.train.name
    if first.settings.val_data or not (theirs.held_out or theirs.earlier):
        is_all_trained = data.text.fingerprint == first.data["train"][:16]
        if is_same_path or is_all_trained:
            raise Mistake(f"{s.model} was trained on all of {name}: give -j other text")
        return data, how

    # An earlier release did not record its cut, but the tokens that it scored lie before it.
    cut = theirs.held_out or int(scored) + 1
    is_exact = theirs.held_out or int(scored) != first.settings.val_tokens
    kept = dataset.cut_at(data.text, cut, data.tokenizer)
    if (kept.val and kept.val.fingerprint == fingerprint) or (is_same_path and not is_exact):
        return kept, how
    if is_same_path:
        raise Mistake(
            f"the start of {name}, which {s.model} held out, has changed, and may now be text that "
            "it trained on: give -j other text, or rename the file if it is all new"
        )
    return data, how
