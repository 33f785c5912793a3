"""The GPU benchmark's models, contenders and verdicts. Only ranks import it, as transformers is slow to import."""

import contextlib
import sys
import time
from pathlib import Path
from unittest import mock

import harness
import pytest
import torch
import torch.nn.functional as F
from harness import pretend_cuda
from internals import torch_kernels, using_kernels

sys.path.append(str(Path(__file__).parents[2]))

# As published. BERT's and the ResNet's include their classifiers.
PARAMETERS = {
    "llama-2048": 1_235_814_400,
    "llama-8b": 8_030_261_248,
    "gpt2": 124_439_808,
    "bert": 109_483_778,
    "resnet": 25_557_032,
    "lora": 11_272_192,
}


def count_trained_parameters():
    from benchmarks.gpu.cases import CASES

    models = {name: CASES[name].make_model(torch.device("meta")) for name in PARAMETERS}
    return {name: sum(p.numel() for p in model.parameters() if p.requires_grad) for name, model in models.items()}


def test_the_models_have_their_published_sizes(ranks):
    assert ranks.run(0, count_trained_parameters, timeout=180) == [PARAMETERS]


def attend_both_ways():
    from benchmarks.gpu.cases import CASES

    for name in ("llama-2048", "gpt2", "bert"):
        case = CASES[name].shrunk()
        model = case.make_model(harness.device).float().eval()
        [[tokens, _]] = case.make_batches(model.config, harness.device, 0)
        with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True):
            attention = mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention)
            with attention as attend:
                unmasked = model(tokens).logits
        assert attend.call_args.kwargs["attn_mask"] is None
        model.set_attn_implementation("eager")
        torch.testing.assert_close(unmasked, model(tokens).logits)


def test_attention_is_the_stock_one_and_needs_no_mask_under_capture(ranks):
    ranks.run(0, attend_both_ways, timeout=180)


# With a large eps the update is proportional to the gradient, so a wrong or missing clip shows in the loss.
SENSITIVE = {"lr": 2.0, "eps": 1.0, "weight_decay": 0.0}
LIMIT = 0.25  # a fifth more or less moves the last loss by over 0.03, and 16-bit kernels move it by about 0.001


def reference_loss(case, limit):
    """After the eight steps of a tiny trial, in fp32 on the CPU."""
    from benchmarks.gpu.contenders import ADAMW

    model = case.make_model(harness.device).cpu().float()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    for step in range(8):
        batches = case.make_batches(model.config, "cpu", step % 4)
        losses = [F.cross_entropy(model(x).logits.flatten(0, 1), y.flatten()) for x, y in batches]
        torch.stack(losses).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
        optimizer.zero_grad()
    return losses[-1].item()


def train_like_the_reference(names):
    from benchmarks.gpu.cases import CASES
    from benchmarks.gpu.contenders import ADAMW, CONTENDERS
    from benchmarks.gpu.measure import measure

    case = CASES["llama-4x2048"].shrunk()
    mock.patch.dict(ADAMW, SENSITIVE).start()
    try:
        for module in ("benchmarks.contenders", "benchmarks.gpu.contenders"):
            mock.patch(f"{module}.MAX_NORM", LIMIT).start()
        if pretend_cuda.installed():
            using_kernels(torch_kernels()).start()
        expected = reference_loss(case, LIMIT)
        # Nearer to the right limit than to one that is a fifth off.
        tolerance = min(abs(reference_loss(case, LIMIT * off) - expected) for off in (0.8, 1.2)) / 2
        assert tolerance > 0.01, "the limit moves this loss too little to tell it from one device's rounding"
        for name in names:
            figures = measure(case, CONTENDERS[name], harness.device.type)
            assert figures["losses"][1] == pytest.approx(expected, abs=tolerance), name
            assert (figures.get("peak_bytes", 0) > 0) == (harness.device.type == "cuda")
    finally:
        mock.patch.stopall()


def test_contenders_clip_and_train_like_plain_pytorch(ranks):
    ranks.run(1, train_like_the_reference, ["plain", "fsdp2", "bf16", "halfstep", "halfstep-default"], timeout=180)


@pytest.mark.cuda
def test_they_do_so_on_a_gpu(ranks):
    ranks.run(
        0,
        train_like_the_reference,
        ["plain", "bf16", "halfstep-packed", "halfstep-offload"],
        device="cuda",
        timeout=240,
    )


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["plain-graphed", "halfstep-graphed", "halfstep-graphed-fused"])
def test_graphed_contenders_are_replayed_on_new_data(ranks, name):
    ranks.run(0, train_like_the_reference, [name], device="cuda", timeout=240)


def fraction_for_24_gib():
    from benchmarks.gpu.measure import cap_the_card

    card = {"mem_get_info": lambda: (79 * 2**30, 80 * 2**30), "set_per_process_memory_fraction": (cap := mock.Mock())}
    with mock.patch.multiple(torch.cuda, **card):
        cap_the_card(24)
    return cap.call_args.args


def test_a_capped_card_loses_what_its_context_takes(ranks):
    assert ranks.run(0, fraction_for_24_gib, timeout=180) == [(23 / 80,)]


def types_of_weights():
    from benchmarks.gpu.cases import CASES
    from benchmarks.gpu.contenders import CONTENDERS, trained

    case, types = CASES["lora"].shrunk(), {}
    for name in ("plain", "halfstep-default", "halfstep", "halfstep-packed"):
        model = case.make_model(harness.device)
        CONTENDERS[name].build(model, case, harness.device)
        types[name] = {p.dtype for p in trained(model)}
    return types


def test_only_the_default_trains_fp32_weights_as_the_plain_loop_does(ranks):
    [types] = ranks.run(0, types_of_weights, timeout=180)
    assert types["plain"] == types["halfstep-default"] == {torch.float32}
    assert types["halfstep"] == types["halfstep-packed"] == {torch.bfloat16}


def time_a_slow_device():
    """On a clock of its own: each backward costs the host 2 ms and the device 10, and an update 1 and 5."""
    from benchmarks.gpu import measure
    from benchmarks.gpu.cases import CASES
    from benchmarks.gpu.contenders import Contender, Loop

    clock = {"host": 0.0, "device": 0.0}

    def launch(host, device):
        clock["host"] += host / 1e3
        clock["device"] = max(clock["device"], clock["host"]) + device / 1e3
        return torch.ones(())

    def now_idle(_):
        clock["host"] = max(clock.values())
        return clock["host"]

    contender = Contender("", "", lambda *_: Loop(lambda *_: launch(2, 10), lambda: launch(1, 5)))
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(time, "perf_counter", lambda: clock["host"]))
        patches.enter_context(mock.patch.object(measure.Stepper, "now_idle", now_idle))
        return measure.measure(CASES["llama-4x2048"].shrunk(), contender, "cpu")


def test_the_host_is_not_charged_for_the_device(ranks):
    [figures] = ranks.run(0, time_a_slow_device, timeout=180)
    expected = {"ms": 2 + 10 + 10 + 5, "host_ms": 2 + 2 + 1, "update_ms": 1 + 5, "update_host_ms": 1}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


def judge():
    from benchmarks.gpu import race, tables
    from benchmarks.gpu.cases import CASES
    from benchmarks.gpu.contenders import CONTENDERS

    def took(ms, **more):
        return {"ms": ms, "runs_ms": [ms], "losses": [2.0, 1.0], **more}

    results = {
        "llama-8192": {"plain": took(109), "halfstep": took(100, update_host_ms=1.5)},
        "resnet": {"plain": took(96, peak_bytes=100), "halfstep-default": took(100, peak_bytes=99)},
        "bert": {"floor-graphed": took(100), "halfstep-graphed": took(105)},
        "gpt2": {"floor-graphed": took(100), "halfstep-graphed": took(107)},
        "lora": {"floor-graphed": took(100), "halfstep-graphed": race.missing("hung", "not done")},
        "llama-2048": {"halfstep-packed": took(100), "flashoptim": took(120), "bf16": took(100)},
    }
    rows = [line.split("|")[1:-1] for line in tables.render(results, "a card", judge=True).splitlines()]
    verdicts = [tuple(cell.strip() for cell in row[2:]) for row in rows if len(row) == 5]
    assert sorted(row for row in verdicts if row[2] in ("met", "MISSED")) == [
        ("at least 0.97", "0.960", "MISSED"),
        ("at least 1", "1.090", "met"),
        ("at least 1.1", "1.090", "MISSED"),
        ("at most 1", "0.990", "met"),
        ("at most 1.06", "1.050", "met"),
        ("at most 1.06", "1.070", "MISSED"),
        ("over 1", "1.000", "MISSED"),
        ("over 1", "1.200", "met"),
        ("under 2", "1.500", "met"),
    ]
    assert ("at most 1.06", "", "not measured") in verdicts
    assert "MISSED" not in tables.render(results, "a CPU", judge=False)

    trials = race.in_order((case, contender) for case in CASES.values() for contender in CONTENDERS.values())
    assert [(case.name, contender.name) for case, contender in trials[:3]] == [
        ("llama-8192", "plain"),
        ("llama-8192", "halfstep"),
        ("bert", "halfstep-graphed"),
    ]


def test_targets_are_judged_and_measured_first(ranks):
    ranks.run(0, judge, timeout=180)
