"""Construction compares the kernels with the specification, and whole runs in Triton's interpreter."""

import contextlib
import functools
import warnings
from unittest import mock

import harness
import pytest
import torch
from harness import pretend_driver
from harness.pool import Ranks
from internals import nccl_branches, torch_kernels, using_kernels
from reference import Probe, assert_close, assert_equal, exact_gradient, masters
from small import NARROW, rank_and_world, summary_entry

import halfstep
from halfstep import _kernels
from halfstep._kernels.cpu.kernels import NumbaKernels
from halfstep._kernels.interface import Action

SHAPES = {"a": (7, 13), "b": (5,), "c": (150,)}
RULES = {"adam": torch.optim.AdamW, "sgd": functools.partial(torch.optim.SGD, momentum=0.5)}


def train(rule="adam", **options):
    """The masters after two steps of two micro-batches, and the warnings of construction."""
    torch.manual_seed(0)
    model = Probe(**SHAPES).to(harness.device)
    settings = NARROW | {"precision": "bf16", "max_grad_norm": 1.0} | options
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as said:
        opt = halfstep.Optimizer(model, RULES[rule](model.parameters(), lr=0.1), **settings)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for number in range(4):
            given = {name: exact_gradient(shape, number, rank_and_world()[0]) for name, shape in SHAPES.items()}
            opt.backward(
                model(**{name: value.to(harness.device) for name, value in given.items()}), sync=number % 2 == 1
            )
            if number % 2:
                opt.step()
    messages = [str(warning.message) for warning in said if warning.category is UserWarning]
    assert "plain torch" in summary_entry(opt, "kernels") or not messages
    return masters(opt, model), messages


def as_in_a_new_process():
    return mock.patch.object(_kernels, "_for_device_type", functools.cache(_kernels._for_device_type.__wrapped__))


@functools.cache
def by_the_specification(**options):
    with using_kernels(torch_kernels()):
        return train(**options)[0]


def falls_back(breaking, words, **options):
    """Only the last rank's kernel is broken."""
    rank, world = rank_and_world()
    with as_in_a_new_process(), breaking if rank == world - 1 else contextlib.nullcontext():
        found, (message,) = train(**options)
    assert_equal(found, by_the_specification(**options))
    assert all(word in message for word in (*words, torch.__version__)), message
    assert (f"on rank {world - 1}" in message) == (rank < world - 1)


def with_a_wrong_loop(method, chosen, spoil, options):
    right = getattr(NumbaKernels, method)

    def wrong(self, *args):
        right(self, *args)
        if chosen(*args):
            spoil(*args)

    falls_back(mock.patch.object(NumbaKernels, method, wrong), ["wrongly", "Numba"], **options)


def flip(tensor, at):
    tensor.view(torch.uint8)[at * tensor.itemsize] ^= 1


def updates(action, states):
    return lambda segments, update, device: (update.action, update.states) == (action, states)


# The method, the calls that go wrong, what they do, and the run's options.
WRONG = {
    "a bit of the masters": (
        "_run_update",
        updates(Action.WRITE, 0),
        lambda s, u, d: flip(u.operands[1].tensors[0], 200),
        {},
    ),
    "a write between segments": (
        "_run_update",
        updates(Action.ADAM, 2),
        lambda s, u, d: flip(u.operands[0].tensors[0], 2),
        {},
    ),
    "momentum": (
        "_run_update",
        updates(Action.SGD, 1),
        lambda s, u, d: flip(u.operands[3].tensors[0], 9),
        {"rule": "sgd"},
    ),
    "no momentum": (
        "_run_update",
        updates(Action.SGD, 0),
        lambda s, u, d: flip(u.operands[0].tensors[0], 9),
        {"rule": "sgd"},
    ),
    "squares": ("_run_sum", lambda *_: True, lambda s, call: call.squares.mul_(1 + 1e-9), {}),
    "an odd sum": ("_run_combine", lambda out, a, b, length: length % 8, lambda out, *_: flip(out, 1), {}),
    "the clip": ("decide", lambda *_: True, lambda totals, *_: totals.factors.mul_(1.001), {}),
}


def wrong_loops():
    for case in WRONG.values():
        with_a_wrong_loop(*case)


def test_one_wrong_bit_on_one_rank_sends_every_rank_to_torchs_kernels(ranks):
    ranks.run(2, wrong_loops)


def test_a_kernel_that_does_not_compile_is_found_at_construction_and_named_once():
    with as_in_a_new_process(), mock.patch.object(NumbaKernels, "_run_sum", side_effect=_kernels.Unavailable):
        (found, (message,)), (_, again) = train(), train()
    assert "could not compile" in message and not again
    assert_equal(found, by_the_specification())


def test_a_process_checks_each_kind_of_launch_once_and_draws_no_random_number():
    with as_in_a_new_process(), mock.patch.object(_kernels, "is_right", wraps=_kernels.is_right) as check:
        model, state = Probe(a=(3,)), torch.get_rng_state()
        halfstep.Optimizer(model, torch.optim.AdamW(model.parameters()), precision="fp32")
        assert torch.equal(state, torch.get_rng_state())
        for options in ({}, {"moments": "packed"}, {}):
            assert not train(**options)[1]
    kinds = [call.args[2] for call in check.call_args_list]
    assert len(kinds) == len(set(kinds)) > 0


OFFLOADED = {"offload_gradients": True, "zero_stage": 2, "moments": "packed", "bucket_mb": 4e-4}


def in_the_interpreter():
    """The sound programs train as the specification does, in pinned memory too. Then one rounds the wrong way."""
    pretend_driver.interpret_triton()
    from halfstep._kernels.triton import programs

    with nccl_branches():
        found, said = train(**OFFLOADED)
        assert not said
        assert_close(found, by_the_specification(**OFFLOADED))
        truncating = mock.patch.object(
            programs, "_store_bits", lambda at, bits, mask, store=programs._store_bits: store(at, bits >> 1 << 1, mask)
        )
        falls_back(truncating, ["wrongly", "a pretend card", "Triton 3"], **OFFLOADED)


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a real GPU every test of CUDA runs Triton")
def test_tritons_programs_train_in_the_interpreter_and_a_broken_one_is_caught():
    pytest.importorskip("triton")
    with contextlib.closing(Ranks()) as fresh:
        fresh.run(2, in_the_interpreter, device="cuda", timeout=180)
