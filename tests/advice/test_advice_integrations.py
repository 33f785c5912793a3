"""The integrations' rarer advice: several ranks, several models, and an end of training with too little room."""

import os
from datetime import timedelta
from unittest import mock

import harness
import pytest
import torch
import torch.distributed as dist
from following import Pair, momentum, one_group, optimizer_each, probe, quietly, says, warns, wrap
from meshes import make_mesh
from reference import Probe, assert_close, masters, stock_step, weights
from safetensors.torch import load_file
from torch import nn

GRADIENTS = {"a": 0.5, "b": -0.25}
WRAPPING = "halfstep.integrations._wrapping"


def plainly(limit=None, rule=one_group, steps=2):
    stock = rule(model := probe())
    for _ in range(steps):
        model(**GRADIENTS).backward()
        stock_step(stock, limit)
    return weights(model)


def room_for(size):
    return mock.patch(f"{WRAPPING}._free_bytes", return_value=size)


# Accelerate


def accelerator_with(options=None, **settings):
    from accelerate.state import AcceleratorState

    from halfstep.integrations.accelerate import Accelerator

    AcceleratorState._reset_state(reset_partial_state=True)
    return Accelerator(cpu=True, halfstep_options=options, **settings)


def step(accelerator, model, *optimizers, times=1):
    for _ in range(times):
        accelerator.backward(model(**GRADIENTS))
        for optimizer in optimizers:
            optimizer.step()


def finishes(accelerator, model, *optimizers, times=2, want=None):
    step(accelerator, model, *optimizers, times=times)
    accelerator.free_memory()
    assert_close(weights(model), want or plainly())


def accelerate_options(_):
    def prepare(options, rule=lambda model: [one_group(model)]):
        accelerator, model = accelerator_with(options, mixed_precision="bf16"), probe()
        accelerator.prepare(nn.Linear(1, 1).requires_grad_(False))  # with two models, the trainer reads keep_fp32
        return accelerator, *accelerator.prepare(model, *rule(model))

    for advice, wrong, right, rule in (
        ("such as ['b']", {"keep_fp32": "b"}, {"keep_fp32": ["b"]}, ()),
        ("match whole names such as 'b'", {"keep_fp32": ["c"]}, {"keep_fp32": ["b"]}, ()),
        ("Give one each", {"update_scope": ["element"]}, {"update_scope": ["element"] * 2}, [optimizer_each]),
    ):
        with says(advice):
            prepare(wrong, *rule)
        finishes(*prepare(right, *rule))

    lomo = type("Lomo", (torch.optim.SGD,), {"__module__": "lomo_optim.lomo"})
    accelerator, model = accelerator_with(), probe()
    with says("it steps during backward. Choose another"):
        accelerator.prepare(model, lomo(model.parameters()))
    finishes(accelerator, *accelerator.prepare(model, one_group(model)))


def accelerate_settings(_):
    from accelerate import Accelerator, DistributedType
    from accelerate.utils import GradScalerKwargs

    for advice, name, value in (
        ("Launch with torchrun", "distributed_type", DistributedType.DEEPSPEED),
        ("use bf16 or fp16", "mixed_precision", "fp8"),
        ("data-parallel here. Leave it out", "parallelism_config", True),
    ):
        accelerator = accelerator_with()
        # These cannot be set up without other packages or a GPU.
        with mock.patch.object(Accelerator, name, value), says(advice):
            accelerator._take_over({}, open_ended=True)
    scaler = {"kwargs_handlers": [GradScalerKwargs(init_scale=8)]}
    with says("loss_scale is set too. Keep one"):
        accelerator_with({"loss_scale": 8}, mixed_precision="fp16", **scaler)
    for options, settings in (({"loss_scale": 8}, {}), ({}, scaler)):
        accelerator = accelerator_with(options, mixed_precision="fp16", **settings)
        model, optimizer = accelerator.prepare(model := probe(), one_group(model))
        assert optimizer.loss_scale == 8
        finishes(accelerator, model, optimizer)


def takes_turns(_):
    def train(model, params, losses):
        accelerator = accelerator_with()
        model, *optimizers = accelerator.prepare(model, *(momentum([p]) for p in params))
        for _ in range(2):
            for optimizer, loss in zip(optimizers, losses):
                accelerator.backward(loss())
                optimizer.step()

    one = probe()
    with says("for them to take turns, give each its own submodules"):
        train(one, [one.a, one.b], [lambda: one(a=0.5), lambda: one(b=-0.25)])
    first, second = two = nn.ModuleList([Probe(), Probe()])
    first.a, second.b = probe().parameters()
    train(two, [first.a, second.b], [lambda: first(a=0.5), lambda: second(b=-0.25)])
    assert_close(weights(first) | weights(second), plainly())


def writes_the_loop(_):
    mesh = make_mesh(dp=2)
    with says("mesh cannot be honoured", "Write the loop"):
        accelerator_with({"mesh": mesh})
    Pair(mesh=mesh).train()


def adds_a_group(_):
    for way, steps in (("step", 2), ("zero_grad", 1)):
        accelerator, loose = accelerator_with(), nn.Parameter(torch.ones(1))
        model, optimizer = accelerator.prepare(model := probe(), one_group(model))
        accelerator.backward(model(**GRADIENTS))
        with says("Call it after step(), or discard them with zero_grad()"):
            optimizer.add_param_group({"params": [loose]})
        getattr(optimizer, way)()
        optimizer.add_param_group({"params": [loose]})
        accelerator.backward(model(**GRADIENTS) + loose.sum())
        optimizer.step()
        assert_close(weights(model), plainly(steps=steps))
        assert loose.item() == 0.75


def keeps_the_average(_):
    def average(from_the_start):
        accelerator, late = accelerator_with({"ema_decay": 0.5}), nn.Parameter(torch.ones(1), requires_grad=False)
        model = probe()
        model, optimizer = accelerator.prepare(model, momentum([*model.parameters(), *[late] * from_the_start]))
        step(accelerator, model, optimizer)
        late.requires_grad_()
        if not from_the_start:
            optimizer.add_param_group({"params": [late]})
        accelerator.backward(model(**GRADIENTS) + late.sum())
        optimizer.step()
        assert late.item() == 0.75
        with optimizer.ema_weights():
            return weights(model)

    accelerator = accelerator_with({"ema_decay": 0.5})
    model, optimizer = accelerator.prepare(model := probe(), one_group(model))
    step(accelerator, model, optimizer, times=2)
    with optimizer.ema_weights():
        want = weights(model)
    with quietly():
        assert_close([average(True), average(False)], [want, want])


def loads_in_order(_):
    def prepare(rule=optimizer_each):
        return (accelerator := accelerator_with()), *accelerator.prepare(model := probe(), *rule(model))

    accelerator, model, *optimizers = prepare()
    step(accelerator, model, *optimizers)
    states, values = [optimizer.state_dict() for optimizer in optimizers], weights(model)

    accelerator, model, first, second = prepare(lambda model: optimizer_each(model)[::-1])
    with says("Build the optimizers in the order in which they were saved"):
        second.load_state_dict(states[0])
    accelerator, model, first, second = prepare(lambda model: [torch.optim.Adam([p]) for p in model.parameters()])
    with says("Build them as they were"):
        first.load_state_dict(states[0])

    accelerator, model, *optimizers = prepare()
    model.load_state_dict(values)
    for optimizer, state in zip(optimizers, states):
        optimizer.load_state_dict(state)
    finishes(accelerator, model, *optimizers, times=1)


def freezes_a_second_model(_):
    accelerator = accelerator_with()
    model, teacher, optimizer = accelerator.prepare(model := probe(), probe(), one_group(model))
    with says("or freeze the model with requires_grad_(False)"):
        accelerator.backward(teacher(**GRADIENTS))
    teacher.requires_grad_(False)
    for _ in range(2):
        accelerator.backward(model(**GRADIENTS) + teacher(**GRADIENTS))
        optimizer.step()
    assert_close([weights(model), weights(teacher)], [plainly(), weights(probe())])


def accelerate_on_ranks(folder):
    from accelerate.utils import DataLoaderConfiguration

    accelerator = accelerator_with(mixed_precision="bf16", dataloader_config=DataLoaderConfiguration(even_batches=True))
    with says("Prepare the plain model"):
        accelerator.prepare(nn.parallel.DistributedDataParallel(probe()))
    model, optimizer, loader = accelerator.prepare(
        model := probe(), one_group(model), torch.utils.data.DataLoader(range(3))
    )
    with says("Leave it out, with DataLoaderConfiguration(even_batches=True)"):
        accelerator.join_uneven_inputs([model])
    finishes(accelerator, model, optimizer, times=len(list(loader)))

    accelerator, stock = accelerator_with(), one_group(model := probe())
    step(accelerator, *accelerator.prepare(model, stock))
    with room_for(100):  # for the weights, but not for the whole state
        accelerator.free_memory()
    accelerator = accelerator_with()
    finishes(accelerator, *accelerator.prepare(model, stock), times=1)

    accelerator = accelerator_with(mixed_precision="bf16")
    model, optimizer = accelerator.prepare(model := probe(), one_group(model))
    if dist.get_rank() == 0:
        with mock.patch(f"{WRAPPING}._PATIENCE", timedelta(seconds=0.2)), says("call it on all of them"):
            accelerator.save_state(folder)
    dist.barrier()
    # A group whose barrier has timed out is closed, so the advice is for the next run.
    accelerator = accelerator_with(mixed_precision="bf16")
    model, optimizer = accelerator.prepare(model := probe(), one_group(model))
    step(accelerator, model, optimizer, times=2)
    accelerator.save_state(folder)
    dist.barrier()
    assert_close(load_file(folder / "model.safetensors"), plainly())


# Lightning


def fabric(_):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins import MixedPrecision
    from lightning.pytorch.plugins import Precision

    from halfstep.integrations.lightning import Strategy

    def setup(options=None, **settings):
        fabric = Fabric(accelerator="cpu", devices=1, strategy=Strategy(**options or {}), **settings)
        fabric.launch()
        return fabric, *fabric.setup(model := probe(), one_group(model))

    with says("Use Fabric(precision=) or (plugins=)"):
        setup({"precision_plugin": Precision()})
    for settings in ({"precision": "bf16-mixed"}, {"plugins": MixedPrecision("bf16-mixed", "cpu")}):
        fabric, model, optimizer = setup(**settings)
        fabric.backward(model(a=float("inf"), b=0.0))
        with says("Pass error_if_nonfinite=False, and the step will be skipped"):
            fabric.clip_gradients(model, optimizer, max_norm=0.1)
        fabric.clip_gradients(model, optimizer, max_norm=0.1, error_if_nonfinite=False)
        optimizer.step()
        for _ in range(2):
            fabric.backward(model(**GRADIENTS))
            fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
        assert_close({name: optimizer.full_param(p) for name, p in model.module.named_parameters()}, plainly(0.1))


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


def prunes_between_fits(folder):
    from lightning.pytorch.callbacks import ModelPruning
    from torch.nn.utils import prune

    def halve(model):
        prune.remove(prune.l1_unstructured(model, "a", 0.5), "a")

    module, plain = lightning_module(), probe()
    with says("Make the change between two calls of fit"):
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
    with says("Make its module part of the model"):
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
    with says("several loss scales. Use 'bf16-mixed'"):
        fit(folder, Module(), plugins=fp16)
    fit(folder, module := Module(), precision="bf16-mixed")
    assert_close([weights(net) for net in module.nets], [plainly()] * 2)


def lightning_on_ranks(folder):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def saving(**when):
        return {"enable_checkpointing": True, "callbacks": ModelCheckpoint(folder, "saved", **when)}

    with says("Save at intervals"):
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

    with room_for(0), warns("Save it through the trainer, on every rank"):
        trainer = fit(folder, lightning_module(), {"zero_stage": 3}, precision="bf16-mixed")
    trainer.save_checkpoint(folder / "sharded.ckpt")
    saved = torch.load(folder / "sharded.ckpt", weights_only=True)["state_dict"]
    assert_close({name.removeprefix("net."): value for name, value in saved.items()}, plainly())


# Transformers


def trained(folder, options=None, changes=None, **settings):
    """`changes` are made after the arguments' own checks, some of which need other packages or a GPU."""
    from accelerate.state import AcceleratorState
    from transformers import TrainingArguments

    from halfstep.integrations.transformers import Trainer

    class Ours(Trainer):
        def compute_loss(self, model, *args, **kwargs):
            return model(**GRADIENTS)

    AcceleratorState._reset_state(reset_partial_state=True)
    fixed = {"use_cpu": True, "max_steps": 2, "lr_scheduler_type": "constant", "remove_unused_columns": False}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": [], "max_grad_norm": 0}
    args = TrainingArguments(str(folder), **fixed | quiet | settings)
    vars(args).update(changes or {})
    model, data = probe(), [{"x": torch.zeros(1)}] * 2
    trainer = Ours(model, args, train_dataset=data, optimizers=(one_group(model), None), halfstep_options=options)
    trainer.train()
    return trainer


def transformers_on_ranks(folder):
    def saved(path):
        dist.barrier()
        return load_file(path / "model.safetensors")

    sharding = "Leave it out. If the weights do not fit, use the option zero_stage=3"
    for advice, wrong in (
        (sharding, {"deepspeed": "config.json"}),
        (sharding, {"fsdp": True}),
        ("data-parallel only. Leave it out", {"parallelism_config": True}),
        ("Launch with torchrun", {"_n_gpu": 2}),
        ("use bf16 or fp16", {"mixed_precision": "fp8"}),
        ("Choose another", {"optim": "lomo"}),
        ("Use a shared output_dir", {"save_on_each_node": True}),
    ):
        with says(advice):
            trained(folder, changes=wrong)
    # One run takes all of that advice.
    with room_for(0), warns("Save it through the trainer, on every rank"):
        trainer = trained(folder, {"zero_stage": 3}, bf16=True, optim="sgd", save_strategy="steps", save_steps=2)
    assert_close(saved(folder / "checkpoint-2"), plainly())
    trainer.save_model(folder / "model")
    assert_close(saved(folder / "model"), plainly())


def left_on_the_cpu():
    from halfstep.integrations._wrapping import Wrapping

    model = probe().to(harness.device)
    wrapping = Wrapping(model, one_group(model), {"precision": "bf16"})
    for _ in range(2):
        wrapping.optimizer.minimize(model(**GRADIENTS))
    with room_for(0), warns("Save it from there. To evaluate it, cast it to 16 bits and move it back"):
        wrapping.release()
    assert_close(dict(model.state_dict()), plainly())
    want = sum((value.bfloat16().float() * GRADIENTS[name]).sum() for name, value in plainly().items())
    assert_close(model.bfloat16().to(harness.device)(**GRADIENTS).cpu(), want)


@pytest.mark.cuda
def test_a_model_that_is_left_on_the_cpu_is_saved_and_evaluated(ranks):
    ranks.run(0, left_on_the_cpu, device="cuda")


def as_launched(case, folder):
    """With the variables of torchrun, so that no trainer launches ranks itself."""
    variables = {}
    if dist.is_initialized():
        rank, world = str(dist.get_rank()), str(dist.get_world_size())
        variables = {"LOCAL_RANK": rank}
        if world != "1":
            variables |= {"RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, "MASTER_ADDR": "127.0.0.1"}
    with mock.patch.dict(os.environ, variables):
        case(folder)


@pytest.mark.parametrize(
    ("world", "case"),
    [
        (0, accelerate_options),
        (0, accelerate_settings),
        (0, takes_turns),
        (0, adds_a_group),
        (0, keeps_the_average),
        (0, loads_in_order),
        (0, freezes_a_second_model),
        (1, fabric),
        (1, prunes_between_fits),
        (1, adopts_an_outsider),
        (1, has_its_own_backward),
        (2, writes_the_loop),
        (2, accelerate_on_ranks),
        (2, lightning_on_ranks),
        (2, transformers_on_ranks),
    ],
)
def test_a_trainer_goes_on_as_advised(ranks, tmp_path, world, case):
    ranks.run(world, as_launched, case, tmp_path, timeout=120)
