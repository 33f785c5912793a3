"""An optimizer that cannot be served is refused with the reason, and the untouched model trains once it is mended."""

import pytest
from probes import ProbePair, momentum, one_group, optimizer_each, probe, quietly, says
from reference import assert_equal, weights
from small import summary_stage
from torch import optim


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


def sharded_by_torch(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(model.parameters(), optimizer_class=optim.Adam)


def of(kind, **options):
    return lambda model: kind(model.parameters(), **options)


EACH = {"rule": optimizer_each, "plain_rule": one_group}
# Key words, the arguments that draw them, and the mended ones. LBFGS and Muon train in test_optimizers.py.
REFUSED = [
    ("instance.*AdamW", {"stock": optim.AdamW}, {"rule": of(optim.AdamW)}),
    ("differentiable=True", {"rule": of(optim.SGD, differentiable=True)}, {}),
    ("Pass that SGD", {"rule": Outer}, {"rule": lambda m: Outer(m).inner}),
    ("Pass that Adam", {"rule": sharded_by_torch}, {"rule": of(optim.Adam)}),
    ("Uninitialised.*Optimizer.__init__", {"rule": Uninitialised}, {"rule": lambda m: Uninitialised(m).inner}),
    ("'b' is given .* twice", {"rule": lambda m: [one_group(m), momentum([m.b])]}, EACH),
    ("1 entries for 2", EACH | {"update_scope": ["element"]}, EACH | {"update_scope": ["element", "parameter"]}),
    ("2 entries for 1", {"update_scope": ["element"] * 2}, {"update_scope": ["element"]}),
    ("must be one of", {"update_scope": "tensor"}, {"update_scope": "parameter"}),
    ("Leave update_scope out", {"rule": adafactor, "update_scope": "element"}, {"rule": adafactor}),
    ("Muon.*'parameter'", {"rule": lambda m: optim.Muon([m.a]), "update_scope": "element"}, {}),
    ("LBFGS.*zero_stage=0", {"rule": of(optim.LBFGS), "zero_stage": 1}, {}),
    ("LBFGS.*only optimizer", {"rule": lambda m: [optim.LBFGS([m.a]), momentum([m.b])]}, {}),
    ("SparseAdam.*Use Adam", {"rule": of(optim.SparseAdam)}, {"rule": of(optim.Adam)}),
]


def refusals():
    for message, wrong, right in REFUSED:
        with pytest.raises(TypeError if "stock" in wrong else ValueError, match=message):
            ProbePair(model := probe(), **wrong)
        assert_equal(weights(model), weights(probe()))
        ProbePair(model, **right).train()


def test_what_cannot_be_served_is_refused_and_trains_once_mended(ranks):
    ranks.run(2, refusals)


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
        ProbePair(rule=lambda model: Picky(model, picks), update_scope="parameter").train()


@pytest.mark.filterwarnings("ignore:halfstep does not know")
@pytest.mark.parametrize("remember", [list, set, lambda params: {id(p): 0.1 for p in params}])
def test_an_optimizer_that_knows_its_parameters_by_identity_is_not_sharded(remember):
    def key(one):
        return one if isinstance(one, int) else id(one)

    def remembering(model):
        stock = Picky(model, lambda self, group, p: id(p) in map(key, self.chosen))
        stock.chosen = remember([model.b])
        return stock

    for settings in ({}, {"update_scope": "model"}):
        with says("Picky", "'chosen'", "Leave update_scope", error=ValueError):
            ProbePair(model := probe(), remembering, update_scope="parameter")
        assert summary_stage(ProbePair(model, remembering, **settings).train().opt) == 0
