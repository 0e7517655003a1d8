"""The attentions that have a name. A new row is all that a new name takes."""

from typing import NamedTuple

from llmcupy import Mistake
from llmcupy.kernels.formula.parser import MAX_NUMBER, MAY_BE_HIDDEN, VARIABLES, parse
from llmcupy.kernels.formula.tree import Formula

Learned = tuple[tuple[str, float], ...]  # each learned scalar's name and first value


class Named(NamedTuple):
    text: str
    temperature: float = 1.0
    learn: Learned = ()


ALIBI = "(i - j) * 2**(-8 * (h + 1) / H)"  # a bias that grows with distance, each head at its rate

# -r 0 and -r 1 are the first two rows. A checkpoint stores the name, so a row's text stays.
NAMED = {
    "softmax": Named("softmax(s)"),
    "relu": Named("relu(s) / n**{alpha}", temperature=4.0),
    "relu2": Named("relu(s)**2 / (1 + sum)", temperature=4.0),
    "sigmoid": Named("sigmoid(s - log(n))"),
    "softplus": Named("softplus(s) / (1 + sum)"),
    "consmax": Named("exp(s - b) / g", learn=(("b", 2.0), ("g", 100.0))),
    "alibi": Named(f"softmax(s - {ALIBI})"),
    "relu-alibi": Named(f"relu(s - {ALIBI} / 4)", temperature=4.0),
    "relu2-alibi": Named(f"relu(s - {ALIBI} / 4)**2 / (1 + sum)", temperature=4.0),
    "fox": Named("softmax(s - forget)"),
    "relu2-fox": Named("relu(s - forget / 4)**2 / (1 + sum)", temperature=4.0),
}


def default_temperature(attention: str) -> float:
    return NAMED[attention].temperature if attention in NAMED else 1.0


def formula_of(attention: str, names: tuple[str, ...] = (), alpha: float = 0.5) -> Formula:
    """Of a name or a written formula. `names` are learned, after those that a name brings."""
    if attention in NAMED and attention not in names:
        row = NAMED[attention]
        all_names = dict.fromkeys([*dict(row.learn), *names])
        return parse(row.text.format(alpha=float(alpha)), tuple(all_names))
    if attention.isidentifier() and attention not in [*VARIABLES, *MAY_BE_HIDDEN, *names]:
        raise Mistake(f"attention must be {', '.join(NAMED)} or a formula, not {attention[:40]!a}")
    return parse(attention, names)


def parse_learned(text: str) -> Learned:
    """From --learn's NAME=START,..."""
    starts: dict[str, float] = {}
    for item in text.split(","):
        name, _, start = (part.strip() for part in item.partition("="))
        if name in starts:
            raise Mistake(f"--learn names {name} twice")
        try:
            starts[name] = float(start)
        except ValueError:
            raise Mistake(f"--learn takes NAME=START,... as in a=1,b=-6, not {item!r}") from None
        if not abs(starts[name]) <= MAX_NUMBER:
            raise Mistake(f"--learn {name} must start at a finite number, not {start}")
    return tuple(starts.items())
