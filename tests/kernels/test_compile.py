"""Every kernel compiles for every card, with no GPU, and keeps its numbers in registers."""

import itertools
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from kernels import embedding, hadamard, relu, residual, rotary
from kernels.cuda import CudaBackend
from kernels.runtime import compiler
from kernels.runtime.device import BF16
from model.config import DEFAULT_TEMPERATURE, Config
from model.decoder import Decoder
from model.gpt2 import GPT2
from model.optimizer import Recipe, Trainer
from model.parameters import shapes

from ..sim import Sim

pytest.importorskip("cupy")


class DryRun(Sim):
    """Runs nothing, and notes what it was asked to compile."""

    def __init__(self, hopper):
        super().__init__(hopper)
        self.wanted = []

    def load(self, name, defines):
        self.wanted.append((name, defines))
        return lambda kernel: lambda *launch: None

    def write(self, *args):
        pass

    def matmul(self, *args, **keywords):
        pass


def modules_of(dtype, hopper, heads=(12, 6), attentions=("softmax", "relu")):
    """What training and sampling compile at GPT-2's width."""
    device = DryRun(hopper)
    for attention, count in itertools.product(attentions, heads):
        config = Config(1, count, 768, vocab=100, attention=attention)
        model = GPT2(config, CudaBackend(device, dtype), dict.fromkeys(shapes(config)))
        Trainer(model, 1, 64, 0.0).micro_step(True, True)
        with np.errstate(all="ignore"):
            Decoder(model, 4).feed([1])
    return device.wanted


def modules_of_the_recipe(dtype, fp8=False, hopper=False):
    """What Muon and dropout compile, and FP8."""
    device = DryRun(hopper)
    config = Config(1, 12, 768, vocab=100)
    model = GPT2(config, CudaBackend(device, dtype), dict.fromkeys(shapes(config)))
    for recipe in [Recipe(optimizer="muon", dropout=0.1, fp8=fp8), Recipe(fp8=fp8)]:
        Trainer(model, 1, 64, 0.0, recipe=recipe).micro_step(True, True)
    return device.wanted


def modules_of_the_options(hopper):
    """What QK-norm, documents, a sink, skipping and an MLP of one's own compile."""
    device = DryRun(hopper)
    attention = "softmax(where(same_doc and i - j < 512, s, -inf), sink=b)"
    options = {"qk_norm": True, "mlp": "relu2", "end_of_text": 0, "learn": [("b", 0)]}
    config = Config(1, 12, 768, vocab=100, attention=attention, **options)
    model = GPT2(config, CudaBackend(device, BF16), dict.fromkeys(shapes(config)))
    Trainer(model, 1, 64, 0.0).micro_step(True, True)
    return device.wanted


def modules_of_the_library():
    """The types that only the stand-alone operations use."""
    device = DryRun(False)
    x = np.zeros((1, 1, 8, 8), np.float16)
    relu.forward(device, x, x, 1, 1)
    rotary.forward(device, [x, x], np.zeros((1, 8, 8), np.float32), [x, x, x, x])
    residual.forward(device, x, x)
    embedding.backward(device, x, x, np.zeros(1, np.int64))
    for dtype, size in (np.float32, 4), (np.float64, 4), (np.float32, 1):
        summary = np.zeros((3, 4 * (3 * size + 1)), dtype)
        hadamard.update(device, summary, np.zeros((1, 8 * size), dtype), 4, 1, 0)
    return device.wanted


COMPILED = {}


def compiled(name, defines, arch):
    """The cubin and the report. Several tests look at the same kernels."""
    key = repr((name, defines, arch))
    if key not in COMPILED:
        COMPILED[key] = compiler.run_nvrtc(*compiler.read_sources(name, defines), arch)
    return COMPILED[key]


def assert_clean(modules, arch):
    if arch not in compiler.known_archs():
        pytest.skip(f"NVRTC {compiler.nvrtc_version()} has no sm_{arch}")
    for name, defines in modules:
        _, report = compiled(name, defines, arch)
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, (name, defines, report)
        if not defines.get("HOPPER", True):  # sm_120 has 24 barriers for all its blocks
            assert set(re.findall(r"used (\d+) barriers", report)) == {"1"}, (name, report)
        complaints = re.findall(".*(?:warning|serialized|ignored).*", report)
        assert all("deprecated" in line and arch < 75 for line in complaints), (name, complaints)


@pytest.mark.parametrize("arch", [60, 70, 75, 80, 89, 90, 120])
def test_the_trainer_compiles_without_spills(arch):
    """In fp32 from the P100 on, and in bf16 from the A100 on."""
    modules = modules_of(np.float32, False, heads=[12]) + modules_of_the_recipe(np.float32)
    if arch >= 80:
        modules += modules_of(BF16, False) + modules_of_the_recipe(BF16, fp8=arch >= 89)
    if arch == 90:
        modules += modules_of(BF16, True) + modules_of_the_recipe(BF16, fp8=True, hopper=True)
    assert_clean(modules, arch)


@pytest.mark.parametrize("arch", [80, 90, 120])
def test_dropout_compiles_without_spills_at_other_widths(arch):
    device = DryRun(False)
    for dtype, width in itertools.product((BF16, np.float32), (384, 1600)):
        CudaBackend(device, dtype).layernorm(width, SimpleNamespace(rate=0.1))
    assert_clean(device.wanted, arch)


@pytest.mark.parametrize("arch", [80, 90, 120])
def test_the_options_compile_without_spills(arch):
    assert_clean(modules_of_the_options(hopper=arch == 90), arch)


def test_the_other_names_compile_without_spills():
    names = list(DEFAULT_TEMPERATURE)[2:]
    modules = modules_of(BF16, True, [12], names) + modules_of(BF16, True, [8, 24], ["softmax"])
    assert_clean([module for module in modules if "FORM" in module[1]], 90)


@pytest.mark.parametrize("arch", [60, 75, 80, 89, 90, 120])
def test_the_library_compiles_without_spills(arch):
    assert_clean(modules_of_the_library(), arch)


def test_no_source_is_left_out_or_includes_a_system_header():
    modules = modules_of(np.float32, True, heads=[12]) + modules_of(BF16, True, heads=[12])
    modules += modules_of_the_recipe(BF16, fp8=True, hopper=True) + modules_of_the_library()
    modules += modules_of_the_options(hopper=True)
    names = {name for name, _ in modules}
    assert names == {path.stem for path in compiler.SOURCES.rglob("*.cu")}
    assert not any("#include <" in path.read_text() for path in compiler.SOURCES.rglob("*.cu*"))


def test_attention_keeps_its_own_rows_in_the_machine_code(tmp_path):
    """The guard for the compiler's fault that `keep` in attention_stream.cuh works around."""
    nvidia = pytest.importorskip("nvidia")
    found = [path for root in nvidia.__path__ for path in Path(root).glob("*/bin/nvdisasm*")]
    nvdisasm = next(iter(found), shutil.which("nvdisasm")) or pytest.skip("no nvdisasm")
    modules = modules_of(BF16, True, attentions=["softmax", "relu", "relu2"])
    modules += modules_of_the_recipe(BF16, fp8=True, hopper=True)
    modules += modules_of_the_options(hopper=True) + modules_of(BF16, True, [12], ["relu2-alibi"])
    fused = [module for module in modules if "STAGE_BYTES" in module[1]]
    assert len(fused) == 30
    for name, defines in fused:
        (tmp_path / "kernel").write_bytes(compiled(name, defines, 90)[0])
        code = subprocess.run(
            [nvdisasm, "-c", "--no-dataflow", tmp_path / "kernel"],
            capture_output=True,
            text=True,
            check=True,
        ).stdout
        loop = code[code.index("HGMMA") : code.rindex("HGMMA")]
        operands = re.findall(
            r"HGMMA\S+ R\d+, R(\d+), gdesc\[\w+\],", loop
        )  # of the scores, whose b is not transposed
        own = {int(first) + i for first in operands for i in range(4)}
        written = {
            int(register) for register in re.findall(r"\*/\s+(?:@\S+ )?[A-Z]\S+ R(\d+),", loop)
        }
        assert own and written and not own & written, (name, defines)


def test_a_define_may_be_a_long_expression(arena, tmp_path, monkeypatch):
    sources = shutil.copytree(compiler.SOURCES, tmp_path / "src")
    (sources / "apply.cu").write_text(
        '#include "common.cuh"\n'
        "KERNEL(32) apply(float* x /* 32 */) {\n"
        "    const float s = x[threadIdx.x];\n"
        "    x[threadIdx.x] = FORMULA;\n"
        "}\n"
    )
    monkeypatch.setattr(compiler, "SOURCES", sources)
    x = arena.put(np.arange(32), np.float32)
    formula = " + ".join(["(s > 8 ? fmaxf(s, 10.0f) / 2 : 0.0f)"] * 100)
    arena.device.module("apply", FORMULA=formula).launch("apply", 1, 32, x)
    assert arena.get(x).tolist() == [50 * max(s, 10) if s > 8 else 0 for s in range(32)]


def test_an_edited_header_takes_effect(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMCUPY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "SOURCES", shutil.copytree(compiler.SOURCES, tmp_path / "src"))
    module = "gelu", {"floatX": "float", "THREADS": 256, "VEC": 4}, 80
    header = compiler.SOURCES / "include/gelu.cuh"
    before = compiler.cubin_path(*module).read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "run_nvrtc", None)  # the second time it comes from the cache
        assert compiler.cubin_path(*module).read_bytes() == before
    header.write_text(header.read_text().replace("0.044715f", "0.05f"))
    assert compiler.cubin_path(*module).read_bytes() != before
    header.write_text("not C")
    with pytest.raises(RuntimeError, match=r"gelu\.cuh"):
        compiler.cubin_path(*module)
