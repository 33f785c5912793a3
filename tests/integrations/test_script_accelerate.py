"""One script under Accelerate's Accelerator and under halfstep's, on real ranks."""

import contextlib
import copy
import itertools
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from reference import assert_close, assert_equal
from safetensors.torch import load_file
from scripted import (
    Gan,
    Muddled,
    adamw,
    assert_same,
    assert_tracks,
    batches,
    error,
    has_low_bits,
    mlp,
    reset_accelerate,
    rows,
)
from small import NARROW
from torch import nn

import halfstep


def make(ours=True, options=None, **settings):
    """Imports are slow, so only ranks make them."""
    import accelerate

    from halfstep.integrations.accelerate import Accelerator

    reset_accelerate()
    if ours:
        return Accelerator(cpu=True, halfstep_options=options, **settings)
    return accelerate.Accelerator(cpu=True, **settings)


def weights(accelerator, **models):
    states = {name: accelerator.get_state_dict(model) for name, model in models.items()}
    return {f"{name}.{key}": value.clone() for name, state in states.items() for key, value in state.items()}


def distil(folder, resume=None, **settings):
    """On 2 ranks an epoch has two windows of two micro-batches, and a short one."""
    accelerator, log = make(gradient_accumulation_steps=2, **settings), {}
    model, teacher = mlp(dist.get_rank() + 2 * bool(resume)), mlp(7).requires_grad_(False)
    optimizer = adamw(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = torch.utils.data.DataLoader(rows(40), batch_size=4)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    teacher = accelerator.prepare_model(teacher, evaluation_mode=True)
    if resume:
        accelerator.load_state(resume)
    for epoch in range(bool(resume), 2):
        for index, x in enumerate(loader):
            with accelerator.accumulate(model):
                accelerator.backward(loss := error(model(x) - teacher(x), x))
                log[f"loss {epoch} {index}"] = loss.detach()
                if accelerator.sync_gradients:
                    log[f"norm {epoch} {index}"] = accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                log[f"lr {epoch} {index}"] = torch.tensor(optimizer.param_groups[0]["lr"])
                log[f"skipped {epoch} {index}"] = torch.tensor(accelerator.optimizer_step_was_skipped)
        accelerator.save_state(folder / str(epoch))
        accelerator.wait_for_everyone()
    return log | weights(accelerator, model=model, teacher=teacher), accelerator, model


def equals_stock(folder):
    expected, _, theirs = distil(folder / "stock", ours=False)
    got, accelerator, model = distil(folder / "ours")
    assert isinstance(theirs, nn.parallel.DistributedDataParallel) and accelerator.unwrap_model(model) is model
    assert got.keys() == expected.keys() and expected["norm 0 4"] > 0.5 and "norm 0 2" not in got
    assert_same(got, expected)
    for source, stage in (("ours", 3), ("stock", 2)):
        assert_same(distil(folder / "on", folder / source / "0", options={"zero_stage": stage})[0], expected)


def test_fp32_equals_accelerate_with_a_short_window_and_after_a_resume(ranks, tmp_path):
    ranks.run(2, equals_stock, tmp_path, timeout=240)


def tracks(folder):
    expected, *_ = distil(folder / "stock", ours=False, mixed_precision="bf16")
    got, accelerator, model = distil(folder / "ours", mixed_precision="bf16", options=NARROW)
    assert_tracks(got, expected)
    assert model[0].weight.dtype == torch.bfloat16 and has_low_bits(got["model.0.weight"])
    assert torch.equal(got["teacher.0.weight"], expected["teacher.0.weight"])

    accelerator.save_model(model, folder / "saved")
    with mock.patch.object(accelerator.state, "destroy_process_group"):
        accelerator.end_training()
    accelerator.wait_for_everyone()
    masters = {key: got[f"model.{key}"] for key in model.state_dict()}
    files = [load_file(path / "model.safetensors") for path in (folder / "saved", folder / "ours" / "1")]
    torch.testing.assert_close([dict(model.state_dict()), *files], [masters] * 3, rtol=0, atol=0)
    assert "forward" not in vars(model)
    assert_same(
        distil(folder / "on", folder / "ours" / "0", mixed_precision="bf16", options=NARROW)[0], got, exactly=True
    )


def test_bf16_tracks_resumes_exactly_and_saves_the_masters(ranks, tmp_path):
    ranks.run(2, tracks, tmp_path, timeout=240)


def clips():
    def train(ours, clip):
        accelerator, model = make(ours), mlp(0)
        prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
        for x in batches(2):
            accelerator.backward(error(prepared(x), x))
            clip(accelerator, model)
            optimizer.step()
            optimizer.zero_grad()
        return weights(accelerator, model=prepared)

    for clip in (
        lambda accelerator, model: accelerator.clip_grad_value_(model.parameters(), 0.05),
        lambda accelerator, model: accelerator.clip_grad_norm_(model[0].parameters(), 0.05),
    ):
        assert_close(train(True, clip), train(False, clip))


def test_clipping_by_value_and_clipping_a_subset_equal_accelerate(ranks):
    ranks.run(2, clips, timeout=240)


def keeps_types():
    def train(dtype, wraps_again):
        accelerator, model = make(mixed_precision="bf16", options={"ema_decay": 0.5}), mlp(0).to(dtype)
        model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
        for step, x in enumerate(batches(3)):
            if wraps_again and step == 2:
                optimizer.add_param_group({"params": [loose := nn.Parameter(torch.ones(1))]})
                assert loose.dtype == torch.float32
            accelerator.backward(error(model(x), x))
            optimizer.step()
            assert model[0].weight.dtype == dtype
        masters = [optimizer.full_param(p) for p in model.parameters()]
        assert has_low_bits(masters[0])
        return masters, list(optimizer.export(ema=True).values())[: len(masters)]

    for dtype in (torch.float32, torch.bfloat16):
        assert_equal(train(dtype, True), train(dtype, False))


def test_a_model_keeps_its_type_masters_and_average_also_when_it_is_wrapped_again(ranks):
    ranks.run(2, keeps_types, timeout=240)


def buffers():
    from accelerate.utils import DistributedDataParallelKwargs

    for broadcasts in (True, False):
        accelerator = make(kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=broadcasts)])
        (model := mlp(0)).register_buffer("mark", torch.zeros(()))
        model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
        model.mark += dist.get_rank()
        accelerator.backward(model(rows(2)).sum())
        optimizer.step()
        assert model.mark == (0 if broadcasts else dist.get_rank())


def test_buffers_follow_the_first_rank_unless_ddps_setting_says_otherwise(ranks):
    ranks.run(2, buffers, timeout=240)


def overflows(folder):
    from accelerate.utils import GradScalerKwargs

    scaler = GradScalerKwargs(init_scale=2**24, backoff_factor=2**-7)
    log, *_ = distil(folder, mixed_precision="fp16", kwargs_handlers=[scaler])
    skipped = [bool(log[key.replace("norm", "skipped")]) for key in log if key.startswith("norm")]
    assert skipped[:2] == [True, True] and not skipped[-1]
    assert log["lr 1 4"] == pytest.approx(0.02 * 0.9 ** (2 * skipped.count(False)))


def test_an_overflow_is_reported_and_holds_the_scheduler_back(ranks, tmp_path):
    ranks.run(2, overflows, tmp_path, timeout=240)


def gan(folder, resume=None, **settings):
    """Prepared one at a time, an optimizer first. The discriminator holds a gradient when the state is saved."""
    accelerator, nets, log = make(**settings), Gan(), {}
    for_d, for_g = nets.optimizers()
    for_d, generator, discriminator, for_g = map(
        accelerator.prepare, (for_d, nets.generator, nets.discriminator, for_g)
    )
    if resume:
        accelerator.load_state(resume)
    for step, x in itertools.islice(enumerate(batches(4)), 2 * bool(resume), None):
        for turn, loss_of in enumerate(nets.losses(generator, discriminator)):
            optimizer, model = [(for_d, discriminator), (for_g, generator)][turn]
            optimizer.zero_grad()
            accelerator.backward(loss := loss_of(x))
            log[f"loss {step} {turn}"] = loss.detach()
            log[f"norm {step} {turn}"] = accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        if step == 1:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
    return log | weights(accelerator, generator=generator, discriminator=discriminator)


def takes_turns(folder):
    expected = gan(folder / "stock", ours=False)
    assert_same(gan(folder / "ours", options={"zero_stage": 2}), expected)
    for source in ("ours", "stock"):
        assert_same(gan(folder / "on", folder / source), expected)
    assert_same(gan(folder / "on", folder / "stock", options={"zero_stage": 3, "loss_scale": 256.0}), expected)
    fp16 = dict(mixed_precision="fp16", options={"loss_scale": 256.0})
    for settings in (dict(mixed_precision="bf16"), fp16):
        assert_tracks(got := gan(folder / "narrow", **settings), expected)
        assert_same(gan(folder / "on", folder / "narrow", **settings), got, exactly=True)


def test_two_models_that_take_turns_equal_accelerate(ranks, tmp_path):
    ranks.run(2, takes_turns, tmp_path, timeout=240)


def on_one_loss(folder, case, resume=None, **settings):
    accelerator, log = make(**settings), {}
    models = [Muddled()] if case == "interleaved" else [mlp(0, outputs=4), mlp(1)]
    parameters = [p for model in models for p in model.parameters()]
    optimizers = {
        "interleaved": lambda: models[0].optimizers(),
        "one for two models": lambda: [adamw(parameters)],
        "one each": lambda: [adamw(model.parameters()) for model in models],
    }[case]()
    models, optimizers = [accelerator.prepare(model) for model in models], list(map(accelerator.prepare, optimizers))
    if resume:
        accelerator.load_state(resume)
    for step, x in itertools.islice(enumerate(batches(4)), 2 * bool(resume), None):
        with accelerator.no_sync(models[0]):
            accelerator.backward(models[0](2 * x).mean())
        accelerator.backward(loss := models[0](x) if case == "interleaved" else error(models[1](models[0](x)), x))
        log[f"loss {step}"], log[f"norm {step}"] = loss.detach(), accelerator.clip_grad_norm_(parameters, 0.5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if step == 1:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
    return log | weights(accelerator, **{str(number): model for number, model in enumerate(models)})


def step_together(folder, case):
    expected = on_one_loss(folder / "stock", case, ours=False)
    assert_same(on_one_loss(folder / "ours", case), expected)
    for source in ("ours", "stock"):
        assert_same(on_one_loss(folder / "on", case, folder / source), expected)
    # A weight that waits for its optimizer keeps its low bits.
    with mock.patch.object(halfstep.Optimizer, "step", lambda self, _: self.zero_grad()):
        unmoved = on_one_loss(folder / "narrow", case, mixed_precision="bf16")
    start = (Muddled() if case == "interleaved" else mlp(0, outputs=4)).state_dict()
    torch.testing.assert_close({key: unmoved[f"0.{key}"] for key in start}, dict(start), rtol=0, atol=0)


@pytest.mark.parametrize("case", ["interleaved", "one for two models", "one each"])
def test_several_models_or_optimizers_on_one_loss_share_one_clip(ranks, tmp_path, case):
    ranks.run(2, step_together, tmp_path, case, timeout=240)


def grows(folder, case):
    """Against one process, as DDP does not reduce what was frozen when it started."""

    def run(accelerator=None, resume=False):
        body, head = mlp(0, outputs=4).requires_grad_(False), mlp(1)
        model, optimizer = nn.Sequential(body, head), adamw(head.parameters())
        if accelerator:
            *_, optimizer = accelerator.prepare(*([model] if case == "a block" else model), optimizer)
        for step, x in enumerate(batches(4) if accelerator else rows(32).split(8)):
            if step == 1:
                optimizer.add_param_group({"params": body.requires_grad_().parameters(), "lr": 0.01})
            if accelerator and step == 2:
                accelerator.load_state(folder) if resume else accelerator.save_state(folder)
                accelerator.wait_for_everyone()
            if step >= 2 * resume:
                error(model(x), x).backward()
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    expected = run()
    torch.testing.assert_close([run(make()), run(make(), resume=True)], [expected] * 2, rtol=1e-5, atol=2e-6)
    accelerator, head = make(), mlp(1)
    accelerator.prepare(head, optimizer := adamw(head.parameters()))
    with pytest.raises(ValueError, match="2 parameter groups were saved, and there are 1"):
        accelerator.prepare(optimizer).load_state_dict(torch.load(folder / "optimizer.bin"))


@pytest.mark.parametrize("case", ["a block", "another model"])
def test_a_group_added_on_the_way_trains_as_in_one_process_and_resumes(ranks, tmp_path, case):
    ranks.run(2, grows, tmp_path, case, timeout=240)


def other_members():
    accelerator = make(mixed_precision="bf16", options=NARROW | {"keep_fp32": ["3"]})
    first, second, gain = mlp(0, outputs=4), mlp(1), nn.Parameter(torch.ones(()))
    idle = mlp(dist.get_rank())
    optimizer = adamw([*first.parameters(), *second.parameters(), gain])
    first, second, idle, optimizer = accelerator.prepare(first, second, idle, optimizer)
    assert [p.dtype for p in (first[0].weight, second[0].weight)] == [torch.bfloat16] * 2
    assert [p.dtype for p in (first[3].weight, second[3].weight, gain, idle[0].weight)] == [torch.float32] * 4
    assert torch.equal(idle[0].weight, mlp(0)[0].weight)
    assert accelerator.prepare(optimizer) is optimizer

    def step():
        x = batches(1)[0]
        with accelerator.autocast():
            assert first[0](x).dtype == torch.bfloat16
        accelerator.backward(error(gain * second(first(x)), x))
        optimizer.step()
        return optimizer.full_param(first[0].weight)

    step()
    optimizer.check_replicas()
    assert gain != 1 and optimizer.last_step.grad_norm > 0
    holders = [optimizer, first, second]
    states, old_gain = copy.deepcopy(([holder.state_dict() for holder in holders], gain.data))
    expected = step()
    optimizer.load_state_dict(states[0])
    assert torch.equal(optimizer.full_param(first[0].weight), expected)  # the model loads its own weights
    for holder, state in zip(holders[1:], states[1:]):
        holder.load_state_dict(state)
    gain.data.copy_(old_gain)
    assert torch.equal(step(), expected)

    reference = optimizer.cast_like(copy.deepcopy(second))
    assert torch.equal(reference(rows(2)), second(rows(2)))
    optimizer.unwrap()
    assert has_low_bits(accelerator.get_state_dict(first)["0.weight"])


def test_the_prepared_optimizer_has_the_wrappers_members_and_trains_a_parameter_outside_the_models(ranks):
    ranks.run(2, other_members, timeout=240)


def manual(folder):
    """The manual's own test cannot run it, as Accelerate remembers the settings of earlier jobs."""
    reset_accelerate()
    page, example = Path(__file__).parents[2] / "docs" / "scripts.md", {}
    with contextlib.chdir(folder):
        exec(page.read_text().split("```python")[1].split("```")[0], example)
    assert has_low_bits(example["model"].weight)
    assert torch.equal(load_file(folder / "checkpoint" / "model.safetensors")["weight"], example["model"].weight.cpu())


def test_the_manuals_example_runs(ranks, tmp_path):
    ranks.run(0, manual, tmp_path, timeout=240)
