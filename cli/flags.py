"""From a command line's words to settings. run/settings.py has the flags themselves."""

import argparse
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

from . import Mistake, compat, plan, settings
from .progress import note

FLAGS = settings.FLAGS
MARK = "\0"  # before each value, or argparse would drop one that reads "--"
FLAG = re.compile(r"(-[a-z]{1,2}|--[a-z][\w-]*)(=|$)")  # and no value, as -1 or -abs(s) is

LOADING = "attention learn relu temperature relu_alpha rope device dtype kernels"
LOADING += " positions rope_fraction rope_base qk_norm mlp"
SCORING = "val_data hellaswag batch seq val_batches val_tokens by_position recall"
SWEPT = [name for name in settings.TRAINING if name not in ("output", "profile")]
COMMANDS = {  # name: (summary, required flags, other flags)
    "train": ("Train GPT-2", "", " ".join(settings.TRAINING)),
    "prepare": ("Turn a corpus into token shards", "paths output", settings.READING),
    "sample": ("Continue a prompt", "model", f"{settings.SAMPLING} seq seed tokenizer {LOADING}"),
    "eval": ("Score a model", "model", f"{SCORING} {settings.READING} {LOADING}"),
    "check": ("Check the gradients and the kernels", "", f"model heads width seq {LOADING}"),
    "export": ("Write a model for transformers or llm.c", "model format output", "dtype"),
    "sweep": ("Train a grid of runs, and compare them", "output", " ".join(SWEPT)),
    "compare": ("Compare runs, grouping those that differ only by seed", "paths", "output"),
}

# A flag's help in the subcommands, or in one of them, where it differs from training's.
OTHER_HELP = {
    "model": "a run, or a model's file, folder or name, as gpt2",
    "relu": "attention: 0 softmax, 1 ReLU (default: the model's)",
    "temperature": "divides attention's scores (default: the model's)",
    "relu_alpha": "-r 1 divides by (i + 1)^X (default: the model's)",
    "rope": "1 rotary positions, 0 GPT-2's learned table (default: the model's)",
    "positions": "rotary, learned or none (default: the model's)",
    "rope_fraction": "the share of a head that turns (default: the model's)",
    "rope_base": "the base of the rotary speeds (default: the model's)",
    "mlp": "gelu, relu, relu2 or a formula of x (default: the model's)",
    "tokenizer": "gpt2, bytes or a tokenizer.json (default: a model's own; for prepare, gpt2)",
    "seq": "tokens per sequence (default: the length of training)",
    "sample seq": "the most tokens that the model sees (default: the length of training)",
    "sample temperature": "with --attention, divides its scores; see --sample-temperature",
    "val_data": "the data to score (default: the run's own validation data)",
    "val_batches": "score N batches (default: -1, which is all)",
    "dtype": "bf16 (where a GPU has it) or fp32",
    "output": "where to write",
    "sweep output": "the study's folder",
    "sweep resume": "does nothing, as a sweep always goes on where it was",
    "sweep sample_every": "sample every N steps; 0 never, -1 last (default: 0)",
    "check seq": "the length at which the kernels are checked (default: 1024)",
    "export dtype": "fp32 (default), or for llmc bf16",
    "compare output": "a .png, .svg or .pdf (default: compare.png)",
}
PRESETS = """The defaults "on a GPU" and "on a CPU" are presets, which -e, --layers, --heads or
--width turns off. For shards only the CPU's sizes hold. A loaded model's -t is its context."""

# The flags of llm.c that have no use here.
LLMC_COMPUTING = ["-z", "-ge", "-w", "-f", "-lg"]
LLMC_SKIPPING = ["-sl", "-sg"]
LLMC_RANKS = ["-pn", "-pr", "-pg", "-pi", "-pf", "-pm", "-pp", "-ps"]


def ranged(kind: type, wanted: str, allowed: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        text = text.removeprefix(MARK)
        with suppress(ValueError):
            if allowed(kind(text)):
                return kind(text)
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return parse


def spellings(name: str) -> list[str]:
    return list(dict.fromkeys([settings.flag_name(name), settings.long_name(name)]))


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Mistake(f"{message} (-h lists the flags)")


def spell_out(
    words: list[str], names: list[str], typed: dict[str, str] | None = None
) -> Iterator[str]:
    """Join each flag to its value: argparse alone reads `-lg 5` as `-l g`, and -1e-3 as a flag."""
    known = {spelling: name for name in names for spelling in spellings(name)}
    ignored = LLMC_COMPUTING + LLMC_SKIPPING if "steps" in names else []
    values = {}  # by the flag as it was spelled
    rest = list(words)
    while rest:
        word = rest.pop(0)
        spelling, equals, value = word.partition("=")
        if word == "--help" or (word == "-h" and rest[:1] not in (["0"], ["1"])):
            yield "--help"
        elif spelling in ("-", "--profile", "--version") or not word.startswith("-"):  # no value
            yield word
        elif word in ("--vary", "--seeds") and rest and "profile" not in names:  # of a sweep
            yield from (word, MARK + ("seed" if word == "--seeds" else rest.pop(0)))
            while rest and not FLAG.match(rest[0]):  # the values reach to the next flag
                yield MARK + rest.pop(0)
        elif spelling in LLMC_RANKS:
            raise Mistake(f"drop {spelling}: it is llm.c's flag for ranks; mpiexec sets them up")
        elif spelling not in [*known, *ignored]:
            hint = "-h lists the flags; a space goes before a flag's value"
            raise Mistake(f"unknown flag {spelling} ({hint})")
        elif not (equals or rest):
            raise Mistake(f"{spelling} needs a value")
        else:
            values[spelling] = value if equals else rest.pop(0)
            if spelling in known:
                if typed is not None:
                    typed[known[spelling]] = shlex.join([spelling, values[spelling]])
                yield f"{settings.long_name(known[spelling])}={MARK}{values[spelling]}"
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


def help_of(command: str, name: str) -> str:
    """With the defaults that this command uses."""
    if f"{command} {name}" in OTHER_HELP:
        return OTHER_HELP[f"{command} {name}"]
    if command not in ("train", "sweep") and name in OTHER_HELP:
        return OTHER_HELP[name]
    defaults = []
    if command in ("train", "sweep"):
        defaults = [f"{own[name]} {case}" for case, own in plan.DEFAULTS.items() if name in own]
    if FLAGS[name].default not in (None, ""):
        defaults.append(f"{'else ' if defaults else ''}{FLAGS[name].default}")
    text: str = FLAGS[name].metadata["help"]
    return f"{text} (default: {', '.join(defaults)})" if defaults else text


def parse(words: list[str]) -> tuple[str, settings.Given]:
    """The subcommand, and only those settings that the user gave."""
    command = "train"
    if words and words[0] in COMMANDS:
        command, *words = words
    summary, required, optional = COMMANDS[command]
    names = [name for name in f"{required} {optional}".split() if name in FLAGS]

    parser = ArgumentParser(argument_default=argparse.SUPPRESS, allow_abbrev=False, add_help=False)
    parser.description = summary + "."
    parser.add_argument("--help", action="help", help="show this list, as a bare -h does")
    parser.add_argument("--version", action="version", version=f"llmcupy {compat.VERSION}")
    if command == "train":
        parser.usage = f"%(prog)s [{' | '.join(list(COMMANDS)[1:])}] [flags]"
    else:
        parser.prog += " " + command
    parser.epilog = PRESETS if command in ("train", "sweep") else None
    if command == "sweep":  # `paths` takes a list for each, of a flag's name and its values
        lists: Any = dict(dest="paths", nargs="+", action="append", type=ranged(*settings.TEXT))
        parser.add_argument("--vary", **lists, metavar=("FLAG", "X"), help="a run for each value")
        parser.add_argument("--seeds", **lists, metavar="N", help="all runs for each seed")
    if "paths" in required:
        what = "RUN" if command == "compare" else "FILE"
        parser.add_argument("paths", nargs="+", type=os.path.expanduser, metavar=what)
    for name in names:
        if name == "profile":
            parser.add_argument("--profile", action="store_true", help=FLAGS[name].metadata["help"])
            continue
        options: Any = {"type": ranged(*FLAGS[name].metadata["range"]), "metavar": "X"}
        options |= {"required": name in required.split(), "help": help_of(command, name)}
        parser.add_argument(*spellings(name), **options)
    typed: dict[str, str] = {}
    words = list(spell_out(words, names, typed))
    is_clear = typed.keys() & {"attention", "sample_temperature"}
    if command == "sample" and "temperature" in typed and not is_clear:
        cure = "for the sample's, use --sample-temperature; for attention's, add --attention"
        raise Mistake(f"--temperature is ambiguous here: {cure}")
    given = settings.Given(vars(parser.parse_intermixed_args(words)))
    given.words |= typed
    return command, given
