"""Every scheduler of torch drives a wrapped optimizer as it drives a plain one, wherever it sits."""

import warnings
from functools import partial

import pytest
from pairs import Pair, muon_with_adamw
from torch import optim
from torch.optim import lr_scheduler as lrs

SCHEDULERS = {
    "ChainedScheduler": lambda o: lrs.ChainedScheduler([lrs.ConstantLR(o, total_iters=2), lrs.ExponentialLR(o, 0.8)]),
    "ConstantLR": partial(lrs.ConstantLR, total_iters=2),
    "CosineAnnealingLR": partial(lrs.CosineAnnealingLR, T_max=5),
    "CosineAnnealingWarmRestarts": partial(lrs.CosineAnnealingWarmRestarts, T_0=3),
    "CyclicLR": partial(lrs.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=2),
    "ExponentialLR": partial(lrs.ExponentialLR, gamma=0.5),
    "LambdaLR": partial(lrs.LambdaLR, lr_lambda=lambda step: step / 3),
    "LinearLR": lrs.LinearLR,
    "MultiStepLR": partial(lrs.MultiStepLR, milestones=[1, 3]),
    "MultiplicativeLR": partial(lrs.MultiplicativeLR, lr_lambda=lambda step: 0.7),
    "OneCycleLR": partial(lrs.OneCycleLR, max_lr=0.1, total_steps=8),
    "PolynomialLR": partial(lrs.PolynomialLR, power=2),
    "ReduceLROnPlateau": partial(lrs.ReduceLROnPlateau, patience=0, factor=0.5),
    "SequentialLR": lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.ExponentialLR(o, 0.5)], [2]),
    "StepLR": partial(lrs.StepLR, step_size=2),
}


def test_every_scheduler_of_torch_is_covered_here():
    assert set(lrs.__all__) == {*SCHEDULERS, "LRScheduler"}


def follow(pair, schedulers, steps=4):
    for _ in range(steps):
        pair.train(1)
        for scheduler in schedulers:
            scheduler.step(*[1.0] * isinstance(scheduler, lrs.ReduceLROnPlateau))
    pair.check()


def scheduled(name):
    warnings.simplefilter("error")  # torch warns if it believes that a scheduler stepped before its optimizer
    attach, schedulers = SCHEDULERS[name], []

    def scheduled_before_wrapping(params):
        optimizer = optim.RMSprop(params, momentum=0.5)
        schedulers.append(attach(optimizer))
        return optimizer

    follow(Pair(scheduled_before_wrapping), schedulers)
    pair = Pair(lambda params: optim.AdamW([{"params": params[:2]}, {"params": params[2:], "lr": 0.02}], lr=0.05))
    follow(pair, [attach(pair.opt), attach(pair.stock)])
    pair = Pair(partial(optim.SGD, lr=0.05, momentum=0.9))
    follow(pair, [attach(pair.inner), attach(pair.stock)])


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_may_sit_on_the_wrapper_or_on_the_stock_optimizer(ranks, name):
    ranks.run(2, scheduled, name)


def scheduled_list(path):
    warnings.simplefilter("error")
    attach = SCHEDULERS["ExponentialLR"]
    pair = Pair(muon_with_adamw)
    schedulers = [attach(pair.opt), *map(attach, pair.stock)]
    follow(pair, schedulers)
    pair.opt.save(path)
    pair.opt.load(path)
    pair.opt.load_state_dict(pair.opt.state_dict())
    follow(pair, schedulers)
    pair = Pair(muon_with_adamw)
    follow(pair, [attach(pair.inner[1]), attach(pair.stock[1])])


def test_schedulers_drive_a_list_of_optimizers_and_outlive_a_load(ranks, tmp_path):
    ranks.run(2, scheduled_list, tmp_path / "saved")
