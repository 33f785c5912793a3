"""`python -m benchmarks.gpu`, in processes of its own: it forks, which a process that has trained must not."""

import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


def python(*arguments):
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": path}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=280)


def read(folder):
    return json.loads(Path(folder, "models.json").read_text())["results"]


def test_the_smoke_run_measures_every_contender_that_is_installed(tmp_path):
    done = python("-m", "benchmarks.gpu", "--smoke", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == (tmp_path / "models.md").read_text().strip()
    results = read(tmp_path)
    absent = {name for row in results.values() for name, result in row.items() if "missing" in result}
    assert absent <= {"deepspeed", "deepspeed-offload", "flashoptim", "bitsandbytes"}
    assert {"lora", "gpt2", "bert", "resnet", "llama-2048-compiled"} < results.keys()
    race = results["llama-4x2048"]
    assert {"floor-graphed", "plain-graphed", "fsdp2", "halfstep-graphed-packed", "halfstep-graphed-fused"} < set(race)
    assert 0 < race["halfstep"]["update_host_ms"] < race["halfstep"]["host_ms"]
    for name in race.keys() - absent - {"floor", "floor-graphed"}:
        assert race[name]["losses"][1] < race["floor"]["losses"][1], f"{name} did not train"
    for case, name in (
        ("llama-8192", "plain-muon"),
        ("llama-8192", "halfstep-muon"),
        ("llama-8b-24gib", "halfstep-offload"),
    ):
        assert results[case][name]["losses"][1] < results[case][name]["losses"][0], f"{name} did not train"


def raises(*_):
    raise ValueError("no such option\nand a second line")


def runs_out(*_):
    try:
        raise torch.OutOfMemoryError("tried to allocate a lot")
    finally:
        raise RuntimeError("the capture failed")


def is_killed(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(*_):
    threading.Event().wait()


def diverges(model, case, device):
    from benchmarks.gpu.contenders import floor

    model.lm_head.weight.data.fill_(math.nan)
    return floor(model, case, device)


def race_with_broken_contenders(folder):
    from benchmarks.gpu import __main__ as command
    from benchmarks.gpu import race
    from benchmarks.gpu.contenders import CONTENDERS, Contender, floor

    def run(*arguments):
        sys.argv[1:] = ["--smoke", "--case", "gpt2", "--out", folder, *arguments]
        return command.main(), read(folder)["gpt2"]

    def looks(*arguments):
        assert "ms" in read(folder)["gpt2"]["plain"], "results are not written as they come"
        return floor(*arguments)

    for build in (raises, runs_out, is_killed, hangs, diverges, looks):
        CONTENDERS[build.__name__] = Contender(build.__name__, build.__name__, build)
    CONTENDERS["absent"] = Contender("absent", "absent", floor, package="no_such_package")

    status, first = run("--contenders", "absent", "runs_out", "plain")
    assert status == 0  # neither is anybody's bug
    status, _ = run("--resume", "--contenders", "hangs", "--timeout", "0.3")
    assert status == 1
    _, second = run("--resume", "--contenders", "plain", "raises", "is_killed", "diverges", "looks")
    assert second["plain"] == first["plain"]

    # A trial that the run's own limit cuts short has not hung, and stays to be run, as do those after it.
    CONTENDERS["slow"] = Contender("slow", "slow", hangs)
    race.LEAST_SECONDS, command.STARTED = 0, time.monotonic()
    run("--resume", "--contenders", "slow", "floor", "--seconds", "0.5")


def test_a_contender_that_fails_in_any_way_loses_nothing_else(tmp_path):
    script = f"import sys, {Path(__file__).stem} as test; test.race_with_broken_contenders(sys.argv[1])"
    done = python("-c", script, tmp_path)
    assert done.returncode == 0, done.stderr
    assert {name: result.get("missing") for name, result in read(tmp_path)["gpt2"].items()} == {
        "plain": None,
        "looks": None,
        "absent": "not run",
        "raises": "failed",
        "diverges": "failed",
        "runs_out": "out of memory",
        "is_killed": "crashed",
        "hangs": "hung",
        "slow": "not run",
        "floor": "not run",
    }
    report = (tmp_path / "models.md").read_text()
    for reason in ("no_such_package is not installed", "ValueError: no such option\n", "nan", "Killed", "--resume"):
        assert reason in report
