"""`python -m benchmarks`: that a row has the storage that it names, at the size that was asked for."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))


def benchmark(arguments, out):
    command = [sys.executable, "-m", "benchmarks", *arguments.split(), "--device", "cpu", "--out", out]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)


def weights_and_labels():
    from benchmarks.contenders import CONTENDERS
    from benchmarks.work import Case, make_model

    case, cpu, found = Case("tiny", 1, 4, width=64, layers=1, vocabulary=64), torch.device("cpu"), {}
    for name, contender in CONTENDERS.items():
        if contender.settings is not None:
            model = make_model(case, cpu)
            contender.build(model, case, cpu)
            found[name] = model.head.weight.dtype, contender.label
    return found


def test_only_the_default_keeps_fp32_weights_and_every_label_names_its_storage(ranks):
    found, _ = ranks.run(2, weights_and_labels, timeout=180)
    assert [name for name, (dtype, _) in found.items() if dtype != torch.bfloat16] == ["halfstep-default"]
    assert "storage=auto" in found["halfstep-default"][1] and "storage=master" in found["halfstep"][1]
    assert all("storage=" in label for _, label in found.values())


def test_the_default_meets_autocast_at_a_chosen_size(tmp_path):
    size = "--case one-rank-1x128 --width 64 --tokens 4 --precision bf16 --rounds 1"
    done = benchmark(f"time memory --contenders plain halfstep-default {size}", tmp_path)
    assert done.returncode == 0, done.stderr
    [run], memory = (json.loads((tmp_path / f"{name}.json").read_text())["results"] for name in ("time", "memory"))
    assert (run["case"]["width"], run["case"]["tokens"]) == (64, 4) and "tokens=4" in run["label"]
    theirs, ours = (result["peaks"][-1] for result in memory[run["label"]].values())
    assert f"| {ours / theirs:.3f} " in (tmp_path / "memory.md").read_text()


@pytest.mark.parametrize("size", ["--width 100", "--tokens 0"])
def test_an_impossible_size_is_refused(tmp_path, size):
    done = benchmark(size, tmp_path)
    assert done.returncode == 2 and f"{size.split()[0]} must be" in done.stderr
