"""What only new processes can show: the imports, the launchers and Ctrl-C. Each start costs seconds."""

import json
import os
import signal
import subprocess
import sys

import pytest

TINY = ["--layers", "1", "--width", "16", "--precision", "fp32"]


@pytest.fixture
def start(tmp_path):
    """Starts Python on the CPU, in a process group of its own, as a shell would."""
    started = []
    (tmp_path / "scratch").mkdir()
    env = {
        **os.environ,
        "TMPDIR": str(tmp_path / "scratch"),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }

    def start(*args):
        # A handler, unlike an ignored signal, is not inherited: Ctrl-C works even if pytest ignores it.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = subprocess.Popen(
            [sys.executable, *args],
            cwd=tmp_path,
            env=env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        signal.signal(signal.SIGINT, previous)
        started.append(process)
        return process

    yield start
    for process in started:
        process.terminate()
        process.wait(60)


def steps(tmp_path):
    lines = (tmp_path / "runs/train/metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["step"] for line in lines]


def test_importing_loads_no_compiler_and_no_plotting_library(start):
    program = "import halfstep, sys; print(sorted({'numba', 'triton', 'matplotlib'} & set(sys.modules)))"
    assert start("-c", program).communicate(timeout=120)[0] == "[]\n"


@pytest.mark.slow
def test_it_runs_under_torchrun(start, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    process = start(*torchrun, "-m", "halfstep", "train", *TINY, "--steps", "3")
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0, output
    assert "2 ranks" in output
    assert output.count("held-out loss") == 1
    assert steps(tmp_path) == [1, 2, 3]


def test_ctrl_c_ends_every_rank_cleanly(start, tmp_path):
    process = start("-m", "halfstep", "train", *TINY, "--nproc", "2", "--steps", "1000000")
    assert any("2 ranks" in line for line in process.stdout)
    os.killpg(process.pid, signal.SIGINT)
    output = process.stdout.read()  # Every rank holds this pipe, so its end means that all are gone.
    assert process.wait(60) == 128 + signal.SIGINT
    assert "Traceback" not in output
    assert "torch/distributed" not in output
    assert f"stopped after step {steps(tmp_path)[-1]} of" in output
    assert (tmp_path / "runs/train/loss.png").exists()
    assert (tmp_path / f"runs/train/checkpoints/step-{steps(tmp_path)[-1]:06}/.metadata").exists()
    assert not list((tmp_path / "scratch").glob("halfstep-*"))


ONE_ELEMENT = """
import datetime, os
from importlib import _bootstrap_external as loader

# Compiling all of torch again for -O would take a minute, so other packages use their ordinary bytecode.
cached = loader.cache_from_source
loader.cache_from_source = lambda path, **_: cached(path, optimization=1 if "/halfstep/_" in path else "")
import numba, torch, torch._dynamo, torch.distributed as dist
import halfstep

for _ in range(2):
    os.fork()  # four ranks for the price of one import
with open("ranks", "a") as file:
    file.write(f"{os.getpid()}\\n")
rank = open("ranks").read().split().index(str(os.getpid()))
store = "file://" + os.path.abspath("store")
dist.init_process_group("gloo", store, datetime.timedelta(seconds=100), rank=rank, world_size=4)
for resume in (False, True):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    stock = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    opt = halfstep.Optimizer(model, stock, precision="fp16", loss_scale=8, max_grad_norm=0.5)
    if resume:
        opt.load("saved")
    opt.minimize(model(torch.full((1,), rank + 1.0)).sum())
    opt.save("saved")
os.write(1, f"debug={__debug__} weight={opt.full_param(model.weight).item():.4f}\\n".encode())
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_ranks_that_own_nothing_work_without_asserts(start):
    output, _ = start("-O", "-B", "-c", ONE_ELEMENT).communicate(timeout=120)
    assert output.count("debug=False weight=-1.2500") == 4, output  # two clipped steps: 0.5, then 0.5 + 0.25
