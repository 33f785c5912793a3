"""A wrapped probe beside a plain one, to see that a run which took an error's advice equals plain PyTorch."""

import contextlib
import re
import warnings

import pytest
import torch
from reference import Probe, assert_close, exact_gradient, stock_step, twin
from small import NARROW, rank_and_world

import halfstep

ERRORS = (TypeError, ValueError, RuntimeError, OSError, KeyError)


def says(*words, error=ERRORS):
    """An error with these key words, in this order."""
    return pytest.raises(error, match=".*".join(map(re.escape, words)))


def warns(*words):
    return pytest.warns(UserWarning, match=".*".join(map(re.escape, words)))


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def probe():
    return Probe(a=(2, 3), b=(3,))


def momentum(params):
    """It shows a wrong factor, and state that was lost."""
    return torch.optim.SGD(params, lr=0.25, momentum=0.5)


def one_group(model):
    return momentum(model.parameters())


def group_each(model):
    return momentum([{"params": [model.a]}, {"params": [model.b]}])


def optimizer_each(model):
    return [momentum([model.a]), momentum([model.b])]


def wrap(model, stock=None, precision="bf16", **settings):
    return halfstep.Optimizer(
        model, one_group(model) if stock is None else stock, precision=precision, **NARROW | settings
    )


class ProbePair:
    """Gradients are exact, so the two agree in every precision."""

    def __init__(self, model=None, rule=one_group, plain_rule=None, stock=None, **settings):
        self.model, self.steps = probe() if model is None else model, 0
        self.plain = twin(self.model)
        self.plain_stock = (plain_rule or rule)(self.plain)
        self.stock = rule(self.model) if stock is None else stock
        self.opt = wrap(self.model, self.stock, **settings)

    def loss_of(self, model, rank):
        trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        return model(**{name: exact_gradient(p.shape, self.steps, rank, p.ndim) for name, p in trained})

    def loss(self):
        return self.loss_of(self.model, rank_and_world()[0])

    def check(self, limit=None):
        """Take the plain step that the wrapper should just have taken, and compare what is trained."""
        world = rank_and_world()[1]
        (sum(self.loss_of(self.plain, rank) for rank in range(world)) / world).backward()
        stock_step(self.plain_stock, limit)
        self.steps += 1
        want = {name: p.detach() for name, p in self.plain.named_parameters() if p.requires_grad}
        assert_close({name: self.opt.full_param(self.model.get_parameter(name)) for name in want}, want)

    def train(self, steps=2):
        for _ in range(steps):
            self.opt.minimize(self.loss())
            self.check()
        return self

    def restart(self, rule=one_group, model=None, **settings):
        """Another process's view: other weights and no state, while the plain side goes on."""
        self.model = Probe(1, a=(2, 3), b=(3,)) if model is None else model
        self.stock = rule(self.model)
        self.opt = wrap(self.model, self.stock, **settings)
        return self.opt
