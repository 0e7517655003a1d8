"""The step as a whole: its memory, its resuming and its end."""

import gc
import sys
from itertools import product
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.cuda import CUBLAS_BYTES
from llmcupy.kernels.runtime.collective import GradientSum, NcclSum
from llmcupy.model.config import Config
from llmcupy.model.model import Model
from llmcupy.model.optimizer import Recipe
from llmcupy.model.parameters import tensors
from llmcupy.model.step import Trainer, training_bytes

from ..helpers.devices import DryRun, backend_on
from ..helpers.models import (
    ONE_RANK,
    VARIANTS,
    exact_model,
    model_on,
    random_batch,
    ranks_in_threads,
    step,
)

SMALL_TABLES = 2**16  # bytes, such as the settings, which the room for cuBLASLt also covers
MEASURED = Config(6, 2, 128, vocab=500)
RECIPES = [Recipe(), Recipe(optimizer="muon", dropout=0.1), Recipe(fp8=True)]


def bytes_taken(ops, recipe):
    """By a model, its Trainer, and the scratch memory of a step."""
    ops.zeros = mock.Mock(wraps=ops.zeros)
    trainer = Trainer(Model(MEASURED, ops, dict.fromkeys(tensors(MEASURED))), 2, 64, recipe)
    trainer.micro_step(True, True)
    buffers = [np.empty(*call.args) for call in ops.zeros.mock_calls]
    buffers += [buffer for scratch in ops.device.buffers.values() for buffer in scratch]
    return sum(buffer.nbytes for buffer in buffers)


@pytest.mark.parametrize(
    ("dtype", "recipe"), [*product([np.float32], RECIPES[:2]), *product([BF16], RECIPES)]
)
@pytest.mark.parametrize("hopper", [False, True])
def test_the_count_of_memory_covers_what_is_allocated_and_little_more(hopper, dtype, recipe):
    ops = backend_on(DryRun(hopper), dtype)
    counted = training_bytes(MEASURED, ops, 2, 64, recipe) - CUBLAS_BYTES
    taken = bytes_taken(ops, recipe)
    assert taken <= counted + SMALL_TABLES < 1.1 * taken


def test_muon_takes_less_memory_than_adamw():
    adamw, muon = (bytes_taken(backend_on(DryRun(True), BF16), recipe) for recipe in RECIPES[:2])
    assert muon < adamw


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_model_that_no_machine_holds_is_counted_without_being_built(recipe):
    assert training_bytes(Config(1000, 64, 8192), Backend(), 1000, 10**7, recipe) > 10**17


EVERYTHING = Recipe(weight_decay=0.1, optimizer="muon", dropout=0.2, seed=5)


def test_muon_and_dropout_do_not_depend_on_how_a_step_is_cut_up():
    config = VARIANTS[0]

    def train(batch, comm=None):
        model = exact_model(config)
        trainer = Trainer(model, batch, 7, EVERYTHING, comm and GradientSum(model.ops, comm))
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

    first, resumed = (Trainer(model_on(device, dtype, config)[0], 2, seq, EVERYTHING) for _ in "12")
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
    model.ops.device.graph = Graph
    across_ranks = NcclSum(model.ops, ONE_RANK)
    across_ranks.start = across_ranks.finish = nothing
    trainer = Trainer(model, 2, 7, Recipe(), across_ranks)
    step(trainer, *random_batch(VARIANTS[0], 2, 7))
    gc.disable()  # the order must not depend on a collection
    try:
        trainer.close()
    finally:
        gc.enable()
    assert events == ["graph"] * 4 + ["wait", "communicator"]
