"""By a new wrapper, a frozen layer, an optimizer inside another, or a construction that fails."""

import copy
import gc
import itertools
import os
import signal
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from reference import assert_close, assert_equal, batch, weights
from small import NARROW, TINY_BUCKETS
from torch import nn
from twins import Run, adamw_of, assert_same_result, net, through_a_file

import halfstep

LEAN = {"precision": "bf16", "ema_decay": 0.9} | NARROW


def everything(run):
    return [run.opt.export(rank0_only=False, ema=ema) for ema in (False, True)]


def drop(run):
    run.opt = None
    gc.collect()


def rmsprop_of(model):
    return torch.optim.RMSprop(model.parameters(), eps=0.1)


def adafactor_of(model):
    return torch.optim.Adafactor(model.parameters())


def one_wrapper_after_another(stock, first, second):
    whole = Run(True, stock=stock, **LEAN | first).train(6)
    for leave in (drop, lambda run: run.opt.unwrap(keep_state="sharded"), lambda run: run.opt.unwrap()):
        run = Run(True, stock=stock, **LEAN | first).train(3)
        leave(run)
        run.wrap(**second)
        (assert_close if second else assert_equal)(everything(run.train(3, first=3)), everything(whole))


@pytest.mark.parametrize(
    ("world", "stock", "first", "second"),
    [
        (0, adamw_of, {"moments": "packed"}, {}),
        (0, rmsprop_of, {"precision": "fp16"}, {}),
        (2, adamw_of, {"zero_stage": 3}, {}),
        (2, adamw_of, {"zero_stage": 2}, {"zero_stage": 0}),
        (3, rmsprop_of, {"zero_stage": 1}, {"bucket_mb": TINY_BUCKETS}),
        (2, adafactor_of, {"zero_stage": 1}, {"zero_stage": 0}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@pytest.mark.sampled(2)
def test_a_new_wrapper_goes_on_with_state_masters_and_average(ranks, world, stock, first, second):
    ranks.run(world, one_wrapper_after_another, stock, first, second)


def back_to_the_stock_optimizer(stock):
    def script(run):
        run.train(3)
        if run.wrapped:
            drop(run)
            run.opt, run.wrapped = run.stock, False
        saved = copy.deepcopy(run.stock).state_dict()["state"]
        return run.train(2, first=3).weights(), saved

    assert_same_result(script, stock=stock)


@pytest.mark.parametrize("stock", [adamw_of, rmsprop_of])
def test_the_stock_optimizer_goes_on_alone(stock):
    back_to_the_stock_optimizer(stock)


def test_it_does_so_with_a_16_bit_model_whose_forward_is_its_own_again():
    run = Run(True, model=lambda: net().bfloat16(), stock=adamw_of, precision="bf16").train(2)
    drop(run)
    run.model(torch.ones(6, dtype=torch.bfloat16)).sum().backward()
    run.stock.step()
    assert [state["step"] for state in run.stock.state.values()] == [3] * 6 and "forward" not in vars(run.model)


def in_shards():
    run = Run(True, stock=adamw_of).train(1)
    drop(run)
    for use in (run.stock.step, run.stock.state_dict):
        with pytest.raises(RuntimeError, match=r"in shards.*Wrap it again"):
            use()
    run.wrap()
    run.opt.unwrap()
    assert_close(run.stock.state_dict()["state"], Run(False, stock=adamw_of).train(1).stock.state_dict()["state"])


def test_while_the_state_is_in_shards_the_stock_optimizer_says_so(ranks):
    ranks.run(2, in_shards)


def test_what_is_left_goes_with_the_stock_optimizer_and_needs_no_garbage_collection():
    run = Run(True, stock=adamw_of).train(1)
    state = weakref.ref(next(iter(run.opt._engine.store.flat_states.values())))
    drop(run)
    assert state()
    run.stock = None
    assert not state()


def frozen_net():
    (model := net())[3].requires_grad_(False)
    return model


def by_save(source, target, path):
    source.opt.save(path)
    target.opt.load(path)


def by_export(source, target, path):
    target.model.load_state_dict(source.opt.export(rank0_only=False))
    target.opt.load_state_dict(through_a_file(source.opt.export(optimizer_state=True, rank0_only=False)))


def by_state_dict(source, target, path):
    target.model.load_state_dict(through_a_file(source.model.state_dict()))
    target.opt.load_state_dict(through_a_file(source.opt.state_dict()))


def through_a_frozen_run(carry, stages, path):
    whole, first = (Run(True, stock=adamw_of, zero_stage=stages[0], **LEAN).train(3) for _ in range(2))
    middle = Run(True, frozen_net, adamw_of, zero_stage=stages[1], **LEAN)
    last = Run(True, stock=adamw_of, zero_stage=stages[2], **LEAN)
    carry(first, middle, path / "first")
    carry(middle, last, path / "second")
    drop(middle)
    middle.wrap()
    middle.model[3].requires_grad_(True)
    expected = everything(whole.train(2, first=3))
    for run in (last, middle):
        assert_equal(everything(run.train(2, first=3)), expected)


@pytest.mark.parametrize(
    ("world", "carry", "stages"),
    [
        (0, by_state_dict, (1, 1, 1)),
        (2, by_state_dict, (0, 0, 0)),
        (2, by_save, (1, 2, 0)),
        (2, by_export, (0, 1, 2)),
        (2, by_save, (3, 3, 3)),
    ],
)
def test_a_frozen_layers_state_master_and_average_are_kept(ranks, tmp_path, world, carry, stages):
    ranks.run(world, through_a_frozen_run, carry, stages, tmp_path)


def stock_state_of_a_frozen_layer():
    saved = through_a_file(Run(False, stock=adamw_of).train(2).stock.state_dict())
    run = Run(True, frozen_net, adamw_of)
    run.opt.load_state_dict(saved)
    assert_equal(run.opt.unwrap()[1].state_dict()["state"], saved["state"])


def test_a_stock_state_dict_brings_it_too(ranks):
    ranks.run(2, stock_state_of_a_frozen_layer)


def unread_by_dcp(path):
    first = Run(True, stock=adamw_of).train(2)
    dcp.save({"opt": first.opt}, checkpoint_id=path)
    with pytest.raises(ValueError, match=r"'3.weight' was saved with optimizer state.*Wrap it unfrozen"):
        dcp.load({"opt": Run(True, frozen_net, adamw_of).opt}, checkpoint_id=path)


def test_where_it_cannot_be_read_that_is_an_error(ranks, tmp_path):
    ranks.run(2, unread_by_dcp, tmp_path)


class Lookahead(torch.optim.Optimizer):
    """It remembers parameters, and has state of its own, an inner optimizer and a format of its own."""

    def __init__(self, model):
        self.inner = adamw_of(model)
        super().__init__(self.inner.param_groups, self.inner.defaults)
        self.param_groups, self.count = self.inner.param_groups, 0
        self.slow = {p: p.detach().float().clone() for p in model.parameters()}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for p in self.param_groups[0]["params"] if self.count % 2 == 0 else ():
            p.copy_(self.slow[p].lerp_(p, 0.5))

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": list(self.slow.values()), "count": self.count}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.param_groups, self.count = self.inner.param_groups, state["count"]
        self.slow = dict(zip(self.slow, state["slow"]))


def looking_ahead(path):
    assert_same_result(lambda run: run.train(4), stock=Lookahead)
    settings = {"model": lambda: net().bfloat16(), "stock": Lookahead, "precision": "bf16"}
    whole = Run(True, **settings).train(6)
    for carry in (by_save, by_export, by_state_dict):
        run = Run(True, **settings)
        carry(Run(True, **settings).train(3), run, path)
        for step in range(3, 6):
            run.loss(step).backward()
            run.opt.step()
        assert_equal(run.weights(), whole.weights())
    plain, run = Run(False, stock=Lookahead).train(3), Run(True, stock=Lookahead)
    run.model.load_state_dict(plain.model.state_dict())
    run.opt.load_state_dict(through_a_file(plain.opt.state_dict()))
    assert_close(*(one.train(3, first=3).weights() for one in (run, plain)))
    with pytest.raises(ValueError, match=r"Lookahead keeps parameters in 'slow'.*Leave update_scope"):
        Run(True, stock=Lookahead, update_scope="element")


@pytest.mark.filterwarnings("ignore:halfstep does not know")
@pytest.mark.parametrize("world", [0, 2])
def test_an_unknown_optimizer_sees_its_own_parameters_and_resumes(ranks, tmp_path, world):
    ranks.run(world, looking_ahead, tmp_path)


@pytest.mark.parametrize("stock", [adamw_of, rmsprop_of])
@pytest.mark.parametrize("was_dropped", [False, True])
@pytest.mark.sampled(2)
def test_a_construction_that_fails_anywhere_changes_nothing(request, stock, was_dropped):
    def build():
        run = Run(was_dropped, lambda: net(norm=True), stock).train(1)
        drop(run)
        return run

    gc.collect()
    gc.freeze()  # or each of the many collections below walks all that earlier tests have imported
    request.addfinalizer(gc.unfreeze)
    expected = build()
    for name, failing in itertools.product(("empty", "zeros"), range(100)):
        run, real, count = build(), getattr(torch, name), itertools.count()

        def allocate(*args, count=count, failing=failing, real=real, **kwargs):
            if next(count) == failing:
                raise torch.OutOfMemoryError("pretend")
            return real(*args, **kwargs)

        with mock.patch.object(torch, name, allocate):
            try:
                halfstep.Optimizer(run.model, run.stock, precision="bf16")
            except torch.OutOfMemoryError as error:
                assert "again" not in str(error) + "".join(getattr(error, "__notes__", ()))
            else:
                continue
        assert_equal(
            [run.stock.state_dict()["state"], weights(run.model)],
            [expected.stock.state_dict()["state"], weights(expected.model)],
        )
        assert vars(run.model).keys() == vars(expected.model).keys()


def test_an_average_that_had_not_begun_starts_at_the_first_step(tmp_path):
    for carry in (by_save, by_state_dict):
        run = Run(True, ema_decay=0.9)
        carry(Run(True, ema_decay=0.9), run, tmp_path)
        run.model.load_state_dict(other := {name: value + 1 for name, value in run.weights().items()})
        assert_equal(dict(run.opt.export(ema=True)), other)


def test_what_hooks_add_to_a_state_dict_is_kept(tmp_path):
    def model():
        layer = nn.Linear(6, 3)
        layer.calls = 0
        layer.register_forward_hook(lambda *_: setattr(layer, "calls", layer.calls + 1))
        layer.register_state_dict_post_hook(lambda _, state, prefix, __: state.update({f"{prefix}calls": layer.calls}))
        layer.register_load_state_dict_pre_hook(
            lambda _, state, prefix, *__: setattr(layer, "calls", state.pop(f"{prefix}calls"))
        )
        return nn.Sequential(layer)

    by_save(Run(True, model).train(3), run := Run(True, model), tmp_path)
    assert run.model[0].calls == 3


def test_ctrl_c_while_a_tensor_is_written_is_a_keyboard_interrupt(tmp_path, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    run = Run(True).train(1)
    for failing in range(12):
        count = itertools.count()

        def crc32(data, value, count=count, failing=failing):
            if next(count) == failing:
                os.kill(os.getpid(), signal.SIGINT)
            return value

        with mock.patch("halfstep._checkpoint.format.writer.crc32", crc32), pytest.raises(KeyboardInterrupt):
            run.opt.save(tmp_path)


def resetting(**options):
    def script(run):
        fresh = copy.deepcopy(run.train(1).opt.state_dict())
        run.train(2, first=1).opt.load_state_dict(fresh)
        return run.train(2, first=3)

    assert_same_result(script, **options)


@pytest.mark.parametrize(("world", "stage"), [(0, 1), (2, 1), (2, 3)])
def test_the_optimizers_state_dict_brings_no_weights(ranks, world, stage):
    ranks.run(world, resetting, zero_stage=stage)


def resuming_in_either_order(precision):
    saving = Run(True, precision=precision, storage="master", loss_scale=8)
    saving.opt.minimize(saving.model(batch(0)[0]).sum())
    for model_first in (True, False):
        run = Run(True, precision=precision, storage="master", loss_scale=8)
        pairs, before = [(run.model, saving.model), (run.opt, saving.opt)], run.weights()
        for target, source in pairs if model_first else pairs[::-1]:
            target.load_state_dict(source.state_dict())
            if target is run.opt and not model_first:
                assert_equal(run.weights(), before)
        assert_equal(run.weights(), saving.weights())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_masters_come_back_whichever_state_dict_is_loaded_first(ranks, precision):
    ranks.run(2, resuming_in_either_order, precision)


def test_the_average_of_a_layer_that_was_frozen_starts_from_its_exact_master():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    stock, exact = torch.optim.SGD(model.parameters()), model[1].weight.detach().clone()
    halfstep.Optimizer(model, stock, **LEAN)
    model[1].requires_grad_(False)
    halfstep.Optimizer(model, stock, **LEAN).minimize(model(torch.ones(3)).sum())
    model[1].requires_grad_(True)
    assert_equal(halfstep.Optimizer(model, stock, **LEAN).export(ema=True)["1.weight"], exact)
