"""Every setting, once: its names, range, default and help. Short flags keep llm.c's meaning."""

import math
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from . import Mistake

Flags = dict[str, Any]  # some settings, by name
Range = tuple[type, str, Callable[[Any], bool]]  # a type, what is wanted in words, and its test


def one_of(*names: str) -> Range:
    return str, " or ".join(names), lambda name: name in names


SWITCH: Range = int, "0 or 1", lambda n: n in (0, 1)
COUNT: Range = int, "a whole number from 1", lambda n: 1 <= n < 2**63
WHOLE: Range = int, "a whole number from 0", lambda n: 0 <= n < 2**63
WHOLE_OR_ALL: Range = int, "-1 or a whole number from 0", lambda n: -1 <= n < 2**63
COUNT_OR_ALL: Range = int, "-1 or a whole number from 1", lambda n: n == -1 or 1 <= n < 2**63
POSITIVE: Range = float, "a finite number above 0", lambda x: 0 < x < math.inf
FROM_ZERO: Range = float, "a finite number from 0", lambda x: 0 <= x < math.inf
FRACTION: Range = float, "a number from 0 to 1", lambda x: 0 <= x <= 1
SHARE: Range = float, "a number above 0, up to 1", lambda x: 0 < x <= 1
FROM_ONE: Range = float, "a finite number from 1", lambda x: 1 <= x < math.inf
BELOW_ONE: Range = float, "a number from 0 to below 1", lambda x: 0 <= x < 1
PATH: Range = str, "a name or path", bool
DESTINATION: Range = str, "a path", bool
TEXT: Range = str, "text", lambda text: True
NAME: Range = str, "some text", bool
LAYERS: Range = int, "from 1 to 1000", lambda n: 1 <= n <= 1000
RELU: Range = int, "0 (softmax) or 1 (ReLU); it is not llm.c's recompute", lambda n: n in (0, 1)
SHUFFLE: Range = int, "0, 1 or 2", lambda n: n in (0, 1, 2)
DTYPE = one_of("bf16", "fp32", "fp8")
KERNELS = one_of("auto", "portable")
POSITIONS = one_of("rotary", "learned", "none")
SCHEDULE = one_of("cosine", "linear", "constant", "wsd", "trapezoid")
ACCEPTED: dict[type, Any] = {int: Integral, float: Real, str: str | os.PathLike}


def flag(short: str, parse: Range, default: Any, description: str) -> Any:
    return field(default=default, metadata={"short": short, "range": parse, "help": description})


@dataclass
class Settings:
    """A field's name is its long flag. None leaves a value to the model, data or other flags."""

    model: str = flag("-e", PATH, "d12", "a run; a model's file, folder or name; d12, gpt3:c768")
    layers: int = flag("", LAYERS, None, "layers of a new model")
    heads: int = flag("", COUNT, None, "attention heads of a new model")
    width: int = flag("", COUNT, None, "width of a new model")
    relu: int | None = flag("-r", RELU, None, "attention: 0 softmax (default), 1 ReLU")
    temperature: float = flag("", POSITIVE, None, "divides attention's scores (ReLU's is 4)")
    relu_alpha: float = flag("", FROM_ZERO, None, "-r 1 divides by (i + 1)^X (default: 0.5)")
    rope: int | None = flag(
        "", SWITCH, None, "1 rotary positions (default), 0 GPT-2's learned table"
    )

    train_data: str | None = flag("-i", PATH, None, "training data (default: Tiny Shakespeare)")
    val_data: str | None = flag("-j", PATH, None, "validation data (default: a part of -i)")
    tokenizer: str | None = flag("", PATH, None, "gpt2 (default), bytes or a tokenizer.json")
    shuffle: int = flag("", SHUFFLE, 1, "0 in order, 1 shuffled, 2 also cut anew each epoch")
    overfit: int = flag("-a", SWITCH, 0, "1 repeats the first training batch")
    seed: int = flag("", WHOLE, 1337, "seeds the weights, the order of the data and sampling")

    batch: int = flag("-b", COUNT, 4, "sequences per micro-batch on each rank")
    seq: int = flag("-t", COUNT, 1024, "tokens per sequence")
    step_tokens: int = flag("-d", COUNT_OR_ALL, None, "tokens per step; -1 is one batch a rank")
    steps: int = flag("-x", WHOLE_OR_ALL, -1, "steps; -1 is one epoch")
    learning_rate: float = flag("-l", POSITIVE, 3e-4, "peak learning rate")
    warmup: int = flag("-u", WHOLE, 0, "warm-up steps")
    schedule: str = flag("-k", SCHEDULE, "cosine", "cosine, linear, constant, wsd, trapezoid")
    final_fraction: float = flag("-q", FRACTION, 1.0, "last learning rate over the peak")
    weight_decay: float = flag("-c", FROM_ZERO, 0.0, "weight decay")

    val_every: int = flag("-v", WHOLE, 20, "validate every N steps; 0 is off")
    val_batches: int = flag("-m", COUNT_OR_ALL, 20, "validate on N batches; -1 is all")
    val_tokens: int = flag("", COUNT, None, "validate on N tokens, whatever -b is")
    sample_every: int = flag("-s", WHOLE_OR_ALL, -1, "sample every N steps; 0 never, -1 last")
    sample_tokens: int = flag("-g", WHOLE, 64, "tokens per sample")
    prompt: str = flag("", TEXT, "", "text that a sample continues")
    sample_temperature: float = flag("", FROM_ZERO, 1.0, "divides the logits; 0 is greedy")
    top_k: int = flag("", WHOLE, 0, "sample among the K likeliest tokens; 0 is all")
    top_p: float = flag("", FRACTION, 1.0, "keep the likeliest tokens that sum to X")

    output: str | None = flag("-o", DESTINATION, None, "where to write (runs go under runs/)")
    checkpoint_every: int = flag("-n", WHOLE, 0, "keep a checkpoint every N steps, and the last")
    keep: int = flag("-nk", WHOLE, 0, "keep the last N checkpoints; 0 keeps all")
    keep_every: int = flag("-nm", WHOLE, 0, "keep for good the checkpoints at multiples of N steps")
    save: int = flag("", SWITCH, 1, "0 writes no checkpoint at all, for sweeps")
    resume: int = flag("-y", SWITCH, 0, "1 goes on with the run in -o, or starts it")
    tensorboard: int = flag("", SWITCH, 0, "1 also logs for TensorBoard")

    device: str = flag("", one_of("auto", "cuda", "cpu"), "auto", "auto, cuda or cpu")
    dtype: str | None = flag("", DTYPE, None, "bf16 (where a GPU has it), fp32 or fp8")
    kernels: str = flag("", KERNELS, "auto", "auto, or portable to leave out the Hopper kernels")
    profile: int = flag("", SWITCH, 0, "print each kernel's share of a step, and exit")

    hellaswag: str | None = flag("", PATH, None, "HellaSwag as llm.c's .bin or JSON Lines")
    format: str = flag("", one_of("hf", "llmc"), None, "hf (transformers) or llmc (a .bin)")
    paths: list[str] = field(default_factory=list)

    # Newer flags come last, as programs may give the others by their places.
    text_field: str | None = flag("", NAME, None, "a document's key or column (default: text)")
    separator: str | None = flag("", NAME, None, "the text that stands between documents")
    score_hellaswag: int = flag("-h", SWITCH, None, "1 scores HellaSwag at each validation")
    samples: int = flag("", COUNT, 1, "the number of samples")
    stop_at_end: int = flag("", SWITCH, 0, "1 ends a sample at the end of a document")
    by_position: int = flag("", SWITCH, 0, "1 also gives the loss by position")
    optimizer: str = flag("", one_of("adamw", "muon"), "adamw", "adamw, or muon for the matrices")
    muon_lr: float = flag("", POSITIVE, None, "Muon's peak learning rate; -l is AdamW's")
    dropout: float = flag("", BELOW_ONE, 0.0, "the share of values that training drops")
    beta1: float = flag("", BELOW_ONE, 0.9, "AdamW's memory of the gradient")
    beta2: float = flag("", BELOW_ONE, 0.95, "AdamW's memory of its square")
    clip: float = flag("", FROM_ZERO, 1.0, "the gradient's largest norm; 0 is no limit")
    attention: str | None = flag("", NAME, None, "a name, as relu2, or a formula: sigmoid(s - 6)")
    learn: str | None = flag("", NAME, None, "the formula's trained scalars, as a=1,b=-6")
    positions: str | None = flag("", POSITIONS, None, "rotary (default), learned or none")
    rope_fraction: float | None = flag("", SHARE, None, "the share of a head that turns (all)")
    rope_base: float | None = flag("", FROM_ONE, None, "the base of the rotary speeds (10000)")
    qk_norm: int | None = flag("", SWITCH, None, "1 gives each q and k a mean square of 1")
    mlp: str | None = flag("", NAME, None, "gelu (default), relu, relu2 or a formula of x")
    watch: int = flag("", SWITCH, 0, "1 logs and draws what each layer's attention does")
    recall: int = flag("", SWITCH, 0, "1 also gives what an earlier copy of a passage is worth")
    muon_beta: float = flag("", BELOW_ONE, 0.95, "Muon's memory of the gradient: its momentum")

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, checked(name, value))


FLAGS = {entry.name: entry for entry in fields(Settings) if entry.metadata}
TRAINING = [name for name in FLAGS if name not in ("format", "by_position", "recall")]
SAMPLING = "prompt sample_tokens sample_temperature top_k top_p samples stop_at_end"
READING = "tokenizer text_field separator"

# These may differ when a run is resumed; all others decide its losses. Data is checked by content.
CHANGEABLE = f"""{SAMPLING} {READING} train_data val_data batch steps val_every sample_every output
    checkpoint_every keep keep_every save resume tensorboard device dtype kernels profile
    hellaswag score_hellaswag watch""".split()


def checked(name: str, value: Any) -> Any:
    """A setting's value in its plain type, be it from a flag, a keyword or settings.json."""
    if name == "paths":
        return value
    if name not in FLAGS:
        raise Mistake(f"{name} is no setting: those are the long flags, with underscores")
    if value is None and FLAGS[name].default is None:
        return None
    kind, wanted, allowed = FLAGS[name].metadata["range"]
    if not isinstance(value, ACCEPTED[kind]) or not allowed(kind(value)):
        raise Mistake(f"{name} must be {wanted}, not {value!r}")
    if (name, value) == ("step_tokens", -1):  # llm.c's way to leave it out
        return None
    # A shell leaves the ~ of --output=~/run as it is.
    return os.path.expanduser(value) if name == "output" else kind(value)


class Given(Flags):
    """The settings that a user chose. `words` has each as it was typed, as in `-l 1e-2`."""

    def __init__(self, values: Flags) -> None:
        values = {name: checked(name, value) for name, value in values.items()}
        super().__init__({name: value for name, value in values.items() if value is not None})
        names = [name for name in self if name in FLAGS]
        self.words = {name: shlex.join([flag_name(name), str(self[name])]) for name in names}


def from_stored(stored: Flags) -> Settings:
    """A stored run's settings. One that the run is too old to have means its default."""
    try:
        return Settings(**{name: stored[name] for name in TRAINING if name in stored})
    except Mistake as error:
        raise Mistake(f"the run's stored settings are damaged: {error}") from None


def flag_name(name: str) -> str:
    """The flag as a message should spell it."""
    return str(FLAGS[name].metadata["short"]) or long_name(name)


def long_name(name: str) -> str:
    return "--" + name.replace("_", "-")
