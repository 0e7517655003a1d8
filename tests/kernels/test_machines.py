"""Cards and environments other than ours, with stand-ins for what cannot be had without them."""

import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from llmcupy import Mistake
from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.runtime import compiler, cublas
from llmcupy.kernels.runtime.collective import NcclSum

from ..helpers import ROOT

cupy = pytest.importorskip("cupy")

GELU = "gelu", {"floatX": "float", "THREADS": 256, "VEC": 4}
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's shared libraries")


def install_stand_in(site, distribution, library=None, version=0):
    """A wheel as pip leaves it, whose library only tells its version."""
    record = site / f"{distribution.replace('-', '_')}-1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {distribution}\nVersion: 1\n")
    (record / "RECORD").write_text(f"{library},,\n" if library else "")
    if library:
        path = site / library
        path.parent.mkdir(parents=True, exist_ok=True)
        command = ["g++", "-xc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-"]
        source = f"int version(void) {{ return {version}; }}"
        subprocess.run(command, input=source, text=True, check=True)


@LINUX
@pytest.mark.parametrize(("name", "folder"), [("nvrtc", "cuda_nvrtc"), ("cublasLt", "cublas")])
@pytest.mark.parametrize(
    ("cupy_for", "wheels", "expected"), [(12, [12, 13], 12), (13, [12, 13], 13), (13, [13], 13)]
)
def test_the_libraries_are_of_cupys_cuda(tmp_path, name, folder, cupy_for, wheels, expected):
    """Even where PyTorch has already loaded those of CUDA 13."""
    newest = f"nvidia/cu13/lib/lib{name}.so.13"
    install_stand_in(tmp_path, f"cupy-cuda{cupy_for}x")
    install_stand_in(tmp_path, "pytorchs-cuda", newest, 13)
    if 12 in wheels:
        ours = f"nvidia/{folder}/lib/lib{name}.so.12"
        install_stand_in(tmp_path, compiler.WHEELS[name], ours, 12)
    script = f"""if True:
        import ctypes, sys
        import cuda.pathfinder
        import clone
        from llmcupy.kernels.runtime import compiler

        ctypes.CDLL({str(tmp_path / newest)!r}, ctypes.RTLD_GLOBAL)
        sys.path = [{str(tmp_path)!r}] + [path for path in sys.path if "-packages" not in path]
        print(compiler.nvidia_library({name!r}).version())
    """
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)) == expected


@pytest.mark.parametrize("arch", [60, 103, 121])
def test_the_installed_nvrtc_compiles_for_old_and_new_cards(arch):
    if arch < 75 and not compiler.nvrtc_version().startswith("12."):
        pytest.skip("only CUDA 12 has the cards before Turing")
    types = dict(floatX="float", floatT="float", intX="int", VEC=4)
    layout = dict(SORTERS=1024, DIGITS=256, THREADS=128, PIECE=32, JOINERS=8)
    cubin, report = compiler.run_nvrtc(
        *compiler.read_sources("embedding_sorted", types | layout), arch
    )
    assert cubin.startswith(b"\x7fELF") and "embedding_sort" in report


def test_a_card_that_nvrtc_does_not_know_gets_its_familys_code_or_a_cure(monkeypatch):
    monkeypatch.setattr(compiler, "known_archs", lambda: [75, 80, 86, 90, 100, 101, 120])
    targets = [compiler.target_of(arch) for arch in (86, 90, 103, 121)]
    assert targets == ["sm_86", "sm_90a", "sm_100", "sm_120"]
    for arch, cure in (70, "7.0: install CUDA 12"), (130, "13.0: install a newer CUDA"):
        with pytest.raises(Mistake, match=cure):
            compiler.target_of(arch)


def test_the_driver_is_never_given_a_path_with_an_accent(tmp_path, monkeypatch):
    """On Windows it would fail on the accent."""
    from llmcupy.kernels.runtime.gpu import Gpu

    monkeypatch.setenv("LLMCUPY_CACHE", str(tmp_path / "Zoë"))
    module = mock.create_autospec(cupy.cuda.Module, instance=True)
    monkeypatch.setattr(cupy.cuda, "Module", lambda: module)
    Gpu.load(SimpleNamespace(arch=80), *GELU)
    (cubin,) = tmp_path.glob("Zoë/kernels/*.cubin")
    assert module.mock_calls == [mock.call.load(cubin.read_bytes())]


@pytest.mark.gpu
def test_a_kernel_runs_from_a_cache_with_an_accent(tmp_path, monkeypatch):
    from llmcupy.kernels.gelu import CudaGelu
    from llmcupy.kernels.runtime.gpu import Gpu

    monkeypatch.setenv("LLMCUPY_CACHE", str(tmp_path / "Zoë"))
    gpu = Gpu()
    slope = gpu.zeros(4, BF16)
    CudaGelu(gpu).gelu_forward(gpu.zeros(4, BF16), slope)
    assert gpu.read(slope).astype(np.float32).tolist() == [0.5] * 4


def requirements():
    """From pyproject.toml: the dependencies, and each extra by its name."""
    text = re.sub("#.*", "", (ROOT / "pyproject.toml").read_text())
    lists = re.findall(r"^(\w+) = \[(.*?)\]$", text, re.MULTILINE | re.DOTALL)
    return {name: re.findall('"(.*?)"', body) for name, body in lists}


def test_all_that_a_user_installs_has_a_lower_bound_for_ci_to_try():
    lists = requirements()
    for name in "dependencies", "mpi", "nccl", "parquet", "tensorboard", "tokenizers":
        assert lists[name] and all(re.match(r"[\w-]+>=\d", line) for line in lists[name]), name


def test_only_the_nccl_extra_could_overwrite_pytorchs_nccl():
    lists = requirements()
    assert [name for name in lists if any("nccl" in line for line in lists[name])] == ["nccl"]


def test_a_matmul_with_no_algorithm_names_its_shapes_and_the_cure():
    def function(name):
        return lambda *args: 15 if name == "cublasLtMatmulAlgoGetHeuristic" else 0

    library = type("Library", (), {"__getattr__": lambda self, name: function(name)})()
    with mock.patch.object(cublas, "nvidia_library", return_value=library):
        b, a, out = (np.zeros(shape, BF16) for shape in [(5, 7), (3, 5), (3, 7)])
        with pytest.raises(RuntimeError, match=r"\(3, 5\) in bfloat16 by \(5, 7\).*--dtype fp32"):
            cublas.Cublas().plan([b, a, out, out], [16] * 4, None)


def test_an_nccl_that_is_too_new_for_the_driver_names_the_cure(monkeypatch):
    nccl = mock.Mock(NcclError=RuntimeError, get_version=lambda: 22809)
    nccl.NcclCommunicator.side_effect = RuntimeError("unhandled cuda error")
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(nccl=nccl))
    with pytest.raises(Mistake, match=r"NCCL 22809 .*unhandled cuda error.*driver 580"):
        NcclSum(None, mock.Mock(size=2, rank=0))
