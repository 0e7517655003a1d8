"""Every kernel compiles for every card, with no GPU, and keeps its numbers in registers."""

import itertools
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from llmcupy.kernels import library
from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.dropout import Mask
from llmcupy.kernels.fast.backend import FastBackend
from llmcupy.kernels.formula.names import NAMED
from llmcupy.kernels.runtime import compiler
from llmcupy.model.config import Config
from llmcupy.model.decoder import Decoder
from llmcupy.model.model import Model
from llmcupy.model.optimizer import Recipe
from llmcupy.model.parameters import shapes
from llmcupy.model.step import Trainer

from ..formulas import attention_of
from ..helpers.devices import DryRun, backend_on
from ..helpers.harness import Arena
from ..helpers.library import on_device

pytest.importorskip("cupy")

BOTH = "softmax", "relu"


def modules_of(dtype, hopper, heads=(12,), attentions=("softmax",)):
    """What training and sampling compile at GPT-2's width."""
    device = DryRun(hopper)
    for attention, count in itertools.product(attentions, heads):
        config = Config(1, count, 768, vocab=100, **attention_of(attention))
        model = Model(config, backend_on(device, dtype), dict.fromkeys(shapes(config)))
        Trainer(model, 1, 64, Recipe()).micro_step(True, True)
        with np.errstate(all="ignore"):
            Decoder(model, 4).feed([1])
    return device.wanted


def modules_of_the_recipe(dtype, fp8=False, hopper=False):
    """What Muon and dropout compile, and FP8."""
    device = DryRun(hopper)
    config = Config(1, 12, 768, vocab=100)
    model = Model(config, backend_on(device, dtype), dict.fromkeys(shapes(config)))
    for recipe in [Recipe(optimizer="muon", dropout=0.1, fp8=fp8), Recipe(fp8=fp8)]:
        Trainer(model, 1, 64, recipe).micro_step(True, True)
    return device.wanted


def modules_of_the_options(hopper):
    """What QK-norm, documents, a sink, skipping, the parts and an MLP of one's own compile."""
    device = DryRun(hopper)
    attention = "softmax(where(same_doc and i - j < 512, s, -inf), sink=b)"
    options = {"qk_norm": True, "mlp": "relu2", "end_of_text": 0, "learn": [("b", 0)]}
    options |= {"kv_shift": True, "value_residual": True, "attention_gate": True}
    config = Config(1, 12, 768, vocab=100, attention=attention, **options)
    model = Model(config, FastBackend(device), dict.fromkeys(shapes(config)))
    Trainer(model, 1, 64, Recipe()).micro_step(True, True)
    return device.wanted


def modules_of_the_parts_in_fp8():
    """Of three layers, as the first and the last treat their values in ways of their own."""
    device = DryRun(hopper=True)
    config = Config(3, 12, 768, vocab=100, kv_shift=True, value_residual=True)
    model = Model(config, FastBackend(device), dict.fromkeys(shapes(config)))
    Trainer(model, 1, 64, Recipe(fp8=True)).micro_step(True, True)
    return [module for module in device.wanted if module[0] == "elementwise"]


def modules_of_the_library():
    """The types that only the stand-alone operations use."""
    device = DryRun(False)
    run = partial(on_device, Arena(device))
    x = np.zeros((1, 1, 8, 8), np.float16)
    run(library.causal_relu, x)
    run(library.rotary_embedding, np.zeros((1, 8, 8), np.float32), x, x, x, x)
    run(library.residual_add_backward, x)
    run(library.embedding_backward, x.copy(), x, np.zeros(1, np.int64))
    for dtype, size in (np.float32, 4), (np.float64, 4), (np.float32, 1):
        summary = np.zeros((3, 4 * (3 * size + 1)), dtype)
        run(library.cross_hadamard_update, summary, np.zeros((1, 8 * size), dtype), 4)
    return device.wanted


COMPILED = {}


def compiled(name, defines, arch):
    """The cubin and the report. Several tests look at the same kernels."""
    key = repr((name, defines, arch))
    if key not in COMPILED:
        # From 12.9 on, beside a card, NVRTC has a cache of its own. A hit comes with no report.
        has_cache = tuple(map(int, compiler.nvrtc_version().split("."))) >= (12, 9)
        options = ["--no-cache"] if has_cache else []
        COMPILED[key] = compiler.run_nvrtc(*compiler.read_sources(name, defines), arch, *options)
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


def modules_of_dropout():
    device = DryRun(False)
    for dtype, width in itertools.product((BF16, np.float32), (384, 1600)):
        backend_on(device, dtype).layernorm_module(np.zeros((1, width), dtype), Mask(0.1))
    return device.wanted


def of_attention(modules):
    return [module for module in modules if "FORM" in module[1]]


def in_fp8(modules):
    return [module for module in modules if module[0] == "fp8" or module[1].get("FP8")]


GROUPS = {
    "fp32": lambda: modules_of(np.float32, False, [12], BOTH) + modules_of_the_recipe(np.float32),
    "library": modules_of_the_library,
    "dropout at other widths": modules_of_dropout,
    "portable": lambda: modules_of(BF16, False) + modules_of_the_recipe(BF16),
    "portable attention": lambda: of_attention(modules_of(BF16, False)),
    "portable, wide and relu": lambda: of_attention(modules_of(BF16, False, [12, 6], BOTH)),
    "portable fp8": lambda: in_fp8(modules_of_the_recipe(BF16, fp8=True)),
    "portable options": lambda: modules_of_the_options(hopper=False),
    "hopper": lambda: modules_of(BF16, True) + modules_of_the_recipe(BF16, fp8=True, hopper=True),
    "hopper, packed": lambda: of_attention(modules_of(BF16, True, [12], ["relu2"])),
    "hopper, forget": lambda: [
        m for m in modules_of(BF16, True, [12], ["fox"]) if "FORM" in m[1] or m[0] == "forget"
    ],
    "hopper options": lambda: modules_of_the_options(hopper=True),
    "hopper, wide": lambda: of_attention(modules_of(BF16, True, [6], [*BOTH, "relu2"])),
    "hopper, relu": lambda: of_attention(modules_of(BF16, True, [12], ["relu", "relu2-alibi"])),
    "hopper, other sizes": lambda: of_attention(modules_of(BF16, True, [8, 24])),
    "parts in fp8": modules_of_the_parts_in_fp8,
    "hopper, other names": lambda: of_attention(modules_of(BF16, True, [12], NAMED)),
}
# Each group's compute capabilities: in fp32 from the P100 on, and in bf16 from the A100 on. The
# first list is tried everywhere. The second takes minutes, and is left to a machine with a card.
ARCHS = {
    "fp32": ([60], [70, 75, 80, 89, 90, 120]),
    "library": ([60], [75, 80, 89, 90, 120]),
    "dropout at other widths": ([80], [90, 120]),
    "portable": ([80], [89, 90, 120]),
    "portable attention": ([120], []),
    "portable, wide and relu": ([], [80, 89, 90, 120]),
    "portable fp8": ([89], [90, 120]),
    "portable options": ([], [80, 120]),
    "hopper": ([90], []),
    "hopper, packed": ([90], []),
    "hopper, forget": ([90], []),
    "hopper options": ([90], []),
    "hopper, wide": ([], [90]),
    "hopper, relu": ([], [90]),
    "hopper, other sizes": ([], [90]),
    "parts in fp8": ([], [90]),
    "hopper, other names": ([], [90]),
}
CASES = [(group, arch) for group, (first, _) in ARCHS.items() for arch in first]
CASES += [
    pytest.param(group, arch, marks=pytest.mark.gpu)
    for group, (_, others) in ARCHS.items()
    for arch in others
]


@pytest.mark.parametrize(("group", "arch"), CASES)
def test_it_compiles_without_spills(group, arch, tmp_path):
    modules = GROUPS[group]()
    assert modules
    assert_clean(modules, arch)
    if group.startswith("hopper") and not group.startswith("hopper, other"):
        assert_attention_keeps_its_own_rows(modules, tmp_path)


def test_no_wgmma_is_serialised():
    """.ci/lowest runs this with the lowest NVRTC that pyproject.toml allows."""
    modules = modules_of(BF16, True, [12], ["softmax", "softmax(a * log(n) * s)"])
    modules += modules_of_the_recipe(BF16, fp8=True, hopper=True)
    on_tensor_cores = [module for module in modules if "STAGES" in module[1]]
    assert {"matmul", "matmul_fp8", "matmul_exp", "attention_dq"} <= dict(on_tensor_cores).keys()
    for name, defines in on_tensor_cores:
        assert "serialized" not in compiled(name, defines, 90)[1], (name, defines)


def test_no_source_is_left_out_or_includes_a_system_header():
    modules = [module for group, (first, _) in ARCHS.items() if first for module in GROUPS[group]()]
    names = {name for name, _ in modules}
    assert names == {path.stem for path in compiler.SOURCES.rglob("*.cu")}
    assert not any("#include <" in path.read_text() for path in compiler.SOURCES.rglob("*.cu*"))


def assert_attention_keeps_its_own_rows(modules, tmp_path):
    """The guard for the compiler's fault that `keep` in attention_stream.cuh works around."""
    nvidia = pytest.importorskip("nvidia")
    found = [path for root in nvidia.__path__ for path in Path(root).glob("*/bin/nvdisasm*")]
    nvdisasm = next(iter(found), shutil.which("nvdisasm")) or pytest.skip("no nvdisasm")
    fused = [module for module in modules if "STAGE_BYTES" in module[1]]
    assert len(fused) >= 3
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
