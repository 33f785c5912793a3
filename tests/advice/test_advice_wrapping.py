"""What the constructor advises, followed on the objects that it refused."""

import pytest
import torch
from following import Pair, momentum, one_group, optimizer_each, probe, quietly, says, warns, wrap
from reference import Probe, assert_close, assert_equal, masters, stock_step, twin, weights
from torch import nn, optim

import halfstep


def with_b(tensor):
    model = probe()
    model.b = nn.Parameter(tensor)
    return model


def freeze_b(model):
    model.b.requires_grad_(False)


def on_one_memory():
    model = probe()
    model.b = nn.Parameter(model.a.detach())
    return model


MODELS = {
    "fp64, converted": (lambda: probe().double(), "as with model.float()", nn.Module.float),
    "fp64, frozen": (lambda: with_b(torch.ones(3).double()), "or freeze it", freeze_b),
    "complex, frozen": (lambda: with_b(torch.ones(3).cfloat()), "Or freeze it", freeze_b),
    "all frozen": (lambda: probe().requires_grad_(False), "Unfreeze some", lambda model: model.a.requires_grad_()),
    "one memory": (on_one_memory, "Assign one Parameter to both", lambda model: setattr(model, "b", model.a)),
}


@pytest.mark.parametrize(("build", "advice", "follow"), MODELS.values(), ids=MODELS)
def test_a_refused_model_trains_once_mended(build, advice, follow):
    model = build()
    with says(advice):
        wrap(model)
    follow(model)
    Pair(model).train()


class Own(optim.SGD):
    pass


def own(model):
    return Own(model.parameters(), lr=0.25, momentum=0.5)


class Outer(optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.inner = one_group(model)


class Uninitialised(optim.Optimizer):
    def __init__(self, model):
        self.inner = one_group(model)
        self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, {}


def adafactor(model):
    return optim.Adafactor(model.parameters())


# The advice, the arguments that draw it, and each way to take it.
ARGUMENTS = {
    "a class": ("torch.optim.AdamW(model.parameters())", {"stock": optim.AdamW},
                [{"rule": lambda m: optim.AdamW(m.parameters())}]),
    "differentiable": ("without differentiable=True",
                       {"rule": lambda m: optim.SGD(m.parameters(), differentiable=True)}, [{}]),
    "inner": ("Pass that SGD itself", {"rule": Outer}, [{"rule": lambda m: Outer(m).inner}]),
    "no init": ("pass that one", {"rule": Uninitialised}, [{"rule": lambda m: Uninitialised(m).inner}]),
    "twice": ("List it once", {"rule": lambda m: [one_group(m), momentum([m.b])]},
              [{"rule": optimizer_each, "plain_rule": one_group}]),
    "scopes": ("Give one each", {"rule": optimizer_each, "update_scope": ["element"]},
               [{"rule": optimizer_each, "plain_rule": one_group, "update_scope": ["element", "parameter"]}]),
    "narrow scope": ("Leave update_scope out", {"rule": adafactor, "update_scope": "element"}, [{"rule": adafactor}]),
    "sharded unknown": (
        "Use zero_stage=0 or, if it does not, say so with update_scope='element' or 'parameter'",
        {"rule": own, "zero_stage": 1},
        [{"rule": own, "zero_stage": 0}, {"rule": own, "zero_stage": 1, "update_scope": "element"},
         {"rule": own, "zero_stage": 1, "update_scope": "parameter"}],
    ),
    "pattern": ("match whole names such as 'a'", {"keep_fp32": ["model.a"]}, [{"keep_fp32": ["a"]}]),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:halfstep does not know")
@pytest.mark.parametrize(("advice", "wrong", "ways"), ARGUMENTS.values(), ids=ARGUMENTS)
def test_refused_arguments_train_once_mended(advice, wrong, ways):
    for way in ways:
        model = probe()
        with says(advice):
            Pair(model, **wrong)
        Pair(model, **way).train()


def only_a(model):
    return momentum([model.a])


WARNINGS = {
    "unknown class": (
        ("update_scope='element'", "or 'parameter'", "'model' keeps this and silences"),
        {"rule": own},
        [{"rule": own, "update_scope": scope} for scope in ("element", "parameter", "model")],
    ),
    "fp16 wire": (
        ("Use torch.bfloat16, or pass loss_scale=halfstep.LossScale()",),
        {"reduce_dtype": torch.float16},
        [{"reduce_dtype": torch.bfloat16}, {"reduce_dtype": torch.float16, "loss_scale": halfstep.LossScale()}],
    ),
}


@pytest.mark.parametrize(("advice", "wrong", "ways"), WARNINGS.values(), ids=WARNINGS)
def test_a_warning_goes_once_heeded(advice, wrong, ways):
    with warns(*advice):
        Pair(**wrong)
    for way in ways:
        with quietly():
            Pair(**way).train()


def test_a_second_optimizer_joins_the_list_or_its_parameter_is_frozen():
    scaled = {"precision": "fp16", "loss_scale": 8}
    pair = Pair(rule=only_a, **scaled)
    pair.opt.backward(pair.loss())
    with says("pass both optimizers to the wrapper as a list", "Otherwise freeze it"):
        momentum([pair.model.b]).step()
    Pair(rule=optimizer_each, plain_rule=one_group, **scaled).train()
    freeze_b(model := probe())
    Pair(model, only_a, **scaled).train()


def steps_as_plain(model, x, rule=one_group, wrap=wrap):
    plain = twin(model)
    opt, stock = wrap(model, rule(model), "fp32"), rule(plain)
    for _ in range(2):
        opt.minimize(model(x).square().mean())
        plain(x).square().mean().backward()
        for p in plain.parameters():
            p.grad = p.grad.to_dense()
        stock_step(stock)
    assert_close(masters(opt, model), weights(plain))


def test_a_lazy_module_trains_after_one_forward():
    model, x = nn.LazyLinear(2), torch.ones(2, 3)
    with says("Run one forward before wrapping"):
        wrap(model)
    model(x)
    steps_as_plain(model, x)


def test_adam_stands_in_for_sparse_adam():
    model = nn.Embedding(5, 2, sparse=True)
    with says("Use Adam: Embedding(sparse=True) works"):
        wrap(model, optim.SparseAdam(model.parameters()))
    steps_as_plain(model, torch.tensor([0, 3, 3]), lambda m: optim.Adam(m.parameters(), lr=0.1))


def test_a_list_brings_in_every_trained_module():
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    with says("Pass every module that is trained, as a list"):
        wrap(model[0], one_group(model))
    steps_as_plain(model, torch.ones(2, 3), wrap=lambda model, *rest: wrap(list(model), *rest))


def test_the_optimizer_is_built_after_a_parameter_is_replaced():
    stale = one_group(model := probe())
    model.b = nn.Parameter(torch.ones(3))
    with says("build the optimizer after parameters are replaced"):
        wrap(model, stale)
    Pair(model).train()


@pytest.mark.parametrize("way", ["load", "delete"])
def test_state_of_another_shape_is_replaced_or_deleted(way):
    def adam(model):
        return optim.Adam(model.parameters(), lr=0.1)

    def stepped(model):
        model(a=1.0, b=1.0).backward()
        stock_step(stock := adam(model))
        return stock.state_dict()

    stock = adam(model := probe())
    stock.load_state_dict(stepped(Probe(a=(2, 3), b=(4,))))
    with says("for 'b'", "Load this model's state, or delete", "optimizer.state[parameter]"):
        wrap(model, stock)
    right = stepped(probe())
    if way == "load":
        stock.load_state_dict(stepped(probe()))
    else:
        del stock.state[model.b], right["state"][1]
    pair = Pair(model, adam, stock=stock)
    pair.plain_stock.load_state_dict(right)
    pair.train()


def test_what_is_wrapped_already_goes_on_or_is_unwrapped():
    pair = Pair().train()
    with says("Keep using that wrapper, or call its unwrap()"):
        wrap(pair.model, pair.stock)
    pair.train()
    with says("Call its unwrap() first"):
        wrap(pair.model)
    pair.opt.unwrap()
    with says("Use the stock optimizer, or wrap it again"):
        pair.opt.step()
    pair.loss().backward()
    stock_step(pair.stock)
    pair.opt = wrap(pair.model, pair.stock)
    pair.check()
    pair.train()


def test_separate_modules_take_separate_wrappers():
    model = nn.ModuleList([probe(), probe()])
    first = Pair(model[0])
    with says("wrap separate modules"):
        wrap(model, one_group(model[1]))
    second = Pair(model[1])
    assert_equal(weights(first.train().model), weights(second.train().model))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_plain_module_stands_in_for_torchscript():
    model, x = nn.Linear(3, 2), torch.ones(2, 3)
    with says("Pass the plain module"):
        wrap(torch.jit.trace(model, x))
    steps_as_plain(model, x)


class Picky(optim.SGD):
    """Doubles the gradients of the parameters that `picks` chooses."""

    def __init__(self, model, picks):
        super().__init__([{"params": [model.a]}, {"params": [model.b], "special": True}], lr=0.25)
        self.picks, self.state[model.b]["special"], model.b.special = picks, True, True

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.grad = p.grad * (2 if self.picks(self, group, p) else 1)
        super().step()


@pytest.mark.parametrize(
    "picks",
    [
        lambda self, group, p: "special" in group,
        lambda self, group, p: "special" in self.state[p],
        lambda self, group, p: hasattr(p, "special"),
    ],
    ids=["groups", "state", "attributes"],
)
def test_an_optimizer_tells_stand_ins_apart(picks):
    with quietly():
        Pair(rule=lambda model: Picky(model, picks), update_scope="parameter").train()


@pytest.mark.filterwarnings("ignore:halfstep does not know")
def test_an_optimizer_that_remembers_parameters_is_left_unsharded():
    def remembering(model):
        stock = Picky(model, lambda self, group, p: p in self.chosen)
        stock.chosen = {model.b}
        return stock

    with says("Leave update_scope and zero_stage out"):
        Pair(model := probe(), remembering, update_scope="parameter")
    Pair(model, remembering).train()
