"""From the flags to a model, new or loaded, and the back end that runs it."""

import re
from dataclasses import replace

from llmcupy import Mistake
from llmcupy.data import shards, tokenizer
from llmcupy.data.tokenizer import Description
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.choice import open_backend
from llmcupy.kernels.formula.names import NAMED, default_temperature, parse_learned
from llmcupy.kernels.formula.parser import parse
from llmcupy.kernels.formula.tree import Formula
from llmcupy.model import parameters
from llmcupy.model.config import Config
from llmcupy.model.flag import flags_of
from llmcupy.model.formats import files, load
from llmcupy.run import log
from llmcupy.run.settings import FLAGS, Flags, Settings

ATTENTIONS = ["softmax", "relu"]  # of -r 0 and -r 1
POSITIONS = ["learned", "rotary"]  # of --rope 0 and --rope 1

# The new models that -e can name are llm.c's: their layers, heads and width.
GPT2 = [(6, 6, 384), (12, 12, 768), (24, 16, 1024), (36, 20, 1280), (48, 25, 1600)]
GPT2 += [(60, 30, 1920), (72, 30, 2880), (84, 36, 3456)]
GPT3 = [(6, 6, 384), (12, 12, 768), (24, 16, 1024), (24, 16, 1536), (24, 16, 2048)]
GPT3 += [(32, 32, 2560), (32, 32, 4096)]

# With the number of learned positions. 0 means rotary positions, and a context of -t.
SIZES = {f"d{size[0]}": (*size, 0) for size in GPT2}
SIZES |= {f"gpt2:d{size[0]}": (*size, 1024) for size in GPT2}
SIZES |= {f"gpt3:c{size[2]}": (*size, 2048) for size in GPT3}


def new_config(name: str, flags: Flags) -> Config:
    """The size that -e names, as the flags change it. The data will give it its vocabulary."""
    layers, heads, width, learned_positions = SIZES[name]
    implied: Flags = {}
    if "width" in flags:
        implied["heads"] = max(flags["width"] // 64, 1)
    named = Config(layers, heads, width, rope=not learned_positions)
    return configured(named, implied | flags)


def configured(config: Config, flags: Flags) -> Config:
    """What the flags leave open stays, except that another attention brings its own temperature."""
    own = flags_of(config).items()
    changes = {field: flags[flag.name] for field, flag in own if flag.name in flags}
    attention = changes.pop("attention", None)
    config = replace(config, **changes | position_fields(config, flags))

    new = with_formula(config, attention or config.attention, flags)
    if "relu" in flags:
        chosen = with_formula(config, ATTENTIONS[flags["relu"]], flags)
        if attention and as_tree(chosen) != as_tree(new):
            raise Mistake(f"-r {flags['relu']} and --attention {attention} disagree: drop one")
        new = chosen
    if as_tree(new) == as_tree(config):  # the same in other words, so its scalars keep their order
        return replace(config, learn=tuple((dict(config.learn) | dict(new.learn)).items()))
    return replace(new, temperature=flags.get("temperature", default_temperature(new.attention)))


def position_fields(config: Config, flags: Flags) -> Flags:
    by_rope = POSITIONS[flags["rope"]] if "rope" in flags else None
    positions = flags.get("positions") or by_rope or config.positions
    if by_rope and by_rope != positions:
        raise Mistake(f"--rope {flags['rope']:d} and --positions {positions} disagree: drop one")
    if positions == "rotary":
        fraction = flags.get("rope_fraction", config.rope_fraction or 1)
        return {"rope": True, "rope_fraction": fraction}
    for name in ("rope_fraction", "rope_base"):
        if flags.get(name):
            raise Mistake(f"{FLAGS[name]} is for rotary positions, and the model's are {positions}")
    is_none = positions == "none"  # rotary positions that turn no channel
    return {"rope": is_none, "rope_fraction": 0 if is_none else 1, "rope_base": Config.rope_base}


def with_formula(config: Config, attention: str, flags: Flags) -> Config:
    """The model keeps those of its learned scalars that the new formula names."""
    text = NAMED[attention].text if attention in NAMED else attention
    starts = {name: start for name, start in config.learn if name in re.findall(r"\w+", text)}
    if "learn" in flags:
        starts |= parse_learned(flags["learn"])
    return replace(config, attention=attention, learn=tuple(starts.items()))


def as_tree(config: Config) -> Formula:
    """Equal for all spellings of an attention, and for its scalars in any order."""
    return parse(config.weighting.text, tuple(sorted(dict(config.learn))))


def with_context(config: Config, seq: int) -> Config:
    if seq > config.context and not config.rope:
        cure = f"use -t {config.context}"
        raise Mistake(f"-t {seq} is beyond the model's {config.context} learned positions: {cure}")
    return replace(config, context=max(seq, config.context))


def with_documents(
    config: Config, description: Description | None, data: shards.Tokens | None = None
) -> Config:
    """same_doc gets the token that begins a document: in this data, if there is any."""
    if not config.reads_documents:
        return config
    marks = [] if config.end_of_text is None else [config.end_of_text]
    marks += tokenizer.document_marks(description, config.vocab)
    if not marks:
        is_known = description and description["name"]
        cause = "the tokenizer has none" if is_known else "none is known: give --tokenizer"
        raise Mistake(f"same_doc needs an end-of-text token, and {cause}")
    if data is None:
        return replace(config, end_of_text=marks[0])
    for token in dict.fromkeys(marks):
        if data.has(token):
            return replace(config, end_of_text=token)
    raise Mistake(
        f"same_doc would do nothing, as no end-of-text token (id {marks[0]}) parts the "
        f"documents of {data.name}: give data with several, or cut a text with --separator"
    )


def choose_tokenizer(name: str | None, own: Description | None) -> Description | None:
    """A model's own tokenizer, which --tokenizer stands in for only where that is not known."""
    if not name:
        return own
    named = tokenizer.describe_tokenizer(name)
    if not (own and own["name"]):
        return named
    if not tokenizer.same_ids(own, named):
        raise Mistake(f"the model has a tokenizer of its own ({own['name']}): drop --tokenizer")
    return own


def open_model(name: str, flags: Flags, like: Config | None = None) -> files.StoredModel:
    """The model that -e names, as the flags change it; or made `like` an earlier run's."""
    if name.startswith(("gpt2:", "gpt3:")):
        raise Mistake(f"-e {name} is no model to load; training takes {', '.join(SIZES)}")
    own, weights, description = load.load_model(name)
    config = configured(own, flags)
    if like:
        config = replace(like, vocab=own.vocab, context=own.context)
    for size in ("layers", "heads", "width"):
        if getattr(config, size) != getattr(own, size):
            cause = f"--{size} sizes a new model, and {name} has {getattr(own, size)}"
            raise Mistake(f"{cause}: drop it, or drop -e")

    for before, now in [
        (own.formula, config.formula),
        (own.option_flags or "the defaults", config.option_flags or "the defaults"),
    ]:
        if before != now:
            log.warning(f"{name} was trained with {before}, and now runs with {now}")
    if config.rope != own.rope:
        change = "drops its position table" if config.rope else "gets a position table of zeros"
        log.warning(f"{name} was trained with other positions: it {change}")
    if "relu_alpha" in flags and config.attention != "relu":
        log.warning("--relu-alpha does nothing, as it is only for -r 1")
    weights = parameters.carry_weights(weights, own, config)
    description = choose_tokenizer(flags.get("tokenizer"), description)
    return files.StoredModel(with_documents(config, description), weights, description)


def backend(s: Settings, config: Config, local_rank: int = 0) -> Backend:
    ops = open_backend(s.device, s.dtype, config.head_size, s.kernels == "portable", local_rank)
    if ops.notice:
        log.info(ops.notice)
    return ops
