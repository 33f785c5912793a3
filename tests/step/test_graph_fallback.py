"""A graphed function that must run eagerly says why, and is replayed once that is mended."""

import random
from types import SimpleNamespace
from unittest import mock

import harness
import pytest
import torch
import torch.nn.functional as F
from graphing import compare, data, doing, plain_step

pytestmark = pytest.mark.cuda


def given(arguments=lambda x, y, number: (x, y), between=lambda *_: None):
    """A script that passes its function a pair, or an object with one, and perhaps a factor."""

    def script(model, opt, graphed):
        @graphed
        def step(x, y=None, factor=1.0):
            x, y = (x.x, x.y) if y is None else (x, y)
            return opt.minimize(F.mse_loss(model(x.to(harness.device)), y) * factor)

        scheduler, seen = torch.optim.lr_scheduler.StepLR(opt, 4), []
        with mock.patch("halfstep._cuda_graphs.graphs._PATIENCE", 4):
            for number in range(5):
                seen.append(step(*arguments(*data(number), number)).loss)
                between(model, opt, seen[-1], scheduler)
        return seen

    return script


def on_the_gpu(value):
    return torch.tensor(value, device=harness.device)


def clamp(model, *_):
    with torch.no_grad():
        model.last.weight.clamp_(-0.1, 0.1)


def steps_outside(model, opt, graphed):
    backward = graphed(lambda x, y: opt.backward(F.mse_loss(model(x), y)))
    for number in range(5):
        backward(*data(number))
        opt.step()


def steps_twice(model, opt, graphed):
    step = plain_step(model, opt)
    twice = graphed(lambda x, y: [step(x, y), step(x, y)])
    for number in range(5):
        twice(*data(number))


def returning(wrap, unwrap):
    return lambda *given: [unwrap(result) for result in doing(lambda model, opt, loss, _: wrap(loss.detach()))(*given)]


def moved_between(extra):
    return doing(extra), given(between=extra)


def decay(taken):
    return taken / (1 + taken)


# Key words, a script that draws them, the mended one, and the wrapper's settings.
CASES = {
    "step": ("opt.step()", steps_outside, given()),
    "steps": ("Take one", steps_twice, given(), {"ema_decay": decay}),
    "scheduler": ("steps a scheduler", *moved_between(lambda *given: given[-1].step())),
    "edit": ("edits 'last.weight'", *moved_between(clamp)),
    "member": ("calls check_replicas", *moved_between(lambda model, opt, *_: opt.check_replicas())),
    "last_step": ("reads last_step", *moved_between(lambda model, opt, *_: opt.last_step.loss)),
    "item": (".item()", doing(lambda model, opt, loss, _: loss.item()),
             returning(lambda loss: loss, torch.Tensor.item)),
    "random": ("random module", doing(lambda *_: random.random()),
               given(lambda x, y, _: (x, y, on_the_gpu(random.random())))),
    "number": ("as tensors", given(lambda x, y, number: (x, y, 1.0 + number)),
               given(lambda x, y, number: (x, y, on_the_gpu(1.0 + number)))),
    "host": ("to cuda", given(lambda x, y, _: (x.cpu(), y)), given()),
    "gradient": ("Pass plain data", given(lambda x, y, _: (x.requires_grad_(), y)), given()),
    "object": ("tensors and numbers", given(lambda x, y, _: [SimpleNamespace(x=x, y=y)]), given()),
    "result": ("plain dicts", returning(lambda loss: SimpleNamespace(loss=loss), vars),
               returning(lambda loss: {"loss": [loss]}, dict)),
}  # fmt: skip


def follow(name):
    advice, wrong, right, *settings = CASES[name]
    compare(wrong, advice, **dict(*settings))
    compare(right, replays=3, **dict(*settings))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_a_mended_function_is_replayed(ranks, name):
    ranks.run(0, follow, name, device="cuda", timeout=120)
