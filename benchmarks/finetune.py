"""Fine-tune distilgpt2 in bf16 on two CPU ranks, with halfstep and with DDP under autocast.

    python -m benchmarks.finetune

Both see the same batches of Python's own reference manual. The exit status is 1 unless halfstep's held-out loss
ends within 1% of DDP's.
"""

import ctypes
import gc
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import halfstep
from benchmarks.options import Options
from benchmarks.peak_memory import process_bytes
from benchmarks.ranks import Rank, launch, prepare
from benchmarks.report import describe_machine, progress, spread, table
from benchmarks.work import Case

MODEL = "distilbert/distilgpt2"
CASE = Case("distilgpt2", micro_batches=1, tokens=32)
STEPS, HELD_OUT = 100, 64
LR, MAX_NORM = 5e-5, 1.0

Step = Callable[[torch.Tensor], None]
Weights = Callable[[], dict[str, torch.Tensor]]


def with_halfstep(model: nn.Module) -> tuple[Step, Weights]:
    stock = torch.optim.AdamW(model.parameters(), LR)
    opt = halfstep.Optimizer(model, stock, precision="bf16", storage="master", max_grad_norm=MAX_NORM)

    def step(ids: torch.Tensor) -> None:
        opt.minimize(model(ids, labels=ids, use_cache=False).loss)

    return step, lambda: opt.export(rank0_only=False)


def with_ddp(model: nn.Module) -> tuple[Step, Weights]:
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)

    def step(ids: torch.Tensor) -> None:
        with torch.autocast("cpu", torch.bfloat16):
            loss = wrapped(ids, labels=ids, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step, model.state_dict


CONTENDERS = {"DDP with autocast": with_ddp, "halfstep, storage=master": with_halfstep}


def read_text(tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Shuffled sequences to train on, and to hold out. Topics repeat paragraphs, so each is taken once."""
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    text = "\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]
    rows = ids[: len(ids) // tokens * tokens].view(-1, tokens)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[HELD_OUT:], rows[:HELD_OUT]


def load() -> nn.Module:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for p in model.parameters():
        p.data = p.data.clone()  # off the mapped file, whose pages would count as the contender's memory
    return model


@torch.no_grad()
def held_out_loss(rank: Rank, model: nn.Module, rows: torch.Tensor) -> float:
    """In fp32, so that only the training differs."""
    batches = rows[rank.index :: rank.world].split(4)
    return rank.mean(statistics.fmean(model.eval()(ids, labels=ids).loss.item() for ids in batches))


def fine_tune(rank: Rank, case: Case, name: str, steps: int) -> dict[str, object]:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    rows, held_out = read_text(case.tokens)
    model = load()
    before = held_out_loss(rank, model, held_out)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM

    torch.manual_seed(rank.index)  # dropout
    step, weights = CONTENDERS[name](model.train())
    seconds = [rank.timed(step, rows[number * rank.world + rank.index][None])[1] for number in range(steps)]
    peak = rank.largest(process_bytes("VmHWM"))
    trained = load()
    trained.load_state_dict(weights())
    return {"before": before, "after": held_out_loss(rank, trained, held_out), "seconds": seconds, "peak": peak}


def main(steps: int = STEPS) -> int:
    options = Options("cpu", None, None, (), None)
    prepare(options)
    results = {}
    for name in CONTENDERS:
        progress(f"{name}: {steps} steps")
        results[name] = launch(options, fine_tune, CASE, name, steps)
    print(f"{MODEL}, {steps} steps of {CASE.ranks} ranks x {CASE.tokens} tokens; {describe_machine(options)}\n")
    header = ["", "held-out loss before", "after", "seconds a step: median (quartiles)", "peak MiB of a rank's process"]
    rows = [
        [name, f"{r['before']:.4f}", f"{r['after']:.4f}", spread(r["seconds"]), f"{r['peak'] / 2**20:.0f}"]
        for name, r in results.items()
    ]
    print(table(header, rows))
    theirs, ours = (result["after"] for result in results.values())
    print(f"\nhalfstep's held-out loss differs from DDP's by {ours / theirs - 1:+.2%}.")
    return 0 if abs(ours / theirs - 1) <= 0.01 else 1


if __name__ == "__main__":
    sys.exit(main())
