"""From the settings to a model, new or loaded, and the back end that runs it."""
# ruff: noqa: I001

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from . import USUAL, Backend, Config, Mistake, files, formula, load, open_backend, parameters
from . import shards, tokenizer
from .session import BACKENDS, note
from .settings import Flags, Settings

Description = tokenizer.Description
ATTENTIONS = ["softmax", "relu"]  # of -r 0 and -r 1
POSITIONS = ["learned", "rotary"]  # of --rope 0 and --rope 1
ANY_SIZE = Config(1, 1, 2)  # for a look at the attention alone

# The new models that -e can name are llm.c's: their layers, heads and width.
GPT2 = [(6, 6, 384), (12, 12, 768), (24, 16, 1024), (36, 20, 1280), (48, 25, 1600)]
GPT2 += [(60, 30, 1920), (72, 30, 2880), (84, 36, 3456)]
GPT3 = [(6, 6, 384), (12, 12, 768), (24, 16, 1024), (24, 16, 1536), (24, 16, 2048)]
GPT3 += [(32, 32, 2560), (32, 32, 4096)]

# With the number of learned positions. 0 means rotary positions, and a context of -t.
SIZES = {f"d{size[0]}": (*size, 0) for size in GPT2}
SIZES |= {f"gpt2:d{size[0]}": (*size, 1024) for size in GPT2}
SIZES |= {f"gpt3:c{size[2]}": (*size, 2048) for size in GPT3}


def with_attention(config: Config, s: Settings) -> Config:
    """What the flags leave open stays, except that another attention brings its own temperature."""
    if s.relu_alpha is not None:
        config = replace(config, alpha=s.relu_alpha)
    if s.rope is not None:
        config = replace(config, rope=bool(s.rope))

    attention = (s.attention or config.attention) if s.relu is None else ATTENTIONS[s.relu]
    new = with_formula(config, attention, s.learn)
    if s.attention and tree(with_formula(config, s.attention, s.learn)) != tree(new):
        raise Mistake(f"-r {s.relu} and --attention {s.attention} disagree: drop one")

    if tree(new) == tree(config):  # the same in other words
        learn = tuple((dict(config.learn) | dict(new.learn)).items())
        new = replace(config, learn=learn)
    else:
        new = replace(new, temperature=formula.default_temperature(new.attention))
    return replace(new, temperature=s.temperature or new.temperature)


def with_options(config: Config, s: Settings) -> Config:
    """The positions, QK-norm and the MLP. What the flags leave open stays."""
    by_rope = None if s.rope is None else POSITIONS[s.rope]
    positions = s.positions or by_rope or config.positions
    if by_rope and by_rope != positions:
        raise Mistake(f"--rope {s.rope} and --positions {positions} disagree: drop one")
    given = {name: getattr(s, name) for name in USUAL if getattr(s, name) is not None}
    options: Flags = USUAL | config.options | given
    if positions != "rotary":
        if s.rope_fraction or s.rope_base:
            flag = "--rope-fraction" if s.rope_fraction else "--rope-base"
            raise Mistake(f"{flag} is for rotary positions, and the model's are {positions}")
        options |= {"rope_fraction": float(positions == "learned"), "rope_base": USUAL["rope_base"]}
    del options["positions"]
    options["qk_norm"] = bool(options["qk_norm"])
    return replace(config, rope=positions != "learned", **options)


def with_documents(config: Config, description: Description | None) -> Config:
    """A formula that reads same_doc gets the tokenizer's end-of-text."""
    if config.end_of_text is not None or not config.reads_documents:
        return config
    marks = tokenizer.document_marks(description, config.vocab)
    if not marks:
        is_known = description and description["name"]
        cause = "the tokenizer has none" if is_known else "none is known: give --tokenizer"
        raise Mistake(f"same_doc needs an end-of-text token, and {cause}")
    return replace(config, end_of_text=marks[0])


def with_delimiter(config: Config, description: Description | None, data: shards.Tokens) -> Config:
    """same_doc looks for the token that really stands between the documents of this data."""
    if not config.reads_documents:
        return config
    config = with_documents(config, description)
    marks = [config.end_of_text, *tokenizer.document_marks(description, config.vocab)]
    for token in dict.fromkeys(marks):
        if token is not None and data.has(token):
            return replace(config, end_of_text=token)
    raise Mistake(
        f"same_doc would do nothing, as no end-of-text token (id {config.end_of_text}) parts the "
        f"documents of {data.name}: give data with several, or cut a text with --separator"
    )


def with_formula(config: Config, attention: str, learn: str | None) -> Config:
    """The model keeps those of its learned scalars that the new formula names."""
    text = formula.NAMED[attention].text if attention in formula.NAMED else attention
    starts = {name: start for name, start in config.learn if name in re.findall(r"\w+", text)}
    if learn:
        starts |= formula.parse_learned(learn)
    return replace(config, attention=attention, learn=tuple(starts.items()))


def tree(config: Config) -> formula.Formula:
    """Equal for all spellings of an attention, and for its scalars in any order."""
    return formula.parse(config.weighting.text, tuple(sorted(dict(config.learn))))


def fixed_scalars(weighting: formula.Formula) -> Iterator[str]:
    """The learned scalars whose gradient is always 0."""
    for index, name in enumerate(weighting.learned):
        leaf = formula.tree.learned(index)
        slopes = [formula.slope(part, leaf) for part in (weighting.body, weighting.term)]
        sums_to_one = weighting.form == "softmax" and weighting.offset == formula.tree.MINUS_INF
        cancels = sums_to_one and not slopes[0].uses(*formula.tree.ALONG_A_ROW)
        if cancels or {*slopes, formula.slope(weighting.offset, leaf)} == {formula.tree.ZERO}:
            yield name


def warn_of_unused_alpha(s: Settings, config: Config) -> None:
    if s.relu_alpha is not None and config.attention != "relu":
        note("warning: --relu-alpha does nothing, as it is only for -r 1")


def new_config(s: Settings, vocab: int) -> Config:
    """The size that -e names, as --layers, --heads and --width change it."""
    layers, heads, width, context = SIZES.get(s.model, (0, 0, 0, 0))
    if s.width:
        width = s.width
        heads = max(width // 64, 1)
    if s.rope is None and not s.positions:
        s = replace(s, rope=int(not context))
    sizes = s.layers or layers, s.heads or heads, width, vocab, context or s.seq
    config = with_options(Config(*sizes, rope=False), s)
    return with_context(with_attention(config, s), s.seq)


def with_context(config: Config, seq: int) -> Config:
    if seq > config.context and not config.rope:
        cure = f"use -t {config.context}"
        raise Mistake(f"-t {seq} is beyond the model's {config.context} learned positions: {cure}")
    return replace(config, context=max(seq, config.context))


def spelled_out(s: Settings, config: Config, description: Description | None) -> Settings:
    """The settings with the model's own value for each flag that describes it."""
    s = replace(s, layers=config.layers, heads=config.heads, width=config.width)
    s = replace(s, tokenizer=description["name"] if description else None)
    s = replace(s, temperature=config.temperature, relu_alpha=config.alpha)
    options: Flags = dict.fromkeys(USUAL) | config.options
    s = replace(s, **options)
    s.rope = None if s.positions else int(config.rope)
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
            cure = "drop it, or drop -e"
            raise Mistake(f"--{name} sizes a new model, and {s.model} has {size}: {cure}")

    config = with_attention(with_options(own, s), s)
    warn_of_unused_alpha(s, config)
    weights = parameters.carry_learned(weights, own, config)
    if config.formula != own.formula:
        change = f"was trained with {own.formula}, and now runs with {config.formula}"
        note(f"warning: {s.model} {change}")
    if config.options != own.options:
        before, now = (model.option_flags or "the defaults" for model in (own, config))
        note(f"warning: {s.model} was trained with {before}, and now runs with {now}")
    if config.rope != own.rope:
        change = "replaces its rotary positions with a table of zeros"
        if own.positions == "none":
            change = "gets a position table of zeros"
        if config.rope:
            change = "drops its position table"
        flag = f"--positions {s.positions}" if s.positions else f"--rope {s.rope}"
        note(f"warning: {flag} changes {s.model}: it {change}")
        weights["wpe"] = np.zeros((own.context, own.width), np.float32)
    description = choose_tokenizer(s, description)
    return files.StoredModel(with_documents(config, description), weights, description)


def backend(s: Settings, config: Config, local_rank: int = 0) -> Backend:
    ops = open_backend(s.device, s.dtype, config.head_size, s.kernels == "portable", local_rank)
    BACKENDS.get([]).append(ops)
    if ops.notice:
        note(ops.notice)
    return ops
