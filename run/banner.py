"""What a run says before its first step: its settings, and those that will do nothing."""

from collections.abc import Iterator

from llmcupy.data import dataset, task
from llmcupy.kernels.formula import tree
from llmcupy.kernels.formula.derivatives import derivative
from llmcupy.run import fast_recipe, log
from llmcupy.run.plan import MUON_SCHEDULE, batch_shape
from llmcupy.run.record import Record
from llmcupy.run.settings import FLAGS, Flags

# Flags of training that the banner shows only where they depart from their defaults.
RARE = ["weight_decay", "muon_lr", "muon_beta", "beta1", "beta2", "clip", "dropout"]
RARE += ["muon_even", "sampled_softmax"]


def scored_tokens(val_tokens: int | None, data: dataset.Data) -> int:
    return min(len(data.val) - 1, val_tokens or len(data.val)) if data.val else 0


def show(record: Record, data: dataset.Data, ranks: int) -> None:
    s = record.settings
    config = record.config
    size = record.parameters
    sizes = f"{config.layers} layers, {config.heads} heads, width {config.width}"
    validation = f"validating on {scored_tokens(s.val_tokens, data):,}"
    if not s.val_every:
        validation = "no validation"
    elif not data.val:
        validation = "no validation without -j"
    shape = batch_shape(s, ranks)
    micro_batches = s.step_tokens // (s.batch * s.seq * ranks)
    if micro_batches > 1:
        shape += f" x {micro_batches} micro-batches"
    amount = f"{len(data.train):,} tokens"
    if isinstance(data.train, task.Task):
        amount = f"{data.train.inputs.size:,} tokens in {len(data.train.inputs):,} rows"
    epochs = s.steps * s.step_tokens / len(data.train)
    rates = f"-l {s.learning_rate:g} -u {s.warmup} -k {s.schedule} -q {s.final_fraction:g}"
    for rare in RARE:
        if getattr(s, rare) != FLAGS[rare].default:
            rates += f" {FLAGS[rare]} {getattr(s, rare):g}"

    log.info(f"model      {sizes}, vocabulary {config.vocab:,}: {size:,} parameters")
    log.info(f"attention  {config.formula}, {config.positions.replace('none', 'no')} positions")
    log.info(f"           {config.attention_flags} {config.option_flags}".rstrip())
    log.info(f"data       {data.train.name}: {amount}; {validation}")
    log.info(f"steps      {s.steps:,} of {s.step_tokens:,} tokens ({shape}): {epochs:.2f} epochs")
    log.info(f"optimizer  {'Muon' if s.optimizer == 'muon' else 'AdamW'}, {rates}")
    log.info(f"device     {record.hardware}")
    if s.recipe == "fast":
        facts = record.facts()
        names = fast_recipe.FLAGS | MUON_SCHEDULE | fast_recipe.RATES
        words = [facts[name].words for name in [*names, "batch", "dtype"]]
        log.info(f"recipe     {' '.join(filter(None, words))}")


def warn_of_idle_flags(record: Record, flags: Flags) -> None:
    s = record.settings
    for name in fixed_scalars(record.config.weighting):
        log.warning(f"{name} will never be learnt, as the formula gives it a gradient of 0")
    if 0 < s.steps < s.warmup:
        log.warning(f"-x {s.steps} ends inside the warm-up, -u {s.warmup}, and never reaches -l")
    is_new = not record.weights  # loading a model has its own warning of --relu-alpha
    for names, is_idle, cause in [
        ("relu_alpha", is_new and record.config.attention != "relu", "any attention but -r 1"),
        ("final_fraction", s.schedule == "constant" and s.final_fraction < 1, "-k constant"),
        ("schedule", s.schedule != "constant" and s.final_fraction == 1, "-q 1"),
        ("checkpoint_every keep keep_every", not s.save, "--save 0"),
        ("hellaswag score_hellaswag watch", not s.val_every, "-v 0"),
        ("muon_beta muon_even", s.optimizer != "muon", "--optimizer adamw"),
        ("sampled_softmax", s.sampled_softmax >= record.config.vocab, "so small a vocabulary"),
        ("prompt", not s.sample_every, "-s 0"),
    ]:
        for name in names.split():
            if is_idle and name in flags:
                log.warning(f"{FLAGS[name]} does nothing with {cause}")


def fixed_scalars(weighting: tree.Formula) -> Iterator[str]:
    """The learned scalars whose gradient is always 0."""
    for index, name in enumerate(weighting.learned):
        leaf = tree.learned(index)
        gradients = [derivative(part, leaf) for part in (weighting.body, weighting.term)]
        sums_to_one = weighting.form == "softmax" and weighting.offset == tree.MINUS_INF
        cancels = sums_to_one and not gradients[0].uses(*tree.ALONG_A_ROW)
        if cancels or {*gradients, derivative(weighting.offset, leaf)} == {tree.ZERO}:
            yield name
