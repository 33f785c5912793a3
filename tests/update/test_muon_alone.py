"""`halfstep.Muon` and `muon_with_adamw` without a wrapper."""

import copy
import inspect
import pickle
from unittest import mock

import pytest
import torch
import transformers
from muon_reference import CLASSIC, ExactMuon, distance, falling, orthogonalised
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import halfstep

PUBLISHED = [
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
]
POLAR = [(a / 1.05, b / 1.05**3, c / 1.05**5) for a, b, c in PUBLISHED]
LONGER = POLAR + [(1.875, -1.25, 0.375)] * 4


def update_of(grad, rule=halfstep.Muon, **options):
    weight = nn.Parameter(torch.zeros_like(grad))
    weight.grad = grad.clone()
    rule([weight], lr=1.0, **options).step()
    return -weight.detach()


@pytest.mark.parametrize(("given", "steps"), [(CLASSIC[0], CLASSIC), ("polar_express", POLAR), (LONGER, LONGER)])
@pytest.mark.parametrize("shape", [(24, 24), (24, 96), (24, 37), (1, 5)])
def test_it_applies_the_polynomials(shape, given, steps):
    grad = falling(*shape, 1.0)
    assert distance(update_of(grad, ns_coefficients=given, ns_steps=len(steps)), orthogonalised(grad, steps)) < 1e-3


@pytest.mark.parametrize(("given", "steps"), [(CLASSIC[0], CLASSIC), ("polar_express", POLAR)])
@pytest.mark.parametrize(("columns", "decay"), [(64, 1.0), (256, 0.0), (256, 1.0), (256, 2.0)])
def test_the_type_of_a_gpu_is_within_3_percent(columns, decay, given, steps):
    grad = falling(64, columns, decay)
    with mock.patch("halfstep._muon.iteration.exact_type", lambda device: torch.float16):
        assert 1e-4 < distance(update_of(grad, ns_coefficients=given), orthogonalised(grad, steps)) < 0.03


def test_a_tiny_clip_factor_changes_nothing_and_zeros_stay_zeros():
    grad = falling(16, 40, 1.0)
    assert distance(update_of(grad * 1e-11), orthogonalised(grad)) < 1e-3
    assert not update_of(grad * 0).any()


def test_autocast_around_the_step_changes_nothing():
    grad = falling(16, 40, 2.0)
    with torch.autocast("cpu"):
        inside = update_of(grad)
    assert torch.equal(inside, update_of(grad))


def test_it_takes_less_arithmetic_than_torchs():
    def flops(rule, shape):
        with FlopCounterMode(display=False) as counter:
            update_of(torch.randn(shape), rule)
        return counter.get_total_flops()

    for shape, share in (((16, 64), 0.72), ((64, 16), 0.72), ((16, 16), 1), ((16, 24), 1), ((16, 25), 1)):
        assert 0 < flops(halfstep.Muon, shape) <= share * flops(torch.optim.Muon, shape)


CUTS = {
    "stack": ((5, 6, 4), {}, list),
    "filters": ((6, 2, 3, 3), {}, lambda w: [w.view(6, -1)]),
    "filters1d": ((6, 2, 3), {"flatten": True}, lambda w: [w.view(6, -1)]),
    "fused": ((12, 5), {"split": [8, 2, 2]}, lambda w: w.split([8, 2, 2])),
    "stored_in_out": ((5, 12), {"split": (8, 4), "transposed": True}, lambda w: w.T.split([8, 4])),
    "fused_stack": ((2, 9, 3), {"split": [6, 3]}, lambda w: [part for one in w for part in one.split([6, 3])]),
}


@pytest.mark.parametrize(("room", "nesterov"), [(50, True), (10**6, False)])
def test_stacks_convolutions_and_fused_weights(room, nesterov):
    params = {name: nn.Parameter(torch.randn(shape)) for name, (shape, _, _) in CUTS.items()}
    params["filters"].data = params["filters"].data.contiguous(memory_format=torch.channels_last)
    muon = halfstep.Muon([{"params": [params[n]], **CUTS[n][1]} for n in CUTS], lr=0.1, nesterov=nesterov)
    exact = ExactMuon(
        {n: p.contiguous() for n, p in params.items()}, lambda n, w: CUTS[n][2](w), 0.1, nesterov=nesterov
    )
    for _ in range(3):
        grads = {name: torch.randn(p.shape) for name, p in params.items()}
        for name, p in params.items():
            p.grad = torch.empty_like(p).copy_(grads[name])
        with mock.patch("halfstep._muon.optimizer.batch_elements", lambda device: room):
            muon.step()
        exact.step(grads)
    assert max(exact.error(name, p.detach()) for name, p in params.items()) < 1e-3


def test_it_has_torchs_arguments_and_state():
    def defaults(rule):
        return [(name, one.default) for name, one in inspect.signature(rule).parameters.items()]

    assert defaults(halfstep.Muon) == defaults(torch.optim.Muon)
    weight = nn.Parameter(torch.randn(4, 6))
    weight.grad = torch.randn(4, 6)
    ours, stock = halfstep.Muon([weight]), torch.optim.Muon([weight])
    ours.step(), stock.step()
    assert ours.state_dict()["param_groups"] == stock.state_dict()["param_groups"]
    torch.testing.assert_close(ours.state_dict()["state"], stock.state_dict()["state"])
    assert b"_muon" not in pickle.dumps(ours) and type(copy.deepcopy(ours)) is halfstep.Muon


@pytest.mark.parametrize(
    ("shape", "group", "words"),
    [
        ((4,), {}, "muon_with_adamw"),
        ((4, 4), {"ns_coefficients": "polar"}, "polar_express"),
        ((4, 4), {"ns_coefficients": "polar_express", "ns_steps": 6}, "ns_steps=6"),
        ((4, 4), {"ns_coefficients": (1, 2)}, "triple"),
        ((4, 4), {"adjust_lr_fn": "rms"}, "match_rms_adamw"),
        ((4, 4), {"lr": -1}, "lr"),
        ((4, 6), {"split": [3, 3]}, "add up to 4.*transposed"),
        ((4, 6), {"split": 2}, "add up to 4"),
    ],
)
def test_bad_options_are_refused_before_anything_moves(shape, group, words):
    weight = nn.Parameter(torch.ones(shape))
    weight.grad = torch.ones(shape)
    with pytest.raises(ValueError, match=words):
        halfstep.Muon([{"params": [weight], **group}]).step()
    assert weight.eq(1).all()


def shares(model):
    """Muon's parameters by the last two parts of their names, with their groups' own options."""
    names = {p: ".".join(name.split(".")[-2:]) for name, p in model.named_parameters()}
    muon, adamw = halfstep.muon_with_adamw(model, 0.01)
    everything = [p for one in (muon, adamw) for group in one.param_groups for p in group["params"]]
    assert len(everything) == len(set(everything)) == len(names)
    assert all(p.ndim > 1 for group in adamw.param_groups if group["weight_decay"] for p in group["params"])
    return {
        names[p]: "".join(group.keys() - muon.defaults.keys() - {"params"})
        for group in muon.param_groups
        for p in group["params"]
    }


def weights(*layers, option=""):
    return {f"{layer}.weight": option for layer in layers}


ATTENTION = weights("q_proj", "k_proj", "v_proj", "o_proj")
MLP = weights("gate_proj", "up_proj", "down_proj")


def experts(option):
    return {"experts.gate_up_proj": option, "experts.down_proj": option}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("LlamaForCausalLM", ATTENTION | MLP),
        ("LlamaModel", ATTENTION | MLP),
        ("LlamaForSequenceClassification", ATTENTION | MLP),
        ("GPT2LMHeadModel", weights("c_attn", "c_proj", "c_fc", option="transposed")),
        ("MixtralForCausalLM", ATTENTION | experts("")),
        ("Qwen2MoeForCausalLM", ATTENTION | MLP | experts("")),
        ("GptOssForCausalLM", ATTENTION | experts("transposed")),
        ("Llama4ForCausalLM", ATTENTION | MLP | experts("transposed")),
    ],
)
def test_hugging_faces_models_are_divided(kind, expected):
    kind = getattr(transformers, kind)
    with torch.device("meta"):
        assert shares(kind(kind.config_class(num_hidden_layers=2))) == expected


def test_other_models_are_divided():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv1d(4, 4, 3), nn.Linear(4, 4), nn.Linear(4, 2)
    assert shares(nn.Sequential(*layers)) == weights("0", "3") | weights("2", option="flatten")
    gated = nn.ModuleDict({"gate": nn.Linear(4, 8), "down": nn.Linear(8, 4)})
    model = nn.ModuleDict({"embed": nn.Embedding(9, 4), "head": nn.Linear(4, 9), "blocks": nn.ModuleList([gated])})
    model.pos_embed, model.cls = nn.Parameter(torch.ones(5, 4)), nn.Parameter(torch.ones(1, 3, 4))
    assert shares(model) == weights("gate", "down")
    assert shares(nn.ModuleList([nn.Embedding(3, 3)])) == {}
    with pytest.raises(TypeError, match="model itself"):
        halfstep.muon_with_adamw(model.parameters(), 0.01)


def test_the_update_has_the_size_of_adamws():
    model = nn.Sequential(nn.Linear(32, 128), nn.Linear(128, 2))
    muon, _ = halfstep.muon_with_adamw(model, 1.0, weight_decay=0.0, ns_coefficients="polar_express")
    before, model[0].weight.grad = model[0].weight.detach().clone(), torch.randn(128, 32)
    muon.step()
    assert (model[0].weight.detach() - before).square().mean().sqrt() == pytest.approx(0.2, rel=0.15)
