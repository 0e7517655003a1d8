"""docs/new-part.md, applied to a copy of the clone, in which with_a_new_part.py then runs."""

import re
import shutil
import subprocess
import sys

import pytest

from ..helpers import ROOT


@pytest.mark.parametrize("where", ["not gpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_page_adds_a_part(tmp_path, where):
    for name in ("data", "kernels", "model", "run", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml"]:
        shutil.copy(path, tmp_path)
    (ROOT / "build").mkdir(exist_ok=True)
    (tmp_path / "build").symlink_to(ROOT / "build")  # the shim's compiled kernels

    page = (ROOT / "docs/new-part.md").read_text()
    field, source = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / re.search(r"`(model/parts/\w+\.py)`", page)[1]).write_text(source)
    config = tmp_path / "model/config.py"
    config.write_text(re.sub(r"    attention_gate: .*\n", rf"\g<0>{field}", config.read_text()))

    command = [sys.executable, "-m", "pytest", "-m", where, "tests/model/with_a_new_part.py"]
    subprocess.run(command, cwd=tmp_path, check=True)
