"""What stage 3 refuses, what it sees of ranks that go different ways, and how a run goes on afterwards."""

import contextlib
import copy
import itertools
import os
from pkgutil import resolve_name
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from internals import FSDP_GATHER, SEND_SHARDS, nccl_branches
from reference import Probe, assert_equal, weights
from safetensors.torch import save_file
from sharded_models import Block, Net, Twins, adamw, build, is_shard, loss_of
from small import NARROW, sgd
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

import halfstep

DEBUGGING = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}


class Unknown(torch.optim.SGD):
    pass


def refused_plain():
    def mesh(name):
        return {"mesh": init_device_mesh("cpu", (2,), mesh_dim_names=(name,))}

    model = build()
    before, params = weights(model), list(model.parameters())
    for rule, settings, message in [
        (torch.optim.Adafactor, {}, "Adafactor needs them. Use a lower stage"),
        (torch.optim.LBFGS, {}, "LBFGS needs them"),
        (Unknown, {}, "Unknown may need them.*update_scope='element'"),
        (adamw, {"fuse_wgrad": True}, "fuse_wgrad=True does not work with zero_stage=3"),
        (adamw, {"overlap_gather": True}, "overlap_gather=True does not work with zero_stage=3"),
        (adamw, mesh("pp"), "zero_stage=3 does not work on a mesh with 'pp'"),
        (adamw, mesh("ep"), "zero_stage=3 does not work on a mesh with 'ep'"),
        (adamw, {"shard_units": ["layers.*"]}, r"'layers.\*', which matches no module.*'blocks.0'"),
        (adamw, {"shard_units": [nn.Conv2d]}, "Conv2d'>, which matches no module"),
        (adamw, {"shard_units": [model.blocks[0]]}, "shard_units must hold module classes"),
        (adamw, {"shard_units": [Block], "zero_stage": 2}, "shard_units says what zero_stage=3"),
        (adamw, {"shard_units": ["blocks.0"] * dist.get_rank()}, "Ranks disagree about shard_units"),
        (adamw, {"init_weights": "normal"}, "init_weights must be a function"),
        (adamw, {"keep_fp32": ["nothing"]}, "matches nothing"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            halfstep.Optimizer(model, rule(params), **NARROW | {"precision": "bf16", "zero_stage": 3} | settings)
        assert type(model) is Net and all(p is kept for p, kept in zip(model.parameters(), params))
    assert_equal(weights(model), before)
    twins = Twins(model, lambda params: Unknown(params, lr=0.1, momentum=0.5), update_scope="element").step().step()
    with pytest.raises(ValueError, match="graphed does not work with zero_stage=3"):
        twins.opt.graphed(twins.step)


def test_refusals_leave_the_model_unsharded(ranks):
    ranks.run(2, refused_plain)


def refused_sharded():
    mesh = init_device_mesh("cpu", (2,))

    def refused(message, settings=(), then=lambda model: None, tie=False, **options):
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        if tie:
            model[1].weight = model[0].weight
        for unit in (model[0], model):
            fully_shard(unit, mesh=mesh, **options)
        then(model)
        with pytest.raises(ValueError, match=message):
            halfstep.Optimizer(model, adamw(model.parameters()), precision="bf16", **dict(settings))
        return model

    refused("given to fully_shard.*Leave zero_stage out", {"zero_stage": 1})
    refused("Leave shard_units out", {"shard_units": ["0"]})
    refused("CPUOffloadPolicy.*offload=True", offload_policy=CPUOffloadPolicy(pin_memory=False))
    refused("set_gradient_divide_factor.*weight=", then=lambda model: model.set_gradient_divide_factor(1.0))
    refused("set_all_reduce_hook", then=lambda model: model.set_all_reduce_hook(print))
    refused("set_custom_reduce_scatter", then=lambda model: model.set_custom_reduce_scatter(object()))
    refused("policy computes in torch.float16", mp_policy=MixedPrecisionPolicy(torch.float16))
    refused("Linear is kept in fp32", {"keep_fp32": ["1"]}, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    if torch.__version__ >= "2.13":  # 2.11 keeps no trace of the tie
        refused("'0.weight' and '1.weight' were one parameter.*one unit", tie=True)
    model = refused("tied to one in another unit", then=lambda model: setattr(model[1], "weight", model[0].weight))
    with pytest.raises(ValueError, match="before it is sharded"):
        halfstep.estimate(model)


def test_what_cannot_be_taken_from_fully_shard_is_named(ranks):
    ranks.run(2, refused_sharded)


@contextlib.contextmanager
def skipping(model, number):
    blocks = model.blocks
    model.blocks = blocks[:number] + blocks[number + 1 :]
    try:
        yield
    finally:
        model.blocks = blocks


def ranks_differ():
    with mock.patch.dict(os.environ, DEBUGGING):
        twins, rank = Twins(), dist.get_rank()
    model, opt = twins.model, twins.opt

    def raises(first, second):
        return pytest.raises(RuntimeError, match=f"Rank 0 is in {first}.*run the same modules.*rank 1 is in {second}")

    with raises("the forward of 'blocks.1'", "the forward of 'blocks.0'"), skipping(model, rank):
        loss_of(model, 0)
    twins.step()
    with raises("the forward of the model", "export"):  # validation on one rank
        opt.export() if rank else loss_of(model, 0)
    twins.step()
    with raises("the backward of the model", "step"):
        loss = loss_of(model, 0)
        opt.minimize(loss.detach() if rank else loss)
    opt.zero_grad()
    twins.step()


def test_ranks_that_run_different_modules_get_an_error_and_can_go_on(ranks):
    ranks.run(2, ranks_differ)


def swapping(debugs):
    """Units of one size are gathered without a hang, and give each rank half of another's weights."""
    with nccl_branches(), mock.patch.dict(os.environ, DEBUGGING if debugs else {}):
        twins = Twins().step().step().step()
    model, opt = twins.model, twins.opt
    blocks, message = model.blocks, "Rank 0 is in the forward of 'blocks" if debugs else "DISTRIBUTED_DEBUG=DETAIL"
    model.blocks = blocks[::-1] if dist.get_rank() else blocks
    with pytest.raises(RuntimeError, match=message):
        opt.minimize(loss_of(model, 0))
    with pytest.raises(RuntimeError, match=message), torch.no_grad():
        loss_of(model, 0)
    if not debugs:  # another error in the same message does not make the ranks forget
        opt.backward(loss_of(model, 0))
        with pytest.raises(RuntimeError, match="between a backward and its step"):
            opt.unwrap()
        with pytest.raises(RuntimeError, match=message):
            opt.step()
    model.blocks = blocks
    twins.check()
    twins.step()


@pytest.mark.cuda
@pytest.mark.parametrize("debugs", [False, True])
def test_ranks_that_swap_two_equal_units_in_a_later_step_raise_before_the_update(ranks, debugs):
    ranks.run(2, swapping, debugs, device="cuda")


def one_rank_runs_out():
    def fail(*_):
        if dist.get_rank() == 1:
            raise torch.OutOfMemoryError("pretend")

    with nccl_branches():
        twins = Twins().step().step().step()
    hooks = (fail, lambda *args: args[2].register_hook(fail) and None)
    for layer, hook in itertools.product((block.down for block in twins.model.blocks), hooks):
        with layer.register_forward_hook(hook), pytest.raises(torch.OutOfMemoryError, match="pretend"):
            twins.opt.step(lambda: twins.opt.backward(loss_of(twins.model, 0)))
        twins.opt.zero_grad()
        twins.step()


@pytest.mark.cuda
def test_all_go_on_after_one_rank_ran_out_of_memory_in_a_closure(ranks):
    ranks.run(2, one_rank_runs_out, device="cuda", timeout=40)


def running_out_in_a_later_micro_batch():
    twins = Twins(bucket_mb=4e-4).step()

    def fail(_):
        if dist.get_rank() == 1:
            raise torch.OutOfMemoryError("pretend")

    def closure():
        twins.opt.backward(loss_of(twins.model, 0))
        with twins.model.blocks[0].down.register_forward_hook(lambda *args: args[2].register_hook(fail) and None):
            twins.opt.backward(loss_of(twins.model, 1))

    with pytest.raises(torch.OutOfMemoryError, match="pretend"):
        twins.opt.step(closure)
    twins.opt.zero_grad()
    twins.step()


def test_chunks_in_flight_do_not_spoil_a_closures_recovery(ranks):
    ranks.run(2, running_out_in_a_later_micro_batch, timeout=20)


def within_a_collective(target, everywhere):
    """NCCL lets the others run past a collective that one rank never began. Here it is begun, so that gloo does."""
    twins, begin = Twins().step(), resolve_name(target)

    def fail(*args):
        result = begin(*args)
        if everywhere or dist.get_rank() == 1:
            raise torch.OutOfMemoryError("pretend")
        return result

    with mock.patch(target, fail), pytest.raises(torch.OutOfMemoryError, match="pretend"):
        twins.opt.step(lambda: twins.opt.backward(loss_of(twins.model, 0)))
    twins.opt.zero_grad()
    if everywhere:
        twins.step()
    for _ in range(0 if everywhere else 2):
        with pytest.raises(RuntimeError, match=r"failed while a unit was gathered or reduced.*checkpoint"):
            loss_of(twins.model, 0)


@pytest.mark.parametrize("everywhere", [True, False])
@pytest.mark.parametrize("target", [FSDP_GATHER, SEND_SHARDS], ids=["gather", "reduction"])
def test_a_failure_within_a_collective_on_some_ranks_ends_the_run(ranks, target, everywhere):
    ranks.run(2, within_a_collective, target, everywhere)


def failing(place):
    def fail(*_):
        raise torch.OutOfMemoryError("pretend")

    twins = Twins().step()
    layer = twins.model.blocks[0].down
    hook = layer.register_forward_hook(
        fail if place == "forward" else lambda *args: args[2].register_hook(fail) and None
    )
    with pytest.raises(torch.OutOfMemoryError, match="pretend"):
        twins.opt.backward(loss_of(twins.model, 0))
    hook.remove()
    twins.opt.zero_grad()
    twins.model.double().float()
    twins.step()
    assert all(is_shard(p) for p in twins.model.parameters() if p.ndim)


@pytest.mark.parametrize("place", ["forward", "backward"])
def test_a_run_goes_on_after_an_error_within_a_unit(ranks, place):
    ranks.run(2, failing, place)


def past_the_unit():
    twins = Twins()
    with pytest.raises(RuntimeError, match="reached the shard of 'row'"):
        twins.opt.backward(twins.model.row.full_tensor().square().sum())
    twins.opt.zero_grad()
    twins.model.blocks[0].set_reshard_after_forward(False)
    loss_of(twins.model, 0)
    twins.opt.backward(twins.model.blocks[0].up.bias.square().sum())
    with pytest.raises(RuntimeError, match=r"'blocks\.0\.up\.bias' got a gradient that did not pass through"):
        twins.opt.step()
    twins.opt.zero_grad()
    twins.step()


def test_a_gradient_that_cannot_be_reduced_is_an_error(ranks):
    ranks.run(2, past_the_unit)


def discarding():
    model, rank = Probe(w=(3,)), dist.get_rank()
    opt = sgd(model, zero_stage=3)
    unrelated = Probe(w=(3,)).w
    model.forward = lambda x: (x * (unrelated if rank else model.w)).sum()
    opt.backward(model(torch.ones(3)), weight=2)
    model.zero_grad()  # the second rank used no weight, and must still forget its loss's weight
    opt.backward(model(torch.ones(3)))
    assert_equal(opt.full_grad(model.w), torch.full((3,), 0.5))
    if rank:
        opt.zero_grad()
    with pytest.raises(RuntimeError, match="only some have discarded"):
        opt.step()


def test_all_ranks_or_none_may_discard_what_has_been_summed(ranks):
    ranks.run(2, discarding)


class Penalised(nn.Linear):
    def forward(self, x):
        output = super().forward(x).tanh()
        self.penalty = self.weight.square().sum()  # newer than the output, so backward reaches it first
        return output


def beside_the_output():
    def loss(net):
        return net(torch.ones(2, 4)).sum() + net[0].penalty + net[1].penalty

    torch.manual_seed(0)
    plain = nn.Sequential(Penalised(4, 4), Penalised(4, 4))
    opt = sgd(model := copy.deepcopy(plain), zero_stage=3)
    x = torch.ones(2, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"create_graph=True.*zero_stage=2"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    opt.zero_grad()
    opt.backward(loss(model))
    loss(plain).backward()
    torch.testing.assert_close([opt.full_grad(p) for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_a_penalty_on_a_weight_works_and_one_on_a_gradient_is_refused(ranks):
    ranks.run(2, beside_the_output)


def frozen_while_gathered():
    opt = sgd(model := nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), zero_stage=3, shard_units=[])
    before = opt.export(rank0_only=False)
    model(torch.ones(4))  # with no backward, so the root stays gathered
    model[0].requires_grad_(False)
    for _ in range(2):
        opt.minimize(model(torch.ones(4)).sum())
    after = opt.export(rank0_only=False)
    assert [after[name].equal(before[name]) for name in ("0.weight", "1.weight")] == [True, False]


def test_freezing_a_gathered_weight_reaches_its_shard(ranks):
    ranks.run(2, frozen_while_gathered)


def test_a_loaded_table_of_bytes_may_hold_any_value(tmp_path):
    def table():
        model = nn.Linear(4, 4)
        model.register_buffer("table", torch.arange(256).to(torch.uint8))
        return model

    save_file(table().state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = table()
    opt = sgd(model)
    opt.load_weights(tmp_path)
    assert not opt.minimize(model(torch.ones(4)).sum()).skipped and model.table.tolist() == list(range(256))
