"""From a command line's words to flags, and -h. run/settings.py has the flags themselves.

Every flag takes the next word as its value, as in llm.c. argparse cannot do that: it reads `-lg 5`
as `-l g`, and the value -1e-3 as a flag.
"""

import os
import re
import shlex
import sys
import textwrap
from typing import Any, NamedTuple

from llmcupy import VERSION, Mistake
from llmcupy.model.flag import Flag, flags_of
from llmcupy.run import fast_recipe, log, plan, settings
from llmcupy.run.settings import FLAGS, MODEL, SETTINGS, Given

FLAG = re.compile(r"(-[a-z]{1,2}|--[a-z][\w-]*)(=|$)")  # and no value, as -1 or -abs(s) is

# The flags of llm.c that have no use here.
LLMC_COMPUTING = ["-z", "-ge", "-w", "-f", "-lg"]
LLMC_SKIPPING = ["-sl", "-sg"]
LLMC_RANKS = ["-pn", "-pr", "-pg", "-pi", "-pf", "-pm", "-pp", "-ps"]


class Command(NamedTuple):
    summary: str
    example: str
    required: str  # the names of flags, and "paths" if it takes files
    optional: str


TRAINING = " ".join([*MODEL, *SETTINGS])
LOADING = " ".join(name for name in MODEL if name not in ("layers", "heads", "width"))
LOADING += " seq device dtype kernels"
READING = "tokenizer text_field separator"
SAMPLING = "prompt sample_tokens samples sample_temperature top_k top_p stop_at_end seed tokenizer"
SCORING = f"val_data {READING} batch val_batches val_tokens hellaswag by_position recall"
SWEEP = "--vary attention softmax relu --vary -l 1e-3 3e-3 --seeds 1 2 -o study"
COMMANDS = {
    "train": Command("Train GPT-2", "-i notes.txt --attention relu2 -o runs/mine", "", TRAINING),
    "prepare": Command("Turn a corpus into shards", "books -o shards", "paths output", READING),
    "sample": Command("Continue a prompt", "-e gpt2 --prompt Hi", "model", f"{SAMPLING} {LOADING}"),
    "eval": Command("Score a model", "-e gpt2 -j notes.txt", "model", f"{SCORING} {LOADING}"),
    "check": Command("Check the gradients and kernels", "-r 1", "", f"model heads width {LOADING}"),
    "export": Command(
        "Write a model for transformers or llm.c",
        "-e my-run --format hf -o exported",
        "model format output",
        "dtype",
    ),
    "sweep": Command("Train a grid of runs", SWEEP, "output", TRAINING.replace(" profile", "")),
    "compare": Command("Compare runs, or a sweep's", "first second", "paths", "output"),
}

# A flag's help in one subcommand, or in all that do not train, where it differs from training's.
OTHER_HELP = {
    "model": "a run, or a model's file, folder or name, as gpt2",
    "seq": "the most tokens that the model sees (default: the length of training)",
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
PRESETS = {
    "on a GPU, with text and no model or size named": plan.GPU_SIZE | plan.GPU_SCHEDULE,
    "on a CPU, with text and no model or size named": plan.CPU_SIZE | plan.CPU_SCHEDULE,
    "with an .npz, besides those for text": plan.TASK,
    "with Muon": plan.MUON_SCHEDULE,
    "with Muon and a loaded model": plan.MUON_FINE_TUNING,
    "with --recipe fast, and FP8 and -b as suit the GPU": fast_recipe.FLAGS | fast_recipe.RATES,
}


def parse(words: list[str]) -> tuple[str, Given]:
    """The subcommand, and only those flags that the user gave."""
    command = "train"
    if words and words[0] in COMMANDS:
        command, *words = words
    required = COMMANDS[command].required.split()
    names = [name for name in required + COMMANDS[command].optional.split() if name in FLAGS]
    known = {word: FLAGS[name] for name in names for word in (str(FLAGS[name]), FLAGS[name].long)}
    ignored = LLMC_COMPUTING + LLMC_SKIPPING if "steps" in names else []

    given = Given()
    typed = {}  # by name: the flag as it was spelled, and its value
    llmc_flags = []
    rest = list(words)
    while rest:
        word = rest.pop(0)
        spelling, equals, text = word.partition("=")
        if word == "--help" or (word == "-h" and rest[:1] not in (["0"], ["1"])):
            print(help_text(command, names))
            sys.exit(0)
        elif word == "--version":
            print(f"llmcupy {VERSION}")
            sys.exit(0)
        elif word == "--profile" and word in known:
            given.add("profile", True)
        elif word in ("--vary", "--seeds") and command == "sweep" and rest:
            given.axes.append(["seed" if word == "--seeds" else rest.pop(0)])
            while rest and not FLAG.match(rest[0]):  # the values reach to the next flag
                given.axes[-1].append(rest.pop(0))
        elif "paths" in required and (word == "-" or not word.startswith("-")):
            given.paths.append(os.path.expanduser(word))
        elif spelling in LLMC_RANKS:
            raise Mistake(f"drop {spelling}: it is llm.c's flag for ranks; mpiexec sets them up")
        elif spelling not in [*known, *ignored]:
            hint = "-h lists the flags; a space goes before a flag's value"
            raise Mistake(f"unknown flag {spelling} ({hint})")
        elif not (equals or rest):
            raise Mistake(f"{spelling} needs a value")
        else:
            text = text if equals else rest.pop(0)
            if spelling in known:
                typed[known[spelling].name] = spelling, text
            else:
                llmc_flags.append(spelling)

    is_clear = typed.keys() & {"attention", "sample_temperature"}
    if command == "sample" and "temperature" in typed and not is_clear:
        cure = "for the sample's, use --sample-temperature; for attention's, add --attention"
        raise Mistake(f"--temperature is ambiguous here: {cure}")
    for name, (spelling, text) in typed.items():
        given.add(name, value_of(FLAGS[name], spelling, text), shlex.join([spelling, text]))
    for name in required:
        if not (given.paths if name == "paths" else name in given.flags):
            example = f"{command} {COMMANDS[command].example}"
            raise Mistake(f"{command} needs {FLAGS.get(name, 'a path')}, as in: {example}")
    report_llmc_flags(llmc_flags, given)
    return command, given


def value_of(own: Flag, spelling: str, text: str) -> Any:
    try:
        return own.checked(own.range.kind(text))
    except ValueError:
        raise Mistake(f"{spelling} must be {own.range.wanted}, not {text!r}") from None


def report_llmc_flags(found: list[str], given: Given) -> None:
    if found and given.words.get("relu") == "-r 1":
        raise Mistake(
            f"-r 1 beside llm.c's {found[0]} is ambiguous: there it means recompute, and here ReLU "
            "attention. Give -r 0 for softmax (nothing is recomputed), or --relu 1 for ReLU"
        )
    if computing := [name for name in LLMC_COMPUTING if name in found]:
        log.info(f"Ignoring {', '.join(computing)}: such flags choose only how llm.c computes.")
    if skipping := [name for name in LLMC_SKIPPING if name in found]:
        log.warning(f"ignoring {', '.join(skipping)}: we clip gradients, and never skip a step")


def help_text(command: str, names: list[str]) -> str:
    trains = "steps" in names
    loads = "model" in COMMANDS[command].required
    program = os.path.basename(sys.argv[0]) + ("" if command == "train" else f" {command}")
    lines = [f"{COMMANDS[command].summary}. For example:", ""]
    lines.append(f"    {program} {COMMANDS[command].example}")

    def add(left: str, right: str) -> None:
        indents: Any = {"initial_indent": f"  {left:<28}", "subsequent_indent": " " * 30}
        lines.extend(textwrap.wrap(right, 100, break_on_hyphens=False, **indents))

    if command == "train":
        lines += ["", "Subcommands, each with its own -h:"]
        for name, other in list(COMMANDS.items())[1:]:
            add(name, other.summary)
    if command == "sweep":
        lines += ["", "Grid:"]
        add("--vary FLAG X...", "a run for each value")
        add("--seeds N...", "all runs for each seed")

    groups = {"Model (by default, as it was trained)" if loads else "Model": ["model", *MODEL]}
    for group in [*reversed(settings.Settings.__bases__), settings.Subcommands]:
        groups[group.__name__.replace("Subcommands", command.title())] = list(flags_of(group))
    rest = set(names)
    for title, members in groups.items():
        shown = [FLAGS[name] for name in members if name in rest]
        rest -= set(members)
        if shown:
            lines += ["", f"{title}:"]
        for own in shown:
            text = own.help
            has_default = isinstance(own.default, int | float | str) and own.default != ""
            if has_default and not (loads and own.name in MODEL):
                text += f" (default: {own.spelled(own.default).partition(' ')[2]})"
            if not trains:
                text = OTHER_HELP.get(own.name, text)
            text = OTHER_HELP.get(f"{command} {own.name}", text)
            add(f"{own.short}, {own.long}" if own.short else own.long, text)

    if trains:
        lines += ["", "Presets, for the flags that you leave out:"]
        for case, preset in PRESETS.items():
            words = " ".join(settings.keywords(**preset).words.values())
            wrapped = textwrap.wrap(words, 96, break_on_hyphens=False)
            lines += [f"  {case}:", *(f"    {line}" for line in wrapped)]
    return "\n".join(lines)
