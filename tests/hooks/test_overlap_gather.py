"""New weights travel during the next forward, and nothing reads an old one.

On the strict group a weight in flight holds NaN until it is waited for, so an early read shows.
"""

import copy
import io
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from reference import assert_close, assert_equal, batch, weights
from small import NARROW, summary_entry, summary_switch
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep

WIDTH = 16
X = batch(0, sizes=(WIDTH,))[0]


class OutOfOrder(nn.Module):
    """Declared a, b, c and run a, c, b. `table` is used without being called."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c, self.table = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        return self.b(self.c(self.a(x @ self.table.weight).tanh()).tanh())


def wrap(model, overlap=True, precision="fp32", **options):
    stock = torch.optim.AdamW(model.parameters(), lr=0.05)
    one_layer = WIDTH * WIDTH * (4 if precision == "fp32" else 2) / 2**20
    return halfstep.Optimizer(
        model, stock, precision=precision, overlap_gather=overlap, bucket_mb=one_layer, **NARROW | options
    )


def train(opt, model, step=0):
    output = model(batch(step, dist.get_rank(), sizes=(WIDTH,))[0])
    opt.minimize(output.square().mean())
    return output.detach()


def flight_watcher(model):
    """A function that names the layers whose weights are in flight, looking through aliases that never wait."""
    aliases = {name: layer.weight.detach() for name, layer in model.named_children()}
    return lambda: {name for name, alias in aliases.items() if alias.isnan().any()}


def on_equals_off(precision, options):
    runs = []
    for overlap in (False, True):
        model = OutOfOrder()
        opt = wrap(model, overlap, precision, **options)
        outputs = [train(opt, model, step) for step in range(3)]
        runs.append((outputs, copy.deepcopy(model.state_dict())))
    assert_equal(*runs)


@pytest.mark.parametrize(("precision", "options"), [("fp32", {"zero_stage": 2}), ("bf16", {"fuse_wgrad": True})])
def test_outputs_and_state_dict_equal_those_without_overlap(ranks, precision, options):
    ranks.run(2, on_equals_off, precision, options, strict=True)


def waits_in_forward():
    model = OutOfOrder()
    opt = wrap(model)
    in_flight, seen = flight_watcher(model), []
    for layer in (model.a, model.b, model.c):
        layer.register_forward_hook(lambda *_: seen.append(in_flight()))
    for step in range(2):
        train(opt, model, step)
        model.zero_grad()
        model.zero_grad(set_to_none=False)
        opt.zero_grad()
        model.train()
        assert sum(p.numel() for p in model.parameters() if p.requires_grad and p.is_cpu) == 4 * WIDTH**2
        assert not opt.last_step.skipped and summary_switch(opt, "overlap_gather")
        assert in_flight() == {"a", "b", "c", "table"}
    assert seen[3:] == [{"b", "c"}, {"b"}, set()]
    opt.wait_for_params()
    assert not in_flight() and {type(p) for p in model.parameters()} == {nn.Parameter}


def test_each_layer_waits_for_its_own_weights_in_the_next_forward(ranks):
    ranks.run(2, waits_in_forward, strict=True)


def saved_and_loaded(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


class Tagged(torch.Tensor):
    pass


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()


def assigned(model):
    out = torch.empty(WIDTH, WIDTH)
    out[:] = model.b.weight
    return out


def read_unseen(model):
    with mock.patch.object(model.b, "forward", lambda: torch.as_tensor(model.b.weight, dtype=torch.float64)):
        return model.b()


READS = {
    "state_dict": lambda m: m.state_dict(),
    "data": lambda m: m.b.weight.data,
    "transposed": lambda m: m.b.weight.T,
    "numpy": lambda m: m.b.weight.numpy(force=True),
    "tolist": lambda m: m.b.weight.tolist(),
    "storage": lambda m: torch.empty(0).set_(m.b.weight.untyped_storage()),
    "unseen, in its module": read_unseen,
    "in a list": lambda m: torch.cat([X, m.a.weight, m.b.weight]),
    "by keyword": lambda m: nn.functional.linear(X, weight=m.b.weight),
    "by operator": lambda m: torch.ops.aten.mm.default(X, m.b.weight),
    "assigned": assigned,
    "beside a subclass": lambda m: float(type(m.b.weight @ X.t().as_subclass(Tagged)) is Tagged),
    "in a Function": lambda m: Copy.apply(m.b.weight),
    "checkpointed": lambda m: checkpoint(m, X, use_reentrant=False),
    "vmap": lambda m: torch.vmap(m)(X),
    "as a vector": lambda m: nn.utils.parameters_to_vector(m.parameters()),
    "deepcopy": lambda m: copy.deepcopy(m)(X),
    "pickle": lambda m: saved_and_loaded(m)(X),
}


def every_read():
    model, other = OutOfOrder(), OutOfOrder()
    opt, others = wrap(model), wrap(other, overlap=False)
    for name, read in READS.items():
        train(opt, model)
        train(others, other)
        assert_equal({name: read(model)}, {name: read(other)})
    for each, its in ((model, opt), (other, others)):
        train(its, each)
        with torch.no_grad():
            each.a.weight.mul_(0.5)
        each.b.load_state_dict(OutOfOrder().b.state_dict())
        train(its, each)
    assert_equal(opt.full_param(model.a.weight), others.full_param(other.a.weight))
    train(opt, model)
    train(others, other)
    del opt, its
    assert_equal(weights(model), weights(other))
    assert {type(p) for p in model.parameters()} == {nn.Parameter}


def test_every_way_to_read_or_edit_a_weight_waits_for_it(ranks):
    ranks.run(2, every_read, strict=True)


def nothing_travels():
    opt = wrap(OutOfOrder(), zero_stage=0)
    assert not summary_switch(opt, "overlap_gather") and "weights" in summary_entry(opt, "overlap_gather")


def test_the_summary_says_when_there_is_nothing_to_overlap(ranks):
    ranks.run(2, nothing_travels)


def unseen(graph, _):
    """A back end that, as generated kernels do, reads its inputs without any torch function."""

    def run(*inputs):
        with torch._C.DisableTorchFunction():
            return graph(*inputs)

    return run


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = OutOfOrder(), OutOfOrder()

    def forward(self, x):
        return self.second(self.first(x))


def replace_blocks(model):
    model.first, model.second = (torch.compile(block, backend=unseen, fullgraph=True) for block in model.children())
    return model


def compile_in_place(model):
    for block in model.children():
        block.compile(backend=unseen, fullgraph=True)
    return model


def compile_something_else(model):
    loss = torch.compile(lambda x: x + 0, backend=unseen, fullgraph=True)
    return lambda x: loss(model(x))


def compile_whole(model):
    return torch.compile(model, backend=unseen, fullgraph=True)


def compile_whole_and_blocks(model):
    return compile_whole(compile_in_place(model))


def run_compiled(compile_model, from_step, stays_on):
    torch.compiler.reset()
    model, eager = Blocks(), Blocks()
    first, second = model.children()
    run = compile_model(model) if from_step is None else model
    opt, eagers = wrap(model), wrap(eager, overlap=False)
    in_flight, seen = flight_watcher(second), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(6):
            run = compile_model(model) if step == from_step else run
            with torch.compiler.set_stance("fail_on_recompile" if step >= (from_step or 0) + 2 else "default"):
                assert_close(train(opt, run, step), train(eagers, eager, step))
            seen.append(len(in_flight()))
    assert sum("Compiled code reads weights" in str(warning.message) for warning in caught) == (not stays_on)
    assert summary_switch(opt, "overlap_gather") == stays_on
    assert stays_on or "torch.compile" in summary_entry(opt, "overlap_gather")
    assert seen[-1] == (4 if stays_on else 0)
    model.first(X)
    assert len(in_flight()) == (4 if stays_on else 0)
    assert_close(first.a.weight, eager.first.a.weight)


@pytest.mark.parametrize("from_step", [None, 2], ids=["before wrapping", "in mid-run"])
@pytest.mark.parametrize("compile_model", [replace_blocks, compile_in_place, compile_something_else])
@pytest.mark.sampled(3)
def test_overlap_stays_on_with_compiled_blocks(ranks, compile_model, from_step):
    ranks.run(2, run_compiled, compile_model, from_step, True, strict=True)


@pytest.mark.parametrize(
    ("compile_model", "from_step"), [(compile_whole, 0), (compile_whole, 2), (compile_whole_and_blocks, 0)]
)
def test_other_compiled_code_ends_the_overlap_with_one_warning(ranks, compile_model, from_step):
    ranks.run(2, run_compiled, compile_model, from_step, False, strict=True)


def compiled_for_another_model():
    """Graphs are shared between models of one shape, so this model's first compiled call traces nothing."""
    torch.compiler.reset()
    run = torch.compile(lambda model, x: model(x), backend=unseen, fullgraph=True)
    model, eager = OutOfOrder(), OutOfOrder()
    run(OutOfOrder(), X)
    opt, eagers = wrap(model), wrap(eager, overlap=False)
    with pytest.warns(UserWarning, match="Compiled code reads weights"):
        for step in range(3):
            assert_close(train(opt, lambda x: run(model, x), step), train(eagers, eager, step))


def test_a_graph_that_was_traced_earlier_reads_no_old_weight(ranks):
    ranks.run(2, compiled_for_another_model, strict=True)
