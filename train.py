"""Train GPT-2 with softmax or ReLU attention. Start reading at `train`; `python train.py -h` lists the flags."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING or not __package__:  # in a clone
    from cli import compare, flags, folder, plan, progress, ranks
    from data import dataset, hellaswag, loader, prepare, shards, tokenizer
    from kernels import Backend, collective, gpu_count, open_backend
    from model import (
        checkpoint,
        decoder,
        files,
        gpt2,
        huggingface,
        llmc,
        load,
        optimizer,
        parameters,
        sampling,
    )
    from model.config import DEFAULT_TEMPERATURE, Config, named_size
else:  # installed, as llmcupy
    from .cli import compare, flags, folder, plan, progress, ranks
    from .data import dataset, hellaswag, loader, prepare, shards, tokenizer
    from .kernels import Backend, collective, gpu_count, open_backend
    from .model import (
        checkpoint,
        decoder,
        files,
        gpt2,
        huggingface,
        llmc,
        load,
        optimizer,
        parameters,
        sampling,
    )
    from .model.config import DEFAULT_TEMPERATURE, Config, named_size


def train(run: Run, signals: list[Exception]) -> None:
    s, trainer, log = run.settings, run.trainer, run.folder
    step, stop, batch = run.start, None, run.batch(run.start)
    if not run.resumed:
        run.validate(step)
    clock = time.perf_counter()
    while step < s.steps and not stop:
        lr = optimizer.learning_rate(
            step, s.steps, s.learning_rate, s.warmup, s.schedule, s.final_fraction
        )
        trainer.start_step(*batch, step, lr)

        # While the GPU works: log the last step, load the next, and agree whether to stop.
        log.flush()
        try:
            batch = run.batch(step + 1) if step + 1 < s.steps else batch
        except ValueError as bad_data:  # worth a checkpoint, like a signal
            signals.append(bad_data)
        stop = next(filter(None, run.world.gather(signals[0] if signals else None)), None)

        loss, norm = trainer.finish_step()
        run.require_finite(step, loss=loss, gradient=norm)
        began, clock = clock, time.perf_counter()
        log.add(
            step=step,
            loss=loss,
            lr=lr,
            norm=norm,
            tokens_per_s=round(s.step_tokens / (clock - began), 1),
        )
        step += 1

        last = step == s.steps
        validating = last or due(step, s.val_every)
        saving = last or stop or due(step, s.checkpoint_every)
        sampling = s.sample_every and not stop and (last or due(step, s.sample_every))
        if validating or saving or sampling or not trainer.ops.is_gpu:
            log.flush()
            if validating:
                run.validate(step)
            if saving:
                run.save(step)
            if sampling and run.world.rank == 0:
                run.sample_printer()()
            clock = time.perf_counter()
    if step == 0 and not run.resumed:
        run.save(step)
    log.summary(step)
    if stop and step < s.steps:
        raise stop


def due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class Run:
    """Everything that `train` needs, checked before any long work, and what it does between steps."""

    def __init__(self, given: plan.Flags, world: ranks.Ranks, run_folder: folder.RunFolder) -> None:
        self.world, self.folder = world, run_folder
        latest, stored = None, None  # the folder's last checkpoint and its settings
        if world.rank == 0 and not given.get("profile"):
            run_folder.claim(given.get("output"), bool(given.get("resume")))
            latest = checkpoint.latest_checkpoint(run_folder.path)
            stored = checkpoint.Checkpoint(latest).state if latest else run_folder.stored()
        latest, stored = world.gather((latest, stored))[0]
        saved = checkpoint.Checkpoint(latest) if latest else None
        self.resumed, self.start = bool(saved), saved.step if saved else 0

        # A flag wins over the run that is resumed, which wins over a preset.
        chosen = plan.resumed(stored["flags"], given, self.start) if stored else given
        s = flags.Settings(**chosen)
        is_gpu = s.device == "cuda" or (s.device == "auto" and gpu_count() > 0)
        found = dataset.find_training(s.train_data)  # a wrong -i shows before a model is downloaded
        is_text = not found[0]
        loaded = saved.model() if saved else None if named_size(s.model) else open_model(s)
        known = (loaded.tokenizer if loaded else None) or tokenizer.NAMED.get(s.tokenizer or "")
        vocab = loaded.config.vocab if loaded else None
        self.data = data = dataset.open_data(s.train_data, s.val_data, known, vocab, found)
        defaults = (
            {"seq": loaded.config.context} if loaded else plan.preset(chosen, is_gpu, is_text)
        )
        self.settings = s = flags.Settings(**defaults | chosen)
        plan.fit_step(s, given, world.size, len(data.train))
        config = with_context(loaded.config, s.seq) if loaded else new_config(s, data.vocab)
        s.layers, s.heads, s.width, s.rope = (
            config.layers,
            config.heads,
            config.width,
            int(config.rope),
        )
        s.relu = list(DEFAULT_TEMPERATURE).index(config.attention)
        s.temperature, s.relu_alpha = config.temperature, config.alpha
        s.tokenizer = data.tokenizer["name"] if data.tokenizer else None

        ops = backend(s, config, world.local_rank)
        self.stored = plan.to_store(s, stored, data, world) | {
            "attention": config.formula,
            "hardware": ops.description,
        }
        keeps_best = bool(s.save and s.val_every and data.val and world.rank == 0)
        size = sum(map(math.prod, parameters.shapes(config).values()))
        best_bytes = keeps_best * size * ops.dtype.itemsize
        plan.require_memory(
            s,
            lambda b: optimizer.training_bytes(config, ops, b, s.seq) + best_bytes,
            ops,
            world.size,
        )
        if ops.is_gpu and not loaded:  # the first weights are drawn on the host
            plan.require_memory(s, lambda _: 4 * size, open_backend("cpu"))
        if s.save and self.start < s.steps:
            run_folder.require_room(4 * size * (3 + keeps_best))
        plan.show(s, config, size, data, ops.description, world.size)

        model = gpt2.GPT2(
            config, ops, loaded.weights if loaded else parameters.initial_weights(config, s.seed)
        )
        across_ranks = collective.gradient_sum(ops, world.comm) if world.comm else None
        self.trainer = optimizer.Trainer(model, s.batch, s.seq, s.weight_decay, across_ranks)
        if saved:
            saved.restore(m=self.trainer.m, v=self.trainer.v)
        # The weights that validation scored wait on the device, and reach the disk only along with a checkpoint.
        self.best = parameters.Parameters(config, ops, ops.dtype) if keeps_best else None
        self.unsaved_best: int | None = None
        self.sample_printer = cache(lambda: sample_printer(s, model, data.tokenizer, optional=True))
        if s.prompt:
            self.sample_printer()  # a prompt that cannot be encoded shows now, not at the end

    def batch(self, step: int) -> loader.Batch:
        """This rank's slice of the step's sequences."""
        s, world = self.settings, self.world
        count = s.step_tokens // s.seq // world.size
        first = count * ((0 if s.overfit else step) * world.size + world.rank)
        return loader.training_batch(self.data.train, first, count, s.seq, s.seed, bool(s.shuffle))

    def validate(self, step: int) -> None:
        if not (self.data.val and self.settings.val_every):
            return
        loss, _ = mean_loss(self.trainer, self.data.val, self.settings, self.world)
        self.require_finite(step, validation=loss)
        if self.best and loss < self.folder.best[0]:
            self.best.flat[...] = self.trainer.model.params.flat
            self.unsaved_best = step
        self.folder.add(step=step, val_loss=loss)
        self.folder.flush()

    def require_finite(self, step: int, **values: float) -> None:
        if not all(map(math.isfinite, values.values())):
            self.folder.flush()
            self.save_best()
            shown = ", ".join(f"{name} {value:g}" for name, value in values.items())
            raise FloatingPointError(
                f"step {step} is not finite ({shown}): start again with a lower -l or a longer -u"
            )

    def save(self, step: int) -> None:
        s, trainer = self.settings, self.trainer
        if s.save and self.world.rank == 0:
            self.folder.sync()
            self.save_best()
            state = self.stored | {"position": step * s.step_tokens // s.seq}  # in sequences
            facts = self.folder.path, step, trainer.model.config, self.data.tokenizer, state
            checkpoint.save_checkpoint(
                *facts, weights=trainer.model.master, m=trainer.m, v=trainer.v
            )
            checkpoint.prune_checkpoints(self.folder.path, s.keep, s.keep_every)

    def save_best(self) -> None:
        if self.best and self.unsaved_best is not None:
            place, facts = (
                self.folder.path / "best",
                (self.trainer.model.config, self.data.tokenizer),
            )
            newest = checkpoint.save_checkpoint(
                place, self.unsaved_best, *facts, {}, weights=self.best
            )
            for path in set(checkpoint.checkpoints(place).values()) - {newest}:
                path.unlink()
            self.unsaved_best = None


def mean_loss(
    scorer: gpt2.Scorer, tokens: shards.Tokens, s: flags.Settings, world: ranks.Ranks
) -> tuple[float, int]:
    total, count = 0.0, 0
    for inputs, targets in loader.validation_batches(
        tokens, s.batch, s.seq, s.val_tokens, world.rank, world.size
    ):
        total += float(scorer.losses(inputs, targets).sum(dtype=np.float64))
        count += int((targets >= 0).sum())
    total, count = map(sum, zip(*world.gather((total, count)), strict=True))
    return total / count, count


def with_attention(config: Config, s: flags.Settings) -> Config:
    """What the flags leave open stays as it is, except that another attention brings its own temperature."""
    if s.relu is not None and (attention := list(DEFAULT_TEMPERATURE)[s.relu]) != config.attention:
        config = replace(config, attention=attention, temperature=DEFAULT_TEMPERATURE[attention])
    alpha = config.alpha if s.relu_alpha is None else s.relu_alpha
    rope = config.rope if s.rope is None else bool(s.rope)
    return replace(config, temperature=s.temperature or config.temperature, alpha=alpha, rope=rope)


def new_config(s: flags.Settings, vocab: int) -> Config:
    layers, heads, width = named_size(s.model) or (0, 0, 0)
    heads = s.heads or (max(s.width // 64, 1) if s.width else heads)
    return with_attention(
        Config(s.layers or layers, heads, s.width or width, vocab, s.seq, rope=s.rope != 0), s
    )


def with_context(config: Config, seq: int) -> Config:
    if seq > config.context and not config.rope:
        raise ValueError(
            f"-t {seq} is beyond the model's {config.context} learned positions: use -t {config.context}"
        )
    return replace(config, context=max(seq, config.context))


def open_model(s: flags.Settings) -> files.StoredModel:
    """The model that -e names, as the flags override it."""
    own, weights, description = load.load_model(s.model)
    for name in ("layers", "heads", "width"):
        if getattr(s, name) not in (None, getattr(own, name)):
            raise ValueError(
                f"--{name} sizes a new model, and {s.model} has {getattr(own, name)}: drop it, or drop -e"
            )
    if s.tokenizer and description and s.tokenizer != description["name"]:
        raise ValueError(
            f"{s.model} was trained with the {description['name']} tokenizer: drop --tokenizer"
        )
    config = with_attention(own, s)
    if config.formula != own.formula:
        progress.note(
            f"warning: {s.model} was trained with {own.formula}, and now runs with {config.formula}"
        )
    if config.rope != own.rope:
        change = (
            "drops its position table"
            if config.rope
            else "replaces its rotary positions with a table of zeros"
        )
        progress.note(f"warning: --rope {s.rope} changes {s.model}: it {change}")
        weights["wpe"] = np.zeros((own.context, own.width), np.float32)
    return files.StoredModel(config, weights, description or tokenizer.NAMED.get(s.tokenizer or ""))


def backend(s: flags.Settings, config: Config, local_rank: int = 0) -> Backend:
    ops = open_backend(s.device, s.dtype, config.head_size, s.kernels == "portable", local_rank)
    if ops.notice:
        progress.note(ops.notice)
    return ops


def sample_printer(
    s: flags.Settings,
    model: gpt2.GPT2,
    description: tokenizer.Description | None,
    optional: bool = False,
) -> Callable[[], float]:
    """A function that prints a sample and returns its tokens/s. Without a tokenizer, prompt and sample are ids."""
    try:
        words = tokenizer.load_tokenizer(description) if description else None
    except ConnectionError as error:
        if not optional or s.prompt:
            raise
        words = None
        progress.note(f"warning: sampling token ids in place of text, as {error}")
    if not words and not all(word.isdecimal() for word in s.prompt.split()):
        raise ValueError(
            "this model has no known tokenizer: give --prompt token ids, or name one with --tokenizer"
        )
    prompt = (
        (words.encode(s.prompt) or [words.start]) if words else [*map(int, s.prompt.split())] or [0]
    )
    if len(prompt) > (context := model.config.context):
        progress.note(
            f"warning: the model sees only the last {context:,} of the prompt's {len(prompt):,} tokens"
        )
    cached = decoder.Decoder(model, min(context, len(prompt) + s.sample_tokens))
    sampler = sampling.Sampler(
        words.vocab if words else model.config.vocab, s.seed, s.sample_temperature, s.top_k, s.top_p
    )
    spell = words.pieces.__getitem__ if words else b" %d".__mod__
    return lambda: progress.stream_text(
        s.prompt, sampler.generate(cached, prompt, s.sample_tokens), spell
    )


def train_command(given: plan.Flags, world: ranks.Ranks) -> None:
    with folder.RunFolder() as run_folder:
        run = Run(given, world, run_folder)
        if run.settings.profile:
            return progress.result(run.trainer.profile(*run.batch(0)))
        if world.gather(
            world.rank == 0 and not run.settings.save and run_folder.reached(run.settings.steps)
        )[0]:
            return progress.result(f"{run_folder.path} is finished")
        try:
            with (
                progress.deferred_signals() as signals,
                run_folder,
            ):  # closing the logs can fail too
                if world.rank == 0:
                    run_folder.begin(run.stored, run.start if run.resumed else None)
                train(run, signals)
        except OSError as error:
            raise RuntimeError(
                f"{error}; to go on from the last checkpoint, use -y 1 -o {run_folder.path}"
            ) from None


def sample_command(given: plan.Flags) -> None:
    s = flags.Settings(**given)
    config, weights, description = open_model(s)
    tokens_per_s = sample_printer(s, gpt2.GPT2(config, backend(s, config), weights), description)()
    if tokens_per_s:
        progress.note(f"{tokens_per_s:,.0f} tokens/s")


def eval_command(given: plan.Flags) -> None:
    s = replace(flags.Settings(val_batches=-1), **given)
    if not (s.val_data or s.hellaswag):
        raise ValueError("eval has nothing to score: give -j DATA or --hellaswag FILE")
    config, weights, description = open_model(s)
    s.seq = given.get("seq", config.context)
    config, ops = with_context(config, s.seq), backend(s, config)
    tokens = dataset.open_validation(s.val_data, description, config.vocab) if s.val_data else None
    examples = hellaswag.read_hellaswag(s.hellaswag, description) if s.hellaswag else []
    model = gpt2.GPT2(config, ops, weights)
    if tokens:
        plan.count_validation(s)
        shallow = replace(config, layers=1)  # scoring keeps one layer's activations
        plan.require_memory(
            s, lambda batch: optimizer.training_bytes(shallow, ops, batch, s.seq), ops
        )
        loss, count = mean_loss(gpt2.Scorer(model, s.batch, s.seq), tokens, s, ranks.Ranks())
        progress.result(f"loss {loss:.5f}, perplexity {np.exp(loss):.2f}, over {count:,} tokens")
    if examples:
        scorer, correct = cache(lambda rows, seq: gpt2.Scorer(model, rows, seq)), 0
        for example in progress.counted(examples):
            longest = len(example.context) + max(map(len, example.endings))
            inputs, targets = example.rows(
                min(s.seq, 1 << longest.bit_length())
            )  # few shapes, little padding
            losses = scorer(*inputs.shape).losses(inputs, targets).sum(1) / (targets >= 0).sum(1)
            correct += losses.argmin() == example.label
        progress.result(
            f"HellaSwag accuracy {correct / len(examples):.4f} ({correct:,} of {len(examples):,})"
        )


def export_command(given: plan.Flags) -> None:
    model, path = load.load_model(given["model"]), Path(given["output"])
    if given["format"] == "llmc":
        llmc.export_llmc(model, path, given.get("dtype", "fp32"))
    elif given.get("dtype") == "bf16":
        raise ValueError("--format hf is written in fp32: drop --dtype")
    else:
        words = (
            tokenizer.load_tokenizer(model.tokenizer).huggingface_files() if model.tokenizer else {}
        )
        huggingface.export_huggingface(model, path, words)
    progress.result(f"wrote {path}")


def prepare_command(given: plan.Flags) -> None:
    counts = prepare.prepare(
        given["paths"], given["output"], tokenizer.NAMED.get(given.get("tokenizer", ""))
    )
    progress.result(
        "{:,} training and {:,} validation tokens; train on them with -i {}".format(
            *counts, given["output"]
        )
    )


def compare_command(given: plan.Flags) -> None:
    compare.compare(given["paths"], given.get("output", "compare.png"))


SUBCOMMANDS = {
    "sample": sample_command,
    "eval": eval_command,
    "export": export_command,
    "prepare": prepare_command,
    "compare": compare_command,
}


def main(words: list[str] | None = None) -> int:
    world = ranks.Ranks()
    try:
        with (
            ExitStack() as stack,
            np.errstate(all="ignore"),
        ):  # what is not finite gets a message of our own
            world.join()
            if world.rank > 0:
                nowhere = stack.enter_context(open(os.devnull, "w"))
                stack.enter_context(redirect_stdout(nowhere))
                stack.enter_context(redirect_stderr(nowhere))
            progress.allow_any_text()
            command, given = flags.parse(sys.argv[1:] if words is None else words)
            if command == "train":
                train_command(given, world)
            elif world.size > 1:
                raise ValueError(
                    f"{command} is a job for one process: start it without mpiexec or srun"
                )
            else:
                SUBCOMMANDS[command](given)
        return 0
    except (Exception, KeyboardInterrupt) as error:
        return world.fail(*progress.explain(error))


if __name__ == "__main__":
    sys.exit(main())
