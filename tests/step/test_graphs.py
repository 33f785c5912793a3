"""`graphed`: a replay equals an eager call bit for bit, and whatever it would freeze is seen."""

import contextlib
import cProfile
import gc
import itertools
import warnings
from unittest import mock

import harness
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from graphing import Net, build, compare, counting_replays, data, doing, everything, plain_step
from harness import no_device_waits, pretend_cuda
from reference import assert_equal
from small import adamw, rank_and_world, summary_entry
from torch import nn
from torch._dynamo import lookup_backend

import halfstep

pytestmark = pytest.mark.cuda


def eventful_run(graphs, folder, micro_batches, options):
    model, opt = build(**options)
    scheduler, seen = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 24), []

    def train_step(x, y, weight):
        for number, (part, target) in enumerate(zip(x.chunk(micro_batches), y.chunk(micro_batches)), 1):
            loss = F.mse_loss(model(part), target)
            opt.backward(loss, weight=weight if micro_batches > 1 else None, sync=number == micro_batches)
        opt.step()
        return {"loss": loss, "report": opt.last_step}

    run = opt.graphed(train_step) if graphs else train_step
    for step in range(24):
        x, y = data(step, rows=6 if step in (6, 7, 8, 9, 21) and rank_and_world()[0] == 0 else 4)
        weight = torch.tensor(1.0 + step % 3, device=harness.device)
        if step == 4 and rank_and_world()[0] == rank_and_world()[1] - 1:
            y[0, 0] = torch.inf
        model.train(not 11 <= step < 15)
        if step == 16:
            with torch.no_grad():
                model.last.weight.mul_(0.5)
        if step == 17:
            opt.save(f"{folder}/{graphs}")
        if step == 19:
            opt.load(f"{folder}/{graphs}")
        with no_device_waits() if step in (3, 4, 5, 21, 22) else contextlib.nullcontext():
            result = run(x, y, weight=weight)
        assert result["report"] is opt.last_step
        scheduler.step()
        seen.append((result["loss"].detach(), opt.last_step))
    reports = [(one.skipped, one.grad_norm, one.loss, one.loss_scale, one.nonfinite) for _, one in seen]
    assert [step for step, report in enumerate(reports) if report[0]] == [4]
    average = opt.export(ema=True) if "ema_decay" in options else None
    return [loss for loss, _ in seen], repr(reports), opt.loss_scale, everything(model, opt), average


def graphed_equals_eager(folder, micro_batches, options):
    eager = eventful_run(False, folder, micro_batches, options)
    with counting_replays() as replays, warnings.catch_warnings():
        warnings.filterwarnings("error", "The graphed function")
        graphed = eventful_run(True, folder, micro_batches, options)
    assert (len(replays), len(set(replays))) == (18, 3)  # two eager calls for each shape and mode
    assert graphed[1] == eager[1]
    assert_equal([graphed[0], *graphed[2:]], [eager[0], *eager[2:]])


def warming_up(taken):
    return taken / (1 + taken)


SCALE = halfstep.LossScale(8, growth_interval=7, max_scale=64)
SMALL = {"bucket_mb": 1e-4}
CASES = {
    "bf16": (1, 1, {"ema_decay": warming_up}),
    "fp16, accumulating": (1, 2, {"precision": "fp16", "loss_scale": SCALE, "fuse_wgrad": True}),
    "lean": (1, 2, {"moments": "packed", "storage": "stochastic", "grad_dtype": "bf16", "autocast": False}),
    "two ranks": (2, 1, SMALL | {"moments": "packed", "overlap_gather": True, "offload": True, "ema_decay": 0.9}),
    "two ranks, stage 2": (2, 2, {"precision": "fp16", "loss_scale": SCALE, "zero_stage": 2, "grad_dtype": "bf16"}),
    "two ranks, stage 0": (2, 2, {"precision": "fp32", "zero_stage": 0, "rule": torch.optim.SGD}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(3)
def test_graphed_steps_equal_eager_ones(ranks, case, tmp_path):
    world, *settings = CASES[case]
    ranks.run(world, graphed_equals_eager, tmp_path, *settings, device="cuda", timeout=240)


def options_change(model, opt, graphed):
    step = graphed(plain_step(model, opt))
    for number in range(6):
        first, second = opt.param_groups
        first.update(betas=(0.9 - number / 10, 0.99), eps=10.0**-number, weight_decay=number / 10)
        second["clip_grad_norm"] = None if number == 4 else 0.1 * (1 + number)
        first["lr"].fill_(0.01 * number)
        step(*data(number))


def a_parameter_joins(model, opt, graphed):
    step = graphed(plain_step(model, opt))
    model.first.bias.requires_grad_(False)
    for number in range(9):
        model.uses_side = number >= 3
        model.first.bias.requires_grad_(number >= 6)
        step(*data(number))


def python_values_change(model, opt, graphed):
    factor = 1.0
    step = graphed(lambda x, y, power: opt.minimize(factor * (model(x) - y).abs().pow(power).mean()))
    for number in range(12):
        factor, model.drop.p = (1.0 if number < 3 else 0.01), (0.25 if number < 9 else 0.5)
        step(*data(number), 2 if number < 6 else 1)


def under_the_users_autocast(model, opt, graphed):
    """Its cache outlives each call, and would hand a graph one cast of the weight for good."""

    def step(x, y):
        if not torch.cuda.is_current_stream_capturing():
            torch.clear_autocast_cache()
        opt.minimize(F.mse_loss(model(x), y) + model.side(x).float().square().mean())

    step = graphed(step)
    with torch.autocast("cuda", torch.bfloat16):
        for number in range(5):
            model.side(data(number)[0])
            step(*data(number))


def two_steps_and_a_written_argument(model, opt, graphed):
    @graphed
    def steps(batches, total):
        for x, y in batches:
            loss = F.mse_loss(model(x), y)
            opt.scale(loss).backward()
            total += opt.clip_grad_norm(0.1)
            opt.step()
            opt.zero_grad()

    total = torch.zeros((), device=harness.device)
    for number in range(4):
        steps([data(number), data(-number)], total)
    return total


def between_eager_steps(model, opt, graphed):
    step, losses = graphed(plain_step(model, opt)), []
    for number in range(12):
        if number in (1, 4):  # its autograd graph lives on, and with it the accumulators
            opt.backward(kept := model(data(-1)[0]).sum(), sync=False)
        if number == 5:
            opt.backward(model(data(-1)[0]).sum())
            opt.zero_grad()
        if number == 7:
            with opt.parked(weights=True):
                pass
        losses.append(step(*data(number)).loss)
    return losses, kept.detach()


def waits_in_backward_on_one_rank(model, opt, graphed):
    """Buckets are in flight by then, and the other rank's capture succeeds."""
    if dist.get_rank() == 1:
        model.first.bias.register_hook(lambda grad: grad * bool(grad.isfinite().all()))
    doing(lambda *_: None)(model, opt, graphed)


def spoils_the_capture(model, opt, loss, _):
    torch.cuda.Event().query()


def many_shapes(model, opt, graphed):
    step = graphed(plain_step(model, opt))
    with (
        mock.patch("halfstep._cuda_graphs.graphs.MOST_GRAPHS", 2),
        mock.patch("halfstep._cuda_graphs.graphs.STALE_AFTER", 7),
    ):
        for number, rows in enumerate([2, 2, 2, 3, 3, 3, 4, 4, 4, 3, 4, 4, 3]):
            step(*data(number, rows))


def counts_its_calls(model, opt, graphed):
    losses = []
    step = graphed(lambda x, y: losses.append(opt.minimize(F.mse_loss(model(x), y))))
    with mock.patch("halfstep._cuda_graphs.graphs._PATIENCE", 4):
        for number in range(5):
            step(*data(number))
    return [report.loss for report in losses]


class Settings:
    factor = 1.0


SHIFT = 0.0


class Shifted(nn.Module):
    def forward(self, x):
        return x + SHIFT


def code_and_far_values_change(model, opt, graphed):
    class Trainer:
        steps, loss = 0, staticmethod(F.mse_loss)

        def step(self, x, y):
            opt.minimize(self.loss(model(x), y) * Settings.factor)

    trainer, model.drop = Trainer(), nn.Sequential(Shifted(), nn.ReLU())
    step = graphed(trainer.step)
    for number in range(15):
        trainer.steps += 1  # which the function does not read
        trainer.loss = F.mse_loss if number < 3 else F.l1_loss
        if number == 6:
            model.drop[1] = nn.Tanh()
        with mock.patch.object(Settings, "factor", 1 + (number >= 9)), mock.patch.dict(globals(), SHIFT=number // 12):
            step(*data(number))


def draws_from(make_source, draw):
    def script(model, opt, graphed):
        source = make_source()
        step = graphed(lambda x, y: opt.minimize(F.mse_loss(model(x), y) * draw(source)))
        with mock.patch("halfstep._cuda_graphs.graphs._PATIENCE", 4):
            return [step(*data(number)).loss for number in range(5)]

    return script


def trap(name):
    fp16 = {"precision": "fp16", "loss_scale": SCALE, "moments": "packed"}
    traps = {
        "options": lambda: compare(options_change, replays=4, lr=torch.tensor(0.01, device=harness.device)),
        "a parameter joins": lambda: compare(a_parameter_joins, replays=3),
        "python values": lambda: compare(python_values_change, replays=4),
        "autocast's cache": lambda: compare(under_the_users_autocast, replays=3, storage="fp32"),
        "two steps": lambda: compare(two_steps_and_a_written_argument, replays=2, **fp16),
        "eager steps": lambda: compare(between_eager_steps, replays=5, **SMALL),
        "many shapes": lambda: compare(many_shapes, "2 graphs already", replays=6),
        "a spoiled capture": lambda: compare(doing(spoils_the_capture), "capturing it raised"),
        "code and far values": lambda: compare(code_and_far_values_change, replays=5),
        "an iterator": lambda: compare(draws_from(itertools.count, next), "'source' keeps changing"),
        "numpy's generator": lambda: compare(
            draws_from(lambda: np.random.default_rng(0), lambda g: g.random()), "'source'"
        ),
        "a list grows": lambda: compare(counts_its_calls, "'losses' keeps changing"),
        "a stock rule": lambda: compare(doing(lambda *_: None), "only AdamW", rule=torch.optim.RMSprop),
        "one rank fails": lambda: compare(waits_in_backward_on_one_rank, ".item()", **SMALL),
    }
    return list(traps) if name is None else traps[name]() and None


@pytest.mark.parametrize("name", trap(None))
@pytest.mark.sampled(3)
def test_what_a_replay_would_freeze_is_followed_or_named(ranks, name):
    ranks.run(2 if name in ("one rank fails", "eager steps") else 0, trap, name, device="cuda", timeout=120)


def accumulators_follow_the_stream():
    """Autograd runs an accumulator on the stream that it was made on. The pretend card does not model that."""
    from halfstep._grads import accumulators

    get_edge, streams = accumulators.get_gradient_edge, []

    def remembering(tensor):
        if "stream" not in (node := (edge := get_edge(tensor)).node).metadata:
            made_on = node.metadata["stream"] = torch.cuda.current_stream()
            node.register_prehook(lambda _: streams.append((made_on, torch.cuda.current_stream())))
        return edge

    with mock.patch.object(accumulators, "get_gradient_edge", remembering):
        model, opt = build()
        step, kept = opt.graphed(plain_step(model, opt)), model(data(0)[0])
        for number in range(3):
            step(*data(number))
        plain_step(model, opt)(*data(0))
    assert kept.grad_fn and len(set(streams)) == 2 and all(made_on == run_on for made_on, run_on in streams)


def test_accumulators_are_made_again_for_a_capture_and_after_it(ranks):
    ranks.run(0, accumulators_follow_the_stream, device="cuda")


def ending(how):
    shutdown = vars(dist.ProcessGroup)["shutdown"]
    model, opt = build()
    step = opt.graphed(plain_step(model, opt))
    for number in range(3):
        step(*data(number))
    assert summary_entry(opt, "graphs").startswith("1 captured")
    if pretend_cuda.installed():
        (log := harness.collective_log()).clear()
        step(*data(3))
        assert sum(call.host for call in log) == 1
    if how == "dropped":
        del step, opt
        gc.collect()
    else:
        dist.destroy_process_group() if how == "destroyed" else opt.unwrap()
    assert vars(dist.ProcessGroup)["shutdown"] is shutdown


@pytest.mark.parametrize("how", ["destroyed", "unwrapped", "dropped"])
def test_graphs_go_before_their_process_groups(ranks, how):
    ranks.run(2, ending, how, device="cuda")


def own_graphs():
    model, opt = build()
    x, y = data(0)
    with pytest.raises(RuntimeError, match=r"opt\.graphed"):
        torch.cuda.make_graphed_callables(model, (x,), allow_unused_input=True, pool=torch.cuda.graph_pool_handle())
    opt.backward(F.mse_loss(model(x), y))
    with pytest.raises(RuntimeError, match=r"opt\.graphed"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        opt.step()
    opt.step()
    with torch.no_grad():
        with torch.cuda.graph(inference := torch.cuda.CUDAGraph()):
            output = model.eval()(x)
        inference.replay()
        assert_equal(output, model(x))


def test_the_users_own_graph_names_graphed_or_works(ranks):
    ranks.run(0, own_graphs, device="cuda")


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x).tanh()


def compiled_blocks(model, opt, graphed):
    def compiler(graph, inputs):
        compiled.append(torch.cuda.is_current_stream_capturing())
        return lookup_backend("aot_eager" if pretend_cuda.installed() else "inductor")(graph, inputs)

    torch.compiler.reset()
    compiled, last = [], model.last
    model.last = torch.compile(Block(last), backend=compiler)
    doing(lambda *_: None)(model, opt, graphed)
    model.last = last
    assert compiled == [False]


def with_compiled_blocks():
    for autocast in (True, False):
        compare(compiled_blocks, replays=3, autocast=autocast)


def test_compiled_blocks_are_captured(ranks):
    ranks.run(0, with_compiled_blocks, device="cuda", timeout=200)


def test_looking_at_an_unchanged_model_runs_no_python_for_its_modules():
    from halfstep._cuda_graphs.snapshot import Watcher

    counts = []
    for layers in (2, 50):
        watcher = Watcher(nn.Sequential(*(nn.Dropout() for _ in range(layers))))
        watcher.look(plain_step, {}, ())
        with cProfile.Profile() as profile:
            watcher.look(plain_step, {}, ())
        counts.append(sum(entry.callcount for entry in profile.getstats() if not isinstance(entry.code, str)))
    assert counts[0] == counts[1]


def late_errors():
    model, opt = build(precision="fp16", loss_scale=halfstep.LossScale(2, min_scale=1))
    step, (x, y) = opt.graphed(plain_step(model, opt)), data(0)
    for target in (y, y, y, y / 0, y / 0):
        step(x, target)
    with pytest.raises(RuntimeError, match="cannot shrink"):
        step(x, y)
    assert not step(x, y).skipped


def test_what_went_wrong_on_the_device_is_raised_a_call_later(ranks):
    ranks.run(0, late_errors, device="cuda")


def test_on_a_cpu_it_calls_the_function():
    opt = adamw(model := Net())
    calls = []
    step = opt.graphed(lambda x, y: calls.append(opt.minimize(F.mse_loss(model(x), y))) or "done")
    assert [step(*data(number)) for number in range(5)] == ["done"] * 5 and len(calls) == 5
    with pytest.raises(TypeError, match="takes a function"):
        opt.graphed(None)
