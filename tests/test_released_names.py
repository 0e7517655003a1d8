"""Every function, class and method of a release is still where it was, and takes the old calls.

A line of a fixture is a module, a name, and the parameters: `x=` has a default, `:x` is keyword
only, and `?` stands for a name with no signature. A module alone on its line must import.
"""

import importlib
import inspect
from functools import reduce
from pathlib import Path

import pytest

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("released-*.txt"))
LINES = [line.split() for path in FIXTURES for line in path.read_text().splitlines()]


def check_old_calls(function, parameters):
    signature = inspect.signature(function)
    named = [word for word in parameters if not word.startswith("*")]
    positional = [word.rstrip("=") for word in named if not word.startswith(":")]
    required = [word for word in named if not word.endswith("=")]

    # Each parameter keeps its place and its name, and no new one is required.
    assert list(signature.parameters)[: len(positional)] == positional
    signature.bind(*positional, **{word.strip(":="): 0 for word in named if word[0] == ":"})
    signature.bind(
        *(word for word in required if word[0] != ":"),
        **{word[1:]: 0 for word in required if word[0] == ":"},
    )
    if any(word.startswith("**") for word in parameters):
        assert "**" in str(signature)


@pytest.mark.parametrize("module", sorted({line[0] for line in LINES}))
def test_old_calls_stay_valid(module):
    if module in ("kernels.gpu", "kernels.cublas", "kernels.profile"):
        pytest.importorskip("cupy")
    loaded = importlib.import_module(module)
    for _, name, *parameters in (line for line in LINES if line[0] == module and line[1:]):
        print(name)  # shown on a failure
        found = reduce(getattr, name.split("."), loaded)
        if parameters != ["?"]:
            check_old_calls(found, parameters)
