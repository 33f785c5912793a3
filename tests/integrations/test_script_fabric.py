"""One Fabric script under DDP and under halfstep's Strategy, on real ranks."""

import itertools
import os
import pickle

import pytest
import torch
import torch.distributed as dist
from probed import GRADIENTS, plainly
from probes import one_group, probe
from reference import assert_close, masters, weights
from scripted import Gan, Muddled, adamw, assert_same, assert_tracks, batches, error, has_low_bits, mlp, rows
from small import NARROW


def launch(ours=True, options=None, **settings):
    """Imports are slow, so only ranks make them."""
    from lightning.fabric import Fabric

    from halfstep.integrations.lightning import Strategy

    os.environ["LOCAL_RANK"] = str(dist.get_rank())  # so that Lightning launches nothing
    strategy = Strategy(**options or {}) if ours else "ddp"
    fabric = Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy=strategy, **settings)
    fabric.launch()
    return fabric


def saved_weights(path, *names):
    saved = torch.load(path, weights_only=True)
    return {f"{name}.{key}": value for name in names for key, value in saved[name].items()}


def train(folder, resume=None, **settings):
    """On 2 ranks an epoch has two windows of two micro-batches, and a short one."""
    fabric, log = launch(**settings), {}
    model = mlp(dist.get_rank() + 2 * bool(resume))
    model, optimizer = fabric.setup(model, adamw(model.parameters()))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(rows(40), batch_size=4))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": 0}
    if resume:
        fabric.load(resume, state, weights_only=True)
    for epoch in range(state["epoch"], 2):
        for index, x in enumerate(loader):
            is_last = index % 2 == 1 or index == len(loader) - 1
            with fabric.no_backward_sync(model, enabled=not is_last):
                fabric.backward((loss := error(model(x), x)) / 2)
            log[f"loss {epoch} {index}"] = loss.detach()
            if is_last:
                log[f"norm {epoch} {index}"] = fabric.clip_gradients(model, optimizer, max_norm=0.5)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                log[f"lr {epoch} {index}"] = torch.tensor(optimizer.param_groups[0]["lr"])
        fabric.save(folder / str(epoch), state | {"epoch": epoch + 1})
    return log | saved_weights(folder / "1", "model"), model, optimizer


def equals_stock(folder):
    (expected, *_), (got, *_) = train(folder / "stock", ours=False), train(folder / "ours")
    assert got.keys() == expected.keys() and expected["norm 0 4"] > 0.5
    assert_same(got, expected)
    for source, stage in (("ours", 3), ("stock", 2)):
        assert_same(train(folder / "on", folder / source / "0", options={"zero_stage": stage})[0], expected)


def test_fp32_equals_ddp_with_a_short_window_and_after_a_resume(ranks, tmp_path):
    ranks.run(2, equals_stock, tmp_path, timeout=240)


def tracks(folder, precision):
    from lightning.fabric.plugins import MixedPrecision

    def settings():
        if precision == "bf16-mixed":
            return {"precision": precision}
        return {"plugins": [MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", 2**8, growth_interval=2))]}

    expected, *_ = train(folder / "stock", ours=False, **settings())
    got, model, optimizer = train(folder / "ours", options=NARROW, **settings())
    assert_tracks(got, expected)
    dtype, scale = (torch.bfloat16, 1) if precision == "bf16-mixed" else (torch.float16, 2**11)
    assert (model.module[0].weight.dtype, optimizer.loss_scale) == (dtype, scale)
    assert has_low_bits(got["model.0.weight"])
    assert_same(train(folder / "on", folder / "ours" / "0", options=NARROW, **settings())[0], got, exactly=True)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_16_bits_track_resume_exactly_and_save_the_masters(ranks, tmp_path, precision):
    ranks.run(2, tracks, tmp_path, precision, timeout=240)


def gan(folder, resume=None, **settings):
    fabric, nets, log = launch(**settings), Gan(), {}
    models = fabric.setup_module(nets.discriminator), fabric.setup_module(nets.generator)
    optimizers = fabric.setup_optimizers(*nets.optimizers())
    state = dict(zip(("d", "g", "for_d", "for_g"), (*models, *optimizers)))
    if resume:
        fabric.load(resume, state, weights_only=True)
    for step, x in itertools.islice(enumerate(batches(4)), 2 * bool(resume), None):
        for turn, (model, optimizer, loss_of) in enumerate(zip(models, optimizers, nets.losses(*models[::-1]))):
            optimizer.zero_grad()
            fabric.backward(loss := loss_of(x))
            log[f"loss {step} {turn}"] = loss.detach()
            log[f"norm {step} {turn}"] = fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
        fabric.save(folder / str(step), state)
    return log | saved_weights(folder / "3", "d", "g")


def muddled(folder, resume=None, **settings):
    """With a gradient penalty, which Fabric allows only if the strategy leaves backward alone."""
    fabric, model, log = launch(**settings), Muddled(), {}
    model, *optimizers = fabric.setup(model, *model.optimizers())
    state = dict(zip(("model", "first", "second"), (model, *optimizers)))
    if resume:
        fabric.load(resume, state, weights_only=True)
    for step, x in itertools.islice(enumerate(batches(4)), 2 * bool(resume), None):
        (slope,) = torch.autograd.grad(loss := model(x.requires_grad_()), x, create_graph=True)
        fabric.backward(loss + slope.square().mean())
        log[f"loss {step}"] = loss.detach()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        fabric.save(folder / str(step), state)
    return log | saved_weights(folder / "3", "model")


def several(folder, script):
    expected = script(folder / "stock", ours=False)
    assert_same(script(folder / "ours"), expected)
    for source in ("ours", "stock"):
        assert_same(script(folder / "on", folder / source / "1"), expected)


@pytest.mark.parametrize("script", [gan, muddled])
def test_several_optimizers_equal_ddp_and_resume(ranks, tmp_path, script):
    ranks.run(2, several, tmp_path, script, timeout=240)


def clips():
    """Both optimizers share a wrapper, so each one's parameters are a subset of its."""

    def clipped(ours, **limit):
        fabric, net = launch(ours), Muddled()
        model, *optimizers = fabric.setup(net, *net.optimizers())
        for x in batches(2):
            fabric.backward(model(x))
            fabric.clip_gradients(model, optimizers[1], **limit)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return weights(net)

    for limit in ({"clip_val": 0.05}, {"max_norm": 0.05}):
        assert_close(clipped(True, **limit), clipped(False, **limit))


def test_clipping_by_value_and_clipping_a_subset_equal_ddp(ranks):
    ranks.run(2, clips, timeout=240)


def stays_fp32():
    fabric, net, x = launch(precision="bf16-mixed"), mlp(0), batches(1)[0]
    model, optimizer = fabric.setup(net, adamw(net.parameters()))
    fabric.backward(error(model(x), x))
    optimizer.step()
    assert {p.dtype for p in net.parameters()} == {torch.float32}


def test_an_fp32_model_stays_fp32(ranks):
    ranks.run(2, stays_fp32, timeout=240)


def refusals():
    from lightning.fabric.plugins import MixedPrecision
    from lightning.pytorch.plugins import Precision

    with pytest.raises(ValueError, match="cannot honour precision='bf16-true'"):
        launch(precision="bf16-true")
    with pytest.raises(ValueError, match="precision_plugin is for Lightning's Trainer"):
        launch(options={"precision_plugin": Precision()})

    fabric, x = launch(precision="bf16-mixed"), batches(1)[0]
    assert pickle.loads(pickle.dumps(fabric)).strategy.precision.precision == "bf16-mixed"  # as spawning does
    model = fabric.setup(mlp(0))
    with pytest.raises(RuntimeError, match="has no optimizer for its model"):
        fabric.backward(error(model(x), x))
    model.zero_grad()
    optimizer = fabric.setup_optimizers(adamw(model.parameters()))
    fabric.backward(error(model(x), x))
    optimizer.step()
    assert not optimizer.last_step.skipped

    for settings in ({"precision": "bf16-mixed"}, {"plugins": MixedPrecision("bf16-mixed", "cpu")}):
        fabric = launch(**settings)
        model, optimizer = fabric.setup(model := probe(), one_group(model))
        fabric.backward(model(a=torch.inf, b=0.0))
        with pytest.raises(RuntimeError, match="error_if_nonfinite=False"):
            fabric.clip_gradients(model, optimizer, max_norm=0.1)
        fabric.clip_gradients(model, optimizer, max_norm=0.1, error_if_nonfinite=False)
        optimizer.step()
        assert optimizer.last_step.skipped
        for _ in range(2):
            fabric.backward(model(**GRADIENTS))
            fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
        assert_close(masters(optimizer, model.module), plainly(0.1))


def test_what_cannot_be_honoured_is_refused_by_name(ranks):
    ranks.run(2, refusals, timeout=240)
