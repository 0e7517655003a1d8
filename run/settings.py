"""The flags, in the groups that -h shows. Those of the model itself are in model/config.py.

A field's name is its long flag, and the short flags keep llm.c's meaning. What a user chose is a
`Given`. run/start.py resolves that once, into `Settings` and a `Config`, which never change.
"""

import os
from dataclasses import dataclass, field
from typing import Any

from llmcupy.data.task import MAX_VOCAB
from llmcupy.kernels.head import PATCH
from llmcupy.model.config import Config
from llmcupy.model.flag import (
    FRACTION,
    POSITIVE,
    SWITCH,
    Range,
    check_flags,
    flag,
    flags_of,
    one_of,
    whole,
)
from llmcupy.model.optimizer import SCHEDULES

Flags = dict[str, Any]  # values, by the names of their flags

COUNT = whole(1)
COUNT_OR_ALL = Range(int, "-1 or a whole number from 1", lambda n: n == -1 or COUNT.allows(n))
VOCAB = whole(1, MAX_VOCAB)
BELOW_ONE = Range(float, "a number from 0 to below 1", lambda x: 0 <= x < 1)
PATCHES = Range(int, f"a multiple of {PATCH}, or 0", lambda n: n >= 0 and n % PATCH == 0)
ANY_TEXT = Range(str, "text", lambda text: True)
RELU = Range(int, "0 (softmax) or 1 (ReLU); it is not llm.c's recompute", SWITCH.allows)


@dataclass(frozen=True)
class Data:
    train_data: str | None = flag(None, "a file, folder or glob, else Tiny Shakespeare", short="-i")
    val_data: str | None = flag(None, "validation data, else a part of -i", short="-j")
    tokenizer: str | None = flag(None, "gpt2, bytes or a tokenizer.json, else the model's or gpt2")
    text_field: str | None = flag(None, 'the key or column of a document, if it is not "text"')
    separator: str | None = flag(None, "the text that stands between documents")


@dataclass(frozen=True)
class Training:
    recipe: str = flag("none", "fast stands for the quickest flags known", one_of("none", "fast"))
    model: str = flag("d12", "a size, as d6 or gpt3:c768; a run; or a model, as gpt2", short="-e")
    vocab: int | None = flag(None, "an .npz's vocabulary, else its largest id + 1", VOCAB)
    seed: int = flag(1337, "seeds the weights, the order of the data and sampling")
    shuffle: int = flag(1, "0 in order, 1 shuffled, 2 also cut anew each epoch", whole(0, 2))
    overfit: bool = flag(False, "1 repeats the first training batch", short="-a")
    batch: int = flag(4, "sequences per micro-batch on each rank", COUNT, "-b")
    seq: int = flag(1024, "tokens per sequence", COUNT, "-t")
    step_tokens: int = flag(None, "tokens per step, else one batch a rank", COUNT_OR_ALL, "-d")
    steps: int = flag(-1, "steps; -1 is one epoch", whole(-1), "-x")
    optimizer: str = flag("adamw", "adamw, or muon for the matrices", one_of("adamw", "muon"))
    learning_rate: float = flag(3e-4, "AdamW's peak learning rate", POSITIVE, "-l")
    warmup: int = flag(0, "warm-up steps", short="-u")
    schedule: str = flag("cosine", ", ".join(SCHEDULES), one_of(*SCHEDULES), "-k")
    final_fraction: float = flag(1.0, "the last learning rate over the peak", FRACTION, "-q")
    weight_decay: float = flag(0.0, "weight decay", short="-c")
    beta1: float = flag(0.9, "the decay of AdamW's mean gradient", BELOW_ONE)
    beta2: float = flag(0.95, "the decay of its mean squared gradient", BELOW_ONE)
    muon_lr: float | None = flag(None, "Muon's peak learning rate", POSITIVE)
    muon_beta: float = flag(0.95, "Muon's momentum", BELOW_ONE)
    muon_even: bool = flag(False, "1 evens out Muon's update over its directions and neurons")
    clip: float = flag(1.0, "the gradient's largest norm; 0 is no limit")
    dropout: float = flag(0.0, "the share of values that training drops", BELOW_ONE)
    sampled_softmax: int = flag(0, "the tokens that training's head scores; 0 is all", PATCHES)


@dataclass(frozen=True)
class Validation:
    val_every: int = flag(20, "validate every N steps; 0 is off", short="-v")
    val_batches: int = flag(20, "validate on N batches; -1 is all", COUNT_OR_ALL, "-m")
    val_tokens: int | None = flag(None, "validate on N tokens, whatever -b is", COUNT)
    hellaswag: str | None = flag(None, "HellaSwag as llm.c's .bin or JSON Lines")
    score_hellaswag: int | None = flag(None, "1 scores HellaSwag at each validation", SWITCH, "-h")
    watch: bool = flag(False, "1 logs and draws what each layer's attention does")


@dataclass(frozen=True)
class Sampling:
    sample_every: int = flag(-1, "sample every N steps; 0 never, -1 last", whole(-1), "-s")
    prompt: str = flag("", "text that a sample continues", ANY_TEXT)
    sample_tokens: int = flag(64, "tokens per sample", short="-g")
    samples: int = flag(1, "the number of samples", COUNT)
    sample_temperature: float = flag(1.0, "divides the logits; 0 is greedy")
    top_k: int = flag(0, "sample among the K likeliest tokens; 0 is all")
    top_p: float = flag(1.0, "sample among the likeliest tokens that sum to X", FRACTION)
    stop_at_end: bool = flag(False, "1 ends a sample at the end of a document")


@dataclass(frozen=True)
class Output:
    output: str | None = flag(None, "the run's folder, else a new one under runs/", short="-o")
    resume: bool = flag(False, "1 goes on with the run in -o, or starts it", short="-y")
    checkpoint_every: int = flag(0, "keep a checkpoint every N steps, and the last", short="-n")
    keep: int = flag(0, "keep only the last N checkpoints; 0 keeps all", short="-nk")
    keep_every: int = flag(0, "also keep those at multiples of N steps", short="-nm")
    save: bool = flag(True, "0 writes no checkpoint at all")
    tensorboard: bool = flag(False, "1 also logs for TensorBoard")


@dataclass(frozen=True)
class Device:
    device: str = flag("auto", "auto, cuda or cpu", one_of("auto", "cuda", "cpu"))
    dtype: str | None = flag(None, "bf16 if it can, fp32 or fp8", one_of("bf16", "fp32", "fp8"))
    kernels: str = flag("auto", "portable leaves out Hopper's kernels", one_of("auto", "portable"))
    profile: bool = flag(False, "print each kernel's share of a step, and exit")


@dataclass(frozen=True)
class Settings(Device, Output, Sampling, Validation, Training, Data):
    def __post_init__(self) -> None:
        check_flags(self)


@dataclass
class Spellings:
    """Flags that set a field of `Config` in other words. run/models.py reads them."""

    relu: int = flag(None, "the attention: 0 softmax, 1 ReLU", RELU, "-r")
    learn: str = flag(None, "the formula's trained scalars, as a=1,b=-6")
    positions: str = flag(None, "rotary, learned or none", one_of("rotary", "learned", "none"))


@dataclass
class Subcommands:
    """Flags that training does not take."""

    by_position: bool = flag(False, "1 also gives the loss by position")
    recall: bool = flag(False, "1 also gives what an earlier copy of a passage is worth")
    format: str = flag(None, "hf (transformers) or llmc (a .bin)", one_of("hf", "llmc"))


SETTINGS = flags_of(Settings)
MODEL = {own.name: own for own in flags_of(Config).values()} | flags_of(Spellings)
FLAGS = SETTINGS | MODEL | flags_of(Subcommands)

# These may differ when a run is resumed; all others decide its losses. Data is checked by content.
CHANGEABLE = {name for group in (Data, Sampling, Output, Device) for name in flags_of(group)}
CHANGEABLE |= {"batch", "steps", "val_every", "hellaswag", "score_hellaswag", "watch"}


@dataclass
class Given:
    """The flags that a user chose."""

    flags: Flags = field(default_factory=dict)
    words: dict[str, str] = field(default_factory=dict)  # each as it was typed: "-l 1e-2"
    paths: list[str] = field(default_factory=list)  # the files that a subcommand names
    axes: list[list[str]] = field(default_factory=list)  # for each --vary, a flag and its values
    arrays: dict[str, bytes] = field(default_factory=dict)  # for -i or -j, an .npz yet to be saved

    def add(self, name: str, value: Any, typed: str = "") -> None:
        value = FLAGS[name].checked(value)
        if value is None or (name, value) == ("step_tokens", -1):  # llm.c's way to leave -d out
            return
        # A shell leaves the ~ of --output=~/run as it is.
        self.flags[name] = os.path.expanduser(value) if name == "output" else value
        self.words[name] = typed or FLAGS[name].spelled(value)

    def __or__(self, other: "Given") -> "Given":
        return Given(self.flags | other.flags, self.words | other.words)


def keywords(**flags: Any) -> Given:
    given = Given()
    for name, value in flags.items():
        given.add(name, value)
    return given


def settings_of(flags: Flags) -> Settings:
    """A flag that is missing means its default, and one of the model is passed over."""
    return Settings(**{name: value for name, value in flags.items() if name in SETTINGS})
