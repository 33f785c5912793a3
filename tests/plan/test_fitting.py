"""`estimate(step=...)` beside real runs, `choose`, and the command."""

import gc
import json
import warnings
from contextlib import suppress
from functools import partial
from importlib.metadata import version

import harness
import pytest
import torch
import transformers as hf
from internals import as_on_nccl
from probes import says
from reference import assert_equal, weights
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep._cli import main

SIZES = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
WIDTH, LAYERS = 64, 12
SIZE = WIDTH * WIDTH * LAYERS
PACKED, BF16_SUMS = {"moments": "packed"}, {"grad_dtype": torch.bfloat16}


def activations(model, step, **options):
    return halfstep.estimate(model, step, **options).on_device["activations"]


def outputs(model, tokens=1024):
    ids = torch.zeros(1, tokens, dtype=torch.long)
    return model(ids, labels=ids, use_cache=False)


def allocated_at_the_peak(run):
    """As torch's profiler hears it from the CPU's allocator."""
    with profile(profile_memory=True) as profiled:
        run()
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    return torch.tensor([e.nbytes() for e in sorted(events, key=lambda event: event.start_ns())]).cumsum(0).max().item()


def test_a_trace_takes_what_real_tensors_do_and_builds_no_mask():
    """A mask of 1,024 tokens in each layer would double it. The fused attention has a workspace for each thread."""
    model = hf.MistralForCausalLM(
        hf.MistralConfig(**SIZES | {"num_hidden_layers": 6}, intermediate_size=32, num_key_value_heads=1)
    )
    before, seed = weights(model), torch.get_rng_state()
    traced = activations(model, lambda net: outputs(net).loss, precision="fp32")
    assert_equal([weights(model), torch.get_rng_state()], [before, seed])
    assert all(param.grad is None for param in model.parameters())
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert traced == pytest.approx(allocated_at_the_peak(lambda: (_ := outputs(model)).loss.backward()), rel=0.1)
    finally:
        torch.set_num_threads(threads)


def test_experts_are_traced_in_fp32_too():
    """torch's fake grouped product takes only bf16, unlike the real one."""
    model = hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, intermediate_size=256, num_key_value_heads=1))
    traced = activations(model, lambda net: outputs(net).loss, precision="fp32")
    assert traced == pytest.approx(allocated_at_the_peak(lambda: (_ := outputs(model)).loss.backward()), rel=0.1)


def test_a_convolution_counts_copies_in_another_layout():
    images = 2**10 * 4 * 8 * 8 * 4  # bytes: the input, the output, its gradient, and copies of the first and last
    taken = activations(nn.Conv2d(4, 4, 1), lambda net: net(torch.ones(2**10, 4, 8, 8)).mean(), precision="fp32")
    assert taken == pytest.approx(5 * images, rel=0.01)


def test_attention_keeps_no_scores_even_with_dropout():
    with torch.device("meta"):
        gpt2 = hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES | {"num_hidden_layers": 1}, bos_token_id=0, eos_token_id=0))
        layer = nn.TransformerEncoderLayer(16, 2, 16)
    for model, step in (
        (gpt2, lambda n, net: outputs(net, n).loss),
        (layer, lambda n, net: net(torch.ones(n, 1, 16)).sum()),
    ):
        short, long = (activations(model, partial(step, tokens)) for tokens in (512, 1024))
        assert long == pytest.approx(2 * short, rel=0.02)


class Stack(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.GELU()) for _ in range(LAYERS)
        )
        self.checkpointed = checkpointed

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x


def sketch(dtype=torch.bfloat16):
    with torch.device("meta"):
        return Stack().to(dtype)


def step_of(rows, device="cpu"):
    return lambda model: model(torch.ones(rows, WIDTH, device=device)).square().mean()


def on_the_card(world, checkpointed, accumulating, options):
    warnings.filterwarnings("ignore", "halfstep runs its slower")
    options = {"storage": "master", "bucket_mb": 2**-7} | options
    estimated = halfstep.estimate(Stack(checkpointed), step_of(256), ranks=world, accumulating=accumulating, **options)
    step_of(1, harness.device)(Stack().to(harness.device)).backward()  # a real card keeps a workspace for products
    gc.collect()
    start, model = torch.cuda.memory_allocated(), Stack(checkpointed).to(harness.device)
    opt, kept = halfstep.Optimizer(model, torch.optim.AdamW(model.parameters()), precision="bf16", **options), []
    model.register_forward_hook(lambda _module, _inputs, output: kept.append(output))
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3 if accumulating else 1):
            opt.backward(step_of(256, harness.device)(model))
            kept.clear()
        peak = torch.cuda.max_memory_allocated() - start
        opt.step()
    assert estimated.total == pytest.approx(peak, rel=0.1)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("world", "checkpointed", "accumulating", "options"),
    [
        (1, False, False, {"storage": "auto"}),
        (1, True, True, {"offload": True, "output_dtype": None}),
        (1, True, False, {"offload_gradients": True}),
        (2, False, True, {"zero_stage": 2}),
        (2, True, False, {"zero_stage": 3}),
    ],
)
def test_the_peak_is_the_allocators(ranks, world, checkpointed, accumulating, options):
    ranks.run(world, as_on_nccl, on_the_card, world, checkpointed, accumulating, options, device="cuda")


def test_between_hosts_gradients_travel_in_fp32():
    def total(ranks, **options):
        return halfstep.estimate(sketch(), step_of(1), ranks=ranks, **options).total

    assert total(8) < total(8, reduce_dtype=torch.float32)
    assert total(16) == total(16, reduce_dtype=torch.float32)


def routed(model):
    counts = torch.zeros(2, dtype=torch.long)  # real, until what the weights chose is added
    scores = model(torch.ones(4, WIDTH))
    counts.scatter_add_(0, scores[:, :2].argmax(1), torch.ones(4, dtype=torch.long))
    return scores[: counts.tolist()[0]].sum()


@pytest.mark.parametrize(
    "step", [routed, lambda net: (y := net(torch.ones(WIDTH)))[y > 0].sum(), lambda net: step_of(1)(net).item()]
)
def test_a_step_that_reads_values_is_refused(step):
    with says("reads a tensor's values", "leave step out"):
        halfstep.estimate(sketch(), step)


def test_a_step_must_give_the_loss_of_its_argument():
    model = Stack()
    with says("Call its argument"):
        halfstep.estimate(model, lambda _: step_of(1)(model))
    with says("must return the loss"):
        halfstep.estimate(model, lambda net: net(torch.ones(WIDTH)))
    with says("memory must be a number of bytes"):
        halfstep.choose(model, memory="24GB")


def chosen(card, host=None, model=None, **others):
    """In bytes a parameter that are left after the allowances."""
    limits = {"memory": card * SIZE * 8 / 7 + 8, "host_memory": host and host * SIZE / 0.9 + 1}
    return halfstep.choose(model or sketch(), **limits, **others)


def test_choose_takes_the_most_exact_and_then_the_fastest():
    assert chosen(14) == {}
    assert chosen(13) == chosen(4, host=10) == {"offload": True}
    assert chosen(13, host=9) == PACKED
    assert chosen(3) == {"offload_gradients": True}
    assert chosen(3, host=6) == PACKED | BF16_SUMS | {"offload_gradients": True}
    assert chosen(8, host=0, accumulating=True) == PACKED | BF16_SUMS
    assert chosen(15, host=0, model=sketch(torch.float32)) == {"storage": "master"}
    assert chosen(9, ranks=2) == {}
    assert chosen(9, ranks=2, accumulating=True) == {"zero_stage": 2}
    assert chosen(4.1, host=9, ranks=2) == PACKED | {"offload": True}  # both are on the host
    assert chosen(1.9, ranks=2, accumulating=True) == {"offload_gradients": True, "zero_stage": 3}
    with says("The nearest, offload_gradients=True, needs", "freezing"):
        chosen(1.9)


def test_choose_leaves_room_for_activations():
    step = step_of(4096)
    wide, narrow = (halfstep.estimate(sketch(), step, **one).total / SIZE for one in ({}, {"output_dtype": None}))
    assert chosen(1.1 * wide, step=step) == {}
    assert chosen(1.1 * narrow, step=step) == {"output_dtype": None}
    with says("activation checkpointing"):
        chosen(narrow, step=step)


def test_the_allowance_covers_what_cudas_autocast_widens():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *(nn.LayerNorm(WIDTH) for _ in range(8))).bfloat16()
    narrow = halfstep.estimate(model, step := step_of(4096)).total / SIZE
    with says("No settings fit"):
        chosen(1.3 * narrow, model=model, step=step)
    assert chosen(2.2 * narrow, model=model, step=step) == {}


def test_the_command_says_what_fits_and_its_line_trains(tmp_path, capsys):
    config = hf.LlamaConfig(**SIZES | {"num_hidden_layers": 1}, intermediate_size=32)
    config.save_pretrained(tmp_path)

    def run(*flags):
        assert main(["estimate", str(tmp_path), "--tokens", "1024", *flags]) == 0
        return capsys.readouterr().out

    roomy = json.loads(run("--card", "24", "--json"))
    (answer,), model = roomy["answers"], hf.LlamaForCausalLM(config).bfloat16()
    assert roomy["parameters"] == model.num_parameters() and not answer["checkpointing"]
    traced = halfstep.estimate(model, lambda net: outputs(net).loss, **answer["settings"]).total
    assert answer["card"] - answer["allowance"] == pytest.approx(traced, abs=64) and answer["allowance"] > 2**30

    text = run("--card", str(0.6 * traced / 2**30), "--host", "1e-9")
    assert "None of these fits" in text and 256 <= int(text.split(" tokens fit")[-2].split()[-1]) < 1024
    assert "Load the model with dtype=torch.bfloat16, and call model.train()" in text
    assert "A trainer needs" in text  # the host has no room for fp32 weights
    exec(text.splitlines()[-1], names := {"halfstep": halfstep, "torch": torch, "model": model})
    assert not names["opt"].minimize(outputs(model, 4).loss).skipped


def test_the_command_names_what_it_cannot_use(tmp_path, capsys):
    for config, card, words in (
        (None, "24", "no config.json"),
        (None, "24GB", "without a unit"),
        ("{", "24", "JSON"),
        ('{"model_type": "resnet"}', "24", "halfstep.choose"),
    ):
        if config:
            (tmp_path / "config.json").write_text(config)
        assert main(["estimate", str(tmp_path), "--card", card]) == 2 and words in capsys.readouterr().err
    assert main(["estimate", str(tmp_path / "typo"), "--card", "24"]) == 2 and "no such" in capsys.readouterr().err


def test_the_command_knows_its_version(capsys):
    with suppress(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"halfstep {version('halfstep')}\n"
