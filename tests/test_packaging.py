"""The wheel: what it holds, and that it works under the installed name."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from .running import ROOT, TINY, saved_steps, workspace  # noqa: F401

FOLDERS = ["cli", "data", "kernels", "model"]
SOURCES = [
    path
    for name in FOLDERS
    for path in (ROOT / name).rglob("*")
    if path.suffix in (".py", ".cu", ".cuh")
]


def test_the_folders_import_each_other_only_for_types():
    """Such an import works in a clone, and fails only once installed."""

    def imports(node):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "")
        for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for child in node.orelse if for_types else ast.iter_child_nodes(node):
            yield from imports(child)

    for path in (path for path in SOURCES if path.suffix == ".py"):
        for name in imports(ast.parse(path.read_bytes())):
            assert name.split(".")[0] not in [*FOLDERS, "train", "llmcupy"] and name.split(".")[
                -1
            ] not in (FOLDERS if name.startswith("..") else []), path


def test_the_wheel_holds_just_the_sources_and_runs_from_any_folder():
    pytest.importorskip("build")
    pytest.importorskip("setuptools", "70.1")
    # A stray .py at the root, or a stale build/, is copied too: both would ship.
    shutil.copytree(
        ROOT,
        "clone",
        ignore=shutil.ignore_patterns(".*", "runs", "shared", "venv", "*.bin", "*.egg-info"),
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", ".", "clone"], check=True
    )
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall("site")
    assert shipped == {
        f"llmcupy/{path.relative_to(ROOT).as_posix()}" for path in [*ROOT.glob("*.py"), *SOURCES]
    }

    script = """if True:
        import sys
        from importlib.metadata import entry_points
        main = entry_points(group="console_scripts")["llmcupy"].load()
        assert main.__code__.co_filename.startswith(sys.path[1])
        sys.exit(main())
    """
    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    subprocess.run(
        [sys.executable, "-c", script, *f"{TINY} -x 2 -s 1 -o run".split()],
        env=environment,
        check=True,
    )
    assert saved_steps("run") == [2] and Path("run/loss.png").exists()
