"""From a command line to an exit status: training and the subcommands."""
# ruff: noqa: I001

import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from . import Mistake, check, compare, flags, gpt2, huggingface, llmc, load, models, plan, prepare
from . import progress, ranks, run, samples, scores, session, settings, sweep, tokenizer
from . import folder, length
from .progress import note, result

Flags = settings.Flags


def sample_command(given: Flags) -> None:
    s = settings.Settings(**given)
    config, weights, description = models.open_model(s)
    s.seq = given.get("seq") or length.trained_length(s.model, config)
    config = models.with_context(config, s.seq)
    model = gpt2.GPT2(config, models.backend(s, config), weights)
    print_sample = samples.sample_printer(s, model, description)
    tokens_per_s = print_sample()
    if tokens_per_s:
        note(f"{tokens_per_s:,.0f} tokens/s")


def export_command(given: Flags) -> None:
    path = Path(given["output"])
    folder.refuse_source(path)
    model = load.load_model(given["model"])
    if given.get("dtype") == "fp8":
        raise Mistake("--dtype fp8 is for training, whose model is an ordinary one: drop the flag")
    if given["format"] == "llmc":
        llmc.export_llmc(model, path, given.get("dtype", "fp32"))
    elif given.get("dtype") == "bf16":
        raise Mistake("--format hf is written in fp32: drop --dtype")
    else:
        beside: dict[str, bytes] = {}  # the files that go with the weights
        if model.tokenizer and model.tokenizer["name"]:
            beside |= tokenizer.load_tokenizer(model.tokenizer).huggingface_files()
        seq = length.trained_length(given["model"], model.config)
        if seq < model.config.context:
            beside[length.EXPORTED] = json.dumps({"seq": seq}).encode()
        huggingface.export_huggingface(model, path, beside)
    result(f"wrote {path}")


def prepare_command(given: Flags) -> None:
    s = settings.Settings(**given)
    output = given["output"]
    folder.refuse_source(Path(output))
    description = models.choose_tokenizer(s, None)
    train, val = prepare.prepare(s.paths, output, description, plan.reading(s))
    result(f"{train:,} training and {val:,} validation tokens; train on them with -i {output}")


def compare_command(given: Flags) -> None:
    compare.compare(given["paths"], given.get("output", "compare.png"))


SUBCOMMANDS = {
    "sample": sample_command,
    "eval": scores.evaluate,
    "check": check.check,
    "export": export_command,
    "prepare": prepare_command,
    "compare": compare_command,
}


def run_command(words: list[str], loop: run.Loop, world: ranks.Ranks) -> None:
    command, given = flags.parse(words)
    if command == "train":
        run.carry_out(loop, given, world)
        return
    if world.size > 1:
        raise Mistake(f"{command} is a job for one process: start it without mpiexec or srun")
    progress.lost_results.clear()
    commands = SUBCOMMANDS | {"sweep": lambda _: sweep.sweep(given, loop)}
    commands[command](given)
    if progress.lost_results:  # a run has its logs, but here the result is all that there is
        raise RuntimeError(f"cannot print the result ({progress.lost_results[0].strerror})")


def main(words: list[str], loop: run.Loop) -> int:
    world = ranks.Ranks()
    status = 0
    with session.Session(progress.Terminal()), open(os.devnull, "w") as nowhere:
        try:
            progress.allow_any_text()
            try:
                world.join()
            except Mistake:
                flags.parse(words)  # -h needs no ranks
                raise
            # Rank 0 speaks for all. A stream that was closed before Python started is None.
            out, err = (nowhere, nowhere) if world.rank > 0 else (sys.stdout, sys.stderr or nowhere)
            with redirect_stdout(out), redirect_stderr(err):
                run_command(words, loop, world)
        except (Exception, KeyboardInterrupt) as error:
            message, status = progress.explain(error)
            world.fail(message, status, error)
        world.leave()
    return status
