"""What the Strategy refuses, and the fit working once that is mended. Imports are slow, so only ranks make them."""

import pytest
import torch
import torch.distributed as dist
from probed import GRADIENTS, as_launched, plainly, room_for
from probes import momentum, one_group, probe, says, warns, wrap
from reference import Probe, assert_close, masters, stock_step, weights
from torch import nn


def lightning_module(rule=one_group):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = probe()

        def training_step(self, _):
            return self.net(**GRADIENTS)

        def configure_optimizers(self):
            return rule(self.net)

    return Module()


def fit(folder, module, options=None, resume=None, **settings):
    import lightning.pytorch as pl

    from halfstep.integrations.lightning import Strategy

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    fixed = {"accelerator": "cpu", "devices": dist.get_world_size(), "max_epochs": 1, "default_root_dir": folder}
    trainer = pl.Trainer(strategy=Strategy(**options or {}), **quiet | fixed | settings)
    trainer.fit(module, [0, 1], ckpt_path=resume)
    return trainer


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), max_iter=1)


def by_lbfgs():
    stock = lbfgs(model := probe())

    def closure():
        stock.zero_grad()
        (loss := model(**GRADIENTS)).backward()
        return loss

    for _ in range(2):
        stock.step(closure)
    return weights(model)


def arguments(folder):
    import lightning.pytorch as pl

    def fitted(rule=one_group, options=None, **settings):
        fit(folder, module := lightning_module(rule), options, **settings)
        return weights(module.net)

    with says("mesh cannot"):
        fitted(options={"mesh": 1})
    clip, mixed = {"gradient_clip_val": 0.1}, {"precision": "bf16-mixed"}
    averaged = mixed | {"callbacks": pl.callbacks.WeightAveraging()}
    for advice, wrong, right, want in (
        ("gradient_clip_val", {"options": {"max_grad_norm": 0.1}}, clip, plainly(0.1)),
        ("Use Trainer(precision=)", {"options": {"precision": "bf16"}}, mixed, plainly()),
        ("configure_optimizers", {"rule": lambda _: None}, {}, plainly()),
        ("stock one", {"rule": wrap}, {}, plainly()),
        ("'find_unused_parameters' is not", {"options": {"find_unused_parameters": True}}, {}, plainly()),
        ("Use zero_stage=2", {"options": {"zero_stage": 3}, "callbacks": pl.callbacks.WeightAveraging()},
         {"options": {"zero_stage": 2}}, plainly()),
        ("honour accumulate_grad_batches", {"rule": lbfgs, "accumulate_grad_batches": 2}, {"rule": lbfgs}, by_lbfgs()),
        ("honour precision='64-true'", {"precision": "64-true"}, {"precision": "32-true"}, plainly()),
    ):  # fmt: skip
        with says(advice, error=(TypeError, ValueError)):
            fitted(**wrong)
        assert_close(fitted(**right), want)

    with says("honour precision='bf16-true'", "stochastic", error=ValueError):
        fitted(precision="bf16-true")
    # Three roundings to bf16, of weights below 4.
    assert_close(fitted(options={"storage": "stochastic"}, **mixed), plainly(), 3 * 2.0**-7)

    with says("honour WeightAveraging", "storage", error=ValueError):
        fitted(options={"storage": "master"}, **averaged)
    start = weights(probe())
    mean = {name: (start[name] - 0.25 * GRADIENTS[name] + last) / 2 for name, last in plainly().items()}
    assert_close(fitted(**averaged), mean)


def prunes_between_fits(folder):
    from lightning.pytorch.callbacks import ModelPruning
    from torch.nn.utils import prune

    def halve(model):
        prune.remove(prune.l1_unstructured(model, "a", 0.5), "a")

    module, plain = lightning_module(), probe()
    with says("honour ModelPruning", error=ValueError):
        fit(folder, module, callbacks=ModelPruning("l1_unstructured", [(module.net, "a")]))
    module = lightning_module()
    for _ in range(2):
        fit(folder, module, precision="bf16-mixed")
        stock = one_group(plain)
        for _ in range(2):
            plain(**GRADIENTS).backward()
            stock_step(stock)
        halve(module.net)
        halve(plain)
    assert_close(weights(module.net), weights(plain))


def adopts_an_outsider(folder):
    outsider = Probe(c=(1,))
    module = lightning_module(lambda net: momentum([*net.parameters(), outsider.c]))
    with says("part of the model"):
        fit(folder, module)
    module.outsider = outsider
    fit(folder, module)
    assert_close(weights(module.net), plainly())


def has_its_own_backward(folder):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.nets = False, nn.ModuleList([probe(), probe()])

        def training_step(self, _):
            for net, optimizer in zip(self.nets, self.optimizers()):
                self.manual_backward(net(**GRADIENTS))
                optimizer.step()

        def backward(self, loss):
            loss.backward()

        def configure_optimizers(self):
            return [one_group(net) for net in self.nets]

    fp16 = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 8))
    with says("'bf16-mixed'"):
        fit(folder, Module(), plugins=fp16)
    fit(folder, module := Module(), precision="bf16-mixed")
    assert_close([weights(net) for net in module.nets], [plainly()] * 2)


def on_ranks(folder):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def saving(**when):
        return {"enable_checkpointing": True, "callbacks": ModelCheckpoint(folder, "saved", **when)}

    with says("honour ModelCheckpoint", "save_on_exception", error=ValueError):
        fit(folder, lightning_module(), **saving(save_on_exception=True))
    module = lightning_module(lambda _: stock)
    stock = one_group(module.net)
    with room_for(100):
        fit(folder, module, precision="bf16-mixed", **saving(every_n_epochs=1))
    with says("in shards", "Wrap it again"):
        stock.step()
    opt = wrap(module, stock)
    for _ in range(2):
        opt.minimize(module.net(**GRADIENTS))
    assert_close(masters(opt, module.net), plainly(steps=4))
    (module := lightning_module()).net.a.data.zero_()  # so that starting afresh would show
    fit(folder, module, resume=folder / "saved.ckpt", precision="bf16-mixed", max_epochs=2)
    assert_close(weights(module.net), plainly(steps=4))

    with room_for(0), warns("through the trainer"):
        trainer = fit(folder, lightning_module(), {"zero_stage": 3}, precision="bf16-mixed")
    trainer.save_checkpoint(folder / "sharded.ckpt")
    saved = torch.load(folder / "sharded.ckpt", weights_only=True)["state_dict"]
    assert_close({name.removeprefix("net."): value for name, value in saved.items()}, plainly())


@pytest.mark.parametrize(
    ("world", "case"),
    [(1, arguments), (1, prunes_between_fits), (1, adopts_an_outsider), (1, has_its_own_backward), (2, on_ranks)],
)
def test_a_refused_fit_works_once_mended(ranks, tmp_path, world, case):
    ranks.run(world, as_launched, case, tmp_path, timeout=120)
