"""Which kernels run, what happens when they cannot, and Numba beside threads, forks and odd machines."""

import functools
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numba
import pytest
import torch
from test_kernels import SPEC, assert_same, random_layout

import halfstep
from halfstep import _kernels
from halfstep._kernels import numba_kernels, numba_loops
from halfstep._kernels.compiled import Format, Rule
from halfstep._kernels.interface import Adam, Segment, Segments, Weights

CPU = torch.device("cpu")
FOUR = Segments([Segment(0, 0, 0, 0, 4)])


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
        monkeypatch.delitem(sys.modules, f"halfstep._kernels.{name}_kernels", raising=False)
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
            kernels.reduce(FOUR, grad, torch.ones(2, 4).bfloat16(), 0, squares, True)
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


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, x: k.combine(x, torch.ones(3)), "at least 4"),
        (lambda k, x: k.combine(x, torch.ones(8)[::2]), "contiguous"),
        (lambda k, x: k.combine(x, torch.ones(4).double()), "float64"),
        (lambda k, x: k.combine(x, x, torch.ones(4, device="meta")), "share a device"),
        (lambda k, x: k.measure(FOUR, x, torch.ones(1)), "squares"),
        (lambda k, x: k.measure(Segments([Segment(0, 0, -1, 0, 4)]), x, x.double()), "negative"),
        (lambda k, x: k.reduce(FOUR, x, torch.ones(2, 4), 1, x.double(), False), "cover the segments"),
        (lambda k, x: k.write_masters(FOUR, Weights(x[:3]), torch.ones(4)), "weights.flat"),
        (lambda k, x: k.read_masters(FOUR, Weights(x.half(), x.short()), x), "cannot keep"),
        (lambda k, x: k.sgd(FOUR, Weights(x), x, torch.ones(1, len(Adam)), None), "8 columns"),
    ],
)
def test_arguments_that_would_corrupt_memory_are_refused(select, call, message):
    kernels, target = select(CPU), torch.zeros(4)
    with pytest.raises(ValueError, match=message):
        call(kernels, target)
    assert not target.any() and "Numba" in kernels.description


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    segments, size = random_layout(0, lengths=[700_001, 3, 0, 250_000, 40_000, 64])
    parts, table = torch.randn(2, size).bfloat16(), torch.rand(8, len(Adam))
    shares, run_ranges = [], numba_kernels._run_ranges

    def counted(loop, bounds, args):
        shares.append(len(bounds) - 1)
        run_ranges(loop, bounds, args)

    def run(kernels, threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        grad, mean, square, squares = (
            torch.ones(size),
            torch.ones(size),
            torch.ones(size),
            torch.zeros(8).double(),
        )
        weights = Weights(parts[0].clone(), draw=1)
        kernels.combine(grad, grad, parts[1])
        kernels.reduce(segments, grad, parts, 0, squares, True)
        kernels.adam(segments, weights, grad, table, mean, square, None)
        return grad, mean, square, squares, weights.flat

    monkeypatch.setattr(numba_kernels, "_run_ranges", counted)
    alone, *together = (run(numba_kernels.NumbaKernels(), threads) for threads in (1, 2, 3))
    assert shares == [2, 2, 2, 3, 3, 3]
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
    blocked = tmp_path / "halfstep" / "_kernels" / "__pycache__"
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


def test_the_update_loop_takes_the_hint_to_use_32_lanes():
    loop = numba.njit(error_model="numpy")(numba_loops.update(int(Rule.ADAM), int(Format.BF16_SPLIT), 2))
    loop(*[0] * 12)
    assert "llvm.sqrt.v32f32" in loop.inspect_llvm(loop.signatures[0])
