"""What a run is: its resolved settings, its model, and the fingerprints of its data.

settings.json and each checkpoint store a `Record`. Two runs are the same experiment where their
`facts` are equal, which is how resuming, `compare` and `sweep` tell runs apart.
"""

import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from llmcupy import Mistake
from llmcupy.model import parameters
from llmcupy.model.config import Config
from llmcupy.model.flag import flags_of
from llmcupy.model.formats import checkpoint
from llmcupy.run import models
from llmcupy.run.settings import FLAGS, MODEL, Flags, Settings, keywords, settings_of

EXPORTED = "training.json"  # in an export for transformers, whose config has only the context


@dataclass
class Fact:
    value: Any
    words: str = field(compare=False)  # as it could be typed


@dataclass(frozen=True)
class Record:
    settings: Settings
    config: Config
    data: dict[str, str]  # the fingerprints of "train" and "val", so that the files may move
    reading: Flags  # what a resumed run needs to read the files as it did
    hardware: str
    weights: str | None = None  # the fingerprint of the model that -e named
    words: dict[str, str] = field(default_factory=dict)  # the flags as they were typed
    starts: list[int] = field(default_factory=list)  # the steps at which it began and resumed
    version: str | None = None
    code: str | None = None  # a checksum of the trainer's source
    diverged: int | None = None  # the step at which it did

    @property
    def parameters(self) -> int:
        """The number of weights."""
        return sum(map(math.prod, parameters.shapes(self.config).values()))

    def as_json(self) -> Flags:
        stored = {name: value for name, value in asdict(self).items() if value is not None}
        stored["parameters"] = self.parameters
        return {"flags": stored.pop("settings"), "attention": self.config.formula} | stored

    def facts(self) -> dict[str, Fact]:
        """By flag. They are equal however the flags were spelled."""
        facts = {}
        for owner in (self.settings, self.config):
            for name, own in flags_of(owner).items():
                value = getattr(owner, name)
                facts[own.name] = Fact(value, "" if value is None else own.spelled(value))

        config = self.config
        words = facts["attention"].words
        if config.attention == "relu":
            words += " " + facts["relu_alpha"].words
        if config.learn:
            words += " --learn " + ",".join(f"{name}={start:g}" for name, start in config.learn)
        attention = Fact((models.as_tree(config), sorted(config.learn)), words)
        facts |= dict.fromkeys(["attention", "relu", "relu_alpha", "learn"], attention)
        positions = Fact(config.positions, f"--positions {config.positions}")
        facts |= dict.fromkeys(["positions", "rope"], positions)
        if config.positions == "none":
            facts["rope_fraction"] = Fact(Config.rope_fraction, positions.words)

        train, val = self.data["train"], self.data["val"]
        facts["train_data"] = Fact(train, f"data {train[:8]}{train[16:]}")  # and any checksum
        facts["val_data"] = Fact(val, f"scored on {val.rpartition(':')[2]} of {val[:8]}")
        facts["weights"] = Fact(self.weights, f"weights {self.weights}" if self.weights else "")
        return facts

    def with_checksums(self, others: "list[Record]") -> "Record":
        """A fingerprint may lack its +checksum, as up to 0.3.0. It then takes that of its like."""
        data = dict(self.data)
        for key, own in self.data.items():
            found = {other.data[key] for other in others if other.data[key].startswith(own + "+")}
            if len(found) == 1:
                data[key] = found.pop()
        return replace(self, data=data)


def upgraded(stored: Flags) -> Flags:
    """Releases up to 0.3.0 stored the model among the flags, and read files in their own way."""
    if "config" in stored:
        return stored
    flags = stored["flags"]
    given = keywords(**{name: flags[name] for name in MODEL if flags.get(name) is not None})
    config = models.new_config("d12", given.flags)  # of which the flags replace every size
    return {"config": asdict(config), "reading": {"earlier": True}, "starts": [0]} | stored


def from_json(stored: Flags) -> Record:
    """A flag or a field that the run is too old to have means its default."""
    try:
        stored = upgraded(stored)
        known = {entry.name: stored[entry.name] for entry in fields(Record) if entry.name in stored}
        known["config"] = Config(**stored["config"])
        return Record(settings_of(stored["flags"]), **known)
    except (Mistake, KeyError, TypeError) as error:
        raise Mistake(f"the run's stored settings are damaged: {error}") from None


def read_record(folder: Path) -> Record:
    stored = None
    with suppress(OSError, ValueError):
        stored = json.loads((folder / "settings.json").read_bytes())
    if not (isinstance(stored, dict) and {"flags", "data"} <= stored.keys()):
        cause = "settings.json is missing or damaged"
        raise Mistake(f"{folder} is not the folder of an llmcupy run ({cause}): name another")
    return from_json(stored)


def saved_state(model: str) -> tuple[Path, Flags]:
    """The file that -e names, and what was saved beside its weights, if it is a checkpoint."""
    path = Path(model).expanduser().resolve()
    path = checkpoint.latest_checkpoint(path) or path
    with suppress(OSError, ValueError):
        if path.is_dir():
            return path, dict(json.loads((path / EXPORTED).read_bytes()))
        return path, checkpoint.Checkpoint(path).state
    return path, {}


def record_of(model: str) -> Record | None:
    """That of the run which saved the model that -e names."""
    path, state = saved_state(model)
    with suppress(Mistake):  # best/ has only weights, and may have been moved from its run
        if "flags" in state:
            return from_json(state)
        if "val_loss" in state or path.parent.name == "best":
            return read_record(path.parent.parent)
    return None


def trained_length(model: str, config: Config) -> int:
    """The -t of that run, beyond which no position was trained. If unknown, the model's context."""
    _, state = saved_state(model)
    if "seq" in state:  # of best/ or an export
        return min(int(FLAGS["seq"].checked(state["seq"])), config.context)
    record = record_of(model)
    return min(record.settings.seq, config.context) if record else config.context
