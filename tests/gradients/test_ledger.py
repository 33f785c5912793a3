"""The ledger's states and transitions, with no ranks and no tensors."""

import itertools

import numpy as np
import pytest

from halfstep._gradients.ledger import NEVER, Held, Ledger

BOTH = slice(0, 2)


@pytest.mark.parametrize("writes", list(itertools.product(("stage", "accumulate"), repeat=3)), ids="-".join)
def test_only_the_first_write_to_each_place_overwrites(writes):
    ledger = Ledger([True, True])
    assert [getattr(ledger, write)([0])[0] for write in writes] == [
        write in writes[:at] for at, write in enumerate(writes)
    ]
    expected = {("stage",): Held.STAGED, ("accumulate",): Held.ACCUMULATED}.get(tuple(set(writes)), Held.BOTH)
    assert ledger.held.tolist() == [expected, Held.NOWHERE]
    assert ledger.used.tolist() == ledger.unsent.tolist() == [True, False]


def test_what_is_sent_stays_used_and_remembers_its_first_round():
    ledger = Ledger([True, True])
    for round_number in (1, 2):
        assert ledger.stage([0]) == [False]
        ledger.send(BOTH, round_number)
    assert ledger.first_sent_in.tolist() == [1, NEVER]
    assert (ledger.used.tolist(), ledger.unsent.tolist()) == ([True, False], [False, False])


def test_a_discarded_gradient_is_unused_and_its_round_is_noted():
    ledger = Ledger([True, True])
    ledger.stage([0]), ledger.stage([1]), ledger.send(BOTH, 1), ledger.accumulate([0])
    ledger.discard([0], 1)
    assert (ledger.used.tolist(), ledger.dropped_in.tolist()) == ([False, True], [1, 0])
    assert ledger.accumulate([0]) == [False]
    ledger.forget_drops()
    assert not ledger.dropped_in.any()


def test_an_arrival_is_news_once_a_round_and_keeps_its_first_place():
    ledger = Ledger([True, True, True])
    assert [ledger.arrive([index]) for index in (1, 0, 1)] == [True, True, False]
    ledger.expect(BOTH)
    assert ledger.arrive([0]) and ledger.arrival.tolist() == [2, 1, NEVER]


def test_settling_zeroes_only_accumulators_that_other_ranks_used():
    ledger = Ledger([False, False, False, True])
    ledger.accumulate([0])
    assert ledger.settle(np.array([True, True, False, True]), 1) == [1]
    assert ledger.used.tolist() == [True, True, False, True] and not ledger.unsent.any()
    assert ledger.accumulate([0, 1, 2, 3]) == [True, True, False, False]
    assert ledger.unsent.all()


def test_a_reset_forgets_the_step():
    ledger = Ledger([True, False])
    ledger.stage([0]), ledger.arrive([0]), ledger.send(BOTH, 1), ledger.discard([0], 1), ledger.accumulate([1])
    ledger.reset()
    assert not (ledger.used.any() or ledger.dropped_in.any() or ledger.arrived.any())
    assert ledger.arrive([1]) and ledger.arrival.tolist() == [NEVER, 1]
