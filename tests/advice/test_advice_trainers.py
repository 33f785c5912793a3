"""What the integrations advise. Imports are slow, so only ranks make them."""

import copy
import os
from unittest import mock

import torch
from following import group_each, momentum, one_group, optimizer_each, probe, says, wrap
from reference import assert_close, stock_step, weights

GRADIENTS = {"a": 0.5, "b": -0.25}


def plainly(limit=None, rule=one_group):
    stock = rule(model := probe())
    for _ in range(2):
        model(**GRADIENTS).backward()
        stock_step(stock, limit)
    return weights(model)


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


def lightning(folder):
    import lightning.pytorch as pl

    from halfstep.integrations.lightning import Strategy

    class Module(pl.LightningModule):
        def __init__(self, rule):
            super().__init__()
            self.net, self.rule = probe(), rule

        def training_step(self, _):
            return self.net(**GRADIENTS)

        def configure_optimizers(self):
            return self.rule(self.net)

    def fit(rule=one_group, options=None, **settings):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        settings |= {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "default_root_dir": folder}
        module = Module(rule)
        pl.Trainer(strategy=Strategy(**options or {}), **quiet, **settings).fit(module, [0, 1])
        return weights(module.net)

    clip, mixed = {"gradient_clip_val": 0.1}, {"precision": "bf16-mixed"}
    averaged = mixed | {"callbacks": pl.callbacks.WeightAveraging()}
    for advice, wrong, right, want in (
        ("Use Trainer(gradient_clip_val=)", {"options": {"max_grad_norm": 0.1}}, clip, plainly(0.1)),
        ("Use Trainer(precision=)", {"options": {"precision": "bf16"}}, mixed, plainly()),
        ("Return one from configure_optimizers", {"rule": lambda _: None}, {}, plainly()),
        ("Give it the stock one", {"rule": wrap}, {}, plainly()),
        ("Leave it out", {"options": {"find_unused_parameters": True}}, {}, plainly()),
        ("Use zero_stage=2", {"options": {"zero_stage": 3}, "callbacks": pl.callbacks.WeightAveraging()},
         {"options": {"zero_stage": 2}}, plainly()),
        ("Leave it at 1", {"rule": lbfgs, "accumulate_grad_batches": 2}, {"rule": lbfgs}, by_lbfgs()),
        ("use precision='32-true'", {"precision": "64-true"}, {"precision": "32-true"}, plainly()),
    ):  # fmt: skip
        with says(advice):
            fit(**wrong)
        assert_close(fit(**right), want)

    with says("add Strategy(storage='stochastic')"):
        fit(precision="bf16-true")
    # Three roundings to bf16, of weights below 4.
    assert_close(fit(options={"storage": "stochastic"}, **mixed), plainly(), 3 * 2.0**-7)

    with says("Leave out storage, autocast and overlap_gather"):
        fit(options={"storage": "master"}, **averaged)
    start = weights(probe())
    mean = {name: (start[name] - 0.25 * GRADIENTS[name] + last) / 2 for name, last in plainly().items()}
    assert_close(fit(**averaged), mean)


def transformers(folder):
    from accelerate.state import AcceleratorState
    from transformers import TrainingArguments

    from halfstep.integrations.transformers import Trainer

    class Ours(Trainer):
        def compute_loss(self, model, *args, **kwargs):
            return model(**GRADIENTS)

    def train(options=None, rule=one_group, **settings):
        AcceleratorState._reset_state(reset_partial_state=True)
        fixed = {"use_cpu": True, "max_steps": 2, "lr_scheduler_type": "constant", "remove_unused_columns": False}
        quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": []}
        args = TrainingArguments(str(folder), **fixed | quiet | {"max_grad_norm": 0} | settings)
        model, data = probe(), [{"x": torch.zeros(1)}]
        Ours(model, args, train_dataset=data, optimizers=(rule(model), None), halfstep_options=options).train()
        return weights(model)

    for advice, wrong, right, want in (
        ("a dict such as {'zero_stage': 2}", {"options": 2}, {"options": {"zero_stage": 2}}, plainly()),
        ("TrainingArguments(max_grad_norm=)", {"options": {"max_grad_norm": 1}}, {"max_grad_norm": 0.1}, plainly(0.1)),
        ("TrainingArguments(bf16=)", {"options": {"precision": "bf16"}}, {"bf16": True}, plainly()),
        ("Keep one", {"options": {"bucket_mb": 1}, "ddp_bucket_cap_mb": 1}, {"ddp_bucket_cap_mb": 1}, plainly()),
        ("Use save_steps", {"enable_jit_checkpoint": True}, {"save_strategy": "steps", "save_steps": 1}, plainly()),
    ):
        with says(advice):
            train(**wrong)
        assert_close(train(**right), want)


def accelerate(_):
    from accelerate.state import AcceleratorState
    from accelerate.utils import AutocastKwargs, DDPCommunicationHookType
    from accelerate.utils import DistributedDataParallelKwargs as DDP

    from halfstep.integrations.accelerate import Accelerator

    def train(options=None, prepares="both", clip=lambda *_: None, **settings):
        AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = Accelerator(cpu=True, halfstep_options=options, **settings)
        optimizer = one_group(model := probe())
        if prepares != "optimizer":
            accelerator.prepare(model)
        if prepares != "model":
            optimizer = accelerator.prepare(optimizer)
        for _ in range(2):
            accelerator.backward(model(**GRADIENTS))
            clip(accelerator, model.parameters())
            optimizer.step()
        accelerator.free_memory()
        return weights(model)

    buckets = {"kwargs_handlers": [DDP(bucket_cap_mb=1)]}
    bf16, by_norm = {"mixed_precision": "bf16"}, {"clip": lambda ours, params: ours.clip_grad_norm_(params, 0.1)}
    for advice, wrong, right, want in (
        ("Use Accelerator(mixed_precision=)", {"options": {"precision": "bf16"}}, bf16, plainly()),
        ("Use accelerator.clip_grad_norm_", {"options": {"max_grad_norm": 0.1}}, by_norm, plainly(0.1)),
        ("Give the optimizer to prepare()", {"prepares": "model"}, {}, plainly()),
        ("every model that it trains to prepare()", {"prepares": "optimizer"}, {}, plainly()),
        ("halfstep_options={'autocast': False}", bf16 | {"kwargs_handlers": [AutocastKwargs(enabled=False)]},
         bf16 | {"options": {"autocast": False}}, plainly()),
        ("the option reduce_dtype", {"kwargs_handlers": [DDP(comm_hook=DDPCommunicationHookType.BF16)]},
         {"options": {"reduce_dtype": torch.bfloat16}}, plainly()),
        ("Keep one", buckets | {"options": {"bucket_mb": 1}}, buckets, plainly()),
    ):  # fmt: skip
        with says(advice):
            train(**wrong)
        assert_close(train(**right), want)


def prepared_optimizers(folder):
    from accelerate.state import AcceleratorState

    from halfstep.integrations.accelerate import Accelerator

    def prepare(model, *stocks):
        AcceleratorState._reset_state(reset_partial_state=True)
        return (accelerator := Accelerator(cpu=True)), *accelerator.prepare(model, *stocks)

    def step(*optimizers):
        accelerator.backward(model(**GRADIENTS))
        for optimizer in optimizers:
            optimizer.step()

    accelerator, model, optimizer = prepare(model := probe(), one_group(model))
    step(optimizer)
    with says("Use accelerator.save_state(path)"):
        copy.deepcopy(optimizer)
    accelerator.save_state(folder)
    accelerator, model, optimizer = prepare(model := probe(), one_group(model))
    accelerator.load_state(folder)
    step(optimizer)
    assert_close(weights(model), plainly())

    accelerator, model, first, second = prepare(model := probe(), *optimizer_each(model))
    step(first, second)
    with says("Call each one's step() after the same backward"):
        step(first, first)
    second.step()
    assert_close(weights(model), plainly())

    accelerator, model, optimizer = prepare(model := probe(), group_each(model))
    step(optimizer)
    state, values = optimizer.state_dict(), weights(model)
    accelerator, model, optimizer = prepare(model := probe(), momentum([model.a]))
    with says("2 parameter groups were saved", "Add them, and then load"):
        optimizer.load_state_dict(state)
    optimizer.add_param_group({"params": [model.b]})
    model.load_state_dict(values)
    optimizer.load_state_dict(state)
    step(optimizer)
    assert_close(weights(model), plainly())

    with says("Make it an nn.Parameter"):
        prepare(model := probe(), momentum([*model.parameters(), torch.ones(1, requires_grad=True)]))
    loose = torch.nn.Parameter(torch.ones(1))
    accelerator, model, optimizer = prepare(model := probe(), momentum([*model.parameters(), loose]))
    accelerator.backward(model(**GRADIENTS) + loose.sum())
    optimizer.step()
    assert loose.item() == 0.75


def inside_ddp(_):
    import accelerate as theirs
    from accelerate.state import AcceleratorState
    from lightning.fabric import Fabric

    from halfstep.integrations.accelerate import Accelerator
    from halfstep.integrations.lightning import Strategy

    def prepare(kind, model, optimizer):
        AcceleratorState._reset_state(reset_partial_state=True)
        return kind(cpu=True).prepare(model, optimizer)

    def setup(strategy, model, optimizer):
        fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy)
        fabric.launch()
        return fabric.setup(model, optimizer)

    rank = str(torch.distributed.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    for give, wrong, right in ((prepare, theirs.Accelerator, Accelerator), (setup, "ddp", Strategy())):
        model, optimizer = give(wrong, model := probe(), wrap(model, precision="fp32"))
        with says("DDP", "integrations.accelerate.Accelerator", "integrations.lightning.Strategy"):
            model(**GRADIENTS).backward()
        model, optimizer = give(right, plain := probe(), one_group(plain))
        for _ in range(2):
            model(**GRADIENTS).backward()
            optimizer.step()
        assert_close(weights(plain), plainly())


def reads_a_moment():
    opt = wrap(model := probe())
    opt.minimize(model(**GRADIENTS))
    with says("full_state(p)"):
        opt.state[model.a]
    with says("opt.full_state(p) on every rank"):
        opt.state_dict()["state"]["ab"[torch.distributed.get_rank()]]["momentum_buffer"].max()
    assert opt.full_state(model.a)["momentum_buffer"].max() == GRADIENTS["a"]


def in_own_environment(case, folder, **variables):
    with mock.patch.dict(os.environ, variables):
        case(folder)


def test_lightning_fits_as_advised(ranks, tmp_path):
    ranks.run(1, in_own_environment, lightning, tmp_path, LOCAL_RANK="0", timeout=120)


def test_an_accelerate_script_trains_as_advised(ranks, tmp_path):
    ranks.run(0, in_own_environment, accelerate, tmp_path, timeout=120)


def test_prepared_optimizers_go_on_as_advised(ranks, tmp_path):
    ranks.run(0, in_own_environment, prepared_optimizers, tmp_path, timeout=120)


def test_a_wrapped_model_inside_ddp_is_sent_to_the_integrations(ranks, tmp_path):
    ranks.run(2, in_own_environment, inside_ddp, tmp_path, timeout=120)


def test_a_moment_is_read_as_advised(ranks):
    ranks.run(2, reads_a_moment)


def test_transformers_trains_as_advised(ranks, tmp_path):
    ranks.run(0, in_own_environment, transformers, tmp_path, timeout=120)
