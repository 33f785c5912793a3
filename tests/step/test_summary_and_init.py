"""`summary()` tells the truth about memory and traffic, and `init()` starts what is needed."""

import os

import pytest
import torch
import torch.distributed as dist
from harness import collective_log
from reference import Probe
from small import STAGES, adamw, summary_entry, summary_rows, summary_stage, summary_trained

import halfstep

SIZE = 4096


def accounts():
    log = collective_log()
    for stage in STAGES:
        model = Probe(w=(SIZE,))
        opt = adamw(model, precision="bf16", zero_stage=stage)
        log.clear()
        opt.minimize(model(w=1.0))
        # On two ranks, half of an exchange leaves, and a rank sends as much as it receives.
        logged = sum(call.bytes for call in log if call.op in ("all_to_all", "send", "recv")) / 2
        held, sent = summary_rows(opt)
        owned = SIZE / 2 if stage else SIZE
        assert held.pop("total") == sum(held.values())
        assert [held[kind] for kind in ("weights", "masters", "optimizer state", "gradients")] == [
            2 * SIZE,
            2 * owned,
            8 * owned,
            4 * owned,
        ]
        assert sum(sent.values()) == logged
        assert sent["weights"] == (SIZE if stage else 0)
        assert "bf16" in summary_entry(opt, "halfstep") and summary_stage(opt) == stage
        assert summary_trained(opt) == SIZE
        assert "AdamW" in summary_entry(opt, "update") and "fused" in summary_entry(opt, "update")
        assert summary_entry(opt, "kernels")


def test_summary_counts_the_bytes_held_and_sent(ranks):
    ranks.run(2, accounts, strict=True)


def starting():
    if torch.cuda.is_available():
        pytest.skip("this is the CPU's path")
    for name in ("RANK", "WORLD_SIZE"):
        os.environ.pop(name, None)
    assert halfstep.init() == torch.device("cpu")
    assert not dist.is_initialized()
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    assert halfstep.init() == torch.device("cpu")
    assert dist.get_backend() == "gloo"
    group = dist.group.WORLD
    halfstep.init()
    assert dist.group.WORLD is group


def test_init_starts_a_group_only_under_a_launcher_and_only_once(ranks):
    ranks.run(0, starting)
