"""An independent account of a step: one process, fp32 tensors and the stock optimizer."""

import copy
from itertools import pairwise

import torch
from torch import nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The largest relative error of one rounding to nearest.
ROUNDOFF = {"fp32": 2.0**-24, "bf16": 2.0**-8, "fp16": 2.0**-11}


def mlp(seed=0, sizes=(6, 16, 9, 3)):
    torch.manual_seed(seed)
    layers = []
    for wide, narrow in pairwise(sizes[:-1]):
        layers += [nn.Linear(wide, narrow), nn.LayerNorm(narrow), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:]))


def batch(*key, rows=4, sizes=(6, 3)):
    """Inputs and targets that depend only on `key`, a few integers."""
    generator = torch.Generator().manual_seed(hash(key) % 2**31)
    return tuple(torch.randn(rows, size, generator=generator) for size in sizes)


def two_groups(model, **second):
    params = list(model.parameters())
    return [{"params": [p for p in params if p.ndim > 1]}, {"params": [p for p in params if p.ndim <= 1], **second}]


class Probe(nn.Module):
    """Its loss is linear in its parameters, so a test dictates each gradient exactly, in any precision."""

    def __init__(self, seed=0, **shapes):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape, generator=generator)))

    def forward(self, **gradients):
        terms = [(getattr(self, name).float() * gradient).sum() for name, gradient in gradients.items()]
        return torch.stack(terms).sum()


def exact_gradient(shape, *key):
    """Multiples of 1/16 within +-1/2: sums of up to 32 of them are exact in bf16 and fp16."""
    generator = torch.Generator().manual_seed(hash(key) % 2**31)
    return torch.randint(-8, 9, shape, generator=generator) / 16


def twin(model):
    """An fp32 copy on the CPU. Take it before wrapping."""
    return copy.deepcopy(model).float().cpu()


def stock_step(optimizer, max_norm=None):
    """Clip as the manual says, step and clear. Returns the norm of the whole gradient before clipping."""
    optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
    groups = [group for one in optimizers for group in one.param_groups]
    norm = nn.utils.get_total_norm([p.grad for group in groups for p in group["params"] if p.grad is not None])
    for group in groups:
        if "clip_grad_norm" in group:
            nn.utils.clip_grad_norm_(group["params"], group["clip_grad_norm"])
    if max_norm is not None:
        nn.utils.clip_grad_norm_([p for g in groups if "clip_grad_norm" not in g for p in g["params"]], max_norm)
    for one in optimizers:
        one.step()
        one.zero_grad()
    return float(norm)


def masters(opt, model):
    return {name: opt.full_param(p).cpu() for name, p in model.named_parameters()}


def weights(model):
    return {name: p.detach().cpu().clone() for name, p in model.named_parameters()}


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
