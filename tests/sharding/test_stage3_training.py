"""Stage 3 gives the norms and weights of one process."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
from reference import ROUNDOFF, Probe, assert_close, assert_equal, exact_gradient, masters, stock_step, weights
from sharded_models import Block, Net, Twins, adamw, build, is_shard, loss_of, momentum, train
from small import summary_entry, summary_stage
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import halfstep


@pytest.mark.parametrize(("name", "world"), [("llama", 3), ("lora", 2), ("experts", 4), ("resnet", 2)])
@pytest.mark.sampled(2)
def test_models_train_as_in_one_process(ranks, name, world):
    """check_every_world.py has the other pairs."""
    ranks.run(world, train, name)


def split_blocks(mesh, model):
    for block in model.blocks:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    # Each rank normalises some of the positions, so this weight's gradient is a partial sum along tp.
    norm, tp = model.blocks[0].norm, mesh["tp"]
    norm.register_forward_pre_hook(lambda _, x: DTensor.from_local(x[0], tp).redistribute(placements=[Shard(1)]))
    parallelize_module(norm, tp, SequenceParallel())
    norm.register_forward_hook(lambda *args: args[2].full_tensor())


def by_hand(mesh, model, **options):
    scalars = {block.gain for block in model.blocks}
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh, ignored_params=scalars, **options)


def on_a_mesh(names, shards_by_hand, path):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    data_dims = tuple(name for name in names if name != "tp")

    def prepare(model):
        if "tp" in names:
            split_blocks(mesh, model)
        if shards_by_hand:
            by_hand(mesh[data_dims], model)

    torch.manual_seed(0)
    data = (mesh.get_local_rank("dp"), 2) if "tp" in names else None
    settings = {"zero_stage": None} if shards_by_hand else {"mesh": mesh}
    twins = Twins(Net(partial(Block, hidden=10)), adamw, prepare, data, **settings)
    assert summary_stage(twins.opt) == 3
    twins.step().validate().step(micro_batches=2)
    twins.opt.check_replicas()
    twins.opt.save(path)
    exported = twins.opt.export(rank0_only=False)
    assert_close(exported, dict(twins.plain.state_dict()))

    model, _ = twins.opt.unwrap()
    assert isinstance(model, FSDPModule) == shards_by_hand
    assert_close(loss_of(model, 0), loss_of(twins.plain, 0))
    other = Twins(Net(partial(Block, hidden=10)), adamw, plain=twins.plain, zero_stage=1)
    other.opt.load(path)
    other.stock, other.steps = twins.stock, 2
    assert_equal(other.opt.export(rank0_only=False), exported)
    other.step()


@pytest.mark.parametrize("shards_by_hand", [False, True])
@pytest.mark.parametrize("names", [("dp", "tp"), ("dp_replicate", "dp_shard")], ids="-".join)
@pytest.mark.sampled(2)
def test_meshes_train_as_one_process(ranks, tmp_path, names, shards_by_hand):
    ranks.run(4, on_a_mesh, names, shards_by_hand, tmp_path)


def with_a_policy(storage):
    """As torchtitan shards: a bf16 policy, units of several modules, and a weight cut along its columns."""
    mesh, policy = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, rank = Stack(), dist.get_rank()
    plain = copy.deepcopy(model)
    options = {"mesh": mesh, "mp_policy": policy}
    fully_shard(model.first, shard_placement_fn=lambda _: Shard(1), reshard_after_forward=False, **options)
    fully_shard([model.second, model.third], **options)
    fully_shard(model, **options)
    model(0)  # FSDP2 has now fixed its types, and holds some weights gathered
    model.first.reshard()
    stock = adamw(plain.parameters())
    opt = halfstep.Optimizer(model, adamw(model.parameters()), precision="bf16", storage=storage)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16 if storage == "master" else torch.float32}
    for step in range(2):
        opt.minimize(model(step, rank))
        (plain(step, 0) / 2 + plain(step, 1) / 2).backward()
        stock_step(stock)
        assert_close(masters(opt, model), weights(plain), 1e-6)
        with torch.no_grad():
            assert_close(model(0), copy.deepcopy(plain).bfloat16()(0), ROUNDOFF["bf16"])
    assert opt.unwrap()[0] is model
    assert_close({name: p.full_tensor() for name, p in model.named_parameters()}, weights(plain), 1e-6)


class Part(Probe):
    def forward(self, *key):
        return super().forward(w=exact_gradient(self.w.shape, *key).to(self.w.device))


class Stack(nn.Module):
    """Its gradients are exact in every precision."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (Part(seed, w=(3 + seed, 4)) for seed in range(3))

    def forward(self, *key):
        return self.first(1, *key) + self.second(2, *key) + self.third(3, *key)


@pytest.mark.parametrize("storage", ["master", "fp32"])
def test_a_model_that_the_user_sharded_keeps_its_policy(ranks, storage):
    ranks.run(2, with_a_policy, storage)


def with_blocks_wrapped(how):
    def prepare(model):
        for at, block in enumerate(model.blocks):
            if how == "compiled":
                model.blocks[at] = torch.compile(block, backend="aot_eager", fullgraph=True)
            else:
                model.blocks[at] = checkpoint_wrapper(block, checkpoint_impl=how)

    twins = Twins(prepare=prepare)
    assert all(isinstance(block, FSDPModule) for block in twins.model.blocks)
    twins.step().validate().step(micro_batches=2)


@pytest.mark.parametrize("how", ["compiled", *CheckpointImpl], ids=str)
def test_compiled_and_checkpointed_blocks(ranks, how):
    ranks.run(2, with_blocks_wrapped, how)


def generating(name):
    twins = Twins(build(name))
    twins.model.gradient_checkpointing_enable()
    prompt = torch.tensor([[3, 4 + dist.get_rank()]])
    options = {"input_ids": prompt, "max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    for _ in range(2):
        with torch.inference_mode():  # the first gather of all
            assert_close(twins.model.eval().generate(**options).logits, twins.plain.generate(**options).logits)
        assert all(map(is_shard, twins.model.train().parameters()))
        twins.step()


@pytest.mark.parametrize("name", ["llama", "lora"])
def test_generate_between_steps(ranks, name):
    ranks.run(2, generating, name)


def past_the_roots_forward():
    """As a LightningModule's step or a chunked loss does, and with two forwards before one backward."""

    def loss(model, *key):
        ids = torch.randint(13, (3,), generator=torch.Generator().manual_seed(hash(key) % 2**31))
        return (model.blocks[1](model.embed(ids)) @ model.head.weight.T).square().mean()

    twins, rank = Twins(), dist.get_rank()
    for step, losses in enumerate([[loss], [loss_of, loss_of], [loss_of, loss], [loss]]):
        sum(each(twins.model, step, at, rank) for at, each in enumerate(losses)).backward()
        sum(each(twins.plain, step, at, r) / 2 for at, each in enumerate(losses) for r in (0, 1)).backward()
        twins.finish()


def test_parts_of_the_model_may_be_called_directly(ranks):
    ranks.run(2, past_the_roots_forward)


def with_habits():
    def prepare(model):
        model.row.register_hook(lambda grad: 2 * grad)
        model.row.mark = "kept"

    twins = Twins(prepare=prepare)
    twins.plain.row.register_hook(lambda grad: 2 * grad)
    model, opt, schedule = twins.model, twins.opt, torch.optim.lr_scheduler.StepLR(twins.inner, 1, 0.5)
    assert model.row.mark == "kept"
    twins.step()
    schedule.step()
    twins.stock.param_groups[0]["lr"] /= 2

    opt.backward(loss_of(model, 7))
    loss_of(model, 8)  # no backward follows, so the root stays gathered
    gathered = model.embed.weight
    assert not is_shard(gathered)
    assert_close(opt.full_param(gathered), twins.plain.embed.weight.detach())
    loss_of(model, 8)
    model.zero_grad()
    twins.step()

    loss_of(model, 8)
    with torch.no_grad():
        model.row.zero_(), twins.plain.row.zero_()
    twins.check()
    twins.step()
    for each in (model, twins.plain):
        nn.init.constant_(each.row, 0.5)
    twins.step()
    shard = twins.inner.param_groups[0]["params"][0]
    loss_of(model, 8)
    with torch.no_grad():
        shard.zero_(), twins.plain.row.zero_()
    twins.step()
    for each in (model, twins.plain):
        each.load_state_dict(build(seed=5).state_dict())
    twins.validate().step()

    opt.backward(loss_of(model, 9), inputs=model.blocks[1].up.weight)
    assert list(opt.grad_norms()) == ["blocks.1.up.weight"]


def test_hooks_schedulers_and_a_root_that_stays_gathered(ranks):
    ranks.run(2, with_habits)


def with_units():
    def units(model=None, **settings):
        twins = Twins(model, **settings).step()
        whole = [name for name, p in twins.model.named_parameters() if not is_shard(p) and p.ndim]
        return [name for name, module in twins.model.named_modules() if isinstance(module, FSDPModule)], whole

    blocks = ["", "blocks.0", "blocks.1"]
    assert units() == units(shard_units=[Block]) == units(shard_units="blocks.*") == (blocks, [])
    assert units(shard_units=["blocks"]) == (blocks, [])
    assert units(shard_units=[]) == ([""], [])
    assert units(shard_units=["embed", "head", "*.up"]) == (["", "blocks.0.up", "blocks.1.up"], [])
    assert units(build("llama")) == (["", "model.layers.0", "model.layers.1"], [])
    torch.manual_seed(0)
    tied = Net()
    tied.blocks[1].up.weight = tied.blocks[0].up.weight
    assert units(tied) == (blocks, ["blocks.0.up.weight"])

    model = build()
    opt = halfstep.Optimizer(
        model, adamw(model.parameters()), precision="bf16", storage="master", zero_stage=3, keep_fp32=["*0.norm"]
    )
    kept = {name: p.dtype for name, p in model.named_parameters() if p.ndim and not is_shard(p)}
    assert kept == {"blocks.0.norm.weight": torch.float32, "blocks.0.norm.bias": torch.float32}
    assert re.findall(r"\d+", summary_entry(opt, "units")) == ["3", "186", "16"]


def test_which_modules_are_units(ranks):
    ranks.run(2, with_units)


class Layers(nn.Sequential):
    """With an input of three dimensions, a linear layer's output is a view."""

    def __init__(self):
        layers = [layer for _ in range(2) for layer in (nn.Linear(5, 5), nn.ReLU(inplace=True))]
        super().__init__(nn.Embedding(13, 5), *layers)

    def forward(self, input_ids, labels):
        return super().forward(input_ids).square().mean()


def changed_in_place():
    torch.manual_seed(0)
    assert isinstance(Twins(Layers()).step().step().model[1], FSDPModule)


def test_a_units_output_may_be_changed_in_place(ranks):
    ranks.run(2, changed_in_place)


def test_one_rank_shards_nothing():
    twins = Twins(shard_units=[Block]).step().step(micro_batches=2)
    assert summary_stage(twins.opt) == 3
    assert not any(map(is_shard, twins.model.parameters()))


def summed_in_fp32():
    """256 + 1 + 1 is 256 if it is summed in bf16, and so is 256 + 1 if that is kept in bf16."""
    model, rank = Probe(w=(3,)), dist.get_rank()
    opt = halfstep.Optimizer(model, momentum(model.parameters()), precision="bf16", storage="master", zero_stage=3)
    opt.backward(model(w=torch.full((3,), [256.0, 1, 1][rank])))
    assert_close(opt.full_grad(model.w) * 3, torch.full((3,), 258.0))
    opt.zero_grad()
    opt.backward(model(w=torch.full((3,), [256.0, 1, 0][rank])), sync=False)
    opt.backward(model(w=torch.full((3,), [0.25, 0, 0][rank])))
    assert_close(opt.full_grad(model.w) * 3, torch.full((3,), 257.25))


def test_sums_are_formed_in_fp32_and_accumulated_ones_stay_so(ranks):
    ranks.run(3, summed_in_fp32)


def on_small_meshes():
    """Sharded by hand over one rank, and by halfstep along cp. A dropped wrapper leaves its shards."""
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp_replicate", "dp_shard"))
    Twins(prepare=partial(by_hand, mesh)).step().step(micro_batches=2)
    twins = Twins(mesh=init_device_mesh("cpu", (2,), mesh_dim_names=("cp",)), rule=partial(torch.optim.SGD, lr=0.1))
    model, plain = twins.step().model, twins.plain
    del twins
    twins = Twins(model, plain=plain, zero_stage=None).step()
    assert not any(map(is_shard, twins.opt.unwrap()[0].parameters()))


def test_shards_of_one_rank_and_wrapping_again(ranks):
    ranks.run(2, on_small_meshes)
