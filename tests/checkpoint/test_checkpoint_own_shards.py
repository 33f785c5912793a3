"""Optimizers that keep other state on each rank, where a checkpoint would hold only the first rank's."""

import torch
import torch.distributed as dist
from probes import says
from reference import assert_equal

import halfstep


class KeepsItsRows(torch.optim.Optimizer):
    """Each of `parts` ranks has the momentum of its own rows, under the parameter or under a `key`."""

    def __init__(self, params, parts, key=None):
        super().__init__(params, {})
        self.parts, self.key = parts, key

    @torch.no_grad()
    def step(self):
        (p,) = self.param_groups[0]["params"]
        own, grad = (whole.chunk(self.parts)[dist.get_rank() % self.parts] for whole in (p, p.grad))
        state = self.state[self.key or p]
        own -= state.setdefault("momentum", torch.zeros_like(own)).mul_(0.5).add_(grad)
        if self.parts > 1:
            dist.all_gather(list(p.chunk(self.parts)), own.clone())


def wrapped(parts, key=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 4, bias=False)
    inner = KeepsItsRows(model.parameters(), parts, key)
    opt = halfstep.Optimizer(model, inner, precision="fp32", update_scope="model")
    return model, inner, opt, lambda: opt.minimize(model(torch.ones(2)).square().sum())


def on_two_ranks(path):
    for key in (None, "loose"):
        with says("KeepsItsRows's state", "differs between ranks", "single-device"):
            wrapped(2, key)[-1]()
    model, inner, opt, step = wrapped(1)
    step()
    opt.save(path)
    resumed, _, again, step_again = wrapped(1)
    again.load(path)
    step(), step_again()
    assert_equal(resumed.weight, model.weight)
    inner.state[model.weight]["momentum"][0] += dist.get_rank()
    with says("'momentum' for 'weight' differs"):
        opt.save(path)


def test_an_optimizer_that_shards_its_own_state_is_refused(ranks, tmp_path):
    ranks.run(2, on_two_ranks, tmp_path)
