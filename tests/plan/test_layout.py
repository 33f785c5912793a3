"""Planning gives each element one place and one owner."""

import random
from itertools import pairwise

import numpy as np
import pytest

from halfstep._plan.layout import overlaps, plan_buckets


def random_plans(whole):
    for seed in range(300):
        generator = random.Random(seed)
        limits = generator.choices([0, 1, 9, 70, 600, 9000], weights=[1, 2, 4, 4, 3, 1], k=generator.randint(1, 12))
        sizes = [generator.randint(limit // 2, limit) for limit in limits]
        ranks, capacity = generator.choice([1, 2, 3, 4, 7, 16]), generator.choice([3, 50, 64, 1000, 10**6])
        yield sizes, ranks, capacity, plan_buckets(sizes, ranks, capacity, whole)


def owned_runs(sizes, buckets):
    for bucket in buckets:
        for bounds in bucket.chunks:
            for rank, (start, stop) in enumerate(pairwise(bounds)):
                for position, first, count in overlaps(bucket, sizes, start, stop):
                    yield bucket.members[position], rank, first, count


@pytest.mark.parametrize("whole", [False, True])
def test_each_element_has_one_owner(whole):
    for sizes, _, _, buckets in random_plans(whole):
        owners = [np.zeros(size, dtype=int) for size in sizes]
        for member, _, first, count in owned_runs(sizes, buckets):
            assert 0 <= first < first + count <= sizes[member]
            owners[member][first : first + count] += 1
        assert (np.concatenate(owners) == 1).all()


@pytest.mark.parametrize("whole", [False, True])
def test_parameters_and_chunks_lie_apart_and_within_their_bucket(whole):
    for sizes, ranks, capacity, buckets in random_plans(whole):
        assert sorted(member for bucket in buckets for member in bucket.members) == list(range(len(sizes)))
        assert all(one.stop <= other.start for one, other in pairwise(buckets))
        for bucket in buckets:
            spans = [edge for m, offset in zip(bucket.members, bucket.offsets) for edge in (offset, offset + sizes[m])]
            edges = [bucket.start, *spans, bucket.stop]
            assert edges == sorted(edges)
            assert all(len(bounds) == ranks + 1 and list(bounds) == sorted(bounds) for bounds in bucket.chunks)
            assert all(one[-1] == other[0] for one, other in pairwise(bucket.chunks))
            assert len(bucket.members) == 1 or sum(sizes[member] for member in bucket.members) <= capacity


def test_ranks_own_equal_shares_and_large_parameters_are_cut_to_the_capacity():
    for _, ranks, capacity, buckets in random_plans(whole=False):
        for bucket in buckets:
            for bounds in bucket.chunks:
                assert len(set(np.diff(bounds))) == 1
                # Each parameter and each rank's share may be padded to 64 elements.
                assert bounds[-1] - bounds[0] <= capacity + 64 * (ranks + len(bucket.members))


def test_whole_parameters_have_one_owner_and_loads_are_balanced():
    for sizes, ranks, _, buckets in random_plans(whole=True):
        loads = [0] * ranks
        for member, rank, first, count in owned_runs(sizes, buckets):
            assert (first, count) == (0, sizes[member])
            loads[rank] += count
        assert max(loads) - min(loads) <= max(sizes)
