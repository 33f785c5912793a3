"""In and out of plain PyTorch: state dicts, torch's own checkpoints, export and unwrap."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import collective_log, device
from internals import as_on_nccl, checkpoint_reader
from reference import (
    Probe,
    assert_close,
    assert_equal,
    exact_gradient,
    masters,
    stock_step,
    two_groups,
    weights,
)
from small import NARROW
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import halfstep

SHAPES = {"a": (7, 5), "b": (9,), "c": (4, 3), "d": ()}
RULES = {
    "adamw": lambda m: torch.optim.AdamW(two_groups(m, lr=0.01), lr=0.05),
    "sgd": lambda m: torch.optim.SGD(m.parameters(), lr=0.05, momentum=0.9, dampening=0.5),
    "rprop": lambda m: torch.optim.Rprop(m.parameters()),  # zeros are not its fresh state
    "adafactor": lambda m: torch.optim.Adafactor(m.parameters(), lr=0.05),
}


def loss_at(model, step):
    """`c` gets its first gradient at step 2."""
    shapes = {name: shape for name, shape in SHAPES.items() if name != "c" or step >= 2}
    on = next(model.parameters()).device
    return model(**{name: exact_gradient(shape, step, i).to(on) for i, (name, shape) in enumerate(shapes.items())})


def wrapped(rule="adamw", seed=0, steps=(), precision="bf16", **settings):
    model = Probe(seed, **SHAPES).to(device)
    opt = halfstep.Optimizer(model, RULES[rule](model), precision=precision, bucket_mb=5e-5, **NARROW | settings)
    return model, train(model, opt, steps)


def train(model, opt, steps):
    for step in steps:
        loss = loss_at(model, step)
        if isinstance(opt, halfstep.Optimizer):
            opt.minimize(loss)
        else:
            loss.backward()
            stock_step(opt)
    return opt


def plain_run(rule, steps):
    model = Probe(0, **SHAPES)
    return model, train(model, RULES[rule](model), range(steps))


def through_torchs_checkpoint(path, steps):
    results = {}
    for rule in RULES:
        model, opt = wrapped(rule, seed=steps.start)
        with warnings.catch_warnings(action="ignore"):
            if steps.start:
                dcp.load({"opt": opt}, checkpoint_id=path / f"{rule}{steps.start}")
            train(model, opt, steps).check_replicas()
            if rule == "sgd":
                dcp.async_save({"opt": opt}, checkpoint_id=path / f"{rule}{steps.stop}").result()
            else:
                dcp.save({"opt": opt}, checkpoint_id=path / f"{rule}{steps.stop}")
        results[rule] = masters(opt, model)
    return results


def test_the_wrapper_is_a_stateful_that_reshards_into_a_fresh_one(ranks, tmp_path):
    for world, steps in [(2, range(1)), (1, range(1, 2)), (3, range(2, 4))]:
        expected = {rule: weights(plain_run(rule, steps.stop)[0]) for rule in RULES}
        assert_close(ranks.run(world, through_torchs_checkpoint, tmp_path, steps), [expected] * world)


def stages_through_torchs_checkpoint(path, step):
    """Each stage has its own rate in its only group. One rank has the same rates in two groups."""
    model, rates = Probe(step, a=(7, 5), b=(9,)), {"a": 0.1, "b": 0.01}
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("pp",))
    if dist.get_world_size() > 1:
        delattr(model, "ba"[dist.get_rank()])
    groups = [{"params": [p], "lr": 9.0 if step else rates[name]} for name, p in model.named_parameters()]
    opt = halfstep.Optimizer(model, torch.optim.AdamW(groups), precision="bf16", storage="master", mesh=mesh)
    if step:
        dcp.load({"opt": opt}, checkpoint_id=path / str(step - 1))
    opt.minimize(model(**{name: exact_gradient(p.shape, step) for name, p in model.named_parameters()}))
    dcp.save({"opt": opt}, checkpoint_id=path / str(step))
    return opt.export()


def test_pipeline_stages_keep_their_own_options_in_torchs_checkpoint(ranks, tmp_path):
    plain = Probe(0, a=(7, 5), b=(9,))
    stock = torch.optim.AdamW([{"params": [plain.a], "lr": 0.1}, {"params": [plain.b], "lr": 0.01}])
    for step, world in enumerate((2, 1, 2)):
        plain(**{name: exact_gradient(p.shape, step) for name, p in plain.named_parameters()}).backward()
        stock_step(stock)
        assert_close(ranks.run(world, stages_through_torchs_checkpoint, tmp_path, step)[0], weights(plain))


def round_trips():
    for rule, precision in (("adamw", "fp16"), ("adafactor", "bf16")):
        model, opt = wrapped(rule, steps=range(2), precision=precision, loss_scale=halfstep.LossScale(8))
        calls = len(collective_log())
        snapshot, kept = copy.deepcopy((opt.state_dict(), model.state_dict()))
        if dist.get_rank() == 0:
            opt.load_state_dict(opt.state_dict())
        assert len(collective_log()) == calls
        expected = masters(train(model, opt, range(2, 4)), model)
        opt.load_state_dict(snapshot)
        model.load_state_dict(kept)
        opt.check_replicas()
        assert_equal(masters(train(model, opt, range(2, 4)), model), expected)
        with pytest.raises(RuntimeError, match=r"opt\.save"):
            torch.save(snapshot, io.BytesIO())
    with pytest.raises(ValueError, match="saved with Adafactor"):
        wrapped("sgd")[1].load_state_dict(snapshot)
    with pytest.raises(ValueError, match="another rank or layout"):
        wrapped("adafactor", zero_stage=0)[1].load_state_dict(snapshot)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_ranks_state_dict_needs_no_peer_and_refuses_pickling(ranks, where):
    ranks.run(2, as_on_nccl, round_trips, strict=True, device=where)


def pickled_in_either_order():
    model, opt = wrapped(steps=range(3), zero_stage=0)
    torch.save({"model": model.state_dict(), "opt": opt.state_dict()}, file := io.BytesIO())
    expected = masters(train(model, opt, range(3, 5)), model)
    for order in (("model", "opt"), ("opt", "model")):
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        fresh = dict(zip(("model", "opt"), wrapped(seed=1)))  # sharded, this time
        for name in order:
            fresh[name].load_state_dict(saved[name])
        assert_equal(masters(train(*fresh.values(), range(3, 5)), fresh["model"]), expected)


def test_an_unsharded_state_dict_pickles_and_keeps_low_bits_in_either_order(ranks):
    ranks.run(2, pickled_in_either_order)


def weights_before_or_after_load(path):
    model, opt = wrapped(steps=range(2))
    opt.save(path)
    for first in (True, False):
        other, fresh = wrapped(seed=1)
        if first:
            other.load_state_dict(model.state_dict())
        fresh.load(path)
        if not first:
            other.load_state_dict(model.state_dict())
        assert_equal(masters(fresh, other), masters(opt, model))


def test_loading_the_weights_as_well_keeps_low_bits(ranks, tmp_path):
    ranks.run(2, weights_before_or_after_load, tmp_path)


def from_stock():
    for rule in RULES:
        plain, stock = plain_run(rule, 2)
        stock.param_groups[0]["lr"] *= 2
        model, opt = wrapped(rule, seed=1, steps=range(3))
        model.load_state_dict(plain.state_dict())
        opt.load_state_dict(stock.state_dict())
        train(plain, stock, range(2, 4))
        assert_close(masters(train(model, opt, range(2, 4)), model), weights(plain))
    model, opt = wrapped("sgd")
    with pytest.raises(ValueError, match="another optimizer class than SGD"):
        opt.load_state_dict(plain_run("rprop", 1)[1].state_dict())
    with pytest.raises(ValueError, match=r"groups of \[2, 2\]"):
        opt.load_state_dict(plain_run("adamw", 1)[1].state_dict())
    with pytest.raises(ValueError, match="not an optimizer's state dict"):
        opt.load_state_dict(model.state_dict())
    wrong = plain_run("sgd", 3)[1].state_dict()
    wrong["state"][2]["momentum_buffer"] = torch.zeros(3, 4)
    with pytest.raises(ValueError, match=r"shape \(3, 4\) for 'c'"):
        opt.load_state_dict(wrong)
    assert not opt.unwrap()[1].state


def test_a_stock_state_dict_loads_at_full_precision(ranks):
    ranks.run(2, from_stock)


def test_state_dict_hooks_run():
    _, opt = wrapped()
    seen = []
    opt.register_state_dict_pre_hook(lambda o: seen.append(o is opt))
    opt.register_state_dict_post_hook(lambda _, state: {"inner": state})
    opt.register_load_state_dict_pre_hook(lambda _, state: state["inner"])
    opt.register_load_state_dict_post_hook(lambda _: seen.append("loaded"))
    opt.load_state_dict(state := opt.state_dict())
    assert (list(state), seen) == (["inner"], [True, "loaded"])


class Net(nn.Module):
    """Tied, frozen, batch norm, extra state, and buffers that are replaced, added, expanded and not saved."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.frozen, self.norm = nn.Embedding(5, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        self.frozen.requires_grad_(False).weight.data = self.frozen.weight.data.bfloat16().float()
        self.frozen.bias.data.zero_()
        self.register_buffer("average", torch.zeros(4))
        self.register_buffer("mask", torch.rand(3) > 0.5)
        self.register_buffer("cache", torch.zeros(2), persistent=False)
        self.calls = 0

    def forward(self, tokens):
        hidden = self.norm(self.frozen(self.embed(tokens)))
        if self.training:
            self.calls += 1
            self.average = (self.average + hidden.detach()[0].float()) / 2
        return self.head(hidden + self.average.to(hidden.dtype))

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def wrapped_net(seed, steps=0, **settings):
    model = Net(seed).to(device)
    groups = [{"params": [*model.embed.parameters(), *model.norm.parameters()]}, {"params": model.frozen.parameters()}]
    opt = halfstep.Optimizer(model, torch.optim.AdamW(groups, lr=0.1), precision="bf16", **NARROW | settings)
    for step in range(steps):
        opt.minimize(model((torch.arange(3, device=device) + step + dist.get_rank()) % 5).square().mean())
    return model, opt


def whole_model(path):
    model, opt = wrapped_net(0, steps=2)
    opt.save(path)
    exported = opt.export(rank0_only=False)
    assert_equal(exported["head.weight"], opt.full_param(model.embed.weight).cpu())
    assert exported["_extra_state"] == {"calls": 2}
    if dist.get_rank() == 0:
        assert_equal(exported["average"], model.average.cpu())
    assert list(opt.export(trainable_only=True, rank0_only=False)) == [
        *("embed.weight", "norm.weight", "norm.bias", "head.weight")
    ]
    halved = opt.export(dtype=torch.bfloat16, rank0_only=False)
    assert_equal(halved["norm.weight"], exported["norm.weight"].bfloat16())
    assert_equal(halved["norm.running_var"], exported["norm.running_var"])
    with pytest.raises(TypeError, match="floating-point torch dtype"):
        opt.export(dtype="bf16")

    other, resumed = wrapped_net(1)
    resumed.load(path)
    assert_equal(resumed.export(rank0_only=False), exported)
    assert_equal(other.average.cpu(), exported["average"])
    assert set(resumed.unwrap()[1].state) == {other.embed.weight, *other.norm.parameters()}
    return exported, other.eval()(torch.arange(5, device=device)).detach()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_export_and_torchs_tools_give_the_plain_model(ranks, tmp_path, where):
    (exported, outputs), second = ranks.run(2, as_on_nccl, whole_model, tmp_path / "run", device=where, strict=True)
    assert_equal(second[0], exported)
    fresh = Net(seed=2)
    fresh.load_state_dict(exported, strict=True)
    assert_close(fresh.eval()(torch.arange(5)).detach(), outputs)

    with warnings.catch_warnings(action="ignore"):
        dcp_to_torch_save(tmp_path / "run", tmp_path / "one.pt")
        dcp.load({"model": (fresh := Net(seed=3))}, checkpoint_id=tmp_path / "run", no_dist=True)
    assert_equal(dict(fresh.state_dict()), exported)
    converted = torch.load(tmp_path / "one.pt", weights_only=True)
    assert converted["optimizer"]["state"]["embed.weight"]["exp_avg"].shape == (5, 4)
    torch.testing.assert_close(converted["model"], exported, atol=0, rtol=0, check_dtype=False)

    with checkpoint_reader()(tmp_path / "run") as checkpoint:
        checkpoint.verify()
        read, specs, described = dict(checkpoint.weights()), checkpoint.weight_specs(), checkpoint.describe()
    assert_equal(read, {name: value for name, value in converted["model"].items() if name != "_extra_state"})
    assert specs == {name: (value.dtype, value.shape) for name, value in read.items()}
    assert (described["steps"], described["optimizers"], described["ranks"]) == (2, ["AdamW"], 2)
    assert (described["elements"]["trained"], described["elements"]["frozen"]) == (28, 20)


def unwraps():
    for rule in RULES:
        model, opt = wrapped(rule, steps=range(2), overlap_gather=True)
        given_back, stock = opt.unwrap()
        assert given_back is model and "forward" not in vars(model)
        plain, reference = plain_run(rule, 2)
        assert_close(weights(model), weights(plain))
        torch.testing.assert_close(stock.state_dict()["state"], reference.state_dict()["state"], check_device=False)
        assert all(p.untyped_storage().nbytes() == p.nbytes for p in model.parameters())
        train(model, stock, range(2, 4))
        assert_close(weights(model), weights(plain_run(rule, 4)[0]))
    with pytest.raises(RuntimeError, match="unwrapped"):
        opt.step()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_run_goes_on_without_halfstep(ranks, where):
    ranks.run(2, as_on_nccl, unwraps, device=where, strict=True)


def rewraps():
    settings = {"precision": "fp16", "storage": "stochastic", "loss_scale": halfstep.LossScale(8, growth_interval=3)}
    model, opt = wrapped(steps=range(4), **settings)
    other, second = wrapped(steps=range(2), **settings)
    second.backward(loss_at(other, 0))
    with pytest.raises(RuntimeError, match="between a backward and its step"):
        second.unwrap()
    second.zero_grad()
    _, stock = second.unwrap()
    other.added = nn.Parameter(torch.ones(3))
    stock.add_param_group({"params": [other.added]})
    second = halfstep.Optimizer([other], [stock], **NARROW | settings)
    assert second.unwrap() == ([other], [stock])
    second = train(other, halfstep.Optimizer(other, stock, **NARROW | settings), range(2, 4))
    assert_equal(weights(other), weights(model) | {"added": torch.ones(3).half()})
    assert second.loss_scale == opt.loss_scale == 16


def test_wrapping_again_carries_on_exactly(ranks):
    ranks.run(2, rewraps)


def split_weights(path):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plain = Probe(a=(7, 5))
    reference = torch.optim.AdamW(plain.parameters(), lr=0.1)
    for step in range(2):
        model = Probe(step, a=(7, 5))
        model.a = nn.Parameter(distribute_tensor(model.a.data, mesh["tp"], [Shard(0)]))
        opt = halfstep.Optimizer(
            model, torch.optim.AdamW(model.parameters(), lr=0.1), precision="bf16", storage="master", mesh=mesh
        )
        if step:
            dcp.load({"opt": opt}, checkpoint_id=path)
        gradient = exact_gradient((7, 5), step)
        opt.minimize((model.a.to_local().float() * gradient.chunk(2)[mesh["tp"].get_local_rank()]).sum())
        plain(a=gradient).backward()
        stock_step(reference)
        if not step:
            dcp.save({"opt": opt}, checkpoint_id=path)
    _, stock = opt.unwrap()
    model.a.grad, plain.a.grad = distribute_tensor(gradient, mesh["tp"], [Shard(0)]), gradient
    stock.step()
    reference.step()
    assert_close(model.a.full_tensor().detach(), plain.a.detach())


def test_split_weights_pass_through_torchs_checkpoint_and_unwrap(ranks, tmp_path):
    ranks.run(4, split_weights, tmp_path)


def test_saving_one_layer_does_not_save_the_others(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model = nn.Sequential(nn.Linear(300, 300), nn.Linear(2, 2))
    opt = halfstep.Optimizer(model, torch.optim.AdamW(model.parameters()), precision="bf16", storage="master")
    for get in (model.state_dict, opt.export, lambda: opt.unwrap()[0].state_dict()):
        state = get()
        torch.save({name: state[name] for name in ("1.weight", "1.bias")}, tmp_path / "tiny.pt")
        assert (tmp_path / "tiny.pt").stat().st_size < 4000
        assert safetensors.load(safetensors.save(state)).keys() == state.keys()


def export_beyond_fp16():
    model = Probe(a=(40,))
    model.a.data[-1] = 1e6
    opt = halfstep.Optimizer(model, torch.optim.SGD(model.parameters()), precision="bf16", storage="master")
    with pytest.raises(ValueError, match=r"'a' has values too large for torch.float16"):
        opt.export(dtype=torch.float16)
    assert opt.export(dtype=torch.bfloat16, rank0_only=False)["a"].isfinite().all()
    assert_equal(opt.export(dtype=torch.float32, rank0_only=False), masters(opt, model))


def test_an_export_that_would_overflow_raises_on_every_rank(ranks):
    ranks.run(2, export_beyond_fp16)
