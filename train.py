"""Train GPT-2. This file is the loop; `python train.py -h` lists the flags.

run/run.py has the `Run` that it works on, and model/step.py what happens within a step.
"""

import sys
import time
from typing import TYPE_CHECKING

if not __package__:
    import clone  # noqa: F401
if TYPE_CHECKING:
    from llmcupy.run.run import Run


def train(run: "Run") -> None:
    """Train from the run's first step to its last, or until `run.stops` holds a reason to stop."""
    settings = run.settings
    trainer = run.trainer
    log = run.folder  # which writes the logs, and reports each line

    step = run.start
    stop = None
    inputs, targets = run.batch(step)
    validating = step in (0, settings.steps) or due(step, settings.val_every)
    if validating and not run.has_validated(step):
        run.validate(step)
    clock = time.perf_counter()

    while step < settings.steps and not stop:
        # Forward and backward on each micro-batch, then the update. On a GPU this call returns as
        # soon as the last micro-batch is queued.
        lr, muon_lr = run.learning_rates(step)
        trainer.start_step(inputs, targets, step, lr, muon_lr, run.scored(targets))

        # While it works: log the last step, load the next, and agree whether to stop.
        try:
            log.flush()
            if step + 1 < settings.steps:
                inputs, targets = run.batch(step + 1)
        except Exception as failure:  # ends in a checkpoint, like a signal, and goes before one
            run.stops.insert(0, failure)
        stop = run.world.agree(run.stops)  # the first reason that any rank has, or None

        # Wait for the step's loss and its gradient's norm.
        loss, norm = trainer.finish_step()
        run.require_finite(step, loss=loss, gradient=norm)
        now = time.perf_counter()
        speed = round(settings.step_tokens / (now - clock), 1)
        clock = now
        log.add(step=step, loss=loss, lr=lr, norm=norm, tokens_per_s=speed, **run.usage(speed))
        step += 1

        # Now and then: save, validate and sample. None of these counts in a step's time. A CPU
        # comes here after every step, to log it now rather than after the next one's long wait.
        last = step == settings.steps
        asked_to_save = last or stop or due(step, settings.checkpoint_every)
        saving = asked_to_save or run.saver.is_overdue()
        validating = last or (not stop and due(step, settings.val_every))
        sampling = not stop and (last or due(step, settings.sample_every))
        if saving or validating or sampling or not trainer.ops.is_gpu:
            with run.saved_on_failure(step):
                if saving:
                    run.saver.save(step, interim=not asked_to_save)
                log.flush()
                if validating:
                    run.validate(step)
                if saving:  # older checkpoints go only once the new weights have passed
                    run.saver.prune()
                if sampling:
                    run.sample()
            clock = time.perf_counter()

    run.finish(step, stop)


def due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def main(words: list[str] | None = None) -> int:
    """Train, or run a subcommand. Returns the exit status."""
    try:
        from llmcupy.run.cli import commands
    except KeyboardInterrupt:  # the imports take long enough for a Ctrl-C
        return 130
    except ModuleNotFoundError as error:
        print(f"error: {error}: run `make train`, or first `pip install .`", file=sys.stderr)
        return 2
    return commands.main(sys.argv[1:] if words is None else words, train)


if __name__ == "__main__":
    sys.exit(main())
