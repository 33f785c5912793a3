"""What wrapping casts, what it leaves alone, and the layouts and kinds of gradient that it takes."""

import pytest
import torch
import torch.distributed as dist
from harness import collective_log
from reference import DTYPES, ROUNDOFF, Probe, assert_close, assert_equal, batch, masters, stock_step, twin, weights
from small import STAGES, TINY_BUCKETS, adamw, sgd, stock_adamw
from torch import nn

import halfstep

HALVES = ("bf16", "fp16")


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("inv_freq", 1 / 10000 ** (torch.arange(4) / 4), persistent=False)
        self.register_buffer("ids", torch.tensor([256, 257]))

    def forward(self, positions):
        angles = positions[:, None] * self.inv_freq
        return angles, self.norm(self.linear(angles.sin()))


@pytest.mark.parametrize("precision", HALVES)
def test_buffers_inputs_and_batch_norm_stay_as_they_are(precision):
    model = Rotary()
    plain, identities = twin(model), [(name, id(p)) for name, p in model.named_parameters()]
    opt = sgd(model, precision=precision, loss_scale=None)
    assert [(name, id(p)) for name, p in model.named_parameters()] == identities
    assert_equal(dict(model.named_buffers()), dict(plain.named_buffers()))
    assert (model.linear.weight.dtype, model.norm.weight.dtype) == (DTYPES[precision], torch.float32)
    angles, output = model(model.ids.float())
    assert_equal(angles, plain(plain.ids.float())[0])
    assert angles[:, 0].tolist() == [256, 257]
    assert not opt.minimize(output[0].sum()).skipped


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.router, self.gain = nn.Linear(6, 8), nn.Linear(8, 3), nn.Parameter(torch.ones(3))

    def forward(self, x):
        return self.router(self.body(x)) * self.gain


def kept_in_fp32():
    def loss_of(model, source):
        x, y = batch(source)
        return nn.functional.mse_loss(model(x), y)

    for stage in STAGES:
        model, plain = Routed(), Routed()
        start, opt = weights(model), sgd(model, precision="bf16", keep_fp32=["rout*", "gain"], zero_stage=stage)
        assert [p.dtype for p in model.body.parameters()] == [torch.bfloat16] * 2
        assert [p.dtype for p in (model.gain, *model.router.parameters())] == [torch.float32] * 3
        hidden = torch.randn(2, 8).bfloat16()
        with opt.autocast():
            routed = model.router(hidden)
        assert_equal(routed, plain.router(hidden.float()))
        opt.minimize(loss_of(model, dist.get_rank()))
        ((loss_of(plain, 0) + loss_of(plain, 1)) / 2).backward()
        for name, master in masters(opt, model).items():
            # Seven roundings, in the body only: input, weight, bias, output, two gradients and the wire.
            expected = plain.get_parameter(name).grad
            assert (start[name] - master - expected).norm() <= 7**0.5 * ROUNDOFF["bf16"] * expected.norm()


def test_keep_fp32_mixes_dtypes_in_one_group(ranks):
    ranks.run(2, kept_in_fp32)


class Nested(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return {"logits": y, "more": (y, [y.argmax()]), "inside": y.dtype}


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, torch.float32), ({"output_dtype": None}, torch.bfloat16), ({"output_dtype": torch.float16}, torch.float16)],
)
@pytest.mark.parametrize("storage", ["master", "fp32"])
def test_outputs_are_cast_to_output_dtype(storage, given, expected):
    model = Nested(2, 2)
    opt = sgd(model, precision=torch.bfloat16, storage=storage, **given)
    output = model(torch.ones(2))
    assert (opt.precision, opt.storage, output["inside"]) == ("bf16", storage, torch.bfloat16)
    assert [t.dtype for t in (output["logits"], output["more"][0], *output["more"][1])] == [expected] * 2 + [
        torch.int64
    ]


def test_autocast_serves_submodules_and_sees_each_new_weight():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.ones_(model[0].weight)
    opt = sgd(model, lr=0.25, precision="bf16", storage="fp32")
    outputs = []
    with opt.autocast():
        for _ in range(3):
            outputs.append(model[0](torch.ones(1)))
            opt.minimize(outputs[-1])
    assert_equal(torch.cat(outputs), torch.tensor([1, 0.75, 0.5], dtype=torch.bfloat16))


def wires():
    log = collective_log()
    cases = [
        ({"precision": "bf16"}, torch.bfloat16),
        ({"precision": "bf16", "reduce_dtype": torch.float32}, torch.float32),
        ({"precision": "bf16", "storage": "fp32"}, torch.float32),
        ({"precision": "fp16", "loss_scale": None}, torch.float32),
        ({"precision": "fp32", "reduce_dtype": torch.bfloat16}, torch.bfloat16),
    ]
    for settings, wire in cases:
        model = Probe(w=(16,))
        opt = sgd(model, **settings)
        log.clear()
        # bf16 holds neither rank 0's 256.5 nor the 257 that is left when rank 1's 1 joins 256.
        for gradient in [1.0] if dist.get_rank() else [256.0, 0.5]:
            opt.backward(model(w=gradient), sync=False)
        assert opt.full_grad(model.w).tolist() == [(257 if wire == torch.bfloat16 else 257.5) / 2] * 16
        assert {call.dtype for call in log if call.op == "all_to_all"} == {wire}


def test_reduce_dtype_sets_the_wire_and_ranks_are_summed_in_fp32(ranks):
    ranks.run(2, wires, strict=True)


def test_a_list_of_modules_shares_one_step():
    first, second = nn.Linear(2, 2), nn.Linear(2, 1)
    plain = twin(nn.Sequential(first, second))
    stock = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=1)
    opt = halfstep.Optimizer([first, second], stock, precision="bf16", storage="master", keep_fp32=["1.bias"])
    assert [p.dtype for p in second.parameters()] == [torch.bfloat16, torch.float32]
    opt.backward(second(first(torch.ones(2))))
    plain(torch.ones(2)).backward()
    expected = {name: p.grad.norm().item() for name, p in plain.named_parameters()}
    assert_close(opt.grad_norms(), expected, 2 * ROUNDOFF["bf16"])


def strided():
    def build(contiguous):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(4, 11))
        if not contiguous:
            model.to(memory_format=torch.channels_last)
            model[2].weight = nn.Parameter(model[2].weight.detach().t().contiguous().t())
        return model

    def loss_of(model, *key):
        return model(batch(*key, sizes=(27,))[0].view(4, 3, 3, 3)).square().mean()

    for stage in STAGES:
        model, plain = build(False), build(True)
        strides = [p.stride() for p in model.parameters()]
        assert strides != [p.stride() for p in plain.parameters()]
        stock, opt = stock_adamw(plain), adamw(model, zero_stage=stage, bucket_mb=3 * TINY_BUCKETS)
        for step in range(2):
            opt.backward(loss_of(model, step, dist.get_rank()), sync=step == 0)
            (sum(loss_of(plain, step, source) for source in range(3)) / 3).backward()
            assert_close(opt.full_grad(model[0].weight), plain[0].weight.grad)
            opt.step()
            stock_step(stock)
        assert [p.stride() for p in model.parameters()] == strides
        assert_close(masters(opt, model), weights(plain))
        fresh = build(True)
        fresh.load_state_dict(model.state_dict())
        assert_close(weights(fresh), weights(plain))


def test_other_memory_formats_keep_their_strides(ranks):
    ranks.run(3, strided)


def sparse(precision):
    rows = [torch.tensor([1, 1, 4]), torch.tensor([4, 7, 7, 7])]
    for stage in STAGES:
        torch.manual_seed(0)
        model = nn.Embedding(9, 5, sparse=True)
        plain = nn.Embedding.from_pretrained(model.weight.detach().clone(), freeze=False)
        opt = sgd(model, precision=precision, zero_stage=stage, loss_scale=64, max_grad_norm=1)
        for sync in (False, True):
            opt.backward(model(rows[dist.get_rank()]).sum(), sync=sync)
        opt.step()
        plain(torch.cat(rows)).sum().backward()
        assert opt.last_step.grad_norm == pytest.approx(stock_step(torch.optim.SGD(plain.parameters(), lr=1), 1))
        assert_close(masters(opt, model), weights(plain))


@pytest.mark.parametrize("precision", DTYPES)
def test_sparse_gradients_equal_dense_ones(ranks, precision):
    ranks.run(2, sparse, precision)
