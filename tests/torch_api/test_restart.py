"""torchrun keeps its key-value store when it restarts ranks."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from halfstep._distributed.startup import unused_part


def test_restarted_ranks_meet_each_other_and_not_the_dead():
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=20))
    for _ in range(3):
        store.add("halfstep/tickets", 1)  # A rank that was killed while it joined.
        with ThreadPoolExecutor(3) as pool:
            parts = list(pool.map(lambda rank: unused_part(store, rank, 3), (2, 1, 0)))
        assert [part.add("arrivals", 1) for part in parts] == [1, 2, 3]


def test_a_rank_that_never_joins_is_an_error():
    store = dist.HashStore()
    store.set_timeout(timedelta(milliseconds=50))
    with pytest.raises(TimeoutError, match="Only 1 of 2"):
        unused_part(store, 0, 2)
