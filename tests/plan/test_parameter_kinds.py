"""Parameters that are not plain real tensors: each is left alone, trained, or refused with advice that works."""

import pytest
import torch
from reference import assert_equal
from small import sgd
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor


class Labelled(nn.Parameter):
    """Adds nothing to its numbers."""


class Packed(nn.Parameter):
    """As bitsandbytes' Params4bit, whose floats are bits and which quantises when it is moved."""

    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs)


class Holder(nn.Module):
    def __init__(self, other):
        super().__init__()
        self.w, self.other = nn.Parameter(torch.ones(2)), other

    def forward(self):
        return self.w.sum() + self.other.sum()


@pytest.mark.parametrize("kind", [Labelled, Packed])
@pytest.mark.parametrize(("stored", "precision"), [(torch.float32, "bf16"), (torch.bfloat16, "fp32")])
def test_a_frozen_parameter_of_an_unknown_class_is_never_cast(kind, stored, precision):
    bits = torch.arange(64, dtype=torch.uint8)
    model = Holder(kind(bits.clone().view(stored), requires_grad=False))
    opt = sgd(model, precision=precision)
    opt.minimize(model())
    assert model.other.dtype == stored
    model.added = kind(bits.clone().view(stored), requires_grad=False)
    opt.unwrap()
    assert model.other.dtype == model.added.dtype == stored and torch.equal(model.other.data.view(torch.uint8), bits)


@pytest.mark.parametrize(("kind", "kept_as"), [(Labelled, torch.bfloat16), (Packed, torch.float32)])
def test_a_trained_subclass_is_cast_only_if_it_is_harmless(kind, kept_as):
    model = Holder(kind(torch.ones(2)))
    opt = sgd(model, lr=2**-12, precision="bf16")
    opt.minimize(model())
    assert (type(model.other), model.other.dtype) == (kind, kept_as)
    assert_equal(opt.full_param(model.other), torch.full((2,), 1 - 2**-12))


UNTRAINABLE = {
    "Packed": lambda: Packed(torch.ones(2).bfloat16()),
    "TwoTensor": lambda: nn.Parameter(TwoTensor(torch.ones(2), torch.ones(2))),
}


def refused_on_one_rank(kind):
    culprit = torch.distributed.get_rank() == 1
    model = Holder(UNTRAINABLE[kind]() if culprit else nn.Parameter(torch.ones(2)))
    with pytest.raises(ValueError, match=f"'other' is a {kind}.*Freeze it, or replace it by an nn.Parameter"):
        sgd(model, precision="bf16")
    model.other = nn.Parameter(torch.ones(2))
    sgd(model, precision="bf16").minimize(model())
    assert model.other.tolist() == [0, 0]


@pytest.mark.parametrize("kind", UNTRAINABLE)
def test_a_class_that_can_have_no_master_is_refused_on_every_rank(ranks, kind):
    ranks.run(2, refused_on_one_rank, kind)
    model = Holder(UNTRAINABLE[kind]().requires_grad_(False))
    sgd(model, precision="bf16").minimize(model.w.sum())
    assert model.w.tolist() == [0, 0]


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_complex_parameter_trains_as_its_refusal_advises(dtype, precision):
    w = torch.tensor([1 + 2j, 3 - 1j], dtype=dtype)
    model = Holder(nn.Parameter(w.clone()))
    with pytest.raises(ValueError, match=r"'other' is torch.complex.*view_as_real.*view_as_complex.*keep_fp32"):
        sgd(model, precision=precision)
    model.other = nn.Parameter(torch.view_as_real(w.clone()).float())
    opt = sgd(model, lr=0.25, precision=precision, keep_fp32=["other"])
    z = torch.view_as_complex(model.other)
    opt.minimize((z * z.conj()).real.sum())
    assert torch.view_as_complex(model.other).tolist() == (w / 2).tolist()


def test_a_sparse_parameter_trains_as_its_refusal_advises():
    model = Holder(nn.Parameter(torch.ones(2).to_sparse()))
    with pytest.raises(ValueError, match=r"'other'.*to_dense\(\)"):
        sgd(model)
    model.other = nn.Parameter(model.other.to_dense())
    sgd(model).minimize(model())
    assert model.other.tolist() == [0, 0]


def test_full_param_keeps_the_imaginary_part_of_a_frozen_parameter():
    model = torch.nn.Linear(2, 2)
    model.phase = torch.nn.Parameter(torch.tensor([1 + 2j]), requires_grad=False)
    opt = sgd(model, precision="bf16")
    assert opt.full_param(model.phase).tolist() == [1 + 2j]
