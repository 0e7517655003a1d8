"""From the flags to a model, new or loaded, and the back end that runs it."""

from dataclasses import replace

import numpy as np

from . import Backend, Config, Mistake, files, formula, load, open_backend, parameters, tokenizer
from .flags import Settings
from .progress import note
from .sizes import SIZES

Description = tokenizer.Description
ATTENTIONS = ["softmax", "relu"]  # of -r 0 and -r 1
ANY_SIZE = Config(1, 1, 2)  # for a look at the attention alone


def with_attention(config: Config, s: Settings) -> Config:
    """What the flags leave open stays, except that another attention brings its own temperature."""
    if s.relu_alpha is not None:
        config = replace(config, alpha=s.relu_alpha)
    if s.rope is not None:
        config = replace(config, rope=bool(s.rope))

    attention = s.attention or config.attention
    learn = config.learn if attention == config.attention else ()
    if s.learn:
        learn = formula.parse_learned(s.learn)
    new = replace(config, attention=attention, learn=learn)
    if s.relu is not None:
        named = replace(config, attention=ATTENTIONS[s.relu], learn=learn if s.learn else ())
        if s.attention and named.weighting != new.weighting:
            raise Mistake(f"-r {s.relu} and --attention {s.attention} disagree: drop one")
        new = named

    if new.weighting == config.weighting:  # the same in other words
        new = replace(new, attention=config.attention)
    else:
        new = replace(new, temperature=formula.default_temperature(new.attention))
    return replace(new, temperature=s.temperature or new.temperature)


def new_config(s: Settings, vocab: int) -> Config:
    """The size that -e names, as --layers, --heads and --width change it."""
    layers, heads, width, context = SIZES.get(s.model, (0, 0, 0, 0))
    if s.width:
        width = s.width
        heads = max(width // 64, 1)
    rope = not context if s.rope is None else bool(s.rope)
    config = Config(s.layers or layers, s.heads or heads, width, vocab, context or s.seq, rope=rope)
    return with_context(with_attention(config, s), s.seq)


def with_context(config: Config, seq: int) -> Config:
    if seq > config.context and not config.rope:
        raise Mistake(
            f"-t {seq} is beyond the model's {config.context} learned positions: "
            f"use -t {config.context}"
        )
    return replace(config, context=max(seq, config.context))


def spelled_out(s: Settings, config: Config, description: Description | None) -> Settings:
    """The settings with the model's own value for each flag that describes it."""
    s = replace(s, layers=config.layers, heads=config.heads, width=config.width)
    s = replace(s, tokenizer=description["name"] if description else None)
    s = replace(s, temperature=config.temperature, relu_alpha=config.alpha, rope=int(config.rope))
    if config.attention in ATTENTIONS:
        return replace(s, relu=ATTENTIONS.index(config.attention), attention=None)
    learn = ",".join(f"{name}={start}" for name, start in config.learn)
    return replace(s, relu=None, attention=config.attention, learn=learn or None)


def choose_tokenizer(s: Settings, own: Description | None) -> Description | None:
    """A model's own tokenizer, which --tokenizer stands in for only where that is not known."""
    if not s.tokenizer:
        return own
    named = tokenizer.describe_tokenizer(s.tokenizer)
    if not (own and own["name"]):
        return named
    if not tokenizer.same_ids(own, named):
        raise Mistake(f"the model has a tokenizer of its own ({own['name']}): drop --tokenizer")
    return own


def open_model(s: Settings) -> files.StoredModel:
    """The model that -e names, as the flags override it."""
    if s.model.startswith(("gpt2:", "gpt3:")):
        raise Mistake(f"-e {s.model} is no model to load; training takes {', '.join(SIZES)}")
    own, weights, description = load.load_model(s.model)
    for name in ("layers", "heads", "width"):
        size = getattr(own, name)
        if getattr(s, name) not in (None, size):
            raise Mistake(
                f"--{name} sizes a new model, and {s.model} has {size}: drop it, or drop -e"
            )

    config = with_attention(own, s)
    weights = parameters.carry_learned(weights, own, config)
    if config.formula != own.formula:
        note(
            f"warning: {s.model} was trained with {own.formula}, and now runs with {config.formula}"
        )
    if config.rope != own.rope:
        if config.rope:
            change = "drops its position table"
        else:
            change = "replaces its rotary positions with a table of zeros"
        note(f"warning: --rope {s.rope} changes {s.model}: it {change}")
        weights["wpe"] = np.zeros((own.context, own.width), np.float32)
    return files.StoredModel(config, weights, choose_tokenizer(s, description))


def backend(s: Settings, config: Config, local_rank: int = 0) -> Backend:
    ops = open_backend(s.device, s.dtype, config.head_size, s.kernels == "portable", local_rank)
    if ops.notice:
        note(ops.notice)
    return ops
