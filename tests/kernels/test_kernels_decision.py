"""The step's decision in each back end, against its specification in torch. Whole steps hold that to the stock ones."""

import pytest
import torch
from internals import triton_kernels
from kernel_cases import INTERPRETING, SPEC, operand, random_decision, take_decision, whole

from halfstep._kernels.decision import Outcome, Reason
from halfstep._kernels.interface import Action, Weights

BACK_ENDS = ["interpreter"] if INTERPRETING else ["numba", pytest.param("cuda", marks=pytest.mark.gpu)]


def kernels_of(back_end):
    if back_end == "numba":
        from halfstep._kernels.cpu.kernels import NumbaKernels

        return NumbaKernels(), "cpu"
    return triton_kernels(), "cuda" if back_end == "cuda" else "cpu"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_each_back_end_decides_as_the_specification_does(back_end):
    (kernels, device), reasons, stuck = kernels_of(back_end), set(), False
    for seed in range(60):
        options = (8, 6)[seed % 2]
        totals, scaler, slots = take_decision(kernels, *random_decision(seed, options, device))
        right_totals, right_scaler, right = take_decision(SPEC, *random_decision(seed, options))
        close = {"atol": 0, "equal_nan": True, "check_device": False}
        torch.testing.assert_close(totals, right_totals, rtol=2**-40, **close)  # sums of 300 terms, in any order
        exact = (scaler, slots.steps, slots.coefficients[:, 0])
        torch.testing.assert_close(exact, (right_scaler, right.steps, right.coefficients[:, 0]), rtol=0, **close)
        active = right.coefficients[:, 0] != 0
        torch.testing.assert_close(slots.coefficients.cpu()[active], right.coefficients[active], rtol=2**-23, **close)
        reasons.add(int(right_totals.outcome[Outcome.SKIPPED]))
        stuck |= bool(right_totals.outcome[Outcome.STUCK])
    assert reasons == set(Reason) and stuck


@pytest.mark.parametrize("back_end", ["torch", *(name for name in BACK_ENDS if name != "numba")])
def test_a_draw_on_the_device_rounds_as_that_number_does(back_end):
    kernels, device = (SPEC, "cpu") if back_end == "torch" else kernels_of(back_end)
    masters, results = torch.rand(500, device=device), []
    for draw in (77, torch.tensor(77, device=device), 78):
        results.append(weights := torch.zeros_like(masters, dtype=torch.bfloat16))
        kernels.update(Action.WRITE, whole(500), Weights(operand(weights), draw=draw), operand(masters))
    assert results[0].equal(results[1]) and not results[0].equal(results[2])
