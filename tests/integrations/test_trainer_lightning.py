"""halfstep's Strategy beside Lightning's DDP, on real ranks."""

import contextlib
import copy
import functools
import os
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import harness
import pytest
import torch
import torch.distributed as dist
from internals import nccl_branches
from scripted import Gan, Muddled, adamw, batches, rows
from small import NARROW
from torch import nn

import halfstep


@functools.cache
def parts():
    """Imports are slow, so only ranks make them."""
    import lightning.pytorch as pl

    from halfstep.integrations.lightning import Strategy

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(4, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))
            self.rows, self.dtypes = {}, set()

        def note(self, key, value):
            self.rows[f"{key} {self.global_step}"] = torch.as_tensor(value).detach().float()

        def loss(self, x):
            return (self.net(x).float() - x.sum(1, keepdim=True)).square().mean()

        def training_step(self, x, index):
            self.note(f"loss {index}", loss := self.loss(x))
            self.dtypes.add(self.net[0].weight.dtype)
            return loss

        def validation_step(self, x):
            self.log("held_out", loss := self.loss(x), sync_dist=True)
            self.note("held_out", loss)

        def on_before_optimizer_step(self, optimizer):
            if isinstance(optimizer, halfstep.Optimizer):
                self.note("norm", torch.tensor(list(optimizer.grad_norms().values())).norm())
            else:
                self.note("norm", nn.utils.get_total_norm([p.grad for p in self.parameters()]))
            self.note("lr", optimizer.param_groups[0]["lr"])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.02, eps=1e-4)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    class Manual(Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, x, index):
            optimizer = self.optimizers()
            with optimizer.toggle_model(sync_grad=index % 2 == 0):
                self.manual_backward(super().training_step(x, index))
            if index % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
                self.lr_schedulers().step()

        def on_before_optimizer_step(self, optimizer):
            super().on_before_optimizer_step(optimizer)
            self.clip_gradients(optimizer, 0.5, "norm")

        def configure_optimizers(self):
            optimizer = torch.optim.RMSprop(self.parameters(), lr=0.01, eps=1e-4)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

    return SimpleNamespace(pl=pl, Module=Module, Manual=Manual, Strategy=Strategy)


def build(strategy, folder, callbacks=(), **changes):
    """On 2 ranks an epoch has two windows of two micro-batches, and a short one."""
    pl, world = parts().pl, dist.get_world_size()
    os.environ["LOCAL_RANK"] = str(dist.get_rank())  # so that Lightning launches nothing
    saver = pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1, enable_version_counter=False)
    settings = dict(
        accelerator="cpu",
        devices=world,
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        callbacks=list(callbacks) or [saver],
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    return pl.Trainer(strategy=strategy, **settings | changes)


def fit(trainer, module=None, resume=None):
    data = torch.randn(48, 4, generator=torch.Generator().manual_seed(1))
    loaders = [torch.utils.data.DataLoader(part, batch_size=4) for part in data.split(40)]
    module = module or parts().Module()
    trainer.fit(module, *loaders, ckpt_path=resume, weights_only=True)
    return copy.deepcopy(module.rows | module.state_dict())


def assert_same(got, expected, exactly=False):
    """A resumed run has only the later rows."""
    assert any(key.startswith(("norm", "loss")) for key in got)
    tolerance = dict(rtol=0, atol=0) if exactly else dict(rtol=1e-5, atol=2e-6)
    torch.testing.assert_close(got, {key: expected[key] for key in got}, **tolerance)


def without_stale_statistics(result):
    """After an unsynced forward, DDP omits its next broadcast, and other ranks evaluate with their own statistics."""
    return {k: v for k, v in result.items() if dist.get_rank() == 0 or not ("held_out" in k or "running" in k)}


def equals_stock(folder):
    it = parts()

    def run(strategy, name):
        trainer = build(strategy, folder / name, logger=it.pl.loggers.CSVLogger(folder / name), log_every_n_steps=1)
        trainer.callbacks.append(monitor := it.pl.callbacks.LearningRateMonitor())
        first = fit(trainer, module := it.Module())
        rates = copy.deepcopy(monitor.lrs)
        trainer.save_checkpoint(folder / name / "after.ckpt")
        trainer.fit_loop.max_epochs = 3
        return first, rates, fit(trainer, module)

    (expected, rates, again), got = run("ddp", "stock"), run(it.Strategy(), "ours")
    assert expected["norm 0"] > 0.5 and got[0].keys() == expected.keys() and got[1] == rates
    assert_same(got[0], expected)
    assert_same(got[2], again)
    for source in ("ours", "stock"):
        resumed = fit(build(it.Strategy(zero_stage=2), folder / "resumed"), resume=folder / source / "epoch=0.ckpt")
        assert_same(resumed, expected)
    longer = [
        fit(build("ddp", folder / "longer", max_epochs=3), resume=folder / source / "after.ckpt")
        for source in ("ours", "stock")
    ]
    assert_same(*longer)


@pytest.mark.parametrize("world", [1, 2])
def test_fp32_equals_ddp_also_resumed_and_fitted_twice(ranks, tmp_path, world):
    ranks.run(world, equals_stock, tmp_path, timeout=240)


def at_stage_3(folder):
    """The module has no forward, and calls its network itself."""
    it = parts()
    expected = fit(build("ddp", folder / "stock"))
    start_from = it.Module().state_dict()
    with torch.device("meta"):
        module = it.Module()
    strategy = it.Strategy(zero_stage=3, init_weights=lambda module: module.load_state_dict(start_from))
    assert_same(fit(build(strategy, folder / "ours"), module), expected)
    for stage, source in ((3, "stock"), (1, "ours")):
        resumed = fit(build(it.Strategy(zero_stage=stage), folder / "on"), resume=folder / source / "epoch=0.ckpt")
        assert_same(resumed, expected)


def test_stage_3_equals_ddp_also_resumed(ranks, tmp_path):
    ranks.run(2, at_stage_3, tmp_path, timeout=240)


def manual(folder):
    it, settings = parts(), dict(accumulate_grad_batches=1, gradient_clip_val=None)
    expected = fit(build("ddp", folder / "stock", **settings), it.Manual())
    for name, resume in (("ours", None), ("resumed", folder / "ours" / "epoch=0.ckpt")):
        got = fit(build(it.Strategy(), folder / name, **settings), it.Manual(), resume)
        assert_same(without_stale_statistics(got), expected)


def test_manual_optimization_equals_ddp(ranks, tmp_path):
    ranks.run(2, manual, tmp_path, timeout=240)


def several_optimizers(folder):
    it, settings = parts(), dict(accumulate_grad_batches=1, gradient_clip_val=None, use_distributed_sampler=False)

    class Adversarial(it.pl.LightningModule):
        def __init__(self, toggles=True):
            super().__init__()
            self.automatic_optimization, self.toggles, self.nets, self.rows = False, toggles, Gan(), {}

        def training_step(self, x):
            for optimizer, loss_of in zip(self.optimizers(), self.nets.losses()):
                with self.toggled_optimizer(optimizer) if self.toggles else contextlib.nullcontext():
                    optimizer.zero_grad()
                    self.manual_backward(loss := loss_of(x))
                    self.rows[f"loss {self.global_step}"] = loss.detach().float()
                    optimizer.step()
            self.lr_schedulers().step()

        def on_before_optimizer_step(self, optimizer):
            if self.trainer.precision != "16-mixed":  # where Lightning has not unscaled yet
                self.clip_gradients(optimizer, 0.1, "norm")

        def configure_optimizers(self):
            optimizers = self.nets.optimizers()
            return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.8)]

    class Together(Adversarial):
        def __init__(self):
            super().__init__()
            self.nets = Muddled()

        def training_step(self, x):
            self.manual_backward(loss := self.nets(x))
            self.rows[f"loss {self.global_step}"] = loss.detach()
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
            self.lr_schedulers().step()

        def on_before_optimizer_step(self, optimizer):
            pass

    def run(strategy, name, module, resume=None, **changes):
        loader = torch.utils.data.DataLoader(batches(3), batch_size=None)
        build(strategy, folder / name, **settings | changes).fit(module, loader, ckpt_path=resume, weights_only=True)
        return copy.deepcopy(module.rows | module.state_dict())

    ddp = "ddp_find_unused_parameters_true"
    for make, source in ((Together, "stock"), (functools.partial(Adversarial, toggles=False), "ours")):
        expected = run(ddp, "stock", make())
        assert_same(run(it.Strategy(), "ours", make()), expected)
        assert_same(run(it.Strategy(zero_stage=2), "on", make(), folder / source / "epoch=0.ckpt"), expected)

    def fp16():
        return {"plugins": [it.pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2**8))]}

    for precision in (lambda: {"precision": "bf16-mixed"}, fp16):
        expected = run(ddp, "stock", Adversarial(), **precision())
        got = run(it.Strategy(), "ours", module := Adversarial(), **precision())
        torch.testing.assert_close(module.rows, {key: expected[key] for key in module.rows}, rtol=0.02, atol=0)
        resumed = run(it.Strategy(), "on", Adversarial(), folder / "ours" / "epoch=0.ckpt", **precision())
        assert_same(resumed, got, exactly=True)
        saved = torch.load(folder / "ours" / "epoch=1.ckpt", weights_only=True)["state_dict"]
        torch.testing.assert_close(saved, module.state_dict(), rtol=0, atol=0)


def test_optimizers_that_take_turns_or_step_together_equal_ddp_and_resume(ranks, tmp_path):
    ranks.run(2, several_optimizers, tmp_path, timeout=240)


def finetunes(folder):
    it, settings = parts(), dict(max_epochs=3, use_distributed_sampler=False)

    class Thaw(it.pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[:2], train_bn=False)

        def finetune_function(self, module, epoch, optimizer):
            if epoch:
                self.unfreeze_and_add_param_group(module.net[2 - epoch], optimizer, initial_denom_lr=2)

    class Tuned(it.Module):
        def on_before_optimizer_step(self, optimizer):
            self.note("lr", optimizer.param_groups[-1]["lr"])

        def configure_optimizers(self):
            optimizer = adamw(p for p in self.parameters() if p.requires_grad)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

    def run(strategy, name, resume=None, **changes):
        """Both ranks get the same batches: DDP does not reduce what was frozen when it started."""
        trainer, module = build(strategy, folder / name, **settings | changes), Tuned()
        trainer.callbacks.insert(0, Thaw())
        loader = torch.utils.data.DataLoader(rows(12), batch_size=4)
        trainer.fit(module, loader, ckpt_path=resume and folder / resume, weights_only=True)
        assert len(trainer.optimizers[0].param_groups) == 3
        return copy.deepcopy(module.rows | module.state_dict())

    expected = run("ddp", "stock")
    assert not torch.equal(expected["net.0.weight"], Tuned().net[0].weight)
    assert_same(run(it.Strategy(), "ours"), expected)
    assert_same(run(it.Strategy(zero_stage=2), "on", "ours/epoch=1.ckpt"), expected)
    got = run(it.Strategy(), "ours", precision="bf16-mixed")
    assert_same(run(it.Strategy(), "on", "ours/epoch=1.ckpt", precision="bf16-mixed"), got, exactly=True)


def test_base_finetuning_equals_ddp_and_resumes_with_what_it_had_unfrozen(ranks, tmp_path):
    ranks.run(2, finetunes, tmp_path, timeout=240)


def tracks(folder, precision):
    it = parts()

    def settings():
        if precision == "bf16-mixed":
            return {"precision": precision}
        scaler = torch.amp.GradScaler("cpu", init_scale=2**8, growth_interval=2)
        return {"plugins": [it.pl.plugins.MixedPrecision(precision, "cpu", scaler)]}

    class Scaled(it.Module):
        def on_before_zero_grad(self, optimizer):
            self.note("scale", getattr(optimizer, "loss_scale", None) or self.stock_scale())

        def stock_scale(self):
            return scaler.get_scale() if (scaler := self.trainer.precision_plugin.scaler) else 1.0

    expected = fit(build("ddp", folder / "stock", **settings()), Scaled())
    got = fit(build(it.Strategy(**NARROW), folder, **settings()), module := Scaled())
    assert module.dtypes == {torch.bfloat16 if precision == "bf16-mixed" else torch.float16}
    for key in module.rows:
        tolerance = 0 if key.startswith(("lr", "scale")) else 0.05
        assert got[key].item() == pytest.approx(expected[key].item(), rel=tolerance), key
    assert_same(
        fit(build(it.Strategy(**NARROW), folder / "on", **settings()), Scaled(), folder / "epoch=0.ckpt"), got, True
    )
    weight = module.net[0].weight
    assert not torch.equal(weight, weight.bfloat16().float())
    loaded = Scaled.load_from_checkpoint(folder / "epoch=1.ckpt")
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_16_bits_track_resume_exactly_and_save_the_masters(ranks, tmp_path, precision):
    ranks.run(2, tracks, tmp_path, precision, timeout=240)


def clips(folder):
    it = parts()

    class Subset(it.Module):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
            nn.utils.clip_grad_norm_(self.net[0].parameters(), gradient_clip_val)

    class OneOfTwo(it.Manual):
        """Both optimizers share a wrapper."""

        def training_step(self, x, index):
            self.manual_backward(it.Module.training_step(self, x, index))
            self.clip_gradients(self.optimizers()[0], 0.05, "norm")
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def on_before_optimizer_step(self, optimizer):
            pass

        def configure_optimizers(self):
            return [torch.optim.SGD([p for p in self.parameters() if p.ndim == ndim], 0.05) for ndim in (1, 2)]

    for module, settings in (
        (it.Module, {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}),
        (Subset, {"gradient_clip_val": 0.05}),
        (OneOfTwo, {"gradient_clip_val": None, "accumulate_grad_batches": 1}),
    ):
        got, expected = (
            without_stale_statistics(fit(build(strategy, folder, max_epochs=1, **settings), module()))
            for strategy in (it.Strategy(), "ddp")
        )
        assert_same(got, expected)


def test_clipping_by_value_and_clipping_a_subset_equal_ddp(ranks, tmp_path):
    ranks.run(2, clips, tmp_path, timeout=240)


def averages(folder):
    it = parts()

    class Exact(it.Module):
        """Its gradients are the same in any precision."""

        def loss(self, x):
            return sum(p.float().square().sum() for p in self.parameters())

    def run(strategy):
        trainer = build(strategy, folder, [it.pl.callbacks.WeightAveraging()], precision="bf16-mixed", max_epochs=1)
        result = fit(trainer, module := Exact())
        assert module.dtypes == {torch.float32}
        return result

    assert_same(run(it.Strategy()), run("ddp"))


def test_an_fp32_model_stays_fp32_and_its_weight_average_equals_ddps(ranks, tmp_path):
    ranks.run(2, averages, tmp_path, timeout=240)


def lean(folder):
    it, masters = parts(), {}
    options = NARROW | {"moments": "packed", "grad_dtype": torch.bfloat16, "offload": True}

    class Watched(it.Module):
        def on_train_batch_end(self, *_):
            masters.update(self.trainer.optimizers[0].export(trainable_only=True))

    def run(name, module, resume=None):
        return fit(build(it.Strategy(**options), folder / name, precision="bf16-mixed"), module, resume)

    init = halfstep.Optimizer.__init__
    with mock.patch.object(halfstep.Optimizer, "__init__", autospec=True, side_effect=init) as spy:
        got = run("ours", module := Watched())
    assert options.items() <= spy.call_args.kwargs.items()

    weight = module.net[0].weight
    assert weight.dtype == torch.float32 and not torch.equal(weight, weight.bfloat16().float())
    if dist.get_rank() == 0:
        for name, p in module.named_parameters():
            assert torch.equal(p, masters[name]), name
    assert got["held_out 6"] < got["held_out 3"]
    assert_same(run("resumed", it.Module(), folder / "ours" / "epoch=0.ckpt"), got, exactly=True)


def test_the_memory_options_are_passed_on_resume_exactly_and_leave_the_masters(ranks, tmp_path):
    ranks.run(2, lean, tmp_path, timeout=240)


def saves_inside_windows(folder):
    it = parts()

    def run(strategy, name):
        saver = it.pl.callbacks.ModelCheckpoint(folder / name, "{step}", monitor="held_out", save_last="link")
        return fit(build(strategy, folder / name, [saver], val_check_interval=3))

    assert_same(without_stale_statistics(run(it.Strategy(), "ours")), run("ddp", "stock"))
    assert sorted(os.listdir(folder / "ours")) == sorted(os.listdir(folder / "stock"))


def resumes_alone(folder):
    it = parts()
    got, expected = (
        fit(build(strategy, folder / "alone", max_epochs=3), resume=folder / name / "last.ckpt")
        for strategy, name in ((it.Strategy(), "ours"), ("ddp", "stock"))
    )
    assert_same(got, expected)

    class Other(it.Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), momentum=0.9)

    with pytest.raises(ValueError, match="does not fit this model and optimizer"):
        fit(build(it.Strategy(), folder / "other"), Other(), folder / "ours" / "last.ckpt")


def test_a_checkpoint_from_inside_a_window_resumes_on_fewer_ranks(ranks, tmp_path):
    ranks.run(2, saves_inside_windows, tmp_path, timeout=240)
    ranks.run(1, resumes_alone, tmp_path, timeout=240)


def resumes_from_flat_state():
    """The file has three fp16 steps of two ranks, and beside them the same state as the stock optimizer holds it."""
    from halfstep.integrations._loop import Loop

    saved = torch.load(Path(__file__).parents[1] / "data" / "lightning_gathered.pt", weights_only=True)
    for frozen in (False, True):
        model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
        model.unused = nn.Parameter(torch.zeros(3), requires_grad=not frozen)
        strategy, stock = parts().Strategy(), torch.optim.AdamW(model.parameters())
        strategy._loop, strategy.optimizers = Loop({"precision": "fp16"}, open_ended=False), [stock]
        strategy._loop.add_model(model)
        strategy._loop.add_optimizer(stock)
        strategy._loop.arrange()
        strategy.load_optimizer_state_dict(saved)
        assert strategy._wrapping.optimizer.loss_scale == saved["scale"] == 512
        strategy._release()
        torch.testing.assert_close(model.state_dict(), saved["state_dict"], rtol=0, atol=0)
        torch.testing.assert_close(stock.state_dict()["state"], saved["stock"]["state"], rtol=0, atol=0)
        assert stock.state_dict()["param_groups"] == saved["stock"]["param_groups"]


@pytest.mark.parametrize("world", [1, 2])
def test_an_earlier_releases_flat_state_loads_whole(ranks, world):
    ranks.run(world, resumes_from_flat_state, timeout=240)


def interruptions(folder):
    it, handled = parts(), []

    class Signalled(it.Module):
        def training_step(self, x, index):
            if index == 1 and self.global_rank == 1:
                signal.raise_signal(signal.SIGUSR2)
            return super().training_step(x, index)

    class Slurm(it.pl.plugins.environments.SLURMEnvironment):
        def local_rank(self):
            return dist.get_rank()

    os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_PROCID=str(dist.get_rank()), SLURM_NODEID="0")
    trainer = build(it.Strategy(), folder, max_epochs=1, plugins=[Slurm(requeue_signal=signal.SIGUSR2)])
    trainer._signal_connector._slurm_sigusr_handler_fn = lambda *_: handled.append(trainer.global_step)
    fit(trainer, Signalled())
    assert handled == [1]
    for name in [name for name in os.environ if name.startswith("SLURM")]:
        del os.environ[name]

    class Failing(it.Module):
        def on_train_epoch_end(self):
            if self.global_rank == 1:
                raise InterruptedError
            dist.barrier()  # met only once the other rank's fit has returned
            raise InterruptedError

    with pytest.raises(InterruptedError):
        fit(build(it.Strategy(), folder), Failing())
    if dist.get_rank() == 1:
        dist.barrier()


def test_a_signal_or_a_failure_on_one_rank_hangs_nothing(ranks, tmp_path):
    ranks.run(2, interruptions, tmp_path, timeout=240)


def on_a_gpu():
    from halfstep.integrations._wrapping import STATE_KEY, Wrapping, moves_by_itself, share_statistics

    assert [moves_by_itself(nn.Linear(1, 1), {"zero_stage": stage}) for stage in (2, 3)] == [False, True]

    def wrap():
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).to(harness.device)
        return Wrapping(model, torch.optim.AdamW(model.parameters()), {"precision": "bf16"})

    nccl_branches().start()
    first, second = wrap(), wrap()
    first.optimizer.minimize(first.model(torch.randn(4, 4).to(harness.device))[0].sum())
    share_statistics(first.model)
    saved = [{key: value.cpu() for key, value in first.model.state_dict().items()}, first.whole_state(False)]
    dist.broadcast_object_list(saved, 0, first.host_group, torch.device("cpu"))
    second.model.load_state_dict(saved[0])
    second.load_whole_state(saved[1][STATE_KEY])
    with mock.patch("torch.cuda.mem_get_info", return_value=(2**30, 2**30)):
        first.release()
        second.release()
    return [(one.model.state_dict(), one.stocks[0].state_dict()["state"]) for one in (first, second)]


@pytest.mark.cuda
def test_weights_and_state_travel_between_gpus_and_one_file(ranks):
    (first, second), other_rank = ranks.run(2, on_a_gpu, device="cuda", timeout=240)
    assert first[1]
    torch.testing.assert_close([second, *other_rank], [first] * 3, rtol=0, atol=0)
