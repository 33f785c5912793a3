"""What wrapping does to a model's forward: whatever ran in fp32 still runs, and copies are independent."""

import copy
import dataclasses
import inspect
import pickle
import warnings
from collections import OrderedDict, defaultdict, namedtuple
from typing import Optional

import pytest
import torch
from reference import DTYPES, ROUNDOFF, assert_equal, batch, mlp, weights
from small import NARROW
from torch import nn
from torch.nn.utils import parametrizations

import halfstep


class Call(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(shape))

    def forward(self, *inputs):
        return self.function(self.weight, *inputs)


# How to build each, and the shapes of its fp32 inputs.
LAYERS = {
    "layer norm": (lambda: nn.LayerNorm(8), (3, 8)),
    "group norm": (lambda: nn.GroupNorm(2, 8), (3, 8, 4)),
    "RMS norm": (lambda: nn.RMSNorm(8), (3, 8)),
    "batch norm": (lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8), nn.BatchNorm1d(8)), (9, 8)),
    "instance norm": (lambda: nn.InstanceNorm1d(8, affine=True), (3, 8, 4)),
    "spectral norm": (lambda: parametrizations.spectral_norm(nn.Linear(8, 8)), (3, 8)),
    "spectral norm by hook": (lambda: nn.utils.spectral_norm(nn.GRUCell(8, 8), "weight_hh"), (3, 8), (3, 8)),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Linear(8, 8)), (3, 8)),
    "orthogonal": (lambda: parametrizations.orthogonal(nn.Linear(8, 4)), (3, 8)),
    "LSTM": (lambda: nn.LSTM(8, 8, 2), (3, 2, 8)),
    "GRU": (lambda: nn.GRU(8, 8, bidirectional=True), (3, 2, 8)),
    "RNN": (lambda: nn.RNN(8, 8), (3, 2, 8)),
    "LSTM cell": (lambda: nn.LSTMCell(8, 8), (3, 8)),
    "attention": (lambda: nn.MultiheadAttention(8, 2, add_bias_kv=True), *[(2, 3, 8)] * 3),
    "transformer": (lambda: nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True), (2, 3, 8), (2, 3, 8)),
    "PReLU": (nn.PReLU, (3, 8)),
    "bilinear": (lambda: nn.Bilinear(8, 8, 4), (3, 8), (3, 8)),
    "addmv": (lambda: Call(lambda w, x: torch.addmv(x, w, x, beta=2), 8, 8), (8,)),
    "cross": (lambda: Call(lambda w, x: torch.cross(w, x, 1), 4, 3), (4, 3)),
    "dot": (lambda: Call(lambda w, x: torch.dot(w, x.abs() * w.sign()), 8), (8,)),
    "index_put": (lambda: Call(lambda w, x: x.index_put((torch.tensor([0]),), w), 8), (3, 8)),
    "multi_dot": (lambda: Call(lambda w, x: torch.linalg.multi_dot([x, w, w]), 8, 8), (3, 8)),
    "mv": (lambda: Call(torch.mv, 4, 8), (8,)),
    "scatter_add": (lambda: Call(lambda w, x: x.scatter_add(0, torch.arange(8), w), 8), (8,)),
    "tensordot": (lambda: Call(lambda w, x: torch.tensordot(w, x, 1), 4, 8), (8, 3)),
}


def wrap(model, precision="bf16", **settings):
    return halfstep.Optimizer(
        model, torch.optim.SGD(model.parameters(), lr=0.1), precision=precision, **NARROW | settings
    )


def first(output):
    return output if isinstance(output, torch.Tensor) else output[0]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", LAYERS)
def test_what_ran_in_fp32_still_runs_and_trains(name, precision):
    build, *shapes = LAYERS[name]
    torch.manual_seed(0)
    plain = build()
    torch.manual_seed(0)
    model = build()
    inputs = [torch.randn(shape) for shape in shapes]
    opt = wrap(model, precision, loss_scale=None)
    for training in (False, True):
        with torch.set_grad_enabled(training):
            got, want = (first(m.train(training)(*inputs)) for m in (model, plain))
        assert got.dtype == torch.float32
        assert (got - want).norm() <= 4 * ROUNDOFF[precision] * want.norm()
    direction = torch.randn(want.shape)
    (want * direction).sum().backward()
    norm = nn.utils.get_total_norm([p.grad for p in plain.parameters()])
    assert opt.minimize((got * direction).sum()).grad_norm == pytest.approx(float(norm), rel=8 * ROUNDOFF[precision])


def test_what_autocast_itself_cannot_run_is_served_by_keep_fp32():
    model = nn.ModuleDict({"head": nn.AdaptiveLogSoftmaxWithLoss(8, 10, [4]), "body": nn.Linear(8, 8)})
    plain, x, y = copy.deepcopy(model), torch.randn(3, 8), torch.tensor([1, 5, 9])
    opt = wrap(model, keep_fp32=["head"])
    with opt.autocast():
        loss = model.head(x, y).loss
    assert_equal(loss, plain.head(x, y).loss)
    assert model.body.weight.dtype == torch.bfloat16


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor
    visits: list
    doubled: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        self.visits.append(1)
        object.__setattr__(self, "doubled", 2 * self.value)


class Cache:
    def __init__(self, keys):
        self.keys = keys


Both = namedtuple("Both", "value count")


def many_outputs(weight):
    return {
        "record": Record(weight, []),
        "nested": [Both(weight, torch.tensor(3)), OrderedDict(a=weight), defaultdict(list, a=weight)],
        "largest": weight.max(0),
        "cache": Cache(weight),
    }


@pytest.mark.parametrize("output_dtype", [torch.float32, None])
def test_outputs_keep_their_containers_and_caches_are_left_alone(output_dtype):
    model = Call(many_outputs, 4)
    wrap(model, output_dtype=output_dtype)
    out = model()
    both, ordered, default = out["nested"]
    cast = [out["record"].value, out["record"].doubled, both.value, ordered["a"], default["a"], out["largest"].values]
    assert {tensor.dtype for tensor in cast} == {output_dtype or torch.bfloat16}
    assert all(tensor.requires_grad for tensor in cast)
    assert (type(ordered), default["missing"], both.count.dtype) == (OrderedDict, [], torch.int64)
    assert out["record"].visits == [1]
    assert out["cache"].keys is model.weight


class Annotated(nn.Sequential):
    def forward(self, x: Optional["torch.Tensor"]):  # typing's forward references cannot be pickled
        return super().forward(x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("precision", DTYPES)
def test_a_copy_of_the_model_is_independent_of_it(duplicate, precision):
    model, (x, _) = Annotated(*mlp()), batch(0)
    opt = wrap(model, precision, keep_fp32=["3"], fuse_wgrad=True, loss_scale=None)
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    other, before = duplicate(model), model(x)
    opt.minimize(model(x).sum())
    assert_equal(other(x), before)
    assert not torch.equal(model(x), before)

    trained = weights(model)
    other(x).sum().backward()
    assert all(p.grad.any() for p in other.parameters())
    with pytest.warns(UserWarning, match="no gradient"):
        opt.step()
    with warnings.catch_warnings(action="error"):
        assert not wrap(other, precision, loss_scale=None).minimize(other(x).sum()).skipped
    assert_equal(weights(model), trained)


def test_one_autocast_context_may_span_steps():
    model, (x, _) = mlp(), batch(0)
    opt = wrap(model, storage="fp32")
    with opt.autocast():
        opt.minimize(model(x).sum())
        inside = model(x)
    assert_equal(inside, model(x))
