"""From a .cu file to a cubin, the machine code for one card, through NVRTC and a cache on disk.

NVRTC is NVIDIA's compiler as a library. It needs no GPU, no nvcc and no CUDA header.
"""

import ctypes
import hashlib
import os
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from importlib import metadata
from pathlib import Path

from llmcupy import Mistake
from llmcupy.files import cache_folder, write_whole

SOURCES = Path(__file__).parents[1] / "src"
WHEELS = {"nvrtc": "nvidia-cuda-nvrtc-cu12", "cublasLt": "nvidia-cublas-cu12"}


@cache
def nvidia_library(name: str) -> ctypes.CDLL:
    """NVRTC or cuBLASLt, from the CUDA 12 wheel that was installed with our CuPy if there is one.

    NVIDIA's own search prefers the newest CUDA that it finds, which beside PyTorch is PyTorch's.
    CUDA 13 cannot compile for cards before Turing, and needs driver 580.
    """
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        metadata.distribution("cupy-cuda12x")
        files = metadata.files(WHEELS[name]) or []
    except metadata.PackageNotFoundError:  # CuPy for another CUDA, or the system's libraries
        files = []
    for file in files:
        if file.name == f"lib{name}.so.12":
            return ctypes.CDLL(str(file.locate()))
    return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)


def nvrtc(function: str, *args: object) -> None:
    """Calls one of NVRTC's functions, which all return a status."""
    status = getattr(nvidia_library("nvrtc"), f"nvrtc{function}")(*args)
    if status:
        raise RuntimeError(f"nvrtc{function} failed with status {status}")


def nvrtc_version() -> str:
    major = c_int()
    minor = c_int()
    nvrtc("Version", byref(major), byref(minor))
    return f"{major.value}.{minor.value}"


def known_archs() -> list[int]:
    """The compute capabilities that this NVRTC can compile for: 90 is 9.0."""
    count = c_int()
    nvrtc("GetNumSupportedArchs", byref(count))
    archs = (c_int * count.value)()
    nvrtc("GetSupportedArchs", archs)
    return list(archs)


def target_of(arch: int) -> str:
    """What to compile for. A card newer than NVRTC runs the code for the first of its family."""
    for candidate in (arch, arch // 10 * 10):
        if candidate in known_archs():
            return "sm_90a" if arch == 90 else f"sm_{candidate}"  # wgmma needs the a
    cure = "CUDA 12 (cupy-cuda12x)" if arch < min(known_archs()) else "a newer CUDA"
    raise Mistake(
        f"NVRTC {nvrtc_version()} cannot compile for compute capability {arch / 10}: "
        f"install {cure}, or use --device cpu"
    )


def output_of(program: c_void_p, what: str) -> bytes:
    """A compilation's CUBIN or its ProgramLog."""
    size = c_size_t()
    nvrtc(f"Get{what}Size", program, byref(size))
    output = ctypes.create_string_buffer(size.value)
    nvrtc(f"Get{what}", program, output)
    return output.raw


def c_strings(texts: list[str]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


def run_nvrtc(source: str, headers: dict[str, str], arch: int, *more: str) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of registers and spills."""
    target = target_of(arch)
    options = c_strings([f"-arch={target}", "-std=c++17", "-default-device", "-Xptxas=-v", *more])
    includes = len(headers), c_strings(list(headers.values())), c_strings(list(headers))
    program = c_void_p()
    nvrtc("CreateProgram", byref(program), source.encode(), b"kernel.cu", *includes)
    try:
        failed = nvidia_library("nvrtc").nvrtcCompileProgram(program, len(options), options)
        report = output_of(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise RuntimeError(f"a kernel does not compile for {target}:\n{report}")
        return output_of(program, "CUBIN"), report
    finally:
        nvrtc("DestroyProgram", byref(program))


def read_source(name: str) -> str:
    """NAME.cu. Like a header, it goes by its bare name, in whichever folder of src/ it lies."""
    for path in SOURCES.rglob(f"{name}.cu"):
        return path.read_text()
    raise FileNotFoundError(f"there is no {name}.cu under {SOURCES}")


def read_sources(name: str, defines: Mapping[str, object]) -> tuple[str, dict[str, str]]:
    """The text to compile, which opens with the defines, and the headers that it may include."""
    lines = [f"#define {key} {value}" for key, value in defines.items()]
    lines.append(f'#line 1 "{name}.cu"')  # so that an error names the file's own line
    lines.append(read_source(name))
    headers = {path.name: path.read_text() for path in sorted(SOURCES.rglob("*.cuh"))}
    return "\n".join(lines), headers


def cubin_folder() -> Path:
    """In the user's cache, or a temporary folder where that cannot be written."""
    folder = cache_folder() / "kernels"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return Path(tempfile.mkdtemp(prefix="llmcupy-"))


def cubin_path(name: str, defines: Mapping[str, object], arch: int) -> Path:
    """NAME.cu's cubin in the cache, compiled now if it is not there."""
    # CuPy's own cache would miss an edit to a header. This key covers every text that goes in.
    source, headers = read_sources(name, defines)
    inputs = source, headers, arch, nvrtc_version(), Path(__file__).read_bytes()
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    path = cubin_folder() / f"{name}-{key[:24]}.cubin"
    if not path.exists():
        cubin, _ = run_nvrtc(source, headers, arch)
        # Ranks may compile side by side, so each writes under a name of its own first.
        own = path.with_name(uuid.uuid4().hex)
        write_whole(own, [cubin])
        own.replace(path)
    return path
