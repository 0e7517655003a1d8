"""Every flag, once: its names, range, default and help. Short flags keep llm.c's meaning."""

import argparse
import math
import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, NoReturn

from . import Mistake
from .progress import note

Flags = dict[str, Any]  # some settings, by name
Parser = Callable[[str], Any]
MARK = "\0"  # before each value, or argparse would drop one that reads "--"


class Typed(Flags):
    """The settings of a command line. `words` has each as it was typed, as in `-l 1e-2`."""

    words: dict[str, str]


def ranged(kind: Parser, wanted: str, allowed: Callable[[Any], bool]) -> Parser:
    def parse(text: str) -> Any:
        text = text.removeprefix(MARK)
        try:
            value = kind(text)
            if allowed(value):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return parse


def one_of(*names: str) -> Parser:
    return ranged(str, " or ".join(names), lambda name: name in names)


SWITCH = ranged(int, "0 or 1", lambda n: n in (0, 1))
COUNT = ranged(int, "a whole number from 1", lambda n: 1 <= n < 2**63)
WHOLE = ranged(int, "a whole number from 0", lambda n: 0 <= n < 2**63)
WHOLE_OR_ALL = ranged(int, "-1 or a whole number from 0", lambda n: -1 <= n < 2**63)
COUNT_OR_ALL = ranged(int, "-1 or a whole number from 1", lambda n: n == -1 or 1 <= n < 2**63)
POSITIVE = ranged(float, "a finite number above 0", lambda x: 0 < x < math.inf)
FROM_ZERO = ranged(float, "a finite number from 0", lambda x: 0 <= x < math.inf)
FRACTION = ranged(float, "a number from 0 to 1", lambda x: 0 <= x <= 1)
BELOW_ONE = ranged(float, "a number from 0 to below 1", lambda x: 0 <= x < 1)
PATH = ranged(str, "a name or path", bool)
# A shell leaves the ~ of --output=~/run as it is.
DESTINATION = ranged(os.path.expanduser, "a path", bool)
TEXT = ranged(str, "text", lambda text: True)
NAME = ranged(str, "some text", bool)
LAYERS = ranged(int, "from 1 to 1000", lambda n: 1 <= n <= 1000)
RELU = ranged(int, "0 (softmax) or 1 (ReLU); it is not llm.c's recompute", lambda n: n in (0, 1))
SHUFFLE = ranged(int, "0, 1 or 2", lambda n: n in (0, 1, 2))
DTYPE = one_of("bf16", "fp32", "fp8")
KERNELS = one_of("auto", "portable")
SCHEDULE = one_of("cosine", "linear", "constant", "wsd", "trapezoid")


def flag(short: str, parse: Parser | None, default: Any, description: str) -> Any:
    return field(default=default, metadata={"short": short, "parse": parse, "help": description})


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
    rope: int = flag("", SWITCH, None, "1 rotary positions (default), 0 GPT-2's learned table")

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
    checkpoint_every: int = flag("-n", WHOLE, 0, "checkpoint every N steps; 0 is at the end only")
    keep: int = flag("-nk", WHOLE, 0, "keep the last N checkpoints; 0 keeps all")
    keep_every: int = flag("-nm", WHOLE, 0, "keep for good the checkpoints at multiples of N steps")
    save: int = flag("", SWITCH, 1, "0 writes no checkpoint at all, for sweeps")
    resume: int = flag("-y", SWITCH, 0, "1 goes on with the run in -o, or starts it")
    tensorboard: int = flag("", SWITCH, 0, "1 also logs for TensorBoard")

    device: str = flag("", one_of("auto", "cuda", "cpu"), "auto", "auto, cuda or cpu")
    dtype: str | None = flag("", DTYPE, None, "bf16 (where a GPU has it), fp32 or fp8")
    kernels: str = flag("", KERNELS, "auto", "auto, or portable to leave out the Hopper kernels")
    profile: bool = flag("", None, False, "print each kernel's share of a step, and exit")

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


FLAGS = {entry.name: entry for entry in fields(Settings) if entry.metadata}
TRAINING = [name for name in FLAGS if name not in ("format", "by_position")]
SAMPLING = "prompt sample_tokens sample_temperature top_k top_p samples stop_at_end"
READING = "tokenizer text_field separator"
LOADING = "attention learn relu temperature relu_alpha rope device dtype kernels"
SCORING = "val_data hellaswag batch seq val_batches val_tokens by_position"

# These may differ when a run is resumed; all others decide its losses. Data is checked by content.
CHANGEABLE = f"""{SAMPLING} {READING} train_data val_data batch steps val_every sample_every output
    checkpoint_every keep keep_every save resume tensorboard device dtype kernels profile
    hellaswag score_hellaswag"""

COMMANDS = {  # name: (summary, required flags, other flags)
    "train": ("Train GPT-2", "", " ".join(TRAINING)),
    "prepare": ("Turn a corpus into token shards", "paths output", READING),
    "sample": ("Continue a prompt", "model", f"{SAMPLING} seed tokenizer {LOADING}"),
    "eval": ("Score a model", "model", f"{SCORING} {READING} {LOADING}"),
    "export": ("Write a model for transformers or llm.c", "model format output", "dtype"),
    "compare": ("Compare runs, grouping those that differ only by seed", "paths", "output"),
}

# A flag's help and default, where a subcommand's differ from training's.
OWN = "the model's"
LOADED_HELP = {
    "model": ("a run, or a model's file, folder or name, as gpt2", None),
    "relu": ("attention: 0 softmax, 1 ReLU", OWN),
    "relu_alpha": ("-r 1 divides by (i + 1)^X", OWN),
    "rope": ("1 rotary positions, 0 GPT-2's learned table", OWN),
    "tokenizer": ("gpt2, bytes or a tokenizer.json", OWN),
    "seq": ("tokens per sequence", "the model's context"),
    "val_data": ("the data to score", "the run's own validation data"),
    "val_batches": ("score N batches; -1 is all", -1),
    "seed": ("seeds sampling", 1337),
    "dtype": ("bf16 (where a GPU has it) or fp32", None),
    "output": ("where to write", None),
}
OTHER_HELP: dict[str, dict[str, tuple[str, Any]]] = {
    "prepare": {"tokenizer": ("gpt2, bytes or a tokenizer.json", "gpt2")},
    "export": {"dtype": ("fp32, or for llmc also bf16", "fp32")},
    "compare": {"output": ("the picture: a .png, .svg or .pdf", "compare.png")},
}

# The flags of llm.c that have no use here.
LLMC_COMPUTING = ["-z", "-ge", "-w", "-f", "-lg"]
LLMC_SKIPPING = ["-sl", "-sg"]
LLMC_RANKS = ["-pn", "-pr", "-pg", "-pi", "-pf", "-pm", "-pp", "-ps"]


def with_defaults(stored: Flags) -> Flags:
    """A stored run's flags. One that the run is too old to have means its default."""
    return {name: stored.get(name, FLAGS[name].default) for name in TRAINING}


def flag_name(name: str) -> str:
    """The flag as a message should spell it."""
    return str(FLAGS[name].metadata["short"]) or long_name(name)


def long_name(name: str) -> str:
    return "--" + name.replace("_", "-")


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Mistake(f"{message} (-h lists the flags)")


def spell_out(words: list[str], names: list[str], typed: Flags | None = None) -> Iterator[str]:
    """Join each flag to its value: argparse alone reads `-lg 5` as `-l g`, and -1e-3 as a flag."""
    known = {flag_name(name): name for name in names} | {long_name(name): name for name in names}
    ignored = LLMC_COMPUTING + LLMC_SKIPPING if "steps" in names else []
    values = {}  # by the flag as it was spelled
    rest = list(words)
    while rest:
        word = rest.pop(0)
        spelling, equals, value = word.partition("=")
        if word == "--help" or (word == "-h" and rest[:1] not in (["0"], ["1"])):
            yield "--help"
        elif spelling in ("-", "--profile") or not word.startswith("-"):  # these take no value
            yield word
        elif spelling in LLMC_RANKS:
            raise Mistake(f"drop {spelling}: it is llm.c's flag for ranks; mpiexec sets them up")
        elif spelling not in [*known, *ignored]:
            raise Mistake(
                f"unknown flag {spelling} (-h lists the flags; a space goes before a flag's value)"
            )
        elif not (equals or rest):
            raise Mistake(f"{spelling} needs a value")
        else:
            values[spelling] = value if equals else rest.pop(0)
            if spelling in known:
                if typed is not None:
                    typed[known[spelling]] = shlex.join([spelling, values[spelling]])
                yield f"{long_name(known[spelling])}={MARK}{values[spelling]}"
    report_llmc_flags(values)


def report_llmc_flags(values: dict[str, str]) -> None:
    computing = [name for name in LLMC_COMPUTING if name in values]
    skipping = [name for name in LLMC_SKIPPING if name in values]
    for name in computing + skipping:
        if values.get("-r") == "1":
            raise Mistake(
                f"-r 1 beside llm.c's {name} is ambiguous: there it means recompute, and here ReLU "
                "attention. Give -r 0 for softmax (nothing is recomputed), or --relu 1 for ReLU"
            )
    if computing:
        note(f"Ignoring {', '.join(computing)}: such flags choose only how llm.c computes.")
    if skipping:
        note(f"warning: ignoring {', '.join(skipping)}: we clip gradients, and never skip a step")


def add_flag(parser: ArgumentParser, command: str, name: str, required: bool) -> None:
    entry = FLAGS[name]
    spellings = dict.fromkeys([flag_name(name), long_name(name)])
    convert = entry.metadata["parse"]
    text = entry.metadata["help"]
    default = entry.default
    if command != "train":
        text, default = OTHER_HELP.get(command, {}).get(name) or LOADED_HELP.get(
            name, (text, default)
        )
    if convert is None:
        parser.add_argument(*spellings, action="store_true", help=text)
        return
    if not required and default not in (None, ""):
        text += f" (default: {default})"
    parser.add_argument(*spellings, type=convert, required=required, metavar="X", help=text)


def parse(words: list[str]) -> tuple[str, Flags]:
    """The subcommand, and only those settings that the user gave."""
    command = "train"
    if words and words[0] in COMMANDS:
        command, *words = words
    summary, required, optional = COMMANDS[command]
    names = [name for name in f"{required} {optional}".split() if name in FLAGS]

    parser = ArgumentParser(argument_default=argparse.SUPPRESS, allow_abbrev=False, add_help=False)
    parser.description = summary + "."
    parser.add_argument("--help", action="help", help="show this list, as a bare -h does")
    if command == "train":
        parser.usage = f"%(prog)s [{' | '.join(list(COMMANDS)[1:])}] [flags]"
    else:
        parser.prog += " " + command
    if "paths" in required:
        what = "RUN" if command == "compare" else "FILE"
        parser.add_argument("paths", nargs="+", type=os.path.expanduser, metavar=what)
    for name in names:
        add_flag(parser, command, name, name in required.split())
    typed: Flags = {}
    given = Typed(vars(parser.parse_intermixed_args(list(spell_out(words, names, typed)))))
    given.words = typed
    if given.get("step_tokens") == -1:  # llm.c's way to leave it out
        del given["step_tokens"]
    return command, given
