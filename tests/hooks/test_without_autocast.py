"""`autocast=False`, and `cast_like`."""

import copy

import pytest
import torch
from harness import device
from probes import ProbePair, wrap
from reference import DTYPES, assert_close, assert_equal, batch, masters, mlp, weights
from small import adamw, sgd
from torch import nn


class Widths(nn.Module):
    """Records what each layer is given, and whether autocast is on there."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 8))
        self.router, self.head = nn.Linear(8, 8), nn.Linear(8, 3)
        self.gain = nn.Parameter(torch.ones(8))
        self.seen = {}
        self.body[1].register_forward_pre_hook(self.note)

    def note(self, _, inputs):
        self.seen["body"] = inputs[0].dtype, torch.is_autocast_enabled(inputs[0].device.type)

    def forward(self, x):
        hidden = self.body(x)
        routes = self.router(hidden)
        self.seen["routes"] = routes.dtype
        return self.head((routes.softmax(-1) @ hidden.t()) @ hidden * self.gain)


def equal_to_a_cast_model(precision):
    model = mlp().to(DTYPES[precision]).to(device)
    cast, (x, y) = copy.deepcopy(model), (part.to(device) for part in batch(0))
    opt = sgd(model, precision=precision, autocast=False, loss_scale=None, fuse_wgrad=False)
    with torch.autocast(device.type, torch.bfloat16):  # the user's own does not reach in
        output = model(x)
    expected = cast(x.to(DTYPES[precision])).float()
    assert_equal(output, expected)
    opt.backward((output - y).square().sum())
    (expected - y).square().sum().backward()
    for ours, theirs in zip(model.parameters(), cast.parameters()):
        assert_equal(opt.full_grad(ours), theirs.grad.float())
    with opt.autocast():
        assert not torch.is_autocast_enabled(device.type)


@pytest.mark.parametrize(("precision", "on"), [("bf16", "cpu"), ("fp16", "cuda"), ("bf16", "cuda")])
def test_it_computes_as_a_model_that_was_cast(ranks, precision, on):
    ranks.run(0, equal_to_a_cast_model, precision, device=on)


@pytest.mark.parametrize("kept", [[], ["router"], ["gain"], ["router.bias"], ["head"]])
def test_what_is_kept_in_fp32_works_and_the_rest_has_no_autocast(kept):
    model = Widths()
    exact = copy.deepcopy(model)(batch(0)[0])
    opt = adamw(model, precision="bf16", autocast=False, keep_fp32=kept)
    output = model(batch(0)[0])
    assert model.seen == {"body": (torch.bfloat16, False), "routes": DTYPES["fp32" if kept == ["router"] else "bf16"]}
    assert output.equal(output.bfloat16().float()) == (kept != ["head"])
    assert (output - exact).abs().max() < 2**-4  # sixteen roundings of values near 1
    assert not opt.minimize(output.square().mean()).skipped


def norms_and_recurrence():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.rnn, self.head = nn.BatchNorm1d(6), nn.LSTM(6, 4), nn.Linear(4, 3)

        def forward(self, x):
            assert not torch.is_autocast_enabled(device.type)
            return self.head(self.rnn(self.norm(x))[0])

    model = Net().to(device)
    opt = adamw(model, precision="bf16", autocast=False)
    assert model.norm.weight.dtype == torch.float32
    assert not opt.minimize(model(batch(0)[0].to(device)).square().mean()).skipped


@pytest.mark.parametrize("on", ["cpu", "cuda"])
def test_batch_norms_and_recurrent_networks_need_no_autocast(ranks, on):
    ranks.run(0, norms_and_recurrence, device=on)


@pytest.mark.parametrize("way", ["cast", "autocast"])
def test_an_fp32_buffer_gets_advice_that_works(way):
    class Positions(nn.Linear):
        def forward(self, x):
            return super().forward(x + self.positions)

    model = Positions(6, 3)
    model.register_buffer("positions", torch.ones(6))
    before, opt, x = weights(model), sgd(model, precision="bf16", autocast=False), torch.zeros(1, 6)
    with pytest.raises(RuntimeError, match=r"Cast it.*autocast=True"):
        model(x)
    if way == "cast":
        model.positions = model.positions.bfloat16()
    else:
        opt = wrap(*opt.unwrap(), autocast=True)
    opt.minimize(model(x).sum())
    assert_close(masters(opt, model), {name: value - 1 for name, value in before.items()})


def test_fp32_storage_is_refused():
    with pytest.raises(ValueError, match=r"autocast=False.*storage='fp32'"):
        sgd(mlp(), precision="bf16", storage="fp32", autocast=False)
    ProbePair(autocast=False).train()
    ProbePair(storage="fp32").train()


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16"},
        {"precision": "bf16", "storage": "stochastic"},
        {"precision": "bf16", "storage": "fp32"},
        {"precision": "bf16", "keep_fp32": ["router"], "autocast": False},
        {"precision": "fp16", "keep_fp32": ["gain"]},
        {"precision": "fp32"},
    ],
    ids=str,
)
def test_cast_like_gives_equal_weights_equal_outputs(settings):
    model = Widths()
    with torch.no_grad():
        model.head.weight[0] = model.router.weight[0] = 1 + 2**-8  # halfway between two bf16 values
    model.router.requires_grad_(False)
    other = copy.deepcopy(model).requires_grad_(False)
    opt = adamw(model, **settings)
    copied_later = copy.deepcopy(model)
    for reference in (other, copied_later, other):
        assert opt.cast_like(reference) is reference
        assert_equal(reference.state_dict(), model.state_dict())
        assert_equal(reference(batch(0)[0]), model(batch(0)[0]))


def test_cast_like_refuses_the_wrapped_model():
    opt = sgd(model := mlp(), precision="bf16")
    with pytest.raises(ValueError, match="deepcopy"):
        opt.cast_like(model)
    with pytest.raises(TypeError, match="Module"):
        opt.cast_like(model.state_dict())
    assert_equal(opt.cast_like(copy.deepcopy(model))(x := batch(0)[0]), model(x))
