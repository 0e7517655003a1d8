"""One line in model/config.py makes a flag, a keyword and a stored value."""

import shutil
import subprocess
import sys
from pathlib import Path

from ..helpers.running import ROOT, TINY, call, workspace  # noqa: F401

LINE = '    key_mix: bool = flag(False, "1 mixes the keys")\n'
USES = """
import contextlib, io, json, pathlib, sys
sys.path.insert(0, "clone")
import api, train

def call(line, status=0):
    shown = io.StringIO()
    with contextlib.redirect_stdout(shown), contextlib.redirect_stderr(shown):
        with contextlib.suppress(SystemExit):
            assert train.main(line.split()) == status, shown.getvalue()
    return shown.getvalue()

tiny = sys.argv[1]
for command in ("", "sample", "eval", "check", "sweep"):
    shown = " ".join(call(f"{command} -h").split())
    assert "--key-mix" in shown and "1 mixes the keys" in shown, command
assert "0 or 1" in call(f"{tiny} --key-mix 2", status=2)

assert "--key-mix 1" in call(f"{tiny} --key-mix 1 -o mixed")
assert '"key_mix": ' in pathlib.Path("mixed/settings.json").read_text()
assert api.load("mixed", "cpu").config.key_mix is True
assert "contradicts" in call("-y 1 -o mixed --key-mix 0", status=2)
assert "--key-mix 1" in call("-y 1 -o mixed -x 2 --device cpu")

# The older run was stored without the field.
assert api.load("older", "cpu").config.key_mix is False
assert "contradicts" in call("-y 1 -o older --key-mix 1", status=2)
assert "key-mix" not in call("-y 1 -o older -x 2 --key-mix 0 --device cpu")
assert "--key-mix 1" in call("compare older mixed")
assert "now runs with --key-mix 1" in call("eval -e older --key-mix 1 --device cpu")
run = api.train(model="older", key_mix=True, train_data="text.txt", steps=1, device="cpu")
assert run.model.config.options == {"key_mix": True}

assert "run 2 of 2" in call(f"sweep {tiny} --vary key-mix 0 1 -o study")
assert "of 1:" not in call(f"sweep {tiny} --key-mix 1 -o study")
"""


def test_a_new_field_of_config_needs_no_other_line():
    call(f"{TINY} -x 1 -o older")
    Path("clone").mkdir()
    for name in ("data", "kernels", "model", "run"):
        shutil.copytree(ROOT / name, Path("clone", name))
    for path in ROOT.glob("*.py"):
        shutil.copy(path, "clone")
    config = Path("clone/model/config.py")
    start = "\n    def __post_init__"
    config.write_text(config.read_text().replace(start, LINE + start))
    subprocess.run([sys.executable, "-c", USES, f"{TINY} -x 1"], check=True)
