"""Third link of the chain of trust: the whole model on CUDA against the float64 reference."""

import sys
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest

from llmcupy.kernels import choice
from llmcupy.kernels.arrays import BF16
from llmcupy.kernels.backend import Backend
from llmcupy.kernels.runtime import host
from llmcupy.kernels.runtime.collective import NcclSum, gradient_sum
from llmcupy.model.config import Config
from llmcupy.model.decoder import Decoder
from llmcupy.model.model import Model
from llmcupy.model.step import Trainer

from ..formulas import randoms
from ..helpers.devices import breadth, hopper_on_the_shim
from ..helpers.models import (
    DECAY,
    ONE_RANK,
    VARIANTS,
    check_steps,
    limit_head_rows,
    model_on,
    random_batch,
    relative_error,
    rough_weights,
    step,
    tiny,
    variants,
    whole_logits,
    wide,
    with_everything,
)


@variants
def test_fp32_steps(device, config, monkeypatch):
    limit_head_rows(monkeypatch, 8)
    check_steps(device, np.float32, config, 7, 1e-5)


@pytest.mark.parametrize("config", [VARIANTS[0], VARIANTS[3], *breadth(*VARIANTS[1:3])])
def test_bf16_steps(tensor_cores, config):
    # ReLU's gradient jumps where rounding turns a score's sign.
    # A share of 2^-8 of them makes an error of 2^-4.
    check_steps(
        tensor_cores, BF16, wide(config), 67, 2**-4 if config.attention == "relu" else 2**-5
    )


@variants
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (BF16, 2**-5)])
def test_cached_logits_are_those_of_the_whole_sequence(device, config, dtype, tolerance):
    config = wide(config) if dtype == BF16 else config
    (model, exact), (inputs, _) = model_on(device, dtype, config), random_batch(config, 1, 9)
    whole, decoder = whole_logits(exact, inputs[0]), Decoder(model, 9)
    for end in (3, 4, 5, 8, 9):
        assert (
            relative_error(decoder.feed(inputs[0, decoder.length : end].tolist()), whole[end - 1])
            < tolerance
        )


@pytest.mark.parametrize("name", randoms([0]))
def test_steps_and_the_cache_with_a_learned_formula(device, name):
    config = tiny(name, rope=True)
    check_steps(device, np.float32, config, 7, 1e-5)
    test_cached_logits_are_those_of_the_whole_sequence(device, config, np.float32, 1e-5)


@hopper_on_the_shim
def test_bf16_steps_with_a_learned_formula_and_a_width_of_no_whole_tile(tensor_cores):
    check_steps(tensor_cores, BF16, wide(tiny("consmax", True), width=96, heads=2), 67, 2**-5)


def test_fp32_steps_and_the_cache_with_every_option(device):
    config = with_everything(mlp="x * sigmoid(x)")
    check_steps(device, np.float32, config, 7, 1e-5)
    test_cached_logits_are_those_of_the_whole_sequence(device, config, np.float32, 1e-5)


def test_bf16_steps_and_the_cache_with_every_option(tensor_cores):
    config = wide(with_everything())
    check_steps(tensor_cores, BF16, config, 67, 2**-5)
    test_cached_logits_are_those_of_the_whole_sequence(tensor_cores, config, BF16, 2**-5)


def test_the_plain_path_launches_each_source_kernel_on_its_own(device, monkeypatch):
    config, launched = Config(2, 2, 12, vocab=37, attention="relu"), []
    monkeypatch.setattr(device, "timed", lambda name, *cost: launched.append(name) or nullcontext())
    monkeypatch.setattr(device, "graph", lambda work: work)
    trainer = Trainer(model_on(device, np.float32, config)[0], 1, 7, DECAY)
    step(trainer, *random_batch(config, 1, 7))
    turn = launched.index("head_losses")
    for names, wanted in [
        (launched[:turn], {"relu_forward": 2, "residual_forward": 4, "rotary_qkv": 2}),
        (launched[turn:], {"relu_backward": 2, "residual_backward": 4, "rotary_qkv": 2}),
    ]:
        assert {name: names.count(name) for name in wanted} == wanted
    assert launched[turn:].count("embedding_backward") == 1


def test_a_cpu_step_with_relu_calls_the_four_kernels_by_name():
    config = Config(2, 2, 12, vocab=37, attention="relu", temperature=1.7)
    ops = Backend()
    wanted = {"relu_backward": 2, "residual_forward": 4, "residual_backward": 4}
    wanted |= {"rotary_forward": 2, "rotary_backward": 2, "embedding_backward": 1}
    wanted["relu_forward"] = 4  # the backward makes the weights again
    for name in wanted:
        setattr(ops, name, mock.Mock(wraps=getattr(ops, name)))
    trainer = Trainer(Model(config, ops, rough_weights(config)), 1, 7, DECAY)
    step(trainer, *random_batch(config, 1, 7))
    assert {name: getattr(ops, name).call_count for name in wanted} == wanted
    assert {call.args[2] for call in ops.relu_forward.mock_calls} == {1.7}


@pytest.mark.gpu
@pytest.mark.parametrize("attention", ["softmax", "relu", "consmax"])
def test_the_same_bits_on_every_run_and_through_nccl(card, attention):
    config, results = Config(2, 4, 256, vocab=1000, attention=attention), []
    for with_nccl in (False, False, True):
        model = model_on(card, BF16, config)[0]
        across_ranks = gradient_sum(model.ops, ONE_RANK) if with_nccl else None
        assert isinstance(across_ranks, NcclSum) == with_nccl
        trainer = Trainer(model, 8, 300, DECAY, across_ranks)
        losses = [
            step(trainer, *random_batch(config, 24, 300), number, 1e-3) for number in range(5)
        ]
        results.append((losses, card.read(model.master.flat).tobytes()))
    assert results[0] == results[1] == results[2]
    assert losses[-1][0] < losses[0][0]


@pytest.mark.gpu
def test_the_profile_names_every_part_of_a_step(card):
    config = Config(2, 4, 256, vocab=1000)
    table = Trainer(model_on(card, BF16, config)[0], 8, 256, DECAY).profile(
        *random_batch(config, 8, 256)
    )
    assert all(
        name in table
        for name in ("attention_dkv", "layernorm_forward", "cuBLASLt", "adamw", "floor")
    )


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(choice, "gpu_count", lambda: 0)
    assert "No GPU" in choice.open_backend().notice and not choice.open_backend("cpu").notice
    for arguments, cause in [(("cuda",), "no NVIDIA GPU"), (("auto", "bf16"), "needs a GPU")]:
        with pytest.raises(ValueError, match=cause):
            choice.open_backend(*arguments)


@pytest.mark.parametrize(
    ("driver", "cure"), [(12080, "pip install cupy-cuda12x"), (11080, "525 or later")]
)
def test_an_unusable_gpu_is_an_error_that_names_the_cure(monkeypatch, driver, cure):
    monkeypatch.setattr(choice, "gpu_count", lambda: 1)
    monkeypatch.setattr(choice, "driver_version", lambda: driver)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ValueError, match=cure):
        choice.open_backend()


@pytest.mark.parametrize(
    ("arch", "head_size", "obstacle"),
    [(75, 64, "capability 8.0"), (80, 24, "multiple of 16"), (80, 96, "")],
)
def test_fp32_is_chosen_with_a_notice_where_bf16_cannot_run(
    device, monkeypatch, arch, head_size, obstacle
):
    monkeypatch.setattr(choice, "gpu_count", lambda: 1)
    monkeypatch.setattr(choice, "open_gpu", lambda *_: device)
    monkeypatch.setattr(device, "arch", arch, raising=False)
    ops = choice.open_backend(head_size=head_size)
    assert obstacle in ops.notice and ops.dtype == (np.float32 if ops.notice else BF16)
    if obstacle:
        with pytest.raises(ValueError, match="use --dtype fp32"):
            choice.open_backend(dtype="bf16", head_size=head_size)


@pytest.mark.parametrize(("limit", "expected"), [("max", (3072, 4096)), ("2000", (2000, 2000))])
def test_host_memory_heeds_a_container(tmp_path, monkeypatch, limit, expected):
    (tmp_path / "meminfo").write_text("MemTotal: 4 kB\nMemFree: 1 kB\nMemAvailable: 3 kB\n")
    (tmp_path / "limit").write_text(limit + "\n")
    monkeypatch.setattr(host, "MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(host, "CONTAINER_LIMITS", [tmp_path / "limit", tmp_path / "absent"])
    assert host.Host().memory() == expected
