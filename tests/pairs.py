"""Any optimizer, wrapped and stock, trained side by side."""

from functools import partial

import pytest
import torch.distributed as dist
from reference import Probe, assert_close, exact_gradient, masters, stock_step, weights
from torch import nn, optim

import halfstep

SHAPES = {"a": (6, 5), "b": (5,), "c": (), "d": (70,), "e": (2, 3, 4), "f": (1,)}
BUCKET_MB = 1e-4  # 26 fp32 elements: a 6 x 5 weight spans buckets and ranks


class Pair:
    """A wrapped optimizer on this rank beside the stock one in one process, given the same exact gradients."""

    def __init__(self, make, shapes=SHAPES, *, before=0, precision="bf16", **settings):
        self.shapes, self.steps = shapes, 0
        self.model, self.plain = Probe(**shapes), Probe(**shapes)
        self.inner, self.stock = make(list(self.model.parameters())), make(list(self.plain.parameters()))
        for _ in range(before):
            self._stock_step(self.model, self.inner)
            self._stock_step(self.plain, self.stock)
            self.steps += 1
        settings = {"bucket_mb": BUCKET_MB, "loss_scale": 64} | settings
        self.wrap = partial(halfstep.Optimizer, precision=precision, **settings)
        self.opt = self.wrap(self.model, self.inner)

    def _gradients(self, rank):
        """Every third step leaves the second parameter unused."""
        shapes = [(i, n, s) for i, (n, s) in enumerate(self.shapes.items()) if (i, self.steps % 3) != (1, 1)]
        return {name: exact_gradient(shape, self.steps, rank, i) for i, name, shape in shapes}

    def _stock_step(self, model, optimizers):
        world = dist.get_world_size()
        sum(model(**self._gradients(rank)) for rank in range(world)).backward()
        grads = [p.grad.div_(world) for p in model.parameters() if p.grad is not None]
        norm = float(nn.utils.get_total_norm(grads))
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            stock_step(optimizer)
        return norm

    def train(self, steps):
        for _ in range(steps):
            report = self.opt.minimize(self.model(**self._gradients(dist.get_rank())))
            assert report.grad_norm == pytest.approx(self._stock_step(self.plain, self.stock), rel=1e-5)
            self.steps += 1
        return self

    def check(self):
        assert_close(masters(self.opt, self.model), weights(self.plain))
        self.opt.check_replicas()

    def resume(self, path, make, **settings):
        """Carry on from a checkpoint, with another model and optimizer."""
        self.opt.save(path)
        self.model = Probe(seed=1, **self.shapes)
        self.inner = make(list(self.model.parameters()))
        self.opt = self.wrap(self.model, self.inner, **settings)
        self.opt.load(path)
        return self


def muon_with_adamw(params):
    return [
        optim.Muon([p for p in params if p.ndim == 2], lr=0.05),
        optim.AdamW([p for p in params if p.ndim != 2], lr=0.05),
    ]
