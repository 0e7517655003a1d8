"""From a command line to an exit status: training and the subcommands."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np

from . import (
    Mistake,
    compare,
    dataset,
    flags,
    folder,
    gpt2,
    hellaswag,
    huggingface,
    llmc,
    load,
    optimizer,
    plan,
    prepare,
    progress,
    ranks,
    tokenizer,
)
from .flags import Flags, Settings
from .models import backend, open_model, with_context
from .progress import note, result
from .run import Run
from .samples import sample_printer
from .scores import count_correct, mean_loss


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
            raise RuntimeError(
                f"{error}; to go on from the last checkpoint, use -y 1 -o {run_folder.path}"
            ) from None


def sample_command(given: Flags) -> None:
    s = Settings(**given)
    config, weights, description = open_model(s)
    model = gpt2.GPT2(config, backend(s, config), weights)
    print_sample = sample_printer(s, model, description)
    tokens_per_s = print_sample()
    if tokens_per_s:
        note(f"{tokens_per_s:,.0f} tokens/s")


def eval_command(given: Flags) -> None:
    s = replace(Settings(val_batches=-1), **given)
    if not (s.val_data or s.hellaswag):
        raise Mistake("eval has nothing to score: give -j DATA or --hellaswag FILE")
    config, weights, description = open_model(s)
    s.seq = given.get("seq", config.context)
    config = with_context(config, s.seq)
    ops = backend(s, config)
    tokens = dataset.open_validation(s.val_data, description, config.vocab) if s.val_data else None
    examples = hellaswag.read_hellaswag(s.hellaswag, description) if s.hellaswag else []
    model = gpt2.GPT2(config, ops, weights)

    if tokens:
        plan.count_validation(s)
        shallow = replace(config, layers=1)  # scoring keeps one layer's activations
        plan.require_memory(s, lambda b: optimizer.training_bytes(shallow, ops, b, s.seq), ops)
        loss, count = mean_loss(gpt2.Scorer(model, s.batch, s.seq), tokens, s, ranks.Ranks())
        result(f"loss {loss:.5f}, perplexity {np.exp(loss):.2f}, over {count:,} tokens")
    if examples:
        correct = count_correct(model, examples, s.seq)
        accuracy = correct / len(examples)
        result(f"HellaSwag accuracy {accuracy:.4f} ({correct:,} of {len(examples):,})")


def export_command(given: Flags) -> None:
    model = load.load_model(given["model"])
    path = Path(given["output"])
    if given["format"] == "llmc":
        llmc.export_llmc(model, path, given.get("dtype", "fp32"))
    elif given.get("dtype") == "bf16":
        raise Mistake("--format hf is written in fp32: drop --dtype")
    else:
        tokenizer_files = {}
        if model.tokenizer:
            tokenizer_files = tokenizer.load_tokenizer(model.tokenizer).huggingface_files()
        huggingface.export_huggingface(model, path, tokenizer_files)
    result(f"wrote {path}")


def prepare_command(given: Flags) -> None:
    description = tokenizer.NAMED.get(given.get("tokenizer", ""))
    output = given["output"]
    train, val = prepare.prepare(given["paths"], output, description)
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


def main(words: list[str] | None, train_command: Callable[[Flags, ranks.Ranks], None]) -> int:
    world = ranks.Ranks()
    try:
        with ExitStack() as stack:
            stack.enter_context(np.errstate(all="ignore"))  # what is not finite gets our message
            world.join()
            if world.rank > 0:  # rank 0 speaks for all
                nowhere = stack.enter_context(open(os.devnull, "w"))
                stack.enter_context(redirect_stdout(nowhere))
                stack.enter_context(redirect_stderr(nowhere))
            progress.allow_any_text()

            command, given = flags.parse(sys.argv[1:] if words is None else words)
            if command == "train":
                train_command(given, world)
            elif world.size > 1:
                raise Mistake(
                    f"{command} is a job for one process: start it without mpiexec or srun"
                )
            else:
                SUBCOMMANDS[command](given)
        return 0
    except (Exception, KeyboardInterrupt) as error:
        message, status = progress.explain(error)
        return world.fail(message, status)
