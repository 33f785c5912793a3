"""One script's two sides: with halfstep's line and default settings, and without it.

Both run the same bf16 arithmetic on the same weights, so a micro-batch's gradient is the same bit for bit. They differ
only in how they round in fp32 from there on, which `Drift` bounds.
"""

import copy
import math
from collections import Counter

import torch
import torch.distributed as dist
from reference import ROUNDOFF
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import halfstep
from sequences.checks import STEP_ERROR, same
from sequences.running import Draws
from sequences.settings import draw_plain_rule

BRANCHES = ("left", "right")
SIZES = (5, 3)  # of inputs and targets


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.norm, self.twice = nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.left, self.right = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
        self.head = nn.Linear(4, 3)
        self.register_buffer("centre", torch.randn(4))

    def forward(self, x, branches=BRANCHES, recentre=False):
        x = self.twice(self.twice(self.norm(self.first(x))).tanh()) - self.centre
        if recentre:  # from this rank's data, so the next step shows whose buffer it got
            self.centre.lerp_(x.detach().mean(0), 0.5)
        for name in branches:
            x = x + getattr(self, name)(x).tanh()
        return self.head(x)


def autocast():
    return torch.autocast("cpu", torch.bfloat16)


class Side:
    """`net` is what the script calls, `opt` what it steps, and `ema` its own average."""

    ema = None

    def build(self, seed, rule, frozen):
        self.net = self.model = Net(seed)
        self.opt = self.stock = rule.build(self.model)
        for name in frozen:
            self.param(name).requires_grad_(False)

    def param(self, name):
        return self.model.get_parameter(name)


class Wrapped(Side):
    def wrap(self):
        self.opt = halfstep.Optimizer(self.model, self.stock, precision="bf16")

    def no_sync(self):
        return self.opt.no_sync()


class Plain(Side):
    def wrap(self):
        self.net = None  # the old DDP takes its hooks with it
        self.net = DistributedDataParallel(self.model, find_unused_parameters=True) if _is_spread() else self.model

    def no_sync(self):
        return self.net.no_sync() if _is_spread() else torch.enable_grad()


def _is_spread():
    return dist.is_initialized() and dist.get_world_size() > 1


class Drift:
    """How far an element of the two sides' gradients may be apart."""

    def __init__(self):
        self._sums = Counter()  # by name, of the largest element of each term on this rank
        self.roundings = 0.0  # of that size, on either side

    def add(self, name, term):
        if term is not None:
            self._sums[name] += float(term.abs().max())

    @property
    def size(self):
        """No partial sum is larger."""
        return max(self._sums.values(), default=0.0)

    def clip(self, count):
        """The norm of `count` elements takes in each one's error, and rounds in its sum, its root and the factor."""
        self.roundings += math.sqrt(count) * self.roundings + count / 2 + 4

    def share(self):
        if _is_spread():
            dist.all_reduce(size := torch.tensor(self.size), dist.ReduceOp.MAX)
            self._sums["on any rank"] = float(size)

    @property
    def error(self):
        return 2 * self.roundings * ROUNDOFF["fp32"] * self.size


class Twins(Draws):
    def __init__(self, seed, directory, journal):
        super().__init__(seed, journal)
        self.directory, self.saved = directory, None
        self.sides = self.wrapped, self.plain = Wrapped(), Plain()
        self.names = [name for name, _ in Net(seed).named_parameters()]
        self.rule = draw_plain_rule(self.rng, self.names)
        self.note(self.rule)
        self.build(seed + self.rank, {self.choose("frozen", self.names)})

    def build(self, seed, frozen):
        self.frozen, self.drift = frozen, Drift()
        self.have_branched = False  # ranks may hold gradients of different parameters
        for side in self.sides:
            side.build(seed, self.rule, frozen)
            side.wrap()
        self._watched = set()
        self.watch_gradients()

    def watch_gradients(self):
        for name in set(self.names) - self.frozen - self._watched:
            self.plain.param(name).register_hook(lambda gradient, name=name: self.drift.add(name, gradient))
            self._watched.add(name)

    def check_weights(self):
        for name in self.names:
            same(name, self.wrapped.param(name).detach(), self.plain.param(name).detach())

    def check_buffers(self):
        """DDP sends the first rank's as the next forward begins."""
        for name, expected in self.plain.model.named_buffers():
            if _is_spread():
                dist.broadcast(expected := expected.clone(), 0)
            same(name, self.wrapped.model.get_buffer(name), expected)

    def check_step(self, before):
        """`before` holds the weights from before the step."""
        options, rate = self.rule.options, max(group["lr"] for group in self.plain.opt.param_groups)
        # For each unit of gradient, m / (sqrt(v) + eps) moves by at most (1 + |m| / sqrt(v)) / eps, or 3 / eps.
        gain = 3 * rate / options["eps"] if "eps" in options else rate
        for name in self.names:
            actual, expected = self.wrapped.param(name), self.plain.param(name)
            weight, move = float(before[name].abs().max()), float((expected.detach() - before[name]).abs().max())
            size = self.drift.size + options["weight_decay"] * weight
            error = self.drift.error + 4 * ROUNDOFF["fp32"] * size  # adding the decay
            same(name, actual.detach(), expected.detach(), gain * error + STEP_ERROR * (weight + move))
            if name not in self.frozen:
                self._check_state(name, self.wrapped.opt.full_state(actual), error, size)

    def _check_state(self, name, state, error, size):
        expected = self.plain.opt.state.get(self.plain.param(name), {})
        assert state.keys() == expected.keys(), f"state of {name}"
        for key, value in expected.items():
            slope = 1.0
            if "sq" in key:
                slope = 2 * size
            elif key == "momentum_buffer" and "eps" in self.rule.options:  # RMSprop's sums updates
                slope = 3 / self.rule.options["eps"]
            tolerance = 0.0 if key == "step" else slope * error + STEP_ERROR * float(value.abs().max())
            same(f"{key} of {name}", state[key], value, tolerance)

    def start_from_the_twin(self):
        """Otherwise one last bit would soon move a rounding to bf16."""
        for name in self.names:
            self.wrapped.param(name).data.copy_(self.plain.param(name).data)
        self.wrapped.opt.load_state_dict(copy.deepcopy(self.plain.opt.state_dict()))
