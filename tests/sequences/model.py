"""A model whose loss and gradients a micro-batch dictates, exactly and whatever the weights are.

A micro-batch adds at most 16 sixteenths to an element of a gradient, times a weight of at most 3. Five of them stay
under the 256 that bf16 counts exactly, so no precision and no wire rounds a rank's gradient. Loss scales are powers
of two, and at most 256, so fp16 does not overflow.

Only with `grad_dtype` are some micro-batches `FINE`: each is still exact, but bf16 must round a sum of both sizes.
"""

from dataclasses import dataclass, replace

import torch
from reference import Probe, exact_gradient
from torch import nn

MAX_MICRO_BATCHES = 5
LOSS_WEIGHTS = (0, 1, 1, 2, 3)
FINE = 2.0**-5

_PROBES = {"matrix": (7, 9), "vector": (13,), "scalar": (), "filters": (2, 3, 2, 2)}
_LAYERS = ("linear", "tied")
_INPUTS, _OUTPUTS = 6, 5


@dataclass(frozen=True)
class MicroBatch:
    key: int
    uses: tuple[str, ...]
    loss: float
    weight: int | None
    poison: tuple[str, float] | None  # one of `uses`, and the inf or NaN in its gradient
    size: float = 1.0  # a factor on its gradients

    def part(self, start, stop):
        return replace(self, uses=self.uses[start:stop], poison=None)


@dataclass(frozen=True)
class Fault:
    place: str  # "forward" or "backward"
    position: int  # how many of a micro-batch's `uses` the forward has made by then
    error: type

    def strike(self, *_):
        raise self.error("pretend")

    def term(self, device):
        if self.place == "forward":
            self.strike()
        term = torch.zeros((), device=device, requires_grad=True) * 1
        term.register_hook(self.strike)
        return term


def draw_micro_batch(rng, weighted, sizes=(1.0,)):
    share = rng.choice((0.3, 0.7, 1.0))
    uses = tuple(name for name in (*_PROBES, *_LAYERS) if rng.random() < share)
    poison = (rng.choice(uses), float(rng.choice(("inf", "-inf", "nan")))) if uses and rng.random() < 0.04 else None
    weight = rng.choice(LOSS_WEIGHTS) if weighted else None
    return MicroBatch(rng.randrange(10**6), uses, rng.randrange(64) / 16, weight, poison, rng.choice(sizes))


def _layer_input(batch, index):
    return exact_gradient((1, _INPUTS), batch.key, index, 1).sign()


def tied_terms(batch):
    """Fused, the two layers that share a weight each add their own gradient to it."""
    return [
        exact_gradient((1, _OUTPUTS), batch.key, index).T * batch.size * _layer_input(batch, index)
        for index, name in enumerate(batch.uses)
        if name in _LAYERS
    ]


class Model(Probe):
    is_anchored = False  # at stage 3 every rank must run the backward, even if it uses no weight

    def __init__(self, seed):
        super().__init__(seed, **_PROBES)
        self.filters.data = self.filters.data.contiguous(memory_format=torch.channels_last)
        torch.manual_seed(seed)
        self.linear = nn.Linear(_INPUTS, _OUTPUTS)
        self.tied = nn.Linear(_INPUTS, _OUTPUTS, bias=False)
        self.tied.weight = self.linear.weight
        self.register_buffer("count", torch.tensor(0))

    def forward(self, batch, fault=None):
        device = self.matrix.device
        total = torch.zeros((), device=device, requires_grad=self.is_anchored)
        for index, name in enumerate(batch.uses):
            if fault and fault.position == index:
                total = total + fault.term(device)
            gradient = exact_gradient(_PROBES.get(name, (1, _OUTPUTS)), batch.key, index) * batch.size
            if batch.poison and batch.poison[0] == name:
                gradient.view(-1)[batch.key % gradient.numel()] = batch.poison[1]
            if name in _PROBES:
                total = total + super().forward(**{name: gradient.to(device)})
            else:
                dtype = None if torch.is_autocast_enabled(device.type) else self.linear.weight.dtype
                inputs = _layer_input(batch, index).to(device, dtype)
                total = total + (getattr(self, name)(inputs).float() * gradient.to(device)).sum()
        if fault and fault.position == len(batch.uses):
            total = total + fault.term(device)
        return total - total.detach() + batch.loss
