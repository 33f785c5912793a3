"""What scripts/gpu.sh asks of Python, which a script that takes notes stands in for."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("timeout"), reason="the script needs GNU's tools")

STAND_IN = """#!/bin/sh
if [ "$1" = -c ]; then echo "torch 2 on $CARDS x a card"; exit; fi
echo "$*" >>calls
[ "$2" != "$FAILING" ]
"""


def run(folder, *arguments, cards=1, failing=""):
    (folder / "scripts").mkdir()
    script = shutil.copy(Path(__file__).parents[2] / "scripts/gpu.sh", folder / "scripts")
    (folder / "calls").touch()
    (folder / "python").write_text(STAND_IN)
    (folder / "python").chmod(0o755)
    environment = {**os.environ, "PYTHON": str(folder / "python"), "CARDS": str(cards), "FAILING": failing}
    done = subprocess.run([script, *arguments], env=environment, capture_output=True, text=True, timeout=60)
    return done, [line.split()[1:] for line in (folder / "calls").read_text().splitlines()]


@pytest.mark.parametrize(("cards", "across"), [(1, []), (2, ["benchmarks"])])
def test_a_failed_stage_is_named_and_the_rest_still_run(tmp_path, cards, across):
    done, calls = run(tmp_path, cards=cards, failing="pytest")
    assert [call[0] for call in calls] == ["pytest", "benchmarks.kernels", *across, "benchmarks.gpu"]
    assert (done.returncode, done.stderr) == (1, "FAILED tests: exit status 1\n")
    assert calls[-1][-2] == "--seconds" and int(calls[-1][-1]) < 580


def test_a_named_stage_runs_alone_with_its_arguments_and_all_the_time(tmp_path):
    done, calls = run(tmp_path, "tests", "-k", "offload")
    assert (done.returncode, calls) == (0, [["pytest", "-q", "-m", "gpu", "or", "cuda", "-k", "offload"]])
    assert "at most 5" in done.stdout


def test_an_unknown_stage_is_refused(tmp_path):
    done, calls = run(tmp_path, "model")
    assert (done.returncode, calls) == (2, [])
