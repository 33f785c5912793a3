"""examples/mixture_of_experts.py"""

import contextlib
import io
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "mixture_of_experts.py")


def reports(**options):
    return [(r.loss, r.grad_norm) for r in runpy.run_path(EXAMPLE)["train"](torch.device("cpu"), **options)]


def printed(*arguments):
    with (
        mock.patch("sys.argv", [EXAMPLE, *arguments]),
        mock.patch("torch.cuda.is_available", lambda: False),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        runpy.run_path(EXAMPLE, run_name="__main__")
    return out.getvalue()


def test_spreading_the_experts_changes_no_loss_or_norm(ranks):
    (wanted,) = ranks.run(0, reports, steps=5)
    for ep in (2, 4):
        for got in ranks.run(4, reports, steps=5, ep=ep):
            torch.testing.assert_close(got, wanted, rtol=1e-4, atol=0)


def test_it_learns_in_16_bits(ranks):
    first, other = ranks.run(2, reports, ep=2, steps=60, precision="bf16")
    assert first == other
    assert first[-1][0] < 0.1 * first[0][0]


def test_it_runs_as_a_script(ranks):
    ((loss, _),) = ranks.run(0, reports, steps=10)[0][-1:]
    (text,) = ranks.run(0, printed, "--steps", "10")
    assert float(text.split()[3]) == pytest.approx(loss, abs=1e-4)
