"""Which kernels run, what happens when they cannot, and Numba beside threads, forks and odd machines."""

import functools
import os
import shutil
import subprocess
import sys
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from kernel_cases import SPEC, assert_same, operand, random_layout

import halfstep
from halfstep import _kernels
from halfstep._kernels.cpu import kernels as numba_kernels
from halfstep._kernels.cpu import loops as numba_loops
from halfstep._kernels.interface import Action, Adam, Operand, Segment, Segments, Sgd, Weights

CPU = torch.device("cpu")
FOUR = Segments([Segment(0, 0, 0, 4)])


@pytest.fixture
def select(monkeypatch):
    """`select` with no memory of earlier choices, and leaving none."""
    monkeypatch.setattr(_kernels, "_for_device_type", functools.cache(_kernels._for_device_type.__wrapped__))
    return _kernels.select


def test_numba_runs_on_the_cpu_without_a_warning(select):
    with warnings.catch_warnings(action="error"):
        kernels, out = select(CPU), torch.zeros(3)
        kernels.combine(out, torch.ones(3))
    assert "Numba" in kernels.description and out.tolist() == [1, 1, 1]


@pytest.mark.parametrize(("device", "reason"), [("cpu", "numba"), ("cuda", "triton"), ("meta", "meta")])
def test_without_a_compiler_torch_runs_after_one_warning(select, monkeypatch, device, reason):
    for name in ("numba", "triton"):
        monkeypatch.setitem(sys.modules, name, None)
        monkeypatch.delitem(
            sys.modules, f"halfstep._kernels.{'cpu' if name == 'numba' else name}.kernels", raising=False
        )
    with pytest.warns(UserWarning, match=reason) as caught:
        descriptions = [select(torch.device(device)).description for _ in range(2)]
    assert len(caught) == 1
    assert all("torch" in text and reason in text for text in descriptions)


def test_a_late_failure_to_compile_applies_the_call_once(select, monkeypatch):
    kernels, grad, squares = select(CPU), torch.ones(4), torch.zeros(1, dtype=torch.float64)
    kernels.combine(grad, torch.ones(4))
    monkeypatch.setattr(numba_loops, "add_partials", lambda: lambda first: object())  # reduce's second loop
    with pytest.warns(UserWarning, match="could not compile") as caught:
        for _ in range(2):
            kernels.reduce(FOUR, operand(grad), torch.ones(2, 4).bfloat16(), squares, True)
    assert len(caught) == 1 and "torch" in kernels.description
    assert grad.tolist() == [5] * 4 and squares.item() == 4 * (9 + 25)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where Triton cannot launch")
def test_a_failure_to_launch_applies_the_call_once(select):
    pytest.importorskip("triton")
    kernels, out = select(torch.device("cuda")), torch.ones(4)
    assert "Triton" in kernels.description
    with pytest.warns(UserWarning, match="could not compile or launch"):
        kernels.combine(out, out, torch.ones(4))
    assert out.tolist() == [2] * 4 and "torch" in kernels.description


SGD, SQUARES = torch.ones(1, len(Sgd)), torch.zeros(1, dtype=torch.float64)
ADAM = torch.ones(1, len(Adam))
ONES, NOTHING = operand(torch.ones(4)), Operand(torch.float32, [None])
# For each mistake, the message, and a call that is given four zeros as a tensor and as an operand.
MISTAKES = {
    "short-input": ("at least 4", lambda k, x, o: k.combine(x, torch.ones(3))),
    "strided-input": ("contiguous", lambda k, x, o: k.combine(x, torch.ones(8)[::2])),
    "fp64-input": ("float64", lambda k, x, o: k.combine(x, torch.ones(4).double())),
    "input-elsewhere": ("share a device", lambda k, x, o: k.combine(x, x, torch.ones(4, device="meta"))),
    "fp32-squares": ("squares", lambda k, x, o: k.measure(FOUR, o, torch.ones(1))),
    "negative-start": ("negative", lambda k, x, o: k.measure(Segments([Segment(0, 0, -1, 4)]), o, SQUARES)),
    "short-parts": ("cover the segments", lambda k, x, o: k.reduce(FOUR, o, torch.ones(2, 3), SQUARES, False)),
    "short-grad": ("3 elements", lambda k, x, o: k.reduce(FOUR, operand(x[:3]), torch.ones(2, 4), SQUARES, False)),
    "fp64-grad": ("float64", lambda k, x, o: k.measure(FOUR, operand(x.double()), SQUARES)),
    "fp16-sum": ("float16", lambda k, x, o: k.reduce(FOUR, operand(x.half()), torch.ones(2, 4), SQUARES, False, 1)),
    "bf16-masters": ("bfloat16", lambda k, x, o: k.update(Action.READ, FOUR, Weights(o), operand(x.bfloat16()))),
    "one-fp32-moment": ("int16", lambda k, x, o: k.update(Action.ADAM, FOUR, Weights(o), ONES, ADAM, [o], 1)),
    "int16-momentum": (
        "int16",
        lambda k, x, o: k.update(Action.SGD, FOUR, Weights(o), ONES, SGD, [operand(x.short())], 1),
    ),
    "grad-elsewhere": ("share a device", lambda k, x, o: k.measure(FOUR, operand(x.to("meta")), SQUARES)),
    "too-few-slots": ("1 slots", lambda k, x, o: k.update(Action.WRITE, FOUR, Weights(operand(x, 0)), ONES)),
    "short-weights": ("weights.values", lambda k, x, o: k.update(Action.WRITE, FOUR, Weights(operand(x[:3])), ONES)),
    "late-first": (
        "too few",
        lambda k, x, o: k.update(Action.WRITE, Segments([Segment(0, 1, 0, 4)]), Weights(o), ONES),
    ),
    "wrong-extra": ("cannot keep", lambda k, x, o: k.update(Action.READ, FOUR, Weights(o, operand(x.short())), o)),
    "missing-state": ("0 elements", lambda k, x, o: k.update(Action.SGD, FOUR, Weights(o), ONES, SGD, [NOTHING])),
    "two-buffers": ("states", lambda k, x, o: k.update(Action.SGD, FOUR, Weights(o), ONES, SGD, [o, o])),
    "wrong-columns": (
        "8 columns",
        lambda k, x, o: k.update(Action.SGD, FOUR, Weights(o), o, torch.ones(1, len(Adam)), []),
    ),
    "operand-with-gaps": ("gaps", lambda k, x, o: operand(x[::2])),
    "expanded-operand": ("overlaps", lambda k, x, o: operand(x.expand(2, 4))),
    "operand-of-two-types": ("float16", lambda k, x, o: Operand(x.dtype, [x, x.half()])),
    "operand-on-two-devices": ("meta", lambda k, x, o: Operand(x.dtype, [x, x.to("meta")])),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_arguments_that_would_corrupt_memory_are_refused(select, mistake):
    kernels, target, (message, call) = select(CPU), torch.zeros(4), MISTAKES[mistake]
    for _ in range(2):  # what a check has cached must not let the second call through
        with pytest.raises(ValueError, match=message):
            call(kernels, target, operand(target))
    assert not target.any() and "Numba" in kernels.description


def test_a_slot_that_was_left_out_is_checked_once_it_has_a_gradient(select):
    kernels, weights = select(CPU), Weights(Operand(torch.float32, [torch.ones(4), None]))
    segments, table = Segments([Segment(0, 0, 0, 4), Segment(1, 0, 0, 4)]), SGD.repeat(2, 1)
    kernels.update(Action.SGD, segments, weights, Operand(torch.float32, [torch.ones(4), None]), table, [])
    with pytest.raises(ValueError, match="slot 1"):
        kernels.update(Action.SGD, segments, weights, ONES, table, [])


def test_a_used_gradient_is_not_kept_alive(select):
    grad = torch.ones(4)
    alive = weakref.ref(grad)
    select(CPU).update(Action.SGD, FOUR, Weights(operand(torch.ones(4))), operand(grad), SGD, [])
    del grad
    assert alive() is None


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    segments, size = random_layout(0, lengths=[700_001, 3, 0, 250_000, 40_000, 64])
    parts, table = torch.randn(2, size).bfloat16(), torch.rand(8, len(Adam))
    shares, run_ranges = [], numba_kernels._run_ranges

    def counted(loop, bounds, args):
        shares.append(len(bounds) - 1)
        run_ranges(loop, bounds, args)

    def run(kernels, threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        grad, mean, square = (torch.ones(size) for _ in range(3))
        weight, squares = parts[0].clone(), torch.zeros(8).double()
        kernels.combine(grad, grad, parts[1])
        kernels.reduce(segments, operand(grad), parts, squares, True)
        kernels.update(
            Action.ADAM,
            segments,
            Weights(operand(weight), draw=1),
            operand(grad),
            table,
            [operand(mean), operand(square)],
        )
        return grad, mean, square, squares, weight

    monkeypatch.setattr(numba_kernels, "_run_ranges", counted)
    alone, *together = (run(numba_kernels.NumbaKernels(), threads) for threads in (1, 2, 3))
    assert shares == [2] * 3 + [3] * 3
    assert all(torch.equal(a, b) for results in together for a, b in zip(alone, results))
    assert_same(alone[0], run(SPEC, 1)[0])


ODD_MACHINE = """
import atexit, os, sys, torch, halfstep
from halfstep._kernels import select
assert halfstep.__file__.startswith(os.getcwd()) and not {"numba", "triton"} & set(sys.modules)
kernels, values = select(torch.device("cpu")), torch.randn(2**20).half()
out, expected = torch.zeros_like(values), (values + values).numpy()
torch.get_num_threads = lambda: 2

def check(when):
    out.numpy().fill(0)
    kernels.combine(out, values, values)
    print(when, (out.numpy() == expected).all(), kernels.description.split()[0], flush=True)

check("first")
if os.fork() == 0:
    check("forked")
    os._exit(0)
os.wait()
atexit.register(check, "exiting")
"""


def test_numba_runs_with_no_writable_cache_on_a_plain_cpu_after_a_fork_and_at_exit(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(halfstep.__file__).parent, tmp_path / "halfstep", ignore=ignore)
    blocked = tmp_path / "halfstep" / "_kernels" / "cpu" / "__pycache__"
    blocked.touch()  # not even root can make a directory where a file is
    env = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    env = os.environ | env | {"NUMBA_CPU_NAME": "generic", "PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-c", ODD_MACHINE]
    result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    expected = [f"{when} True Numba" for when in ("first", "forked", "exiting")]
    assert result.stdout.splitlines() == expected, result.stderr


def test_a_compiled_loop_comes_back_from_disk():
    numba_kernels._compile(numba_loops.add_partials)
    assert numba_kernels._compile.__wrapped__(numba_loops.add_partials).stats.cache_hits
