"""What a model is: its sizes, its attention, its positions and its MLP."""

import math
import shlex
from dataclasses import dataclass
from typing import Any

from . import MLP_RATIO, Mistake
from . import formula as language

# Of every attention that has a name, in the order of -r.
DEFAULT_TEMPERATURE = {name: row.temperature for name, row in language.NAMED.items()}
GPT2_WIDTHS = {6: 384, 12: 768, 24: 1024, 36: 1280, 48: 1600}  # by depth; every head is 64 wide
MAX_WIDTH = 8192  # the LayerNorm kernels hold a row in one block's registers
ROPE_BASE = 10000.0
# What the options' flags mean when they are left out. Positions may also be learned: --rope 0.
USUAL = dict(positions="rotary", rope_fraction=1.0, rope_base=ROPE_BASE, qk_norm=0, mlp="gelu")


def named_size(name: str) -> tuple[int, int, int] | None:
    """(layers, heads, width) of d6, d12, d24, d36 or d48."""
    for depth, width in GPT2_WIDTHS.items():
        if name == f"d{depth}":
            return depth, width // 64, width
    return None


@dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    width: int
    vocab: int = 50257
    context: int = 1024
    attention: str = "softmax"  # a name or a formula
    temperature: float = 1.0
    alpha: float = 0.5  # of the attention named relu only
    rope: bool = True  # False is a learned table of positions
    learn: language.Learned = ()  # the formula's learned scalars, with their first values
    rope_fraction: float = 1.0  # of a head's channels, which turn; 0 is no positions at all
    rope_base: float = ROPE_BASE
    qk_norm: bool = False
    mlp: str = "gelu"  # the activation: a name, or a formula of x
    end_of_text: int | None = None  # the token that begins a document, if same_doc is read

    def __post_init__(self) -> None:
        for name in ("layers", "heads", "width", "vocab", "context"):
            size = getattr(self, name)
            if not isinstance(size, int) or size < 1:
                raise Mistake(f"a model's {name} must be a whole number from 1, not {size!r}")
        if self.width > MAX_WIDTH:
            raise Mistake(f"--width is at most {MAX_WIDTH}, not {self.width}")
        if self.width % self.heads:
            raise Mistake(f"--width {self.width} must be a multiple of --heads {self.heads}")
        if not (0 <= self.rope_fraction <= 1 and 1 <= self.rope_base < math.inf):
            raise Mistake("--rope-fraction must be from 0 to 1, and --rope-base finite and from 1")
        if self.positions == "rotary" and self.head_size % 2:
            raise Mistake(
                f"rotary positions need an even --width / --heads, not {self.head_size}; "
                "or use --rope 0"
            )
        turning = self.rope_fraction * self.head_size
        if self.rope and not math.isclose(turning, 2 * round(turning / 2)):
            share = f"turns {turning:g} of a head's {self.head_size} channels"
            raise Mistake(f"--rope-fraction {self.rope_fraction:g} {share}: make it an even number")
        if not (0 < self.temperature < math.inf and 0 <= self.alpha < math.inf):
            raise Mistake("--temperature must be above 0 and --relu-alpha at least 0, both finite")
        if not isinstance(self.attention, str):
            raise Mistake(f"attention must be a name or a formula, not {self.attention!r}")

        # A named attention brings its own scalars. JSON brings lists, which cannot be hashed.
        named = language.NAMED.get(self.attention)
        starts = dict(named.learn if named else ())
        starts |= {str(name): float(start) for name, start in self.learn}
        object.__setattr__(self, "learn", tuple(starts.items()))
        language.formula_of(self.attention, tuple(starts), self.alpha)  # refuses a wrong one
        object.__setattr__(self, "mlp", language.usual_spelling(self.mlp))
        if not self.reads_documents:
            object.__setattr__(self, "end_of_text", None)

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def mlp_width(self) -> int:
        return MLP_RATIO * self.width

    @property
    def padded_vocab(self) -> int:
        return math.ceil(self.vocab / 128) * 128  # whole tensor-core tiles

    @property
    def score_scale(self) -> float:
        return 1 / (math.sqrt(self.head_size) * self.temperature)

    @property
    def weighting(self) -> language.Formula:
        """Attention's formula as a tree."""
        return language.formula_of(self.attention, tuple(dict(self.learn)), self.alpha)

    @property
    def reads_documents(self) -> bool:
        return self.weighting.uses(language.tree.SAME_DOC)

    @property
    def positions(self) -> str:
        if not self.rope:
            return "learned"
        return "rotary" if self.rope_fraction else "none"

    @property
    def activation(self) -> language.Node | None:
        """The MLP's as a tree, or None for GELU."""
        return language.activation_of(self.mlp)

    @property
    def options(self) -> dict[str, Any]:
        """The settings in which the model departs from USUAL, beyond what `rope` says."""
        own: dict[str, Any] = {"qk_norm": int(self.qk_norm), "mlp": self.mlp}
        if self.positions == "none":
            own["positions"] = "none"
        if self.positions == "rotary":
            own |= {"rope_fraction": self.rope_fraction, "rope_base": self.rope_base}
        return {name: value for name, value in own.items() if value != USUAL[name]}

    @property
    def option_flags(self) -> str:
        """The same, as they can be typed again."""
        flags = {"--" + name.replace("_", "-"): value for name, value in self.options.items()}
        return " ".join(f"{flag} {shlex.quote(str(value))}" for flag, value in flags.items())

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
