"""A compiled model trains as the eager one does, in whole graphs that stop changing after the second step."""

import itertools

import pytest
import torch
import torch.distributed as dist
from probes import says, wrap
from reference import ROUNDOFF, assert_close, batch, masters, weights
from small import NARROW
from torch import nn
from torch.nn.functional import mse_loss

import halfstep


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(6), nn.Linear(6, 6)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.blocks(x))


def whole(model, **options):
    return torch.compile(model, **options)


def whole_in_place(model, **options):
    model.compile(**options)
    return model


def blocks(model, **options):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, **options)
    return model


def blocks_in_place(model, **options):
    for block in model.blocks:
        block.compile(**options)
    return model


def trained(compile_model, before, backend, precision, options):
    """How far each weight moved in four steps of two micro-batches, and how often a compiled graph ran."""
    torch.compiler.reset()
    runs = []

    def counting(graph, inputs):
        compiled = torch._dynamo.lookup_backend(backend)(graph, inputs)
        return lambda *args: (runs.append(None), compiled(*args))[1]

    model = Net()
    start = weights(model)
    run = compile_model(model, backend=counting, fullgraph=True) if before else model
    opt = halfstep.Optimizer(
        run, torch.optim.SGD(model.parameters(), lr=0.1), precision=precision, bucket_mb=2e-4, **NARROW | options
    )
    run = run if before else compile_model(model, backend=counting, fullgraph=True)
    for step, micro in itertools.product(range(4), range(2)):
        x, y = batch(step, micro, dist.get_rank())
        with torch.compiler.set_stance("fail_on_recompile" if step >= 2 else "default"):
            output = run(x)
            assert output.dtype == torch.float32
            opt.backward(mse_loss(output, y), sync=micro == 1)
            if micro:
                opt.step()
                assert not opt.last_step.skipped
    moves = [(new - old).flatten() for new, old in zip(masters(opt, model).values(), start.values(), strict=True)]
    return torch.cat(moves), len(runs)


def compare(compile_model, before, precision, options, backend="aot_eager"):
    eager, _ = trained(lambda model, **_: model, before, backend, precision, options)
    compiled, runs = trained(compile_model, before, backend, precision, options)
    assert runs == 8 * (1 if compile_model in (whole, whole_in_place) else 2)
    # Only the eager path fuses, which changes where a gradient is rounded: in its product, and on the wire.
    assert (compiled - eager).norm() <= max(2 * ROUNDOFF[precision], 1e-5) * eager.norm()


@pytest.mark.parametrize("before", [True, False], ids=["before wrapping", "after wrapping"])
@pytest.mark.parametrize("compile_model", [whole, whole_in_place, blocks, blocks_in_place])
@pytest.mark.sampled(3)
def test_compiled_equals_eager(ranks, compile_model, before):
    ranks.run(1, compare, compile_model, before, "bf16", {"fuse_wgrad": True, "keep_fp32": ["head"]})


@pytest.mark.parametrize(
    ("world", "compile_model", "before", "precision", "options"),
    [
        (1, whole, False, "fp32", {"fuse_wgrad": True}),
        (1, whole, True, "bf16", {"storage": "fp32"}),
        (1, blocks, True, "fp16", {"keep_fp32": ["blocks.1"], "loss_scale": halfstep.LossScale(4, growth_interval=1)}),
        (2, blocks, False, "bf16", {"zero_stage": 2, "overlap_gather": True, "fuse_wgrad": True}),
    ],
)
def test_compiled_equals_eager_with_other_settings(ranks, world, compile_model, before, precision, options):
    ranks.run(world, compare, compile_model, before, precision, options, strict=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("nested", [False, True])
def test_torchscript_with_weights_is_refused_and_left_as_it_was(nested):
    scripted = torch.jit.script(nn.Linear(2, 2))
    model = nn.Sequential(scripted) if nested else scripted
    with pytest.raises(ValueError, match=r"TorchScript.*torch\.compile"):
        halfstep.Optimizer(model, torch.optim.SGD(model.parameters()), precision="bf16", storage="master")
    assert scripted.weight.dtype == torch.float32


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_plain_module_trains_after_its_trace_was_refused():
    with says("plain module"):
        wrap(torch.jit.trace(model := nn.Linear(3, 2), x := torch.ones(3)))
    before, opt = weights(model), wrap(model)
    opt.minimize(model(x).sum())
    assert_close(masters(opt, model), {name: value - 0.25 for name, value in before.items()})
