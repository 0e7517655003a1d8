"""What a model is: its sizes, its attention, its positions and its MLP.

To add an option, add a `flag(default, help)` field at the end of `Config`. That makes it a flag of
every subcommand, a keyword of api.train and a stored value. An older checkpoint gets its default.
"""

import math
from dataclasses import MISSING, dataclass
from typing import Any

from llmcupy import Mistake
from llmcupy.kernels.formula import tree
from llmcupy.kernels.formula.mlp import activation_of, usual_spelling
from llmcupy.kernels.formula.names import NAMED, Learned, formula_of
from llmcupy.kernels.formula.tree import Formula, Node
from llmcupy.model.flag import FRACTION, POSITIVE, Range, check_flags, flag, flags_of, whole

MAX_WIDTH = 8192  # the LayerNorm kernels hold a row in one block's registers
FROM_ONE = Range(float, "a finite number from 1", lambda x: 1 <= x < math.inf)

# Every model states these. Any other flag is an option, and is shown only where it is used.
BASIC = ("layers", "heads", "width", "attention", "temperature", "alpha", "rope")


@dataclass(frozen=True)
class Config:
    layers: int = flag(MISSING, "layers of a new model", whole(1, 1000))
    heads: int = flag(MISSING, "attention heads of a new model", whole(1))
    width: int = flag(MISSING, "width of a new model", whole(1, MAX_WIDTH))
    vocab: int = 50257
    context: int = 1024
    attention: str = flag("softmax", f"{', '.join(NAMED)}, or a formula: sigmoid(s - 6)")
    temperature: float = flag(1.0, "divides attention's scores; ReLU's own is 4", POSITIVE)
    alpha: float = flag(0.5, "-r 1 divides its weights by (i + 1)^X", name="relu_alpha")
    rope: bool = flag(True, "1 rotary positions, 0 GPT-2's learned table")
    learn: Learned = ()  # the formula's learned scalars, with their first values
    rope_fraction: float = flag(1.0, "the share of a head's channels that turn", FRACTION)
    rope_base: float = flag(10000.0, "the base of the rotary speeds", FROM_ONE)
    qk_norm: bool = flag(False, "1 gives each q and k a mean square of 1")
    mlp: str = flag("gelu", "the MLP's activation: gelu, relu, relu2 or a formula of x")
    kv_shift: bool = flag(False, "1 mixes each key and value with the previous token's")
    value_residual: bool = flag(False, "1 mixes each layer's values with the first layer's")
    attention_gate: bool = flag(False, "1 lets each token scale each head's output")
    end_of_text: int | None = None  # the token that begins a document, if same_doc is read

    def __post_init__(self) -> None:
        check_flags(self)
        for name in ("vocab", "context"):
            size = getattr(self, name)
            if not isinstance(size, int) or size < 1:
                raise Mistake(f"a model's {name} must be a whole number from 1, not {size!r}")
        if self.width % self.heads:
            raise Mistake(f"--width {self.width} must be a multiple of --heads {self.heads}")
        if self.positions == "rotary" and self.head_size % 2:
            raise Mistake(
                f"rotary positions need an even --width / --heads, not {self.head_size}; "
                "or use --rope 0"
            )
        turning = self.rope_fraction * self.head_size
        if self.rope and not math.isclose(turning, 2 * round(turning / 2)):
            share = f"turns {turning:g} of a head's {self.head_size} channels"
            raise Mistake(f"--rope-fraction {self.rope_fraction:g} {share}: make it an even number")

        # A named attention brings its own scalars. JSON brings lists, which cannot be hashed.
        named = NAMED.get(self.attention)
        starts = dict(named.learn if named else ())
        starts |= {str(name): float(start) for name, start in self.learn}
        object.__setattr__(self, "learn", tuple(starts.items()))
        formula_of(self.attention, tuple(starts), self.alpha)  # refuses a wrong one
        object.__setattr__(self, "mlp", usual_spelling(self.mlp))
        if not self.reads_documents:
            object.__setattr__(self, "end_of_text", None)

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def mlp_width(self) -> int:
        return 4 * self.width

    @property
    def padded_vocab(self) -> int:
        return math.ceil(self.vocab / 128) * 128  # whole tensor-core tiles

    @property
    def weighting(self) -> Formula:
        """Attention's formula as a tree."""
        return formula_of(self.attention, tuple(dict(self.learn)), self.alpha)

    @property
    def reads_documents(self) -> bool:
        return self.weighting.uses(tree.SAME_DOC)

    @property
    def forget(self) -> bool:
        """Whether the formula reads it, which brings the part of that name."""
        return self.weighting.uses(tree.FORGET)

    @property
    def positions(self) -> str:
        if not self.rope:
            return "learned"
        return "rotary" if self.rope_fraction else "none"

    @property
    def activation(self) -> Node | None:
        """The MLP's as a tree, or None for GELU."""
        return activation_of(self.mlp)

    @property
    def options(self) -> dict[str, Any]:
        """The fields that depart from their defaults, but for the BASIC ones."""
        return {
            name: getattr(self, name)
            for name, own in flags_of(self).items()
            if name not in BASIC and getattr(self, name) != own.default
        }

    @property
    def option_flags(self) -> str:
        """The same, as they can be typed again."""
        flags = flags_of(self)
        words = {name: flags[name].spelled(value) for name, value in self.options.items()}
        if self.positions == "none":
            words["rope_fraction"] = "--positions none"
        return " ".join(words.values())

    @property
    def attention_flags(self) -> str:
        """The attention as it can be typed again."""
        flags = f'--attention "{self.weighting.text}" --temperature {self.temperature:.15g}'
        if self.learn:
            flags += " --learn " + ",".join(f"{name}={start:.15g}" for name, start in self.learn)
        return flags

    @property
    def formula(self) -> str:
        """The attention for a reader."""
        score = f"q.k / (sqrt({self.head_size}) * {self.temperature:g})"
        if self.attention == "softmax":
            return f"softmax({score})"
        if self.attention == "relu":
            return f"relu({score}) / (i + 1)^{self.alpha:g}"
        return f"{self.weighting.text} with s = {score}"
