"""Ranks that go different ways, at different speeds, arrive at one gradient."""

import contextlib
import random
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import collective_log, delay_completion
from reference import Probe, assert_close, assert_equal, batch, exact_gradient, masters, mlp, twin, weights
from small import STAGES, TINY_BUCKETS, adamw, gradients, rank_and_world, sgd, summary_rows
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

SHAPES = {"a": (3, 5), "b": (7,), "c": (), "d": (130,), "e": (4, 6), "f": (20,)}
CLEARS = ("opt.zero_grad", "model.zero_grad", "zero in place", "clear one")


def draw_step(generator, world, stage):
    """Events that all ranks share. A "backward" holds each rank's list of (names, sync, plain)."""
    events = []
    for _ in range(generator.randint(1, 3)):
        # Stage 2 needs equal numbers of backward calls.
        counts = [generator.randint(1, 2)] * world if stage == 2 else generator.choices([0, 1, 1, 1, 2], k=world)
        calls = [
            [
                (generator.sample(list(SHAPES), generator.randint(1, 6)), generator.random() < 0.7, plain)
                for plain in generator.choices([False, False, True], k=count)
            ]
            for count in counts
        ]
        events.append(("backward", calls))
        between = generator.choices(["all_reduce", "full_grad", "full_param", "check_replicas"], k=2)
        between += [generator.choice(CLEARS)] * (generator.random() < 0.5)
        events += [(kind, generator.choice(list(SHAPES))) for kind in between if generator.random() < 0.6]
    return events


def run_backward(opt, loss, sync, plain):
    if not plain:
        opt.backward(loss, sync=sync)
        return
    with contextlib.nullcontext() if sync else opt.no_sync():
        opt.scale(loss).backward()


def play(opt, model, events, key):
    """Run a step's events, and return the sum over ranks of the gradients that were not cleared."""
    rank, world = rank_and_world()
    sums = {}
    for number, (kind, detail) in enumerate(events):
        if kind == "backward":
            for source, calls in enumerate(detail):
                for micro, (names, sync, plain) in enumerate(calls):
                    given = {n: exact_gradient(SHAPES[n], *key, number, source, micro, ord(n)) for n in names}
                    sums |= {name: sums.get(name, 0) + value for name, value in given.items()}
                    if source == rank:
                        run_backward(opt, model(**given), sync, plain)
        elif kind == "all_reduce":
            ones = torch.ones(3)
            dist.all_reduce(ones)
            assert ones.tolist() == [world] * 3
        elif kind == "full_grad":
            assert_close(opt.full_grad(getattr(model, detail)), sums[detail] / world if detail in sums else None)
        elif kind == "full_param":
            assert_close(opt.full_param(getattr(model, detail)), getattr(model, detail).float(), 2**-7)
        elif kind == "check_replicas":
            opt.check_replicas()
        elif kind == "clear one":
            getattr(model, detail).grad = None
            sums.pop(detail, None)
        elif kind == "zero in place":
            # Zeros are a gradient. A rank that has run no backward still shows those of the last step.
            dist.all_reduce(shown := torch.tensor([int(getattr(model, name).grad is not None) for name in SHAPES]))
            model.zero_grad(set_to_none=False)
            zeros = {name: torch.zeros(shape) for (name, shape), count in zip(SHAPES.items(), shown) if count}
            assert sums.keys() <= zeros.keys()
            sums = zeros
        else:
            (opt if kind == "opt.zero_grad" else model).zero_grad()
            sums = {}
    return sums


def random_schedules(stage, precision, seed, steps):
    """A step is right or, only if something sent was cleared, refused on every rank. Returns which."""
    world = dist.get_world_size()
    delay_completion(seed)
    model = Probe(**SHAPES)
    expected = weights(model)
    opt = sgd(model, precision=precision, zero_stage=stage, bucket_mb=TINY_BUCKETS, loss_scale=4)
    outcomes = []
    for step in range(steps):
        events = draw_step(random.Random(f"{seed} {step}"), world, stage)
        clears = any(kind in CLEARS for kind, _ in events)
        try:
            sums = play(opt, model, events, (seed, step))
            with contextlib.nullcontext() if sums else pytest.warns(UserWarning, match="no gradient"):
                opt.step()
        except RuntimeError as error:
            assert clears and "opt.skip()" in str(error), (step, events, error)
            outcomes.append("refused")
        else:
            norm = sum(float(value.square().sum()) for value in sums.values()) ** 0.5 / world
            assert opt.last_step.grad_norm == pytest.approx(norm, rel=1e-5), (step, events)
            expected |= {name: expected[name] - value / world for name, value in sums.items()}
            outcomes.append("cleared" if clears else "right")
    assert_close(masters(opt, model), expected)
    return outcomes, weights(model)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("world", "precision"), [(2, "bf16"), (3, "fp32")])
@pytest.mark.sampled(3)
def test_random_schedules_give_the_right_gradient(ranks, world, precision, stage):
    (outcomes, first), *others = ranks.run(world, random_schedules, stage, precision, world, 30, strict=True)
    for their_outcomes, theirs in others:
        assert their_outcomes == outcomes
        assert_equal(theirs, first)
    counts = Counter(outcomes)
    assert counts["right"] >= 5 and counts["cleared"] >= 5


def timed_differently(stage):
    """Gradients that 16 bits do not hold exactly: any change in what is sent when would change a bit."""
    rank = dist.get_rank()
    finals = []
    for max_polls in (0, 3, 50):
        delay_completion(max_polls, max_polls)
        model = mlp()
        opt = adamw(model, precision="bf16", zero_stage=stage, bucket_mb=TINY_BUCKETS, max_grad_norm=0.5)
        for step in range(2):
            for micro in range(3):
                x, y = batch(step, rank, micro)
                opt.backward(mse_loss(model(x), y), sync=(micro + rank + step) % 3 > 0)
            opt.step()
        finals.append(masters(opt, model))
    assert_equal(finals[1:], finals[:-1])


@pytest.mark.parametrize("stage", STAGES)
def test_results_do_not_depend_on_timing(ranks, stage):
    ranks.run(2, timed_differently, stage, strict=True)


def any_bucket_size():
    rank = dist.get_rank()
    delay_completion(0)
    plain = mlp()
    x, y = (torch.cat(parts) for parts in zip(batch(0), batch(1)))
    mse_loss(plain(x), y).backward()
    for stage, bucket_mb in [(0, 1e-4), (1, 1e-5), (1, 1e3), (2, 3e-4)]:
        model = mlp()
        opt = sgd(model, zero_stage=stage, bucket_mb=bucket_mb)
        x, y = batch(rank)
        opt.minimize(mse_loss(model(x), y))
        assert_close(weights(model), {name: (p - p.grad).detach() for name, p in plain.named_parameters()})


def test_tiny_and_huge_buckets_with_late_completion(ranks):
    ranks.run(2, any_bucket_size, strict=True)


def cleared_at_the_same_point():
    """Ranks in step with each other are never refused, whichever branches they took."""
    rank = dist.get_rank()
    mine = [["a", "d"], ["d", "f"]][rank]
    for stage in STAGES:
        model = Probe(**SHAPES)
        opt = sgd(model, zero_stage=stage, bucket_mb=TINY_BUCKETS)
        for read_first in (False, True):
            opt.backward(model(**dict.fromkeys(mine, 1.0)))
            if read_first:
                opt.grad_norms()
            model.zero_grad()
            opt.backward(model(**dict.fromkeys(mine, 2.0)))
            opt.grad_norms()
            model.a.grad = None  # which rank 1 never used
            opt.backward(model(**dict.fromkeys(mine, 4.0)))
            got = {name: g.unique().item() for name, g in gradients(opt, model).items() if g is not None}
            assert got == {"a": 2, "d": 6, "f": 3}
            opt.step()


def test_clearing_at_the_same_point_on_every_rank_works(ranks):
    ranks.run(2, cleared_at_the_same_point, strict=True)


def cleared_on_one_rank():
    rank = dist.get_rank()
    for stage in STAGES:
        model = Probe(w=(9,))
        start = weights(model)
        opt = sgd(model, zero_stage=stage)
        opt.backward(model(w=1.0))
        if rank == 0:
            opt.zero_grad()
        with pytest.raises(RuntimeError, match=r"only some have discarded.*opt.skip"):
            opt.step()
        assert_equal(weights(model), start)
        if stage < 2:  # what was never sent, a rank may discard alone
            opt.backward(model(w=8.0), sync=False)
            if rank == 0:
                opt.zero_grad()
        opt.minimize(model(w=2.0))
        assert_close(weights(model), {"w": start["w"] - (6 if stage < 2 else 2)})


def test_clearing_a_sent_gradient_on_one_rank_raises_everywhere(ranks):
    ranks.run(2, cleared_on_one_rank)


def own_all_reduce():
    """Rank 0 leaves the first bucket unused, so rank 1's many buckets find no peer during backward."""
    shapes = {name: (30,) for name in "abcdefgh"}
    rank = dist.get_rank()
    for stage in STAGES:
        model = Probe(**shapes)
        opt = sgd(model, zero_stage=stage, bucket_mb=TINY_BUCKETS)
        for plain in (True, False):
            for _ in range(2):
                run_backward(opt, model(**dict.fromkeys("abcdefgh" if rank else "abc", 2.0)), True, plain)
                dist.all_reduce(torch.ones(1))
            got = [g.unique().item() for g in gradients(opt, model).values()]
            assert got == [4] * 3 + [2] * 5
            opt.step()


def test_the_users_all_reduce_between_backward_and_step_does_not_deadlock(ranks):
    ranks.run(2, own_all_reduce, timeout=30)


def reading_mid_step():
    rank = dist.get_rank()
    for stage in STAGES:
        model = Probe(**SHAPES)
        start = weights(model)
        opt = sgd(model, zero_stage=stage, bucket_mb=TINY_BUCKETS)
        opt.backward(model(**dict.fromkeys(SHAPES if rank else "a", 2.0)))
        assert_equal(masters(opt, model), start)
        opt.step()
        opt.backward(model(a=2.0), sync=rank == 0)
        opt.check_replicas()
        opt.step()
        assert_close(weights(model), {name: value - (4 if name == "a" else 1) for name, value in start.items()})


def test_weights_can_be_read_while_gradients_travel(ranks):
    ranks.run(2, reading_mid_step, strict=True)


def reused_under_checkpointing():
    def loss_of(model, x, run):
        for _ in range(2):
            x = run(lambda x: model[0](x).tanh(), x)
        return model[1](x).square().mean()

    def inputs(source):
        return batch(source)[0].requires_grad_()

    rank = dist.get_rank()
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 2))
    for source in range(2):
        (loss_of(plain, inputs(source), lambda f, x: f(x)) / 2).backward()
    for stage in STAGES:
        model = twin(plain)
        opt = sgd(model, lr=0, zero_stage=stage, bucket_mb=TINY_BUCKETS)
        for reentrant in (True, False):
            for is_plain in (True, False):
                loss = loss_of(model, inputs(rank), lambda f, x, r=reentrant: checkpoint(f, x, use_reentrant=r))
                run_backward(opt, loss, True, is_plain)
                assert_close(gradients(opt, model), {name: p.grad for name, p in plain.named_parameters()})
                opt.step()


def test_a_layer_reused_under_checkpointing(ranks):
    ranks.run(2, reused_under_checkpointing, strict=True)


def sent_in(log, op):
    return [call.bytes for call in log if call.op == op]


def checkpointed_segments():
    log = collective_log()
    for stage in (1, 2):
        model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(3)))
        opt = sgd(model, zero_stage=stage)
        x = batch(0)[0].requires_grad_()
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=True)
        log.clear()
        x.sum().backward()
        opt.step()
        assert len(sent_in(log, "all_to_all")) == 1


def test_reentrant_segments_share_one_round(ranks):
    ranks.run(2, checkpointed_segments, strict=True)


def learned_order():
    """Declared a, b, c, and one bucket each, told apart by size. Backward reaches a first, and never c."""
    model = Probe(a=(32,), b=(48,), c=(64,))
    opt = sgd(model, bucket_mb=64 * 4 / 2**20)
    log, during, orders = collective_log(), [], []
    for _ in range(2):
        log.clear()
        opt.backward(model(b=1.0, a=1.0))
        during.append(len(sent_in(log, "all_to_all")))
        opt.step()
        orders.append([size // 4 for size in sent_in(log, "all_to_all")])
    assert during == [0, 2]
    assert orders == [[64, 48, 32], [32, 48, 64]]


def test_the_next_step_sends_in_the_order_of_arrival(ranks):
    ranks.run(2, learned_order, strict=True)


def traffic():
    size, log = 256, collective_log()
    for stage in STAGES:
        model = Probe(w=(size,))
        opt = sgd(model, precision="bf16", zero_stage=stage)
        log.clear()
        for micro in range(3):
            opt.backward(model(w=1.0), sync=micro == 2)
            assert len(sent_in(log, "all_to_all")) == (micro + 1 if stage == 2 else micro == 2)
        opt.step()
        assert set(sent_in(log, "all_to_all")) == {2 * size}
        # Stage 0 shares the fp32 sums, and the others the new bf16 weights.
        shared = [call for call in log if call.op in ("send", "recv")]
        assert {call.dtype for call in shared} == {torch.bfloat16 if stage else torch.float32}
        assert sum(call.bytes for call in shared) == size * (2 if stage else 4)


def test_what_travels_at_each_stage(ranks):
    ranks.run(2, traffic, strict=True)


def stage_0_keeps_its_weights():
    rank = dist.get_rank()
    model = Probe(w=(40,))
    opt = sgd(model, zero_stage=0)
    model.w.data.fill_(rank)  # unseen, or the step would refuse it
    opt.minimize(model(w=1.0))
    assert model.w.tolist() == [rank - 1] * 40


def test_no_weight_travels_at_stage_0(ranks):
    ranks.run(2, stage_0_keeps_its_weights)


def accumulators():
    for stage in STAGES:
        model = Probe(a=(256,), b=(256,))
        opt = sgd(model, precision="bf16", zero_stage=stage, bucket_mb=2**-11)
        for _ in range(2):
            opt.minimize(model(a=1.0, b=1.0))
        assert summary_rows(opt)[0]["accumulator"] == 0
        opt.backward(model(a=1.0, b=1.0), sync=False)
        opt.minimize(model(a=1.0, b=1.0))
        assert summary_rows(opt)[0]["accumulator"] == (0 if stage == 2 else 4 * 512)


def test_there_is_no_accumulator_until_something_needs_it(ranks):
    ranks.run(2, accumulators)


def private_groups():
    def timeout_of(group):
        return group._get_backend(torch.device("cpu")).options._timeout

    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as scatter:  # noqa: SIM117
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
            model = Probe(w=(9,))
            sgd(model).minimize(model(w=1.0))
    groups = {call.kwargs["group"] for call in scatter.call_args_list + reduce.call_args_list}
    assert groups and not groups & {None, dist.group.WORLD}
    assert {timeout_of(group) for group in groups} == {timeout_of(dist.group.WORLD)}
    assert timeout_of(dist.group.WORLD) != dist.default_pg_timeout


def test_groups_are_private_and_carry_the_default_timeout(ranks):
    ranks.run(2, private_groups)
