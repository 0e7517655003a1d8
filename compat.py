"""This release's number, and where each name of an earlier one is now. A reader can skip this file.

A package calls `serve` once. From then on its old modules import, and its old names are found.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

VERSION = "0.3.0"  # pyproject.toml reads it here
FORMATS = "architectures checkpoint files hub huggingface llmc load modeling_llmcupy pytorch_text"
RUNTIME = "collective compiler cublas device driver gpu host profile"
RUN = "folder models plan ranks run samples saving scores start utilisation"
MODELS = "backend new_config open_model with_attention with_context"
COMMANDS = "compare_command export_command prepare_command sample_command"
RECORDS = "documents first_bytes open_text"
SETTINGS = "Settings flag flag_name long_name"

# From the old to the new. A row is a module, a `module:name`, or a `module:Class.attribute`, whose
# new place is given from the same object. Before a colon stands the module's present name.
MOVED = {
    **{f"model.{name}": f"model.formats.{name}" for name in FORMATS.split()},
    **{f"kernels.{name}": f"kernels.runtime.{name}" for name in RUNTIME.split()},
    **{f"cli.{name}": f"run.{name}" for name in RUN.split()},
    **{f"cli.flags:{name}": f"run.settings:{name}" for name in SETTINGS.split()},
    **{f"data.text:{name}": f"data.records:{name}" for name in RECORDS.split()},
    **{f"train:{name}": f"run.models:{name}" for name in MODELS.split()},
    **{f"train:{name}": f"cli.commands:{name}" for name in COMMANDS.split()},
    "cli.flags:one_of": "compat:one_of",
    "cli.plots:read_metrics": "run.folder:read_metrics",
    "cli.progress:Stopped": "run.session:Stopped",
    "cli.progress:counted": "compat:counted",
    "cli.released": "compat",
    "cli.sizes": "run.models",
    "model.activations:Activations.last": "final_norm.x",
    "model.activations:Activations.lnf_stats": "final_norm.stats",
    "model.block:Block.x": "norm1.x",
    "model.block:Block.ln1": "norm1.out",
    "model.block:Block.ln1_stats": "norm1.stats",
    "model.block:Block.qkv": "attention.qkv",
    "model.block:Block.att": "attention.att",
    "model.block:Block.lse": "attention.lse",
    "model.block:Block.mid": "norm2.x",
    "model.block:Block.ln2": "norm2.out",
    "model.block:Block.ln2_stats": "norm2.stats",
    "model.block:Block.gelu": "mlp.gelu",
    "model.block:Block.slope": "mlp.slope",
    "model.optimizer:Trainer": "model.step:Trainer",
    "model.optimizer:training_bytes": "model.step:training_bytes",
    "model.step:Trainer.m": "optimizer.m",
    "model.step:Trainer.v": "optimizer.v",
    "train:eval_command": "run.scores:evaluate",
    "train:mean_loss": "run.scores:mean_loss",
    "train:sample_printer": "run.samples:sample_printer",
    "train:train_command": "compat:train_command",
}
ROOT = f"{__package__}." if __package__ else ""  # llmcupy, once installed


def today(name: str) -> Any:
    return resolve_name(ROOT + name)


def serve(package: str) -> None:
    """Only for the caller's own modules: another project may have a `kernels` or a `model` too."""
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{package}."):
            add_old_names(module)
    sys.meta_path.insert(0, Finder(package))
    if package == f"{ROOT}cli":  # a program that knows no Session is still printed to
        today("run.session:REPORT").set(today("cli.progress:Terminal")())


def add_old_names(module: ModuleType) -> None:
    here = module.__name__.removeprefix(ROOT)

    def find(name: str) -> Any:
        new = MOVED.get(f"{here}:{name}") or MOVED.get(f"{here}.{name}")
        if not new:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return today(new)

    for old, new in MOVED.items():
        if old.startswith((f"{here}:", f"{here}.")):
            vars(module)["__getattr__"] = find
        owner, _, attribute = old.partition(":")[2].partition(".")
        if old.startswith(f"{here}:") and attribute:
            setattr(getattr(module, owner), attribute, property(attrgetter(new)))


class WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        add_old_names(module)


class Finder(Loader):
    """Python asks it first about every import."""

    def __init__(self, package: str) -> None:
        self.package = package

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(f"{self.package}."):
            return None
        if name.removeprefix(ROOT) in MOVED:
            return ModuleSpec(name, self)
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = WithOldNames(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever it finds in sys.modules afterwards: here, the new module."""
        new = MOVED[module.__name__.removeprefix(ROOT)]
        sys.modules[module.__name__] = importlib.import_module(ROOT + new)


# Functions that only release 0.1.0 had.


def train_command(given: dict[str, Any], world: Any) -> None:
    today("run.run:carry_out")(today("train:train"), given, world)


def one_of(*names: str) -> Any:
    return today("cli.flags:ranged")(*today("run.settings:one_of")(*names))


def counted(items: Sequence[Any]) -> Any:
    return resolve_name("tqdm:tqdm")(items, disable=None, leave=False)


# Runs that release 0.1.0 stored.


def lacks_its_loss(best: Any) -> bool:
    """Its checkpoint in best/ has no loss. Nor did it write DONE_ files."""
    return "val_loss" not in best.state


def best_loss(best: Any, log: list[dict[str, Any]]) -> float:
    """That of a checkpoint in best/, from the run's log if need be."""
    for record in [best.state, *(record for record in log if record["step"] == best.step)]:
        if "val_loss" in record:
            return float(record["val_loss"])
    place = best.file.path.parent
    cause = f"{place.parent / 'metrics.jsonl'} no longer has the loss of {place}"
    cure = "move that folder elsewhere first"
    raise today("errors:Mistake")(f"{cause}, so worse weights could replace those: {cure}")
