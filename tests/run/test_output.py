"""-o replaces only what we wrote, and a killed run loses little."""

import os
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from llmcupy.model.step import Trainer
from llmcupy.run import folder, saving

from ..helpers.running import (
    ROOT,
    TINY,
    assert_close_runs,
    assert_same_run,
    before_each_call,
    call,
    contents,
    launch,
    refusal,
    saved_steps,
    workspace,  # noqa: F401
)


@pytest.mark.parametrize("resume", [0, 1])
@pytest.mark.parametrize(
    "name",
    [
        "loss.png",
        "watch.png",
        "Loss.PNG",
        "best/notes.txt",
        "DONE_00000001",
        ".lock",
        "settings.json",
        "main.log",
    ],
)
def test_a_file_of_the_users_is_never_replaced(name, resume):
    path = Path("out", name)
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    refusal(f"{TINY} -x 1 -y {resume} -o out")
    assert path.read_text() == "mine"


def test_other_files_may_share_the_folder():
    Path("out").mkdir()
    Path("out/nohup.out").write_text("mine")
    call(f"{TINY} -x 1 -o out")
    assert saved_steps("out") == [1] and Path("out/nohup.out").read_text() == "mine"


def test_settings_beside_a_copied_checkpoint_stay():
    call(f"{TINY} -x 1 -o run")
    Path("out").mkdir()
    shutil.copy("run/step_000001.safetensors", "out")
    Path("out/settings.json").write_text('{"theme": "dark"}')
    assert "settings.json" in refusal("-x 2 -y 1 -o out")
    assert "dark" in Path("out/settings.json").read_text()


def test_a_picture_that_the_user_put_into_a_run_stays():
    call(f"{TINY} -x 1 -o run")
    Path("run/loss.png").write_text("mine")
    assert "not ours" in call(f"{TINY} -x 2 -y 1 -o run", pictures=True).stderr
    assert Path("run/loss.png").read_text() == "mine"


@pytest.mark.parametrize("name", ["curves.png", "curves.svg", "curves.pdf"])
def test_compare_replaces_only_its_own_picture(name):
    call(f"{TINY} -x 1 -o run")
    for _ in range(2):
        call(f"compare run -o {name}", pictures=True)
    Path(name).write_text("mine")
    assert name in refusal(f"compare run -o {name}") and Path(name).read_text() == "mine"


@pytest.mark.parametrize("place", ["clone", "clone/run", "clone/docs/new", "link", "package"])
@pytest.mark.parametrize("command", [TINY, f"sweep {TINY}", "export -e gone --format hf"])
def test_nothing_lands_in_source(command, place, monkeypatch):
    Path("clone/run").mkdir(parents=True)
    Path("link").symlink_to("clone/run")
    Path("package").mkdir()
    Path("package/__init__.py").touch()
    monkeypatch.setattr(folder, "ROOT", Path("clone").resolve())
    before = sorted(Path().rglob("*"))
    assert "source files" in refusal(f"{command} -o {place}")
    assert sorted(Path().rglob("*")) == before


def test_every_folder_of_source_is_known():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} <= set(folder.SOURCE)
    folder.refuse_source(ROOT / "runs/mine")


@pytest.mark.parametrize("form", ["hf", "llmc"])
def test_an_export_replaces_nothing(form):
    call(f"{TINY} -x 1 --rope 0 -o run")
    Path("out").mkdir()
    Path("out/config.json").write_text("mine")
    for place in ("out", "out/config.json"):
        refusal(f"export -e run --format {form} -o {place}")
    assert contents("out") == {Path("out/config.json"): b"mine"}


@pytest.mark.parametrize(
    ("flags", "on_disk", "kept"),
    [
        ("", [[], [], [], [3], [3], [3], [6], [6], [6], [9]], [10]),
        ("-n 4 -nk 1", [[], [], [], [3], [4], [4], [4], [4, 7], [8], [8]], [10]),
        ("-n 4", [[], [], [], [3], [4], [4], [4], [4, 7], [4, 8], [4, 8]], [4, 8, 10]),
        ("--save 0", [[]] * 10, []),
    ],
)
def test_an_interim_checkpoint_comes_every_ten_minutes(flags, on_disk, kept, monkeypatch):
    seen = []  # as each step begins; a step takes 200 seconds
    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: 200 * len(seen)))
    before_each_call(monkeypatch, Trainer, "start_step", lambda *_: seen.append(saved_steps("run")))
    call(f"{TINY} -x 10 {flags} -o run")
    assert seen == on_disk and saved_steps("run") == kept
    assert len(list(Path("run").glob("DONE_*"))) == len(kept)


MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
KILLED_AT_STEP_5 = """
import os
from llmcupy.run import saving
from llmcupy.run.run import Run
saving.INTERIM_SECONDS = 0
rates = Run.learning_rates
Run.learning_rates = lambda run, n: os.kill(os.getpid(), 9) if n == 5 else rates(run, n)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
def test_a_killed_run_goes_on_from_its_interim_checkpoint():
    line = f"{TINY} -x 8 -v 2 -y 1"
    launch(f"{line} -o run", before=KILLED_AT_STEP_5, status=-signal.SIGKILL)
    assert saved_steps("run") == [5] and saved_steps("run/best") == [4]
    assert "going on from step 5" in call(f"{line} -o run").stderr
    call(f"{line} -o unbroken")
    assert_same_run("run", "unbroken")
    assert saved_steps("run") == [8]


@pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and mpiexec")
def test_killed_ranks_go_on_from_their_interim_checkpoint():
    line = f"{TINY} -x 8 -v 0 -d 64 -y 1"
    env = os.environ | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    launch(f"{line} -o run", [MPIEXEC, "-n", "2"], None, before=KILLED_AT_STEP_5, env=env)
    assert saved_steps("run")[-1] in (4, 5)  # rank 1 may end rank 0 in the middle of a save
    call(f"{line} -o run")
    call(f"{line} -o unbroken")
    assert_close_runs("run", "unbroken")
    assert saved_steps("run") == [8]


@pytest.mark.parametrize("missing", ["numpy", "tqdm"])
def test_before_installing_one_line_says_how(missing):
    Path("sitecustomize.py").write_text(f"import sys; sys.modules[{missing!r}] = None")
    env = os.environ | {"PYTHONPATH": os.getcwd()}
    command = [sys.executable, ROOT / "train.py", "-h"]
    shown = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    (line,) = shown.stderr.splitlines()
    assert shown.returncode == 2 and "make train" in line and "pip install ." in line
