"""Real MPI ranks against one process."""

import json
import os
import shutil
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from ..helpers.running import (
    FOR_GPU,
    TINY,
    assert_close_runs,
    call,
    finish,
    launch,
    logged,
    refusal,
    save_task,
    saved_steps,
    started,
    wait_for_step,
    workspace,  # noqa: F401
)

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and mpiexec"
)
# Six micro-batches a step, and five of validation, which no number of ranks divides.
LINE = f"{TINY} -d 192 -v 4 -m 5 -r 1"


@pytest.fixture(autouse=True)
def open_mpi(monkeypatch):
    """Open MPI refuses root, as in a container, and more ranks than cores, unless it is told."""
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
    monkeypatch.setenv("OMPI_MCA_rmaps_base_oversubscribe", "1")
    monkeypatch.setenv("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")


def ranks(count):
    """Each rank notes its process id before it becomes the trainer."""
    return [MPIEXEC, "-n", str(count), "sh", "-c", 'echo $$ >> pids; exec "$@"', "sh"]


def pids():
    return [int(line) for line in Path("pids").read_text().split()]


@needs_mpi
def test_two_ranks_then_three_then_one_match_one_process():
    call(f"{LINE} -x 20 -o single")
    shown = launch(f"{LINE} -x 8 -s 4 -g 2 --prompt Once -o run", ranks(2))
    assert shown.stdout.count("step 8: validation") == shown.stderr.count("x 2 ranks") == 1
    assert shown.stdout.count("Once") == 2
    launch(f"{LINE} -x 16 -y 1 -o run", ranks(3))
    call(f"{LINE} -x 20 -y 1 -o run")
    assert_close_runs("run", "single")


@needs_mpi
def test_muon_and_dropout_on_two_ranks_match_one_process():
    line = f"{LINE} --optimizer muon --dropout 0.2 -u 0 -x 4"
    call(f"{line} -o single")
    launch(f"{line} -o run", ranks(2))
    assert_close_runs("run", "single")


@needs_mpi
def test_the_fast_recipe_on_two_ranks_matches_one_process():
    line = f"{TINY} -d 64 -v 0 -x 50 --recipe fast --sampled-softmax 256 -l 1e-4 --muon-lr 1e-4"
    call(f"{line} -o single")
    launch(f"{line} -o run", ranks(2))
    assert dict(logged("run")) == pytest.approx(dict(logged("single")), rel=1e-5)


@needs_mpi
def test_a_task_on_two_ranks_matches_one_process():
    save_task("train.npz", 40)
    save_task("val.npz", 9)
    line = f"{TINY} -i train.npz -j val.npz -t 12 -d 96 -m -1 -x 4 -v 2"
    call(f"{line} -o single")
    launch(f"{line} -o run", ranks(2))
    assert_close_runs("run", "single")
    assert logged("run", "val_accuracy") == logged("single", "val_accuracy")
    assert dict(logged("run", "norm")) == pytest.approx(dict(logged("single", "norm")), rel=1e-4)


@needs_mpi
def test_hellaswag_is_shared_out():
    endings = ["QZ", "XJ#@ Q", "the cat sat on a mat.", "9"]
    labels = [2, 2, 0, 2, 1]
    examples = [{"ctx": "a cat sat on", "endings": endings, "label": label} for label in labels]
    Path("swag.jsonl").write_text("\n".join(map(json.dumps, examples)))
    launch(f"{LINE} -x 24 -v 24 --hellaswag swag.jsonl -o run", ranks(2))
    assert logged("run", "hellaswag")[-1] == (24, 3 / 5)


@needs_mpi
@pytest.mark.parametrize("whom", ["launcher", "one rank"])
def test_sigterm_gives_one_whole_checkpoint(whom):
    with started(f"{LINE} -x 100000 -o run", ranks(2)) as process:
        wait_for_step(process, "run", 2)
        os.kill(process.pid if whom == "launcher" else pids()[-1], signal.SIGTERM)
        assert finish(process, None).stderr.count("stopped by SIGTERM") == 1
    (step,) = saved_steps("run")
    assert step == len(logged("run"))
    call(f"{LINE} -x {step + 1} -y 1 -o run")
    assert len(logged("run")) == step + 1


@needs_mpi
def test_a_killed_rank_ends_the_others_and_the_run_goes_on():
    with started(f"{LINE} -x 100000 -n 4 -o run", ranks(2)) as process:
        wait_for_step(process, "run", 5)
        os.kill(pids()[1], signal.SIGKILL)
        assert finish(process, None).returncode != 0
    steps = saved_steps("run")[-1] + 4
    call(f"{LINE} -x {steps} -y 1 -o run")
    call(f"{LINE} -x {steps} -o single")
    assert_close_runs("run", "single")


@needs_mpi
@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("-l 1e30", 1, "is not finite"),
        ("-i -", 2, "reaches only one rank"),
        ("-d 32", 2, "x 2 ranks): use"),
        ("-o text.txt", 2, "rank 0: error: cannot"),
    ],
)
def test_a_failure_stops_all_ranks_with_one_message(flags, status, message):
    assert launch(f"{LINE} -x 50 -o run {flags}", ranks(2), status).stderr.count(message) == 1


@needs_mpi
def test_ranks_that_mpi_does_not_join_are_refused():
    shown = launch(f"{LINE} -o run", status=2, env=os.environ | {"SLURM_STEP_NUM_TASKS": "4"})
    assert "joined 1 of 4" in shown.stderr and not Path("run").exists()


@pytest.mark.parametrize(
    ("variable", "cure"),
    [("OMPI_COMM_WORLD_SIZE", "[mpi]"), ("PMIX_RANK", "[mpi]"), ("WORLD_SIZE", "mpiexec -n 2")],
)
def test_one_process_needs_no_mpi_and_several_do(variable, cure, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv("SLURM_NTASKS", "8")  # set in a batch script too, where one process is meant
    call(f"{LINE} -x 1 -o single")
    monkeypatch.setenv(variable, "2")
    if variable == "WORLD_SIZE":
        monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")  # as in `srun -n 1 torchrun`
    assert cure in refusal(f"{LINE} -o run") and not Path("run").exists()


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_an_inherited_variable_has_a_way_out(variable, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv(variable, "8")
    with pytest.raises(SystemExit) as shown_help:
        call("-h")
    assert shown_help.value.code == 0
    assert f"`unset {variable}`" in refusal(f"{LINE} -x 1 -o run")


def test_a_command_typed_in_the_shell_of_srun_is_one_process(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    monkeypatch.setenv("SLURM_TASK_PID", str(os.getppid()))
    monkeypatch.setattr("os.isatty", lambda descriptor: True)
    call(f"{LINE} -x 1 -o typed")
    monkeypatch.setattr("os.isatty", lambda descriptor: False)  # a launcher, started from there
    assert "several ranks" in refusal(f"{LINE} -x 1 -o launched")


@needs_mpi
def test_a_failed_read_on_one_rank_ends_in_a_checkpoint_and_all_close_their_trainers():
    script = """if True:
        from llmcupy.run import ranks
        from llmcupy.data import loader
        from llmcupy.model.step import Trainer
        ranks.PATIENCE = 0  # rank 0 is later than that, as it saves first
        batches = loader.validation_batches
        calls = []
        def failing(tokens, batch, seq, limit, rank, ranks):
            calls.append(rank)
            if calls == [1, 1]:
                raise OSError("the shard is gone")
            return batches(tokens, batch, seq, limit, rank, ranks)
        loader.validation_batches = failing
        Trainer.close = lambda trainer: open("closed", "a").write("x")
    """
    shown = launch(f"{LINE} -x 50 -o run", ranks(2), before=script, status=1)
    assert shown.stderr.count("the shard is gone") == 1
    assert saved_steps("run") == [4] and Path("closed").read_text() == "xx"


@needs_mpi
def test_the_other_ranks_wait_for_a_slow_checkpoint():
    script = """if True:
        import signal, time
        from llmcupy.run import ranks, saving
        from llmcupy.run.run import Run
        ranks.PATIENCE = 0.01
        save = saving.Saver.save
        def slow(saver, step, interim=False):
            time.sleep(1 if saver.writes else 0)
            save(saver, step)
        saving.Saver.save = slow
        Run.validate = lambda run, step: signal.raise_signal(signal.SIGTERM)
    """
    shown = launch(f"{LINE} -x 50 -o run", ranks(2), before=script, status=128 + signal.SIGTERM)
    assert saved_steps("run") == [1] and "rank 1:" not in shown.stderr


@needs_mpi
def test_ranks_on_different_hardware_are_refused():
    script = """if True:
        from mpi4py import MPI
        from llmcupy.kernels.backend import Backend
        Backend.description = f"card {MPI.COMM_WORLD.rank}"
    """
    shown = launch(f"{LINE} -x 1 -o run", ranks(2), before=script, status=2)
    assert shown.stderr.count("would drift apart (card 0; card 1)") == 1


@needs_mpi
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "rtol"), [("fp32", 1e-4), ("bf16", 2**-8)]
)  # bf16's own rounding
def test_two_ranks_on_one_gpu_match_one_process(dtype, rtol):
    line = f"{FOR_GPU} --dtype {dtype} -d 768 -x 8 -v 4"
    call(f"{line} -o single")
    launch(f"{line} -o run", ranks(2))
    assert_close_runs("run", "single", rtol)


# NCCL refuses two ranks on one card, unless each claims a host of its own. They then talk over
# the loopback socket. Each rank notes which kind of sum it was given.
AS_TWO_HOSTS = """if True:
    import os, signal, socket
    from llmcupy.kernels.runtime.collective import GradientSum
    signal.alarm(170)  # ends a rank that hangs
    host = f"host{os.getpid()}"
    socket.gethostname = lambda: host
    os.environ.update(NCCL_HOSTID=host, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    set_up = GradientSum.__init__
    def noted(self, *arguments):
        set_up(self, *arguments)
        with open("sums", "a") as file:
            file.write(f"{type(self).__name__} of {self.ranks}\\n")
    GradientSum.__init__ = noted
"""


@needs_mpi
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("flags", "rtol"),
    [
        ("--dtype fp32", 1e-4),
        ("--dtype bf16", 2**-8),
        ("--dtype fp8 --optimizer muon", 2**-8),
        ("--dtype bf16 --recipe fast --sampled-softmax 256 -x 50 -l 1e-4 --muon-lr 1e-4", 2**-8),
    ],
)
def test_two_nccl_ranks_match_one_process_and_exit(flags, rtol):
    if not pytest.importorskip("cupy.cuda.nccl").available:
        pytest.skip("needs NCCL")
    line = f"{FOR_GPU} -d 768 -u 0 -x 8 -v 4 {flags}"
    call(f"{line} -o single")
    launch(f"{line} -o run", ranks(2), before=AS_TWO_HOSTS, status=0)
    assert Path("sums").read_text().splitlines() == ["NcclSum of 2"] * 2
    assert_close_runs("run", "single", rtol)
