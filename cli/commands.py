"""From a command line to an exit status: training and the subcommands."""
# ruff: noqa: I001

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np

from . import Mistake, checkpoint, compare, flags, folder, gpt2, huggingface, llmc, load, plan
from . import prepare, progress, ranks, tokenizer
from .flags import Flags, Settings
from .models import backend, choose_tokenizer, open_model
from .progress import note, result
from .run import Run
from .samples import sample_printer
from .scores import eval_command


def with_run(
    given: Flags, world: ranks.Ranks, train: Callable[[Run, list[Exception]], None]
) -> None:
    """Set up a run, and call `train` with its logs open and signals held back."""
    with folder.RunFolder() as run_folder:
        run = Run(given, world, run_folder)
        if run.settings.profile:
            return result(run.trainer.profile(*run.batch(0)))

        # With --save 0, only the log shows that a run is finished.
        finished = False
        if world.rank == 0 and not run.settings.save:
            finished = run_folder.reached(run.settings.steps)
        if world.gather(finished)[0]:
            return result(f"{run_folder.path} is finished")

        try:
            with progress.deferred_signals() as signals, run_folder:  # closing the logs can fail
                if world.rank == 0:
                    run_folder.begin(run.stored, run.start if run.resumed else None)
                train(run, signals)
        except OSError as error:
            advice = ""
            if run_folder.claimed and checkpoint.latest_checkpoint(run_folder.path):
                how = folder.resume_flags(run_folder.path)
                advice = f"; to go on from the last checkpoint, use {how}"
            raise RuntimeError(f"{error}{advice}") from error


def sample_command(given: Flags) -> None:
    s = Settings(**given)
    config, weights, description = open_model(s)
    model = gpt2.GPT2(config, backend(s, config), weights)
    print_sample = sample_printer(s, model, description)
    tokens_per_s = print_sample()
    if tokens_per_s:
        note(f"{tokens_per_s:,.0f} tokens/s")


def export_command(given: Flags) -> None:
    model = load.load_model(given["model"])
    path = Path(given["output"])
    if given.get("dtype") == "fp8":
        raise Mistake("--dtype fp8 is for training, whose model is an ordinary one: drop the flag")
    if given["format"] == "llmc":
        llmc.export_llmc(model, path, given.get("dtype", "fp32"))
    elif given.get("dtype") == "bf16":
        raise Mistake("--format hf is written in fp32: drop --dtype")
    else:
        tokenizer_files = {}
        if model.tokenizer and model.tokenizer["name"]:
            tokenizer_files = tokenizer.load_tokenizer(model.tokenizer).huggingface_files()
        huggingface.export_huggingface(model, path, tokenizer_files)
    result(f"wrote {path}")


def prepare_command(given: Flags) -> None:
    s = Settings(**given)
    output = given["output"]
    train, val = prepare.prepare(s.paths, output, choose_tokenizer(s, None), plan.reading(s))
    result(f"{train:,} training and {val:,} validation tokens; train on them with -i {output}")


def compare_command(given: Flags) -> None:
    compare.compare(given["paths"], given.get("output", "compare.png"))


SUBCOMMANDS = {
    "sample": sample_command,
    "eval": eval_command,
    "export": export_command,
    "prepare": prepare_command,
    "compare": compare_command,
}


def run_subcommand(command: str, given: Flags, world: ranks.Ranks) -> None:
    if world.size > 1:
        raise Mistake(f"{command} is a job for one process: start it without mpiexec or srun")
    progress.lost_results.clear()
    SUBCOMMANDS[command](given)
    if progress.lost_results:  # a run has its logs, but here the result is all that there is
        raise RuntimeError(f"cannot print the result ({progress.lost_results[0].strerror})")


def main(words: list[str] | None, train_command: Callable[[Flags, ranks.Ranks], None]) -> int:
    if words is None:
        words = sys.argv[1:]
    world = ranks.Ranks()
    status = 0
    try:
        with ExitStack() as stack:
            stack.enter_context(np.errstate(all="ignore"))  # what is not finite gets our message
            stack.enter_context(redirect_stderr(progress.Forgiving(sys.stderr)))
            progress.allow_any_text()
            try:
                world.join()
            except Mistake:
                flags.parse(words)  # -h needs no ranks
                raise
            if world.rank > 0:  # rank 0 speaks for all
                nowhere = stack.enter_context(open(os.devnull, "w"))
                stack.enter_context(redirect_stdout(nowhere))
                stack.enter_context(redirect_stderr(nowhere))

            command, given = flags.parse(words)
            if command == "train":
                train_command(given, world)
            else:
                run_subcommand(command, given, world)
    except (Exception, KeyboardInterrupt) as error:
        message, status = progress.explain(error)
        world.fail(message, status, error)
    world.leave()
    return status
