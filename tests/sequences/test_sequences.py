import contextlib
import signal
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from internals import as_on_nccl, muon_in_fp32
from small import sgd

import halfstep
from sequences import actions, edits, failures  # noqa: F401  (importing registers their actions)
from sequences.model import Fault, MicroBatch, Model
from sequences.running import jobs, play, showing_the_journal
from sequences.trial import Trial

DEFAULT_SEEDS = "0:20"
ACTIONS_PER_SEQUENCE = 40
# Seeds take these in turn: a world, of which 0 is one process with no group, and whether its groups are strict.
WORLDS = (*[(0, False)] * 5, (1, False), (2, True), (2, False), (2, False), (3, False))
WORLDS += (*WORLDS[:-1], (3, True))
# `offload` and `parked` move nothing on a CPU. The pretend GPU is slow, so only every so many seeds use it.
GPU_EVERY = 9


def place_of(seed):
    world, strict = WORLDS[seed % len(WORLDS)]
    return (world, True, "cuda") if seed % GPU_EVERY == GPU_EVERY - 1 else (world, strict, "cpu")


def play_trials(seeds, directory):
    with muon_in_fp32():  # as the oracle's is, on its CPU
        play(Trial, sequence, seeds, directory)


def sequence(t):
    for _ in range(ACTIONS_PER_SEQUENCE):
        yield actions.draw_action(t)
    yield actions.step if actions.can_step(t) else actions.idle_step
    yield actions.unwrap


@pytest.mark.parametrize(("world", "strict", "device", "seeds"), list(jobs(DEFAULT_SEEDS, place_of)))
def test_random_sequences_match_plain_pytorch(ranks, tmp_path, world, strict, device, seeds):
    job = (as_on_nccl, play_trials) if device == "cuda" else (play_trials,)
    with showing_the_journal(tmp_path):
        ranks.run(world, *job, seeds, tmp_path, device=device, strict=strict, timeout=240)


def test_a_checkpoint_keeps_the_state_of_a_frozen_parameter(tmp_path):
    def wrapped(steps):
        model = torch.nn.Linear(2, 2)
        stock = torch.optim.Adam(model.parameters())
        for _ in range(steps):
            model(torch.ones(2)).sum().backward()
            stock.step()
            stock.zero_grad()
        model.bias.requires_grad_(False)
        return halfstep.Optimizer(model, stock, precision="fp32")

    unbroken, resumed = wrapped(steps=1), wrapped(steps=0)
    unbroken.save(tmp_path)
    resumed.load(tmp_path)
    actual, expected = (opt.unwrap()[1].state_dict()["state"] for opt in (resumed, unbroken))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_a_backward_that_failed_before_any_gradient_does_not_decide_whether_the_next_has_a_weight():
    model = torch.nn.Linear(1, 1)
    opt = sgd(model)
    with pytest.raises(ValueError, match="pretend"):
        opt.backward(model(torch.ones(1)).sum() + Fault("backward", 0, ValueError).term("cpu"))
    model.zero_grad()
    assert not opt.minimize(model(torch.ones(1)).sum(), weight=2).skipped


def test_a_plain_backward_after_one_layer_was_cast_and_cast_back():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    opt = sgd(model)
    for _ in range(2):
        model(torch.ones(1)).sum().backward()
        model[0].double().float()
    assert opt.full_grad(model[0].bias).item() == 2


def cleared_on_a_rank_that_had_nothing():
    model = torch.nn.Linear(1, 1)
    opt = sgd(model, zero_stage=1)
    if dist.get_rank() == 0:
        opt.backward(model(torch.ones(1)).sum())
    opt.export()  # the other rank joins the round here
    model.zero_grad()
    opt.backward(model(torch.ones(1)).sum())
    assert opt.full_grad(model.bias).item() == 1


def test_the_models_zero_grad_counts_on_a_rank_that_had_no_gradient(ranks):
    ranks.run(2, cleared_on_a_rank_that_had_nothing)


def first_step_stops_on_one_rank(error):
    def stop(*_, **__):
        if dist.get_rank() == 1:
            signal.raise_signal(signal.SIGINT) if error is KeyboardInterrupt else Fault("step", 0, error).strike()

    model = torch.nn.Linear(2, 2)
    opt = halfstep.Optimizer(model, torch.optim.RMSprop(model.parameters()), precision="fp32")
    raises = pytest.raises(error) if dist.get_rank() == 1 else contextlib.nullcontext()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with mock.patch.object(sys.modules["torch.optim.rmsprop"], "rmsprop", stop), raises:
            opt.minimize(model(torch.ones(2)).sum())
    finally:
        signal.signal(signal.SIGINT, handler)
    with contextlib.nullcontext() if error is KeyboardInterrupt else pytest.raises(RuntimeError, match="halfway"):
        opt.export()


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_rank_that_stops_in_a_stock_optimizers_first_step_leaves_none_waiting(ranks, error):
    ranks.run(2, first_step_stops_on_one_rank, error)


def test_accumulation_after_zeroing_in_place_and_loading(tmp_path):
    model = torch.nn.Linear(1, 1)
    opt = sgd(model)
    opt.save(tmp_path)
    opt.backward(model(torch.ones(1)).sum())
    model.zero_grad(set_to_none=False)
    opt.load(tmp_path)
    for _ in range(2):
        opt.backward(model(torch.ones(1)).sum())
    assert opt.full_grad(model.bias).item() == 2


@pytest.mark.parametrize("by_state_dict", [False, True])
def test_a_frozen_parameter_without_state_keeps_the_master_that_it_loads(tmp_path, by_state_dict):
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    master = first.bias.detach().clone()
    second.bias.requires_grad_(False)
    saving, loading = sgd(first, precision="bf16"), sgd(second, precision="bf16")
    saving.save(tmp_path)
    second.load_state_dict(first.state_dict())
    loading.load_state_dict(saving.state_dict()) if by_state_dict else loading.load(tmp_path)
    loading.load_state_dict(loading.state_dict())
    second.bias.requires_grad_(True)
    loading.save(tmp_path)
    assert torch.equal(loading.full_param(second.bias), master)


def test_clip_grad_value_reaches_an_assigned_gradient():
    model = torch.nn.Linear(1, 1)
    opt = sgd(model)
    model(torch.ones(1)).sum().backward()
    model.bias.grad = torch.ones(1)
    torch.nn.utils.clip_grad_value_(model.parameters(), 0.25)
    assert opt.full_grad(model.bias).item() == 0.25


def test_a_step_stays_void_after_a_refused_call():
    model = torch.nn.Linear(1, 1)
    opt = sgd(model)
    opt.skip()
    with opt.temporary_weights(), pytest.raises(RuntimeError, match="inside temporary_weights"):
        opt.step()
    assert opt.minimize(model(torch.ones(1)).sum()).reason == "requested"


def edited_and_skipped():
    model = torch.nn.Linear(1, 1)
    opt = sgd(model, precision="bf16")
    model.load_state_dict({"bias": torch.ones(1)}, strict=False)
    if dist.get_rank() == 0:
        opt.skip()
    else:
        opt.backward(model(torch.ones(1)).sum())
    opt.clip_grad_norm(1.0)
    opt.step()
    assert opt.last_step.reason == "requested"


def test_clipping_in_a_skipped_step_after_an_edit(ranks):
    ranks.run(2, edited_and_skipped, timeout=20)


def discarded_alone_before_a_refused_call(directory):
    model = torch.nn.Linear(1, 1)
    opt = sgd(model, zero_stage=1)
    opt.backward(model(torch.ones(1)).sum())
    if dist.get_rank() == 0:
        opt.zero_grad()
    with pytest.raises(RuntimeError, match=r"skip\(\)"):
        opt.save(directory)
    assert opt.full_grad(model.bias) is None


def test_another_error_does_not_hide_a_discard_on_one_rank(ranks, tmp_path):
    ranks.run(2, discarded_alone_before_a_refused_call, tmp_path)


def discarded_twice():
    model = torch.nn.Linear(1, 1)
    opt = sgd(model, zero_stage=1)
    opt.backward(model(torch.ones(1)).sum())
    model.zero_grad()
    opt.export()
    if dist.get_rank() == 0:
        opt.backward(model(torch.ones(1)).sum())
    model.zero_grad()
    opt.backward(model(torch.ones(1)).sum())
    assert opt.full_grad(model.bias).item() == 1


def test_a_second_discard_with_nothing_sent_since_the_first_needs_no_peer(ranks):
    ranks.run(2, discarded_twice)


def failed_at_once_and_discarded(stage):
    model = torch.nn.Linear(1, 1)
    opt = sgd(model, zero_stage=stage)
    with contextlib.suppress(ValueError):
        loss = model(torch.ones(1)).sum()
        opt.backward(loss + Fault("backward", 0, ValueError).term("cpu") if dist.get_rank() else loss)
    model.zero_grad()
    opt.backward(model(torch.ones(1)).sum())
    assert opt.full_grad(model.bias).item() == 1


@pytest.mark.parametrize("stage", [1, 2])
def test_the_models_zero_grad_counts_after_a_backward_that_failed_before_any_gradient(ranks, stage):
    ranks.run(2, failed_at_once_and_discarded, stage)


def discarded_before_joining_a_round():
    model = torch.nn.Linear(1, 1)
    opt = sgd(model, zero_stage=1)
    opt.backward(model(torch.ones(1)).sum(), sync=dist.get_rank() == 0)
    if dist.get_rank() == 1:
        model.zero_grad()
    opt.export()
    assert opt.full_grad(model.bias).item() == 0.5


def test_a_rank_does_not_send_what_the_models_zero_grad_has_discarded(ranks):
    ranks.run(2, discarded_before_joining_a_round)


def test_torchs_clip_after_skipping_in_a_loop_without_zero_grad():
    model = torch.nn.Linear(1, 1)
    opt = sgd(model)
    opt.minimize(model(torch.ones(1)).sum())
    opt.skip()
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) == 0


@pytest.mark.parametrize("used", ["weight", "bias"])
def test_a_loss_without_gradients_leaves_no_grad_on_an_unused_parameter(used):
    model = torch.nn.Linear(1, 1)
    opt = sgd(model)
    opt.backward(torch.ones(()))
    model.get_parameter(used).sum().backward()
    assert [name for name, p in model.named_parameters() if p.grad is not None] == [used]


def one_backward_more_on_one_rank():
    model = torch.nn.Linear(1, 1)
    opt, before = sgd(model, zero_stage=2), model.bias.item()
    for _ in range(1 + dist.get_rank()):
        opt.backward(model(torch.ones(1)).sum())
    with pytest.raises(RuntimeError, match=r"skip\(\)"):
        opt.step()
    assert model.bias.item() == before
    opt.backward(model(torch.ones(1)).sum())
    assert opt.full_grad(model.bias).item() == 1


def test_unequal_numbers_of_backward_calls_are_refused_at_stage_2(ranks):
    """With more buckets than may be in flight, ranks time out instead, so no sequence draws this."""
    ranks.run(2, one_backward_more_on_one_rank)


def heard_of_a_peers_lack_of_memory_within_backward():
    model = Model(0)
    opt, batch = sgd(model, zero_stage=3), MicroBatch(0, ("matrix", "scalar"), 1.0, None, None)
    fault = None if dist.get_rank() else Fault("backward", 0, torch.OutOfMemoryError)
    with pytest.raises(torch.OutOfMemoryError):
        opt.step(lambda: opt.backward(model(batch, fault)))
    model.zero_grad()
    assert not opt.minimize(model(batch)).skipped


def test_a_closure_that_ran_out_of_memory_at_stage_3_does_not_spoil_the_next_step(ranks):
    ranks.run(2, heard_of_a_peers_lack_of_memory_within_backward)


@pytest.mark.parametrize("by_state_dict", [False, True])
def test_an_average_that_a_skipped_step_started_survives_a_checkpoint(tmp_path, by_state_dict):
    model = torch.nn.Linear(1, 1)
    opt = sgd(model, ema_decay=0.5)
    assert opt.minimize(model(torch.ones(1)).sum() * float("inf")).skipped
    model.bias.data.add_(1)
    before = opt.export(ema=True)["bias"].clone()
    opt.save(tmp_path)
    opt.load_state_dict(opt.state_dict()) if by_state_dict else opt.load(tmp_path)
    assert torch.equal(opt.export(ema=True)["bias"], before)


def resumed_after_a_failed_update(directory):
    model = torch.nn.Linear(2, 2)
    opt = halfstep.Optimizer(model, torch.optim.RMSprop(model.parameters()), precision="fp32", zero_stage=3)
    opt.save(directory)
    fail = mock.patch.object(sys.modules["torch.optim.rmsprop"], "rmsprop", side_effect=torch.OutOfMemoryError)
    with fail if dist.get_rank() else contextlib.nullcontext(), contextlib.suppress(torch.OutOfMemoryError):
        opt.minimize(model(torch.ones(2)).sum())
    opt.load(directory)
    for _ in range(3):
        assert not opt.minimize(model(torch.ones(2)).sum()).skipped


def test_stage_3_goes_on_after_its_first_update_failed_on_one_rank(ranks, tmp_path):
    ranks.run(2, resumed_after_a_failed_update, tmp_path, timeout=30)
