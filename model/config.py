"""What a model is: its sizes, its attention and its positions."""

import math
from dataclasses import dataclass

DEFAULT_TEMPERATURE = {"softmax": 1.0, "relu": 4.0}  # of every attention, in the order of -r
GPT2_WIDTHS = {6: 384, 12: 768, 24: 1024, 36: 1280, 48: 1600}  # by depth; every head is 64 wide
MAX_WIDTH = 8192  # the LayerNorm kernels hold a row in one block's registers


def named_size(name: str) -> tuple[int, int, int] | None:
    """(layers, heads, width) of d6, d12, d24, d36 or d48."""
    return {f"d{depth}": (depth, width // 64, width) for depth, width in GPT2_WIDTHS.items()}.get(
        name
    )


@dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    width: int
    vocab: int = 50257
    context: int = 1024
    attention: str = "softmax"
    temperature: float = 1.0
    alpha: float = 0.5  # ReLU only
    rope: bool = True

    def __post_init__(self) -> None:
        for name in ("layers", "heads", "width", "vocab", "context"):
            if not isinstance(size := getattr(self, name), int) or size < 1:
                raise ValueError(f"a model's {name} must be a whole number from 1, not {size!r}")
        if self.width > MAX_WIDTH:
            raise ValueError(f"--width is at most {MAX_WIDTH}, not {self.width}")
        if self.width % self.heads:
            raise ValueError(f"--width {self.width} must be a multiple of --heads {self.heads}")
        if self.rope and self.head_size % 2:
            raise ValueError(
                f"rotary positions need an even --width / --heads, not {self.head_size}; or use --rope 0"
            )
        if self.attention not in DEFAULT_TEMPERATURE:
            raise ValueError(
                f"attention must be {' or '.join(DEFAULT_TEMPERATURE)}, not {self.attention!r}"
            )
        if not (0 < self.temperature < math.inf and 0 <= self.alpha < math.inf):
            raise ValueError(
                "--temperature must be above 0 and --relu-alpha at least 0, both finite"
            )

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def padded_vocab(self) -> int:
        return -(-self.vocab // 128) * 128  # whole tensor-core tiles

    @property
    def score_scale(self) -> float:
        return 1 / (math.sqrt(self.head_size) * self.temperature)

    @property
    def formula(self) -> str:
        score = f"q.k / (sqrt({self.head_size}) * {self.temperature:g})"
        return f"{self.attention}({score})" + f" / (i + 1)^{self.alpha:g}" * (
            self.attention == "relu"
        )
