"""halfstep's kernels for the CPU's autocast serve the whole process, and change none of its results."""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from harness.pool import PRELOADED
from small import sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

CALLS = {
    "addmv": lambda a, b: torch.addmv(a[0], a, b[0]),
    "bilinear": lambda a, b: F.bilinear(a, a, b.expand(2, 3, 3)),
    "cross": lambda a, b: torch.cross(a, b, 1),
    "dot": lambda a, b: torch.dot(a[0], b[0]),
    "fill": lambda a, b: a.index_put((a > 0,), b[0, 0]),
    "group_norm": lambda a, b: F.group_norm(a, 1, b[0], b[1]),
    "index_put": lambda a, b: a.index_put((torch.tensor([0]),), b[0]),
    "layer_norm": lambda a, b: F.layer_norm(a, (3,), b[0], b[1]),
    "multi_dot": lambda a, b: torch.linalg.multi_dot([a, b, b]),
    "mv": lambda a, b: torch.mv(a, b[0]),
    "rms_norm": lambda a, b: F.rms_norm(a, (3,), b[0]),
    "scatter_add": lambda a, b: a.scatter_add(0, torch.zeros(3, 3, dtype=torch.long), b),
    "tensordot": lambda a, b: torch.tensordot(a, b, 1),
}


def outcomes():
    found, values = {}, torch.randn(2, 3, 3, generator=torch.Generator().manual_seed(0))
    for name, cached, *dtypes in product(CALLS, (True, False), *[(torch.float32, torch.bfloat16)] * 2):
        a, b = (value.to(dtype).requires_grad_() for value, dtype in zip(values, dtypes))
        try:
            with torch.autocast("cpu", torch.bfloat16, cache_enabled=cached):
                result = CALLS[name](a, b)
        except RuntimeError:
            found[name, cached, *dtypes] = "refused"
        else:
            (grad,) = torch.autograd.grad(result.square().sum(), a)
            found[name, cached, *dtypes] = result.dtype, result.tolist(), grad.tolist()
    return found


def before_and_after_wrapping():
    warnings.simplefilter("ignore")
    before, opt = outcomes(), sgd(nn.Linear(2, 2), precision="bf16")
    with opt.autocast(), ThreadPoolExecutor(1) as pool:
        in_a_thread = pool.submit(outcomes).result()
    opt.unwrap()
    return before, in_a_thread, outcomes()


def test_other_code_keeps_its_autocast():
    context = multiprocessing.get_context("forkserver")  # a process in which nothing was ever wrapped
    context.set_forkserver_preload(PRELOADED)
    with ProcessPoolExecutor(1, context) as pool:
        before, *later = pool.submit(before_and_after_wrapping).result(timeout=200)
    # An autocast without a cache is taken for halfstep's, and there a refused call may succeed.
    kept = {key: outcome for key, outcome in before.items() if key[1] or outcome != "refused"}
    for found in later:
        assert {key: found[key] for key in kept} == kept


class Checkpointed(nn.LayerNorm):
    def forward(self, x):
        normed = checkpoint(super().forward, x, use_reentrant=False)
        return torch.tensordot(normed, x.t(), 1) + torch.mv(x, self.weight)


@pytest.mark.parametrize("compiled", [False, True])
def test_promotion_survives_checkpointing_and_compiling(compiled):
    model, x = Checkpointed(3), torch.tensor([[1.0, 2.0, 6.0]])
    opt = sgd(model, precision="bf16")
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    opt.backward(run(x).sum())
    assert opt.full_grad(model.bias).tolist() == x[0].tolist()
