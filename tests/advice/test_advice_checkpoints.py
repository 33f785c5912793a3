"""What saving and loading advise, followed until the run goes on as if it had never stopped."""

import copy
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from following import Pair, group_each, momentum, one_group, optimizer_each, probe, quietly, says, wrap
from reference import Probe, assert_close, assert_equal, masters, stock_step, weights
from torch import nn

from halfstep._checkpoint.format.index import INDEX_FILE

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def resumes(pair, path, **restart):
    extra = pair.restart(**restart).load(path)
    pair.train()
    return extra


@pytest.mark.parametrize(
    ("advice", "mistake"),
    [
        ("Use opt.save(path)", pickle.dumps),
        ("Use opt.save(path)", copy.deepcopy),
        ("must name a directory on a mounted file system", lambda opt: opt.save("")),
    ],
)
def test_save_stands_in_for_other_ways(tmp_path, advice, mistake):
    pair = Pair().train()
    with says(advice):
        mistake(pair.opt)
    pair.opt.save(tmp_path)
    resumes(pair, tmp_path)


@pytest.mark.parametrize("way", ["step", "zero_grad"])
def test_a_save_waits_for_the_window_to_close(tmp_path, way):
    pair = Pair().train()
    pair.opt.backward(pair.loss())
    with says("Call it after step(), or discard them with zero_grad()"):
        pair.opt.save(tmp_path)
    getattr(pair.opt, way)()
    if way == "step":
        pair.check()
    pair.opt.save(tmp_path)
    resumes(pair, tmp_path)


@pytest.mark.parametrize("way", ["another path", "delete"])
def test_a_save_goes_round_what_is_in_its_way(tmp_path, way):
    pair, foreign = Pair().train(), tmp_path / INDEX_FILE
    foreign.write_text("someone else's")
    with says("is a file", "Choose another path"):
        pair.opt.save(foreign)
    with says("Choose another path, or delete it yourself"):
        pair.opt.save(tmp_path)
    path = tmp_path / "other" if way == "another path" else tmp_path
    if way == "delete":
        foreign.unlink()
    pair.opt.save(path)
    resumes(pair, path)


def test_an_objects_state_dict_is_saved_in_its_place(tmp_path):
    pair = Pair().train()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(pair.opt, [3, 5])
    with says("such as an object's state_dict()"):
        pair.opt.save(tmp_path, extra=scheduler)
    pair.opt.save(tmp_path, extra=scheduler.state_dict())
    assert resumes(pair, tmp_path) == scheduler.state_dict()


class Calibrated(Probe):
    def __init__(self, calibration):
        super().__init__(a=(2, 3), b=(3,))
        self.calibration = calibration


class WithExtraState(Calibrated):
    def get_extra_state(self):
        return self.calibration

    def set_extra_state(self, state):
        self.calibration = state


def test_a_checkpoint_keeps_a_modules_extra_state(tmp_path):
    pair = Pair(WithExtraState(3.0)).train()
    with quietly():
        pair.opt.save(tmp_path)
    resumes(pair, tmp_path, model=WithExtraState(0.0))
    assert pair.model.calibration == 3


def test_a_parameter_is_replaced_after_unwrap(tmp_path):
    pair = Pair().train()
    pair.model.b = nn.Parameter(torch.ones(3))
    with says("opt.unwrap()"):
        pair.opt.save(tmp_path)
    model, _ = pair.opt.unwrap()
    model.b = nn.Parameter(torch.ones(3))
    assert_close(model.a, pair.plain.a)
    pair = Pair(model).train()
    pair.opt.save(tmp_path)
    resumes(pair, tmp_path)


def test_the_whole_directory_is_copied(tmp_path):
    pair, whole, part = Pair().train(), tmp_path / "whole", tmp_path / "part"
    pair.opt.save(whole)
    part.mkdir()
    shutil.copy(whole / INDEX_FILE, part)
    with says("Copy the whole directory"):
        pair.restart().load(part)
    shutil.copytree(whole, part, dirs_exist_ok=True)
    resumes(pair, part)


def adam(model):
    return torch.optim.Adam(model.parameters())


def two_rates(model):
    return momentum([{"params": [model.a]}, {"params": [model.b], "lr": 0.125}])


# The advice, how the saved run was built, and how the loading one is.
MISMATCHES = {
    "shape": ("Build the model as it was saved", one_group, lambda: {"model": Probe(a=(2, 3), b=(4,))}),
    "names": ("Build the model as it was saved", one_group, lambda: {"model": Probe(a=(2, 3))}),
    "class": ("Build the same optimizer class", one_group, lambda: {"rule": adam}),
    "split groups": ("Build the groups as they were saved", one_group, lambda: {"rule": group_each}),
    "joined groups": ("Build the groups as they were saved", two_rates, dict),
}


@pytest.mark.parametrize(("advice", "rule", "wrong"), MISMATCHES.values(), ids=MISMATCHES)
def test_a_run_built_as_it_was_saved_resumes(tmp_path, advice, rule, wrong):
    pair = Pair(rule=rule).train()
    pair.opt.save(tmp_path)
    with says(advice):
        pair.restart(**wrong()).load(tmp_path)
    resumes(pair, tmp_path, rule=rule)


def test_an_export_takes_the_weights_to_another_optimizer(tmp_path):
    pair = Pair().train()
    pair.opt.save(tmp_path)
    export = pair.opt.export()
    with says("load an export into the model"):
        pair.restart(adam).load(tmp_path)
    pair.model.load_state_dict(export)
    pair.plain_stock = adam(pair.plain)
    pair.train()


def test_groups_are_changed_after_loading(tmp_path):
    pair = Pair().train()
    pair.opt.save(tmp_path)
    with says("to regroup, load, unwrap() and wrap again"):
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
        pair = Pair(rule=rule, plain_rule=group_each)
        with says("Build the same groups; for several optimizers, pass a list of their state dicts"):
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
    with says("has other parameters here. Build the same groups"):
        Pair(rule=named("a", "b")).opt.load_state_dict(stock.state_dict())
    pair = Pair(rule=named("b", "a"))
    for optimizer in (pair.opt, pair.plain_stock):
        optimizer.load_state_dict(copy.deepcopy(stock.state_dict()))
    pair.train()


def test_distributed_checkpoint_takes_the_wrapper_and_loads_its_own(tmp_path):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    pair = Pair().train()
    with says("Give torch.distributed.checkpoint the wrapper itself"):
        get_state_dict(pair.model, pair.opt)
    dcp.save({"model": pair.model, "opt": pair.opt}, checkpoint_id=tmp_path)
    with says("torch.distributed.checkpoint", "its own load"):
        pair.restart().load(tmp_path)
    dcp.load({"model": pair.model, "opt": pair.opt}, checkpoint_id=tmp_path)
    pair.train()


def test_export_takes_a_wider_dtype_and_no_dtype_for_state():
    model = probe()
    model.b.data.fill_(2.0**17)
    pair = Pair(model).train()
    with says("Export a wider dtype"):
        pair.opt.export(dtype=torch.float16)
    assert_equal(pair.opt.export(dtype=torch.float32), masters(pair.opt, model))
    with says("Leave it out with optimizer_state=True"):
        pair.opt.export(dtype=torch.float16, optimizer_state=True)
    state = pair.opt.export(optimizer_state=True)
    pair.restart().load_state_dict(state)
    assert_close(masters(pair.opt, pair.model), weights(pair.plain))
    pair.train()


def test_state_that_was_not_asked_for_comes_with_the_same_options_or_with_save(tmp_path):
    def amsgrad(model):
        return torch.optim.Adam(model.parameters(), amsgrad=True)

    pair = Pair(rule=amsgrad).train()
    dcp.save({"opt": pair.opt}, checkpoint_id=tmp_path / "dcp")
    with says("Build it with the same options, or use opt.save and opt.load"):
        dcp.load({"opt": pair.restart(adam)}, checkpoint_id=tmp_path / "dcp")
    dcp.load({"opt": pair.restart(amsgrad)}, checkpoint_id=tmp_path / "dcp")
    pair.train().opt.save(tmp_path / "own")
    resumes(pair, tmp_path / "own", rule=adam)
