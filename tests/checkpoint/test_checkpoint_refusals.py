"""What saving and loading refuse, and the run going on once that is mended, as if it had never stopped."""

import contextlib
import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from probes import ProbePair, group_each, momentum, optimizer_each, probe, quietly, says, wrap
from reference import Probe, assert_close, assert_equal, masters, stock_step
from torch import nn

from halfstep._checkpoint.format.index import INDEX_FILE

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def resumes(pair, path, **restart):
    extra = pair.restart(**restart).load(path)
    pair.train()
    return extra


def refused_saves(path):
    pair, last, theirs = ProbePair().train(), dist.get_rank() == 1, path / "theirs"
    opt = pair.opt
    for close in ("zero_grad", "step"):
        if last:
            opt.backward(pair.loss())
        with says("between a backward and its step", error=RuntimeError):
            opt.save(path / "run")
        if not last:
            opt.backward(pair.loss())
        getattr(opt, close)()
        opt.save(path / close)
    pair.check()
    with says("extra['data'][1]", "Probe", "state_dict()", error=TypeError):
        opt.save(path / "run", extra={"data": [0, pair.model if last else 1]})
    for option in ("wait", "trainable_only"):
        with says("same on every rank", error=ValueError):
            opt.save(path / "run", **{option: last})
    assert not (path / "run").exists()
    for place in (path / str(last), theirs if last else path / "False"):
        with says("same path", error=OSError):
            opt.save(place)
    with says("did not write", "delete it", error=OSError):
        opt.save(theirs)
    with says("is a file", error=OSError):
        opt.save(theirs / INDEX_FILE)
    for place in ("s3://bucket/run", ""):
        with says("mounted file system", error=ValueError):
            opt.save(place)
    resumes(pair, path / "step")

    if last:
        assert (theirs / INDEX_FILE).read_bytes() == b"someone else's"
        (theirs / INDEX_FILE).unlink()
    dist.barrier()
    pair.opt.save(theirs)
    resumes(pair, theirs)


def test_a_refused_save_raises_on_every_rank_and_the_next_one_resumes(ranks, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / INDEX_FILE).write_bytes(b"someone else's")
    ranks.run(2, refused_saves, tmp_path)


def on_disks_of_their_own(folder, exists):
    pair = ProbePair().train()
    (disk := folder / f"host {dist.get_rank()}").mkdir()
    with contextlib.chdir(disk):  # a relative path then names another place on each rank
        if exists:
            Path("run").mkdir()
        with says("same path", "all share"):
            pair.opt.save("run")
        pair.opt.save(folder / "run")
        pair.restart().load(folder / "run")
    pair.train()


@pytest.mark.parametrize("exists", [False, True])
def test_hosts_save_to_a_disk_that_they_share(ranks, tmp_path, exists):
    ranks.run(2, on_disks_of_their_own, tmp_path, exists)


def test_an_objects_state_dict_is_saved_in_its_place(tmp_path):
    pair = ProbePair().train()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(pair.opt, [3, 5])
    with says("state_dict()"):
        pair.opt.save(tmp_path, extra=scheduler)
    pair.opt.save(tmp_path, extra=scheduler.state_dict())
    assert resumes(pair, tmp_path) == scheduler.state_dict()


class WithExtraState(Probe):
    def __init__(self, calibration):
        super().__init__(a=(2, 3), b=(3,))
        self.calibration = calibration

    def get_extra_state(self):
        return self.calibration

    def set_extra_state(self, state):
        self.calibration = state


def test_a_checkpoint_keeps_a_modules_extra_state(tmp_path):
    pair = ProbePair(WithExtraState(3.0)).train()
    with quietly():
        pair.opt.save(tmp_path)
    resumes(pair, tmp_path, model=WithExtraState(0.0))
    assert pair.model.calibration == 3


def test_a_parameter_is_replaced_after_unwrap(tmp_path):
    pair = ProbePair().train()
    pair.model.b = nn.Parameter(torch.ones(3))
    with says("opt.unwrap()"):
        pair.opt.save(tmp_path)
    model, _ = pair.opt.unwrap()
    model.b = nn.Parameter(torch.ones(3))
    assert_close(model.a, pair.plain.a)
    pair = ProbePair(model).train()
    pair.opt.save(tmp_path)
    resumes(pair, tmp_path)


def adam(model):
    return torch.optim.Adam(model.parameters())


def test_an_export_takes_the_weights_to_another_optimizer(tmp_path):
    pair = ProbePair().train()
    pair.opt.save(tmp_path)
    export = pair.opt.export()
    with says("load an export"):
        pair.restart(adam).load(tmp_path)
    pair.model.load_state_dict(export)
    pair.plain_stock = adam(pair.plain)
    pair.train()


def test_groups_are_changed_after_loading(tmp_path):
    pair = ProbePair().train()
    pair.opt.save(tmp_path)
    with says("regroup"):
        pair.restart(group_each).load(tmp_path)
    pair.restart().load(tmp_path)
    model, stock = pair.opt.unwrap()
    for optimizer in (stock, pair.plain_stock):
        optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()], "lr": 0.125})
    pair.opt = wrap(model, stock)
    pair.train()


def test_stock_state_dicts_load_into_the_same_groups_or_as_a_list():
    source = probe()
    source(a=1.0, b=-1.0).backward()
    several, grouped = optimizer_each(source), group_each(source)
    for stock in (*several, grouped):
        stock.step()
    for rule, right in ((group_each, grouped.state_dict()), (optimizer_each, [one.state_dict() for one in several])):
        pair = ProbePair(rule=rule, plain_rule=group_each)
        with says("same groups"):
            pair.opt.load_state_dict(several[0].state_dict())
        pair.opt.load_state_dict(right)
        pair.plain_stock.load_state_dict(copy.deepcopy(grouped.state_dict()))
        pair.train()


def test_a_named_state_dict_loads_into_the_same_groups():
    def named(*names):
        return lambda model: momentum([{"params": [(name, getattr(model, name))]} for name in names])

    source = probe()
    source(a=1.0, b=-1.0).backward()
    stock_step(stock := named("b", "a")(source))
    with says("same groups"):
        ProbePair(rule=named("a", "b")).opt.load_state_dict(stock.state_dict())
    pair = ProbePair(rule=named("b", "a"))
    for optimizer in (pair.opt, pair.plain_stock):
        optimizer.load_state_dict(copy.deepcopy(stock.state_dict()))
    pair.train()


def test_distributed_checkpoint_takes_the_wrapper_and_loads_its_own(tmp_path):
    pair = ProbePair().train()
    dcp.save({"model": pair.model, "opt": pair.opt}, checkpoint_id=tmp_path)
    with says("torch.distributed.checkpoint", "its own load"):
        pair.restart().load(tmp_path)
    dcp.load({"model": pair.model, "opt": pair.opt}, checkpoint_id=tmp_path)
    pair.train()


def test_state_that_was_not_asked_for_comes_with_the_same_options_or_with_save(tmp_path):
    def amsgrad(model):
        return torch.optim.Adam(model.parameters(), amsgrad=True)

    pair = ProbePair(rule=amsgrad).train()
    dcp.save({"opt": pair.opt}, checkpoint_id=tmp_path / "dcp")
    before = masters(pair.restart(adam), pair.model)
    with says("max_exp_avg_sq", "same options", error=ValueError):
        dcp.load({"opt": pair.opt}, checkpoint_id=tmp_path / "dcp")
    assert_equal(masters(pair.opt, pair.model), before)
    dcp.load({"opt": pair.restart(amsgrad)}, checkpoint_id=tmp_path / "dcp")
    pair.train().opt.save(tmp_path / "own")
    resumes(pair, tmp_path / "own", rule=adam)


def reads_a_moment():
    pair = ProbePair().train(1)
    want = pair.plain_stock.state[pair.plain.a]["momentum_buffer"]
    if not dist.is_initialized():
        assert_close(pair.opt.state_dict()["state"]["a"]["momentum_buffer"], want)
        return
    with says("opt.full_state(p)"):
        pair.opt.state_dict()["state"]["ab"[dist.get_rank()]]["momentum_buffer"].max()
    assert_close(pair.opt.full_state(pair.model.a)["momentum_buffer"], want)


@pytest.mark.parametrize("world", [0, 2])
def test_a_moment_is_read_from_the_state_dict_or_if_sharded_with_full_state(ranks, world):
    ranks.run(world, reads_a_moment)
