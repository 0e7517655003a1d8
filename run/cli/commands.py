"""From a command line to an exit status: training and the subcommands."""

import io
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np

from llmcupy import Mistake
from llmcupy.data import prepare
from llmcupy.model.formats import huggingface, llmc, load
from llmcupy.model.model import Model
from llmcupy.run import check, folder, log, models, plan, record, result, samples, scores
from llmcupy.run.cli import compare, flags, sweep, terminal
from llmcupy.run.ranks import Ranks
from llmcupy.run.run import Loop, Run, carry_out
from llmcupy.run.settings import Given, settings_of


def train_command(given: Given, loop: Loop, world: Ranks) -> None:
    def train(run: Run) -> None:
        with terminal.deferred_signals() as run.stops:
            terminal.follow(loop, run)

    carry_out(train, given, world, opened={})


def sample_command(given: Given) -> None:
    s, (config, weights, description) = scores.load_for_use(given)
    model = Model(config, models.backend(s, config), weights)
    times = []
    for text in samples.Samples(s, model, samples.known_tokenizer(description)).text():
        if not terminal.write(sys.stdout, text):
            return
        times.append(time.perf_counter())
    terminal.write(sys.stdout, "\n")
    if len(times) > 3:  # the prompt comes first, and the first two tokens load kernels
        log.info(f"{1 / np.diff(times[2:]).mean():,.0f} tokens/s")


def export_command(given: Given) -> None:
    name = given.flags["model"]
    dtype = given.flags.get("dtype", "fp32")
    path = Path(given.flags["output"])
    folder.refuse_source(path)
    model = load.load_model(name)
    if dtype == "fp8":
        raise Mistake("--dtype fp8 is for training, whose model is an ordinary one: drop the flag")
    if given.flags["format"] == "llmc":
        llmc.export_llmc(model, path, dtype)
    elif dtype == "bf16":
        raise Mistake("--format hf is written in fp32: drop --dtype")
    else:
        beside: dict[str, bytes] = {}  # the files that go with the weights
        if words := samples.known_tokenizer(model.tokenizer):
            beside |= words.huggingface_files()
        seq = record.trained_length(name, model.config)
        if seq < model.config.context:
            beside[record.EXPORTED] = json.dumps({"seq": seq}).encode()
        huggingface.export_huggingface(model, path, beside)
    result(f"wrote {path}")


def prepare_command(given: Given) -> None:
    s = settings_of(given.flags)
    output = given.flags["output"]
    folder.refuse_source(Path(output))
    description = models.choose_tokenizer(s.tokenizer, None)
    train, val = prepare.prepare(given.paths, output, description, plan.reading(s))
    result(f"{train:,} training and {val:,} validation tokens; train on them with -i {output}")


def compare_command(given: Given) -> None:
    compare.compare(given.paths, given.flags.get("output", "compare.png"))


def run_command(words: list[str], loop: Loop, world: Ranks) -> None:
    command, given = flags.parse(words)
    if command == "train":
        return train_command(given, loop, world)
    if world.size > 1:
        raise Mistake(f"{command} is a job for one process: start it without mpiexec or srun")
    subcommands: dict[str, Callable[[Given], None]] = {
        "prepare": prepare_command,
        "sample": sample_command,
        "eval": scores.evaluate,
        "check": check.check,
        "export": export_command,
        "sweep": partial(sweep.sweep, loop=loop),
        "compare": compare_command,
    }
    terminal.lost_results.clear()
    subcommands[command](given)
    if terminal.lost_results:  # a run has its logs, but here the result is all that there is
        raise RuntimeError(f"cannot print the result ({terminal.lost_results[0].strerror})")


def main(words: list[str], loop: Loop) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # what a terminal cannot spell ends no run
        sys.stdout.reconfigure(errors="backslashreplace")
    world = Ranks()
    status = 0
    with terminal.printing(), np.errstate(all="ignore"), open(os.devnull, "w") as nowhere:
        try:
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
            message, status = terminal.explain(error)
            world.fail(message, status, error)
        world.leave()
    return status
