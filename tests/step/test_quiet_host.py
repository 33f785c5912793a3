"""What a step costs the host, counted: calls of the dispatcher, uploads, launches, and calls of Python."""

import contextlib
import gc
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import harness
import pytest
import torch
from internals import counting_launches
from small import NARROW, rank_and_world
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import halfstep

pytest.importorskip("triton")


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.uploads = Counter(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.calls[op.overloadpacket.__name__] += 1
        source = args[1] if op is torch.ops.aten.copy_.default else args[0] if args else None
        self.uploads += isinstance(source, torch.Tensor) and source.is_cpu and getattr(result, "is_cuda", False)
        return result


def wrap(layers, rule=torch.optim.AdamW, **options):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers))).to(harness.device)
    groups = [{"params": [layer.weight for layer in model]}, {"params": [layer.bias for layer in model], "lr": 0.1}]
    return model, halfstep.Optimizer(model, rule(groups), max_grad_norm=1.0, **NARROW | {"precision": "bf16"} | options)


def cost_of_step(layers, weighted, **options):
    with counting_launches() as launches:
        model, opt = wrap(layers, **options)
        for _ in range(3):
            for _ in range(1 + weighted):
                weight = torch.ones((), device=harness.device) if weighted else None
                opt.backward(model(torch.ones(2, 8, device=harness.device)).sum(), weight=weight)
            launches.clear()
            with Operators() as seen, mock.patch("halfstep._report.Reports._look_at"):
                opt.step()
    return seen.calls, seen.uploads, launches


def quiet_steps(weighted, options):
    alone = {"bucket_mb": 1e-3} if rank_and_world()[1] == 1 else {}  # buckets that travel each have a collective
    few, many = (cost_of_step(layers, weighted, **options, **alone) for layers in (2, 40))
    calls, uploads, launches = many
    assert few == many and calls.total() <= 20, calls
    if harness.device.type == "cuda":
        assert uploads == 1 and len(launches) <= 6 and launches.count("decide") == 1


@pytest.mark.parametrize(
    ("world", "on", "weighted", "options"),
    [
        (0, "cpu", False, {}),
        (0, "cpu", True, {"precision": "fp16", "rule": torch.optim.SGD}),
        (2, "cpu", False, {"precision": "fp32"}),
        pytest.param(0, "cuda", False, {}, marks=pytest.mark.cuda),
        pytest.param(0, "cuda", True, {"precision": "fp16", "moments": "packed"}, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_a_step_costs_the_same_few_calls_for_any_number_of_parameters(ranks, world, on, weighted, options):
    ranks.run(world, quiet_steps, weighted, options, device=on)


def python_calls(run):
    """Of every function in halfstep, comprehensions included."""
    home, calls = str(Path(halfstep.__file__).parent), Counter()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(home):
            calls[frame.f_code.co_name] += 1

    gc.collect()
    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(None)
    return calls


@counting_launches()
def costs_of_backwards(layers, plain):
    """Two that accumulate and one that sends, with a hundred parameters to a bucket."""
    model, opt = wrap(layers, bucket_mb=2**-7)
    for _ in range(1 if harness.device.type == "cuda" else 6):  # until every send buffer has served every bucket
        opt.zero_grad()
        costs = []
        for sync in (False, False, True):
            loss = model(torch.ones(2, 8, device=harness.device)).sum()
            with contextlib.nullcontext() if sync else opt.no_sync(), Operators() as seen:
                costs.append((python_calls(loss.backward if plain else partial(opt.backward, loss)), seen.calls))
    return costs


@pytest.mark.parametrize(("world", "plain"), [(0, False), (0, True), (2, False)])
def test_backward_makes_at_most_four_python_calls_a_parameter(ranks, world, plain):
    for calls, _ in ranks.run(world, costs_of_backwards, 200, plain)[0]:
        assert calls.total() <= 4 * 400, calls


@pytest.mark.cuda
@pytest.mark.parametrize("world", [0, 2])
def test_a_gpu_copies_gradients_a_bucket_at_a_time(ranks, world):
    for _, operators in ranks.run(world, costs_of_backwards, 20, False, device="cuda")[0]:
        assert sum(operators[name] for name in ("copy_", "add_", "_foreach_copy_", "_foreach_add_")) <= 4, operators
