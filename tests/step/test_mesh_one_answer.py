"""Every mesh gives the norms, losses and weights of one process, with clipping active."""

import math

import pytest
from meshes import check_training, stock_loss
from reference import two_groups


def clipping_groups(model):
    return two_groups(model, clip_grad_norm=0.02)


def exempt_group(model):
    return two_groups(model, clip_grad_norm=math.inf)


# Along cp and ep, a rank whose own weight is 0 still holds gradient from its peers' losses.
PADDED = {"weighted": True, "loss_fn": stock_loss}
# The mesh, what both runs share, and what the fp32 and the 16-bit run add.
CASES = {
    "tp2": ({"tp": 2}, {}, {"fuse_wgrad": True, "tied": True}, {"precision": "bf16", "zero_stage": 2}),
    "pp2": ({"pp": 2}, {"tied": True}, {"zero_stage": 0}, {"precision": "fp16", "weighted": True}),
    "ep2": ({"ep": 2}, PADDED, {"zero_stage": 0}, {"precision": "fp16", "zero_stage": 2, "fuse_wgrad": True}),
    "cp2": ({"cp": 2}, PADDED, {"zero_stage": 2}, {"precision": "bf16", "overlap_gather": True}),
    "dp2 x tp2": (
        {"dp": 2, "tp": 2},
        {"groups": clipping_groups},
        {"zero_stage": 0, "weighted": True},
        {"precision": "bf16", "fuse_wgrad": True, "overlap_gather": True},
    ),
    "tp2 x dp2, sequence parallel": (
        {"tp": 2, "dp": 2},
        {"sequence_parallel": True},
        {"zero_stage": 2, "fuse_wgrad": True, "overlap_gather": True},
        {"precision": "fp16", "weighted": True, "storage": "fp32"},
    ),
    "dp2 x pp2": (
        {"dp": 2, "pp": 2},
        {"tied": True},
        {"zero_stage": 2, "groups": clipping_groups, "schedule": "gpipe"},
        {"precision": "bf16", "weighted": True, "overlap_gather": True, "schedule": "interleaved"},
    ),
    "pp2 x tp2": (
        {"pp": 2, "tp": 2},
        {"tied": True},
        {"schedule": "zero-bubble", "weighted": True},
        {"precision": "bf16", "sequence_parallel": True, "fuse_wgrad": True},
    ),
    "ep2 on 4 ranks": (
        {"dp": 2, "ep": 2},
        {},
        {"groups": exempt_group, "overlap_gather": True},
        {"precision": "bf16", "zero_stage": 2},
    ),
    "hybrid sharding": (
        {"dp_replicate": 2, "dp_shard": 2},
        {"weighted": True},
        {"zero_stage": 2},
        {"precision": "bf16", "overlap_gather": True},
    ),
    "dp2 x tp2 x pp2": (
        {"dp": 2, "tp": 2, "pp": 2},
        {"tied": True, "sequence_parallel": True},
        {"zero_stage": 2},
        {"precision": "fp16", "weighted": True},
    ),
}


@pytest.mark.parametrize("half", [False, True], ids=["fp32", "16 bits"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(3)
def test_equals_one_process(ranks, case, half):
    sizes, shared, full_only, half_only = CASES[case]
    check_training(ranks, sizes, **shared, **(half_only if half else {"precision": "fp32", **full_only}))


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp_shard": 2, "dp_replicate": 2}, {"zero_stage": 0}),
        ({"ep": 2, "dp_replicate": 2}, {}),
        ({"ep": 2, "pp": 2}, {"tied": True, "zero_stage": 2, **PADDED}),
        ({"pp": 2, "cp": 2}, {"schedule": "interleaved", **PADDED}),
        ({"cp": 2, "dp": 2}, {}),
    ],
    ids=lambda given: " ".join(given) or "defaults",
)
@pytest.mark.sampled(3)
def test_dimensions_combine_in_any_order(ranks, sizes, options):
    check_training(ranks, sizes, "fp32", strict=True, **options)


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", [{"tp": 2}, {"pp": 2}], ids=str)
def test_equals_one_process_on_a_gpu(ranks, sizes):
    check_training(ranks, sizes, "bf16", device="cuda", steps=1, tied=True, weighted=True, fuse_wgrad=True)
