"""--recipe fast: the flags that it stands for. docs/performance.md has how they were found."""

from llmcupy import Mistake
from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.choice import FP8_ARCH
from llmcupy.kernels.runtime.device import Device
from llmcupy.model.config import Config
from llmcupy.run import models
from llmcupy.run.settings import Flags, Settings

FLAGS: Flags = {"attention": "relu2-alibi", "temperature": 6.0, "qk_norm": True}
FLAGS |= {"kv_shift": True, "value_residual": True, "attention_gate": True, "rope_fraction": 0.5}
FLAGS |= {"mlp": "max(x, x / 2) ** 2 / 4", "sampled_softmax": 12288, "optimizer": "muon"}
# These are for Muon, whose own defaults fill the gaps.
RATES: Flags = {"learning_rate": 5e-3, "muon_lr": 2e-2, "muon_beta": 0.9, "muon_even": True}
RATES |= {"warmup": 5, "final_fraction": 0.1, "clip": 0.25}
STEP_TOKENS = 16384


def beside(given: Flags) -> Flags:
    """Those that do not contradict the given flags."""
    model = given.get("model", Settings.model)
    if model not in models.SIZES:
        raise Mistake(f"--recipe fast makes a new model, and -e loads {model}: drop one")
    flags = dict(FLAGS)
    if given.get("optimizer") != "adamw":
        flags |= RATES
    if given.keys() & {"attention", "relu"}:  # another attention brings its own temperature
        del flags["attention"], flags["temperature"]
    named = models.new_config(model, {})
    positions = models.position_fields(named, given)
    if not (positions["rope"] and positions["rope_fraction"]):  # then no channel turns
        del flags["rope_fraction"]
    return flags


def batch_on_a_gpu(given: Flags) -> int:
    return max(STEP_TOKENS // int(given.get("seq", Settings.seq)), 1)


def can_use_fp8(s: Settings, config: Config, ops: Backend) -> bool:
    has_fp8 = isinstance(ops.device, Device) and ops.device.arch >= FP8_ARCH
    return has_fp8 and ops.dtype == BF16 and s.batch * s.seq % 16 == config.width % 16 == 0
