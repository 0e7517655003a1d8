"""The step as a whole: its memory, its end, its settings, and the types that hold its wiring."""

import ast
import gc
import math
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from errors import Mistake
from kernels.cuda import CudaBackend
from kernels.reference import NumpyBackend
from kernels.runtime.collective import GradientSum, NcclSum
from kernels.runtime.device import BF16
from model import optimizer, parameters
from model.activations import Activations, activation_bytes
from model.config import Config
from model.gpt2 import GPT2
from model.muon import MuonSettings
from model.optimizer import Recipe
from model.step import Trainer, training_bytes

from ..helpers import ROOT
from ..helpers.devices import open_device
from ..helpers.models import (
    ONE_RANK,
    VARIANTS,
    exact_model,
    model_on,
    random_batch,
    ranks_in_threads,
    step,
)


def noting_sizes(ops):
    """The list to which each buffer that `ops` makes from now on adds its bytes."""
    sizes = []

    def zeros(shape, dtype):
        sizes.append(np.zeros(shape, dtype).nbytes)
        return np.zeros(shape, dtype)

    ops.zeros = zeros
    return sizes


@pytest.mark.parametrize("recipe", [Recipe(), Recipe(optimizer="muon", dropout=0.1)])
@pytest.mark.parametrize("rope", [False, True])
@pytest.mark.parametrize("bf16", [False, True])
def test_memory_is_what_is_allocated(bf16, rope, recipe):
    config = Config(3, 2, 36, vocab=500, rope=rope)
    ops = CudaBackend(open_device("sim"), BF16) if bf16 else NumpyBackend()
    sizes = noting_sizes(ops)
    Activations(config, ops, 8, 64, training=True)
    assert activation_bytes(config, ops, 8, 64) == sum(sizes)
    sizes.clear()
    Trainer(GPT2(config, ops, parameters.initial_weights(config, 0)), 8, 64, 0.0, recipe=recipe)
    working = ops.working_bytes(8, 64, 2, 36)
    assert training_bytes(config, ops, 8, 64, recipe) == sum(sizes) + working


def test_a_model_that_no_machine_holds_is_counted_without_being_built():
    assert training_bytes(Config(10**6, 64, 8192), NumpyBackend(), 1000, 10**7) > 10**20


EVERYTHING = Recipe(optimizer="muon", dropout=0.2, seed=5)


def test_muon_and_dropout_do_not_depend_on_how_a_step_is_cut_up():
    config = VARIANTS[0]

    def train(batch, comm=None):
        model = exact_model(config)
        trainer = Trainer(model, batch, 7, 0.1, comm and GradientSum(model.ops, comm), EVERYTHING)
        mine = slice(4 * comm.rank, 4 * comm.rank + 4) if comm else slice(8)
        for number in range(3):
            inputs, targets = random_batch(config, 8, 7, seed=number)
            step(trainer, inputs[mine], targets[mine], number, 1e-2)
        return model.master.flat

    whole = train(8)
    first, second = ranks_in_threads(2, lambda comm: train(2, comm))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, whole, atol=1e-8)
    np.testing.assert_allclose(train(1), whole, atol=1e-8)


def check_resuming(device, dtype, config, seq):
    def train(trainer, numbers):
        return [step(trainer, *random_batch(config, 4, seq, n), n, 1e-2) for n in numbers]

    first, resumed = (
        Trainer(model_on(device, dtype, config)[0], 2, seq, 0.1, recipe=EVERYTHING) for _ in "12"
    )
    train(first, [0, 1])
    resumed.model.master.write(first.model.master.read())
    resumed.model.params.write(first.model.params.read())
    for name, group in first.optimizer.state().items():
        resumed.optimizer.state()[name].write(group.read())
    assert train(first, [2, 3]) == train(resumed, [2, 3])
    weights = [device.read(trainer.model.master.flat) for trainer in (first, resumed)]
    np.testing.assert_array_equal(*weights)


def test_the_weights_and_the_state_are_all_that_a_resume_needs(device):
    check_resuming(device, np.float32, VARIANTS[0], 7)


@pytest.mark.gpu
def test_muon_and_dropout_resume_to_the_bit_in_bf16(card):
    check_resuming(card, BF16, Config(2, 4, 256, vocab=1000), 300)


def test_closing_frees_the_graphs_before_the_communicator(monkeypatch):
    events = []

    class Graph:
        def __init__(self, work):
            self.work = work

        def __call__(self):
            self.work()

        def __del__(self):
            if getattr(self.work, "args", None):  # a micro-step's
                events.append("graph")

    def nothing(*args):
        pass

    stream = SimpleNamespace(synchronize=lambda: events.append("wait"))
    communicator = SimpleNamespace(destroy=lambda: events.append("communicator"))
    nccl = SimpleNamespace(available=True, NCCL_FLOAT32=0, NCCL_SUM=0, get_unique_id=nothing)
    nccl.NcclCommunicator = lambda *args: communicator
    cuda = SimpleNamespace(nccl=nccl, Stream=lambda **_: stream, get_current_stream=lambda: stream)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    monkeypatch.setitem(sys.modules, "cupy.cuda", cuda)
    model = exact_model(VARIANTS[0])
    model.ops.graph = Graph
    across_ranks = NcclSum(model.ops, ONE_RANK)
    across_ranks.start = across_ranks.finish = nothing
    trainer = Trainer(model, 2, 7, 0.0, across_ranks)
    step(trainer, *random_batch(VARIANTS[0], 2, 7))
    gc.disable()  # the order must not depend on a collection
    try:
        trainer.close()
    finally:
        gc.enable()
    assert events == ["graph"] * 4 + ["wait", "communicator"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("beta1", 1),
        ("beta2", -0.1),
        ("beta2", math.nan),
        ("clip", -1),
        ("clip", math.nan),
        ("dropout", 1),
        ("dropout", -0.1),
        ("optimizer", "sgd"),
    ],
)
def test_a_bad_setting_names_its_flag(name, value):
    with pytest.raises(Mistake, match=f"--{name} must be"):
        Recipe(**{name: value})


def test_the_model_and_the_kernels_agree_on_the_settings():
    for name, settings in [("adamw", optimizer.AdamWSettings), ("muon", MuonSettings)]:
        source = (ROOT / f"kernels/src/{name}.cu").read_text()
        assert f"float {', '.join(settings._fields)};" in source


def test_mypy_refuses_misspelt_names_and_wrong_arguments(tmp_path):
    """Every weight and shared buffer that model/block.py names gets a misspelling of its own."""
    api = pytest.importorskip("mypy.api")
    source = (ROOT / "model/block.py").read_text()
    source, count = re.subn(r"(?<![\w.])((?:[pg]|stream)\.\w+)", r"\1_typo", source)
    typos = set(re.findall(r"\.(\w+_typo)", re.sub(r'""".*?"""|#[^\n]*', "", source, flags=re.S)))
    source += """
def wrong(mlp: MLP, x: Array) -> None:
    mlp.up.matmul_gelu_forward(mlp.gelu, "oops", None, x, 3.5)
"""
    (tmp_path / "block.py").write_text(source)
    original = str(ROOT / "model/block.py")
    options = ["--config-file", str(ROOT / "pyproject.toml"), "--follow-imports", "silent"]
    options += ["--cache-dir", str(ROOT / "build/mypy-typos")]
    report, _, _ = api.run(
        [*options, "--shadow-file", original, str(tmp_path / "block.py"), original]
    )
    assert count > 80
    assert set(re.findall(r'has no attribute "(\w+)"', report)) == typos, report
    assert re.findall(r'Argument (\d) to "matmul_gelu_forward"', report) == ["2", "3", "5"]


def test_no_call_in_the_model_has_more_than_six_positional_arguments_or_finds_by_id():
    calls = [
        (path, node)
        for path in (ROOT / "model").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call)
    ]
    assert len(calls) > 300
    for path, call in calls:
        where = f"{path.name}:{call.lineno}"
        starred = any(isinstance(argument, ast.Starred) for argument in call.args)
        assert len(call.args) <= 6, where
        assert path.parent.name == "formats" or not starred, where
        assert ast.unparse(call.func) != "id", where
