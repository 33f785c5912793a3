"""What the Accelerator refuses, and training once that is mended. Imports are slow, so only ranks make them."""

import copy
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from meshes import make_mesh
from probed import GRADIENTS, WRAPPING, as_launched, plainly, room_for
from probes import ProbePair, group_each, momentum, one_group, optimizer_each, probe, quietly, says, wrap
from reference import Probe, assert_close, weights
from safetensors.torch import load_file
from torch import nn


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


def arguments(_):
    from accelerate.utils import AutocastKwargs, DDPCommunicationHookType
    from accelerate.utils import DistributedDataParallelKwargs as DDP

    def train(options=None, prepares="both", clip=lambda *_: None, **settings):
        accelerator = accelerator_with(options, **settings)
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
        ("optimizer to prepare()", {"prepares": "model"}, {}, plainly()),
        ("every model", {"prepares": "optimizer"}, {}, plainly()),
        ("halfstep_options={'autocast': False}", bf16 | {"kwargs_handlers": [AutocastKwargs(enabled=False)]},
         bf16 | {"options": {"autocast": False}}, plainly()),
        ("honour comm_hook", {"kwargs_handlers": [DDP(comm_hook=DDPCommunicationHookType.BF16)]},
         {"options": {"reduce_dtype": torch.bfloat16}}, plainly()),
        ("honour bucket_cap_mb", buckets | {"options": {"bucket_mb": 1}}, buckets, plainly()),
    ):  # fmt: skip
        with says(advice):
            train(**wrong)
        assert_close(train(**right), want)


def halfstep_options(_):
    def prepare(options, rule=lambda model: [one_group(model)]):
        accelerator, model = accelerator_with(options, mixed_precision="bf16"), probe()
        accelerator.prepare(nn.Linear(1, 1).requires_grad_(False))  # with two models, the trainer reads keep_fp32
        return accelerator, *accelerator.prepare(model, *rule(model))

    for advice, wrong, right, rule in (
        ("such as ['b']", {"keep_fp32": "b"}, {"keep_fp32": ["b"]}, ()),
        ("'c' matches nothing", {"keep_fp32": ["c"]}, {"keep_fp32": ["b"]}, ()),
        ("Give one each", {"update_scope": ["element"]}, {"update_scope": ["element"] * 2}, [optimizer_each]),
    ):
        with says(advice):
            prepare(wrong, *rule)
        finishes(*prepare(right, *rule))

    lomo = type("Lomo", (torch.optim.SGD,), {"__module__": "lomo_optim.lomo"})
    accelerator, model = accelerator_with(), probe()
    with says("Choose another"):
        accelerator.prepare(model, lomo(model.parameters()))
    with says("stock one", error=TypeError):
        accelerator_with().prepare(other := probe(), wrap(other))
    accelerator = accelerator_with()
    finishes(accelerator, *accelerator.prepare(model, one_group(model)))


def launch_settings(_):
    from accelerate import Accelerator, DistributedType
    from accelerate.utils import GradScalerKwargs

    for advice, name, value in (
        ("Launch with torchrun", "distributed_type", DistributedType.DEEPSPEED),
        ("bf16 or fp16", "mixed_precision", "fp8"),
        ("data-parallel", "parallelism_config", True),
    ):
        accelerator = accelerator_with()
        # These cannot be set up without other packages or a GPU.
        with mock.patch.object(Accelerator, name, value), says(advice):
            accelerator._take_over({}, open_ended=True)
    scaler = {"kwargs_handlers": [GradScalerKwargs(init_scale=8)]}
    with says("honour GradScalerKwargs", error=ValueError):
        accelerator_with({"loss_scale": 8}, mixed_precision="fp16", **scaler)
    for options, settings in (({"loss_scale": 8}, {}), ({}, scaler)):
        accelerator = accelerator_with(options, mixed_precision="fp16", **settings)
        model, optimizer = accelerator.prepare(model := probe(), one_group(model))
        assert optimizer.loss_scale == 8
        finishes(accelerator, model, optimizer)


def takes_turns(_):
    accelerator, model = accelerator_with(), probe()
    model, first, second = accelerator.prepare(model, *optimizer_each(model))
    step(accelerator, model, first)
    accelerator.backward(model(**GRADIENTS))
    for optimizer in (first, second):
        with says("same layers", "own submodules", error=RuntimeError):
            optimizer.step()

    def train(model, params, losses):
        accelerator = accelerator_with()
        model, *optimizers = accelerator.prepare(model, *(momentum([p]) for p in params))
        for _ in range(2):
            for optimizer, loss in zip(optimizers, losses):
                accelerator.backward(loss())
                optimizer.step()

    first, second = two = nn.ModuleList([Probe(), Probe()])
    first.a, second.b = probe().parameters()
    train(two, [first.a, second.b], [lambda: first(a=0.5), lambda: second(b=-0.25)])
    assert_close(weights(first) | weights(second), plainly())


def writes_the_loop(_):
    mesh = make_mesh(dp=2)
    with says("mesh cannot be honoured", "Write the loop"):
        accelerator_with({"mesh": mesh})
    ProbePair(mesh=mesh).train()


def adds_a_group(_):
    for way, steps in (("step", 2), ("zero_grad", 1)):
        accelerator, loose = accelerator_with(), nn.Parameter(torch.ones(1))
        model, optimizer = accelerator.prepare(model := probe(), one_group(model))
        accelerator.backward(model(**GRADIENTS))
        with says("after step()"):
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
    with says("another optimizer's", error=ValueError):
        second.load_state_dict(states[0])
    accelerator, model, first, second = prepare(lambda model: [torch.optim.Adam([p]) for p in model.parameters()])
    with says("as they were"):
        first.load_state_dict(states[0])

    accelerator, model, *optimizers = prepare()
    model.load_state_dict(values)
    for optimizer, state in zip(optimizers, states):
        optimizer.load_state_dict(state)
    finishes(accelerator, model, *optimizers, times=1)


def freezes_a_second_model(_):
    accelerator = accelerator_with()
    model, teacher, optimizer = accelerator.prepare(model := probe(), probe(), one_group(model))
    with says("requires_grad_(False)"):
        accelerator.backward(teacher(**GRADIENTS))
    teacher.requires_grad_(False)
    for _ in range(2):
        accelerator.backward(model(**GRADIENTS) + teacher(**GRADIENTS))
        optimizer.step()
    assert_close([weights(model), weights(teacher)], [plainly(), weights(probe())])


def on_ranks(folder):
    from accelerate.utils import DataLoaderConfiguration

    accelerator = accelerator_with(mixed_precision="bf16", dataloader_config=DataLoaderConfiguration(even_batches=True))
    with says("plain model", error=ValueError):
        accelerator.prepare(nn.parallel.DistributedDataParallel(probe()))
    model, optimizer, loader = accelerator.prepare(
        model := probe(), one_group(model), torch.utils.data.DataLoader(range(3))
    )
    with says("join_uneven_inputs", "even_batches=True", error=ValueError):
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
        with (
            mock.patch(f"{WRAPPING}._PATIENCE", timedelta(seconds=0.2)),
            says("save_state", "every rank", error=RuntimeError),
        ):
            accelerator.save_state(folder)
    dist.barrier()
    # A group whose barrier has timed out is closed, so the advice is for the next run.
    accelerator = accelerator_with(mixed_precision="bf16")
    model, optimizer = accelerator.prepare(model := probe(), one_group(model))
    step(accelerator, model, optimizer, times=2)
    accelerator.save_state(folder)
    dist.barrier()
    assert_close(load_file(folder / "model.safetensors"), plainly())


def prepared_optimizers(folder):
    def prepare(model, *stocks):
        return (accelerator := accelerator_with()), *accelerator.prepare(model, *stocks)

    accelerator, model, optimizer = prepare(model := probe(), one_group(model))
    step(accelerator, model, optimizer)
    with says("Use accelerator.save_state(path)"):
        copy.deepcopy(optimizer)
    accelerator.save_state(folder)
    accelerator, model, optimizer = prepare(model := probe(), one_group(model))
    accelerator.load_state(folder)
    step(accelerator, model, optimizer)
    assert_close(weights(model), plainly())

    accelerator, model, first, second = prepare(model := probe(), *optimizer_each(model))
    step(accelerator, model, first, second)
    with says("same backward"):
        step(accelerator, model, first, first)
    second.step()
    assert_close(weights(model), plainly())

    accelerator, model, optimizer = prepare(model := probe(), group_each(model))
    step(accelerator, model, optimizer)
    state, values = optimizer.state_dict(), weights(model)
    accelerator, model, optimizer = prepare(model := probe(), momentum([model.a]))
    with says("2 parameter groups were saved", "then load"):
        optimizer.load_state_dict(state)
    optimizer.add_param_group({"params": [model.b]})
    model.load_state_dict(values)
    optimizer.load_state_dict(state)
    step(accelerator, model, optimizer)
    assert_close(weights(model), plainly())

    with says("nn.Parameter"):
        prepare(model := probe(), momentum([*model.parameters(), torch.ones(1, requires_grad=True)]))
    loose = torch.nn.Parameter(torch.ones(1))
    accelerator, model, optimizer = prepare(model := probe(), momentum([*model.parameters(), loose]))
    accelerator.backward(model(**GRADIENTS) + loose.sum())
    optimizer.step()
    assert loose.item() == 0.75


@pytest.mark.parametrize(
    ("world", "case"),
    [
        (0, arguments),
        (0, halfstep_options),
        (0, launch_settings),
        (0, takes_turns),
        (0, adds_a_group),
        (0, keeps_the_average),
        (0, loads_in_order),
        (0, freezes_a_second_model),
        (0, prepared_optimizers),
        (2, writes_the_loop),
        (2, on_ranks),
    ],
)
def test_a_refused_script_trains_once_mended(ranks, tmp_path, world, case):
    ranks.run(world, as_launched, case, tmp_path, timeout=120)
