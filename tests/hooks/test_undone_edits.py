"""An edit that is undone leaves no trace, if it came and went by loads or by edits. Neither does a cast."""

import copy
import itertools
import signal
from unittest import mock

import harness
import pytest
import torch
import torch.distributed as dist
from internals import as_on_nccl
from reference import DTYPES, Probe, assert_equal, batch, masters, mlp, weights
from sampling import cases
from small import TINY_BUCKETS, adamw, rank_and_world, sgd, summary_rows
from torch import nn

import halfstep


def loss(model, step):
    x, y = (tensor.to(harness.device) for tensor in batch(step, rank_and_world()[0]))
    return (model(x) - y).square().mean()


def trained(between=None, within=None, **options):
    """The masters after steps too small for 16 bits to show, with something done between or within them."""
    model = mlp().to(harness.device)
    opt = sgd(model, lr=1e-4, bucket_mb=TINY_BUCKETS, loss_scale=None, **{"fuse_wgrad": True} | options)
    for step in range(3):
        opt.backward(loss(model, step), sync=False)
        if within:
            within(model, opt)
        opt.backward(loss(model, -step))
        opt.step()
        if between:
            between(model, opt)
    return masters(opt, model), summary_rows(opt)[0]["masters"]


def by_load(model, values):
    model.load_state_dict(values)


def by_wide_load(model, values):
    model.load_state_dict({name: value.float() * (1 + 2**-13) for name, value in values.items()})


def by_copy(model, values):
    with torch.no_grad():
        for name, p in model.named_parameters():
            p.copy_(values[name])


def by_data(model, values):
    for name, p in model.named_parameters():
        p.data.copy_(values[name])


def by_assignment(model, values):
    for name, p in model.named_parameters():
        p.data = values[name].clone()


LOOKS = {
    "nothing": lambda model, opt: None,
    "full_param": lambda model, opt: masters(opt, model),
    "export": lambda model, opt: opt.export(),
    "state_dict": lambda model, opt: opt.state_dict(),
    "gradient": lambda model, opt: (opt.backward(loss(model, 9)), opt.grad_norms(), opt.zero_grad()),
}
WAYS = [(by_load, by_load), (by_wide_load, by_load), *itertools.product((by_copy, by_data, by_assignment), repeat=2)]


def undisturbed(look, **options):
    """After a round that was discarded, the next gradients are added up before they are rounded for the wire."""
    return trained(look if look is LOOKS["gradient"] else None, **options)


def in_and_out(sample):
    for case in sample:

        def validate(model, opt, case=case):
            kept, (way_in, way_out) = copy.deepcopy(model.state_dict()), WAYS[case["ways"]]
            # Some weights stay as they are, as in an average that has converged for them.
            way_in(model, {name: value * (1 - 0.1 * (value.ndim - 1)) for name, value in kept.items()})
            LOOKS[case["look"]](model, opt)
            way_out(model, kept)

        options = {key: case[key] for key in ("precision", "zero_stage", "overlap_gather")}
        assert_equal(trained(validate, **options), undisturbed(LOOKS[case["look"]], **options))


@pytest.mark.parametrize("world", [0, 2])
@pytest.mark.sampled(2)
def test_other_weights_in_and_out_leave_no_trace_and_no_copy(ranks, world):
    options = {"precision": ["bf16", "fp16"], "zero_stage": [0, 1, 2], "overlap_gather": [False, True]}
    sample = cases(ways=list(range(len(WAYS))), look=list(LOOKS), **options)
    ranks.run(world, in_and_out, sample, timeout=180)


def undone_in_one_ranks_part():
    """The loads change only the first row, which one rank owns."""

    def validate(model, opt):
        kept = copy.deepcopy(model.state_dict())
        (other := model[0].weight.detach().float())[0] /= 2
        model.load_state_dict({"0.weight": other}, strict=False)
        by_load(model, kept)
        opt.state_dict()

    for precision in ("bf16", "fp16"):
        options = {"precision": precision, "zero_stage": 1}
        assert_equal(trained(validate, **options), trained(**options))


def test_a_load_that_changes_one_ranks_part_is_undone_on_all(ranks):
    ranks.run(2, undone_in_one_ranks_part)


def up_and_back(model, opt):
    dtype = next(model.parameters()).dtype
    model.float().to(dtype)


def one_layer_up_and_back(model, opt):
    up_and_back(model[3], opt)


def up_and_back_to_the_same_memory(model, opt):
    opt.wait_for_params()
    for p in model.parameters():
        home = p.data
        p.data = home.float()
        p.data = home


def zeroed_and_up_and_back(model, opt):
    opt.zero_grad(set_to_none=False)
    up_and_back_to_the_same_memory(model, opt)


def shared(model, opt):
    opt.wait_for_params()
    model.share_memory()


def evaluated_in_fp64(model, opt):
    dtype = next(model.parameters()).dtype
    with torch.no_grad():
        model.double()(torch.ones(1, 6, dtype=torch.float64, device=harness.device))
    model.to(dtype)


def casts(precision):
    for stage in (0, 1, 2):
        expected = trained(precision=precision, zero_stage=stage)
        for cast in (up_and_back, one_layer_up_and_back, shared, evaluated_in_fp64):
            assert_equal(trained(cast, cast, precision=precision, zero_stage=stage), expected)
        unfused = {"precision": precision, "zero_stage": stage, "fuse_wgrad": False}  # fused, a product may stay fp32
        for cast in (up_and_back_to_the_same_memory, zeroed_and_up_and_back):
            assert_equal(trained(cast, **unfused), trained(**unfused))


@pytest.mark.parametrize(("world", "precision"), [(0, "fp16"), (2, "bf16"), (0, "fp32")])
@pytest.mark.sampled(3)
def test_a_cast_that_is_undone_loses_no_gradient(ranks, world, precision):
    ranks.run(world, casts, precision)


def test_an_unseen_cast_within_a_window_is_refused_and_the_next_window_is_right():
    model = Probe(w=(2,))
    opt = sgd(model, precision="fp16", loss_scale=8)
    opt.backward(model(w=1.0))
    up_and_back_to_the_same_memory(model, opt)
    with pytest.raises(RuntimeError, match=r"'w' was given another type.*zero_grad\(\)"):
        opt.backward(model(w=1.0))
    opt.zero_grad()
    for _ in range(2):
        opt.backward(model(w=1.0))
    assert opt.full_grad(model.w).tolist() == [2, 2]


def off_the_card_and_back():
    def move(model, opt):
        model.cpu().cuda()

    assert_equal(trained(move, move, precision="bf16"), trained(precision="bf16"))
    model = mlp()
    opt = sgd(model, precision="bf16") if not dist.is_initialized() else None
    if opt:
        with pytest.raises(RuntimeError, match=r"on cpu to .* on cuda:0.*move.*before wrapping"):
            loss(model.cuda(), 0)
        opt.unwrap()
        assert not sgd(model, precision="bf16").minimize(loss(model, 0)).skipped


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:halfstep runs its slower")
@pytest.mark.parametrize("world", [0, 2])
def test_a_move_that_is_undone_works_and_one_that_stays_says_to_move_first(ranks, world):
    ranks.run(world, as_on_nccl, off_the_card_and_back, device="cuda")


def cast_that_stays():
    model, other = mlp(), mlp()
    opt, plain = adamw(model, precision="bf16"), adamw(other, precision="bf16")
    opt.minimize(loss(model, 0)), plain.minimize(loss(other, 0))
    model.float()
    for refused in (lambda: loss(model, 1), opt.step, opt.export):
        with pytest.raises(RuntimeError, match=r"'0.weight' changed after wrapping.*Change it back"):
            refused()
    model.bfloat16()
    opt.minimize(loss(model, 1)), plain.minimize(loss(other, 1))
    model.float()
    (_, stock), (_, expected) = opt.unwrap(), plain.unwrap()
    assert_equal(weights(model), weights(other))
    assert_equal(stock.state_dict()["state"], expected.state_dict()["state"])


def test_a_cast_that_stays_is_refused_before_the_forward_and_both_ways_out_lose_nothing(ranks):
    ranks.run(2, cast_that_stays)


def resized():
    model = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 2))
    opt = adamw(model, precision="bf16")
    opt.minimize(model(torch.arange(4)).sum())
    kept = opt.full_param(model[1].weight)
    model[0].weight.data = torch.ones(6, 8, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match=r"'0.weight' changed after wrapping.*shape \(6, 8\).*unwrap"):
        opt.backward(model(torch.arange(6)).sum())
    _, stock = opt.unwrap()
    assert_equal([model[0].weight.data, model[1].weight.data], [torch.ones(6, 8), kept])
    assert model[1].weight in stock.state and model[0].weight not in stock.state
    assert (
        not halfstep.Optimizer(model, stock, precision="bf16", storage="master")
        .minimize(model(torch.arange(6)).sum())
        .skipped
    )


def test_a_resized_weight_is_named_and_unwrap_is_a_way_out(ranks):
    ranks.run(2, resized)


def edited_differently(precision, stage, path):
    model = Probe(w=(40,), b=(3,))
    opt = sgd(model, lr=2**-14, precision=precision, zero_stage=stage, loss_scale=None)
    opt.minimize(model(w=1.0))
    before, kept = opt.full_param(model.w), model.w.detach().clone()
    with torch.no_grad():
        if dist.get_rank() == 1:
            model.w[0] += 1
    with pytest.raises(RuntimeError, match=r"'w' was edited differently on rank 0 and on rank 1"):
        opt.save(path)
    opt.backward(model(w=1.0))
    with pytest.raises(RuntimeError, match=r"'w' was edited differently.*undo it"):
        opt.step()
    model.w.data.copy_(kept)
    opt.step()
    assert_equal(opt.full_param(model.w), before - 2**-14)
    with opt.temporary_weights(), torch.no_grad():  # where ranks may differ
        model.w.fill_(dist.get_rank())
    opt.minimize(model(w=1.0))
    assert_equal(opt.full_param(model.w), before - 2**-14 - 2**-14)


@pytest.mark.parametrize(("precision", "stage"), [("bf16", 1), ("fp16", 2), ("fp32", 0)])
def test_an_edit_that_only_some_ranks_made_raises_on_all_until_it_is_undone(ranks, tmp_path, precision, stage):
    ranks.run(2, edited_differently, precision, stage, tmp_path)


def on_a_tensor_parallel_mesh():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))

    def run(between):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        opt = sgd(model, lr=1e-4, precision="bf16", mesh=mesh)
        for step in range(3):
            opt.minimize(model(batch(step)[0]).square().mean())
            between(model, opt)
        return masters(opt, model)

    def validate(model, opt):
        kept = copy.deepcopy(model.state_dict())
        model.load_state_dict({name: value * 0.9 for name, value in kept.items()})
        opt.export()
        model.load_state_dict(kept)
        with opt.temporary_weights(), torch.no_grad():
            for p in model.parameters():
                p.mul_(3)

    assert_equal(run(validate), run(lambda *_: None))


def test_undone_edits_leave_no_trace_on_a_mesh(ranks):
    ranks.run(2, on_a_tensor_parallel_mesh)


def add_and_subtract(model, opt):
    with torch.no_grad():
        for p in model.parameters():
            p.add_(noise := torch.randn_like(p)).sub_(noise)


def anything_temporarily(precision, stage):
    def meddle(model, opt):
        with opt.temporary_weights():
            add_and_subtract(model, opt)
            by_wide_load(model, mlp(seed=1).to(DTYPES[precision]).state_dict())
            opt.export()
            model[0].weight.data = torch.ones(3)
            model[3].bias = nn.Parameter(torch.ones(9))
            model.double()

    options = {"precision": precision, "zero_stage": stage, "overlap_gather": stage == 1}
    assert_equal(trained(meddle, **options), trained(**options))


@pytest.mark.parametrize(("precision", "stage"), [("bf16", 1), ("fp16", 2), ("fp32", 0)])
def test_whatever_happens_to_temporary_weights_is_undone(ranks, precision, stage):
    ranks.run(2, anything_temporarily, precision, stage)


def test_temporary_weights_keep_gradients_and_statistics_and_restore_frozen_weights_and_loaded_buffers(tmp_path):
    model = nn.Sequential(nn.Linear(6, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Linear(4, 3))
    opt, before = sgd(model, precision="bf16"), weights(model)
    with pytest.raises(KeyError), opt.temporary_weights():
        model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
        raise KeyError
    assert_equal(weights(model), before)
    assert not model[1].running_mean.any()

    with opt.temporary_weights():
        nn.init.zeros_(model[2].weight), nn.init.ones_(model[2].bias)
        opt.backward(model(batch(0)[0]).square().sum())
        for refused in (opt.step, opt.unwrap, lambda: opt.save(tmp_path), lambda: opt.load(tmp_path)):
            with pytest.raises(RuntimeError, match=r"inside temporary_weights.*after the with block"):
                refused()
    assert model[1].running_mean.any() and opt.full_grad(model[2].bias).tolist() == [8] * 3
    assert not opt.step() and not opt.last_step.skipped


def swapped_pointers(precision):
    for look in [*LOOKS.values(), lambda model, opt: model.to(harness.device)]:

        def validate(model, opt, look=look):
            opt.wait_for_params()
            others = [p.detach() * 0.9 for p in model.parameters()]
            for _ in range(2):
                for p, other in zip(model.parameters(), others):
                    p.data, other.data = other.data, p.data
                look(model, opt)

        assert_equal(trained(validate, precision=precision)[0], undisturbed(look, precision=precision)[0])


@pytest.mark.skipif(torch.__version__ < "2.12", reason="it raises instead")
@pytest.mark.parametrize(("world", "precision"), [(0, "fp16"), (0, "fp32"), (2, "bf16")])
def test_a_backup_that_is_the_weights_own_memory_keeps_its_values(ranks, world, precision):
    ranks.run(world, swapped_pointers, precision)


def test_where_torch_cannot_keep_such_a_backup_it_raises_and_a_clone_works():
    model = nn.Linear(2, 2, bias=False)
    opt = sgd(model)
    alias, clone = model.weight.data, model.weight.data.clone()
    model.weight.data = alias + 1
    with mock.patch("halfstep._precision.param_views.rehouse_aliases", return_value=False):
        with pytest.raises(RuntimeError, match="Keep a clone"):
            opt.export()
        assert alias.equal(clone)
    del alias
    assert opt.full_param(model.weight).equal(clone + 1)
    model.weight.data = clone.clone()
    assert opt.full_param(model.weight).equal(clone)


def test_ctrl_c_as_temporary_weights_ends_waits_until_all_are_back(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    class Interrupting(nn.Linear):
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if name == "weight" and getattr(self, "armed", False):
                signal.raise_signal(signal.SIGINT)
                reached.append(name)

    model, reached = Interrupting(2, 2), []
    opt = sgd(model, precision="bf16")
    before = masters(opt, model)
    with pytest.raises(KeyboardInterrupt), opt.temporary_weights():
        model.bias.data.add_(1)
        model.weight = nn.Parameter(model.weight + 1)
        model.armed = True
    assert reached == ["weight"]
    assert_equal(masters(opt, model), before)


def test_temporary_weights_undo_a_narrowing_cast_of_weights_and_buffers():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    opt = sgd(model, precision="bf16")
    opt.minimize(model(torch.randn(4, 2)).square().sum())
    before = opt.export()
    with opt.temporary_weights():
        model.half()
    assert_equal(opt.export(), before)
    assert model[1].running_mean.dtype == torch.float32
