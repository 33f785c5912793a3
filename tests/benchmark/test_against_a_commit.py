"""The comparison with a commit: its statistics, and that it really runs that commit's code."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="it needs the repository's history")


def python(*args):
    return subprocess.run([sys.executable, *args], cwd=ROOT, capture_output=True, text=True, timeout=300)


def test_it_times_pairs_of_steps_on_two_ranks():
    done = python("-m", "benchmarks.against", "HEAD", "--case", "small-tensors", "--copies", "1", "--rounds", "2")
    assert done.returncode == 0, done.stderr
    assert "bf16 small-tensors, 2 pairs: " in done.stdout and "an interval needs 4 copies" in done.stdout


def test_it_pairs_each_chosen_stage():
    chosen = ["--case", "32-units", "--stage", "0", "3", "--precision", "fp32"]
    done = python("-m", "benchmarks.against", "HEAD", *chosen, "--copies", "1", "--rounds", "1")
    assert done.returncode == 0, done.stderr
    assert all(f"fp32 32-units, stage {stage}, 1 pairs: " in done.stdout for stage in (0, 3))


def test_both_versions_get_the_same_storage_and_stage():
    script = """
import sys, torch
from benchmarks import against, ranks
def build(model, case, device, package, storage=None, zero_stage=None):
    print("built", package, storage, zero_stage)
    return lambda batches: None
against.halfstep_step = build
ranks.launch = lambda options, race, case, *args: race(ranks.Rank(0, 1, torch.device("cpu")), case, *args)
sys.argv[1:] = "HEAD --stage 2 --width 64 --copies 1 --rounds 1".split()
against.main()
"""
    done = python("-c", script)
    built = {line for line in done.stdout.splitlines() if line.startswith("built")}
    assert built == {"built earlier_halfstep master 2", "built halfstep master 2"}, done.stderr


def test_the_commit_trains_without_any_module_of_the_working_tree(tmp_path):
    script = f"""
import sys, torch
from benchmarks import against, contenders, work
against.extract("HEAD", {str(tmp_path)!r})
sys.path.insert(0, {str(tmp_path)!r})
sys.modules.update((name, None) for name in list(sys.modules) if name.partition(".")[0] == "halfstep")
case, cpu = work.stack_case("tiny", tensors=6, width=8, tokens=4), torch.device("cpu")
step = contenders.halfstep_step(work.make_model(case, cpu), case, cpu, against.EARLIER)
first, second = (step(work.make_batches(case, cpu, 0, 0)).item() for _ in range(2))
print(second < first, against.summarise([[2.0] * 99, [0.5] * 99] * 2))
"""
    done = python("-c", script)
    # All four copies are drawn alike one time in 16, so however many steps agree, the interval reaches both ends.
    assert done.stdout.split() == ["True", "1.000", "(0.500-2.000)"], done.stderr
