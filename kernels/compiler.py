"""From a .cu file to a cubin, through NVRTC and a cache on disk. It needs no GPU, no nvcc and no CUDA header."""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

SOURCES = Path(__file__).parent / "src"


def cache_folder() -> Path:
    """The user's cache, or a temporary folder where that cannot be written."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("LLMCUPY_CACHE") or home / "llmcupy") / "kernels"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except OSError:
        pass
    return Path(tempfile.mkdtemp(prefix="llmcupy-"))


def read_sources(name: str, defines: Mapping[str, object]) -> tuple[str, dict[str, str]]:
    """The text to compile, and the headers that it may include."""
    lines = [f"#define {key} {value}" for key, value in defines.items()]
    source = "\n".join([*lines, f'#line 1 "{name}.cu"', (SOURCES / f"{name}.cu").read_text()])
    return source, {path.name: path.read_text() for path in sorted(SOURCES.glob("*.cuh"))}


def run_nvrtc(source: str, headers: dict[str, str], arch: int) -> tuple[bytes, str]:
    """The cubin and ptxas's report of registers and spills."""
    from cupy.cuda import nvrtc

    target = f"sm_{arch}a" if arch == 90 else f"sm_{arch}"  # wgmma needs the a
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    program = nvrtc.createProgram(source, "kernel.cu", texts, names)
    try:
        nvrtc.compileProgram(
            program, [f"-arch={target}", "-std=c++17", "-default-device", "-Xptxas=-v"]
        )
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(
            program
        )  # CuPy drops the last byte
    except nvrtc.NVRTCError:
        raise RuntimeError(
            f"a kernel does not compile for {target}:\n{nvrtc.getProgramLog(program)}"
        ) from None
    finally:
        nvrtc.destroyProgram(program)


def cubin_path(name: str, defines: Mapping[str, object], arch: int) -> Path:
    """CuPy's own cache would miss an edit to a header; this one's key covers every text that goes in."""
    from cupy.cuda import nvrtc

    source, headers = read_sources(name, defines)
    key = hashlib.sha256(
        repr((source, headers, arch, nvrtc.getVersion(), Path(__file__).read_bytes())).encode()
    )
    path = cache_folder() / f"{name}-{key.hexdigest()[:24]}.cubin"
    if not path.exists():
        cubin, _ = run_nvrtc(source, headers, arch)
        with tempfile.NamedTemporaryFile(
            dir=path.parent, delete=False
        ) as file:  # ranks may compile side by side
            file.write(cubin)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)
    return path
