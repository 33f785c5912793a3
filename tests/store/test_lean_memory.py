"""Bytes a parameter as the device's allocator counts them, and the errors when there is no room."""

import gc
import warnings

import harness
import pytest
import torch
from harness import no_device_waits
from small import NARROW, adamw, summary_rows
from torch import nn

import halfstep

WIDTH, LAYERS = 128, 16
SIZE = WIDTH * WIDTH * LAYERS
# The options, and bytes a parameter: between steps, with one gradient, and with two added up.
BYTES = {
    "default": ({}, 12, 14, 16),
    "packed": ({"moments": "packed"}, 6, 8, 10),
    "leanest": ({"moments": "packed", "storage": "stochastic", "grad_dtype": torch.bfloat16}, 4, 6, 6),
    "offload": ({"offload": True}, 2, 4, 6),
}


def stack(device):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))).to(device)


def loss(model):
    return model(torch.ones(1, WIDTH, device=harness.device)).square().mean()


def counter():
    """Bytes a parameter that were allocated since this call."""
    warnings.filterwarnings("ignore", "halfstep runs its slower")
    loss(stack(harness.device)).backward()  # a real card keeps a workspace for products
    gc.collect()
    start = torch.cuda.memory_allocated()
    return lambda read=torch.cuda.memory_allocated: (read() - start) / SIZE


def held(options, at_rest, once, twice):
    used = counter()
    model = stack(harness.device)
    torch.cuda.reset_peak_memory_stats()
    opt = adamw(model, precision="bf16", bucket_mb=2**-5, fuse_wgrad=False, **options)
    # The fp32 model itself is 4, and the plain torch kernels make several copies of the layer at hand.
    assert used(torch.cuda.max_memory_allocated) <= max(once, 4 + 24 / LAYERS)
    opt.minimize(loss(model))
    seen = [used()]
    for accumulating in (False, True):
        opt.backward(loss(model))
        seen.append(used())
        estimate = halfstep.estimate(stack("meta"), accumulating=accumulating, **NARROW | options)
        assert estimate.total == (twice if accumulating else once) * SIZE
        assert estimate.host == (10 * SIZE if options.get("offload") else 0)
        rows = summary_rows(opt)[0]
        assert rows["total"] == estimate.total
    with no_device_waits():
        opt.step()
    assert [*seen, used()] == pytest.approx([at_rest, once, twice, at_rest], abs=0.25)
    for weights_too, left in ((False, 2), (True, 0)):
        with opt.parked(weights=weights_too):
            assert used() == pytest.approx(left, abs=0.25)
        assert used() == pytest.approx(at_rest, abs=0.25)


@pytest.mark.cuda
@pytest.mark.parametrize("case", BYTES)
def test_the_device_holds_what_estimate_says(ranks, case):
    ranks.run(0, held, *BYTES[case], device="cuda", timeout=180)


def test_estimate_shards_over_ranks_and_counts_frozen_weights():
    model = stack("meta")
    lean = {"moments": "packed", "grad_dtype": torch.bfloat16}
    assert halfstep.estimate(model, ranks=2, zero_stage=2, **NARROW | lean).total == (2 + 6 / 2) * SIZE
    assert halfstep.estimate(model, ranks=8, zero_stage=2, **NARROW).total == (2 + 14 / 8) * SIZE
    model[: LAYERS // 2].requires_grad_(False)
    assert halfstep.estimate(model, **NARROW).total == (2 + 14) / 2 * SIZE
    assert halfstep.estimate(model).total == (4 + 16) / 2 * SIZE
    with pytest.raises(ValueError, match="ranks must be"):
        halfstep.estimate(model, ranks=0)
