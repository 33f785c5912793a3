"""Loading in other modes of autograd, and with many groups."""

import copy
import sys

import pytest
import torch
from reference import Probe, assert_equal, masters, stock_step

import halfstep


def wrapped(rule, seed=0):
    model = Probe(seed, w=(8,))
    return model, halfstep.Optimizer(model, rule(model.parameters()), precision="bf16", storage="master")


@pytest.mark.parametrize("rule", [torch.optim.RMSprop, torch.optim.AdamW])
@pytest.mark.parametrize("source", ["wrapper", "stock"])
def test_a_state_dict_loaded_under_inference_mode_resumes(rule, source):
    (model, opt), (other, fresh) = wrapped(rule), wrapped(rule)
    if source == "wrapper":
        opt.minimize(model(w=1.0))
        state = copy.deepcopy(opt.state_dict())
        other.load_state_dict(model.state_dict())
    else:
        plain = Probe(w=(8,))
        plain(w=1.0).backward()
        stock_step(stock := rule(plain.parameters()))
        state = stock.state_dict()
        opt.load_state_dict(copy.deepcopy(state))
    with torch.inference_mode():
        fresh.load_state_dict(copy.deepcopy(state))
    opt.minimize(model(w=0.5)), fresh.minimize(other(w=0.5))
    assert_equal(masters(fresh, other), masters(opt, model))


def lines_run_by_a_load(path, groups):
    model = torch.nn.ParameterList(torch.ones(2) for _ in range(groups))
    stock = torch.optim.SGD([{"params": [p], "lr": 1 / (1 + number)} for number, p in enumerate(model)])
    opt, lines, outer = halfstep.Optimizer(model, stock, precision="fp32"), 0, sys.gettrace()
    opt.save(path)
    opt.load(path)  # imports are not counted

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        opt.load(path)
    finally:
        sys.settrace(outer)
    return lines


def test_the_work_of_a_load_is_linear_in_the_number_of_groups(tmp_path):
    few, more, many = (lines_run_by_a_load(tmp_path, groups) for groups in (50, 100, 200))
    assert many - more < 2.05 * (more - few)
