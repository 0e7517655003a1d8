"""The shape of the repository: imports run one way, and tests stand apart from each other."""

import ast
import graphlib
import importlib
from pathlib import Path

import pytest

from .helpers import ROOT

PACKAGES = [path.parent for path in ROOT.glob("*/__init__.py") if path.parent.name != "tests"]
SOURCES = [*ROOT.glob("*.py"), *(path for folder in PACKAGES for path in folder.rglob("*.py"))]
TESTS = list((ROOT / "tests").rglob("*.py"))


def name_of(path, root):
    return ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def import_graph(paths, root=ROOT):
    """For each module, those that it imports: anywhere, in functions and for types too."""
    graph = {name_of(path, root): set() for path in paths}
    for path in paths:
        package = path.relative_to(root).parts[:-1]
        found = graph[name_of(path, root)]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                start = package[: len(package) + 1 - node.level] if node.level else ()
                module = [*start, *filter(None, [node.module])]
                for alias in node.names:
                    inner = ".".join([*module, alias.name])
                    found.add(inner if inner in graph else ".".join(module))
        found.intersection_update(graph)
    return graph


def test_no_imports_form_a_circle():
    graph = import_graph(SOURCES)
    assert {"kernels.runtime.profile", "kernels.fp8.cuda"} <= graph["kernels.cuda"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_a_circle_is_seen_through_a_function_and_through_types(tmp_path):
    (tmp_path / "top").mkdir()
    (tmp_path / "top/a.py").write_text("def f():\n    from . import b")
    (tmp_path / "top/b.py").write_text("if TYPE_CHECKING:\n    from top.a import f")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(list(tmp_path.glob("*/*")), tmp_path)).prepare()


def test_the_source_uses_no_old_module():
    old = {name for name in importlib.import_module("compat").MOVED if ":" not in name}
    assert not old & {name_of(path, ROOT) for path in SOURCES}, "a stub"
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_bytes())):
            assert not isinstance(node, ast.ImportFrom) or node.module not in old, path


def test_the_block_and_the_model_import_no_option():
    graph = import_graph(SOURCES)
    for option in "model.dropout", "model.fp8", "model.muon":
        users = [name for name in graph if option in graph[name] and name.startswith("model.")]
        assert users == ["model.step"], option


def test_no_test_file_is_imported_by_another():
    graph = import_graph(TESTS)
    assert "tests.helpers.library" in graph["tests.kernels.test_relu"]
    for name, imported in graph.items():
        assert not [other for other in imported if ".test_" in other], name


def test_the_folders_of_tests_shadow_no_source():
    """pytest puts a folder that is no package on sys.path. Python does so with a script's."""
    for path in TESTS:
        assert path.with_name("__init__.py").exists(), path
    for folder in PACKAGES:
        assert Path(importlib.import_module(folder.name).__file__).parent == folder


def test_cuda_sources_have_names_of_their_own():
    """The compiler finds them by the bare name."""
    names = [path.name for path in (ROOT / "kernels/src").rglob("*.cu*")]
    assert len(set(names)) == len(names) > 30
