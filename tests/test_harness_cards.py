"""Ranks share cards where there are too few."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import device, pool, worker


@pytest.mark.parametrize("cards", [1, 2, 3, 8, 16])
def test_nccl_never_sees_two_ranks_on_one_card_of_one_host(cards):
    places = [worker.place(rank, cards) for rank in range(worker.MAX_WORLD)]
    seats = [(variables.get("NCCL_HOSTID"), card) for card, variables in places]
    assert len(set(seats)) == worker.MAX_WORLD
    assert {card for _, card in seats} == set(range(min(cards, worker.MAX_WORLD)))
    assert len({host for host, _ in seats[:cards]}) == 1  # a job with enough cards keeps NVLink


def test_only_a_machine_without_a_card_skips():
    with mock.patch("torch.backends.cuda.is_built", return_value=True):
        with mock.patch("torch.cuda.device_count", return_value=0), pytest.raises(pytest.skip.Exception):
            pool._require_cuda()
        with mock.patch("torch.cuda.device_count", return_value=1), mock.patch("pytest.skip") as skip:
            pool._require_cuda()
    skip.assert_not_called()


def seat_and_sum():
    total = torch.tensor([dist.get_rank() + 1.0]).to(device)
    dist.all_reduce(total)
    return (os.environ.get("NCCL_HOSTID"), device.index), total.item()


@pytest.mark.cuda
def test_three_ranks_run_on_any_number_of_cards(ranks):
    seats, totals = zip(*ranks.run(3, seat_and_sum, device="cuda"))
    assert len(set(seats)) == 3
    assert totals == (6, 6, 6)
