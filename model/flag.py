"""A dataclass field that is also a flag: its default, its help and its range, said once.

The field `top_k` is the flag --top-k, the keyword top_k and the stored value top_k. Each of them
is checked by `Flag.checked`.
"""

import math
import os
import shlex
from collections.abc import Callable
from dataclasses import field, fields
from numbers import Integral, Real
from typing import Any, NamedTuple

from llmcupy import Mistake


class Range(NamedTuple):
    kind: type
    wanted: str  # in words
    allows: Callable[[Any], bool]


def one_of(*names: str) -> Range:
    return Range(str, " or ".join(names), lambda name: name in names)


def whole(lowest: int, highest: int | None = None) -> Range:
    wanted = f"a whole number from {lowest}" + (f", at most {highest}" if highest else "")
    return Range(int, wanted, lambda n: lowest <= n <= (highest or 2**63 - 1))


SWITCH = Range(int, "0 or 1", lambda n: n in (0, 1))
POSITIVE = Range(float, "a finite number above 0", lambda x: 0 < x < math.inf)
FROM_ZERO = Range(float, "a finite number from 0", lambda x: 0 <= x < math.inf)
FRACTION = Range(float, "a number from 0 to 1", lambda x: 0 <= x <= 1)
NAME = Range(str, "some text", bool)
BY_DEFAULT = {bool: SWITCH, int: whole(0), float: FROM_ZERO, str: NAME, type(None): NAME}
ACCEPTED: dict[type, Any] = {int: Integral, float: Real, str: str | os.PathLike}


class Flag(NamedTuple):
    name: str
    default: Any
    help: str
    range: Range
    short: str = ""  # as -l

    @property
    def long(self) -> str:
        return "--" + self.name.replace("_", "-")

    def __str__(self) -> str:
        return self.short or self.long

    def spelled(self, value: Any) -> str:
        """As it can be typed."""
        return shlex.join([str(self), str(int(value) if isinstance(value, bool) else value)])

    def checked(self, value: Any) -> Any:
        """The value in its plain type."""
        if value is None and self.default is None:
            return None
        kind, wanted, allows = self.range
        if not isinstance(value, ACCEPTED[kind]) or not allows(kind(value)):
            raise Mistake(f"{self.name} must be {wanted}, not {value!r}")
        return bool(value) if isinstance(self.default, bool) else kind(value)


def flag(
    default: Any, help: str, range: Range | None = None, short: str = "", name: str = ""
) -> Any:
    """With no range, the default's type gives one. With no name, the field gives it."""
    declared = Flag(name, default, help, range or BY_DEFAULT[type(default)], short)
    return field(default=default, metadata={"flag": declared})


def flags_of(owner: Any) -> dict[str, Flag]:
    """Those of a dataclass, by the names of their fields."""
    found = {entry.name: entry.metadata["flag"] for entry in fields(owner) if entry.metadata}
    return {name: own._replace(name=own.name or name) for name, own in found.items()}


def check_flags(owner: Any) -> None:
    """For a frozen dataclass's __post_init__."""
    for name, own in flags_of(owner).items():
        object.__setattr__(owner, name, own.checked(getattr(owner, name)))
