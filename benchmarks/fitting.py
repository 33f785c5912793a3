"""`estimate(step=...)` against the operating system: how a real step's peak grows with the batch.

Usage: python -m benchmarks.fitting [--models llama gpt2 resnet] [--ranks 1 2]. Two ranks run at ZeRO stage 3.
"""

import argparse
import ctypes
import gc
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from benchmarks.peak_memory import M_MMAP_THRESHOLD, process_bytes
from benchmarks.ranks import Rank, launch, prepare
from benchmarks.report import progress, table

BATCHES, TOKENS, PIXELS = (16, 48), 128, 48
MIB = 2**20


def build(name: str, checkpointed: bool) -> Any:
    import transformers as hf

    if name == "resnet":
        config = hf.ResNetConfig(hidden_sizes=[256, 512], depths=[3, 4], num_labels=10)
        model = hf.ResNetForImageClassification(config)
        for block in (block for stage in model.resnet.encoder.stages for block in stage.layers if checkpointed):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        # In fp32: in bf16, a CPU without AVX-512 unrolls each convolution's input, in a workspace that no trace sees.
        return model
    sizes = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
    if name == "llama":
        model = hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=192, num_key_value_heads=1, **sizes))
    else:  # With dropout the CPU's attention keeps its scores, which CUDA's, and so the estimate, does not.
        model = hf.GPT2LMHeadModel(hf.GPT2Config(attn_pdrop=0.0, bos_token_id=0, eos_token_id=0, **sizes))
    if checkpointed:
        model.activation_checkpointing_enable()
    return model.bfloat16()


def forward(model: Any, batch: int) -> Any:
    if model.main_input_name == "pixel_values":
        return model(torch.randn(batch, 3, PIXELS, PIXELS), labels=torch.zeros(batch, dtype=torch.long))
    ids = torch.randint(256, (batch, TOKENS))
    return model(ids, labels=ids, use_cache=False)


def peaks(rank: Rank, name: str, checkpointed: bool) -> dict[str, list[float]]:
    """For each batch. The measured ones are above what the process holds between steps."""
    import halfstep

    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 64 * 1024)  # freed tensors go straight back to the system
    model = build(name, checkpointed)
    # A GPU fuses no linear layers by default.
    options: dict[str, Any] = {"zero_stage": 3 if rank.world > 1 else 1, "fuse_wgrad": False}
    options["precision"] = model.dtype
    estimated = [
        halfstep.estimate(model, lambda net, batch=batch: forward(net, batch).loss, ranks=rank.world, **options).total
        for batch in BATCHES
    ]
    opt = halfstep.Optimizer(model, torch.optim.AdamW(model.parameters()), **options)

    def peak_of_a_step(batch: int) -> float:
        gc.collect()
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        start, output = process_bytes("VmRSS"), forward(model, batch)
        opt.minimize(output.loss)
        return rank.largest(process_bytes("VmHWM") - start)

    # The first step of each size loads and compiles code.
    return {"estimated": estimated, "measured": [min(peak_of_a_step(batch) for _ in range(2)) for batch in BATCHES]}


def measure(rank: Rank, case: Any) -> list[list[str]]:
    rows = []
    for name, checkpointed in ((name, checkpointed) for name in case.models for checkpointed in (False, True)):
        growth = {kind: (more - fewer) / MIB for kind, (fewer, more) in peaks(rank, name, checkpointed).items()}
        figures = [f"{growth['measured']:.1f}", f"{growth['estimated']:.1f}"]
        error = f"{growth['estimated'] / growth['measured'] - 1:+.1%}"
        rows.append([name, "yes" if checkpointed else "no", str(rank.world), *figures, error])
        if rank.index == 0:
            progress(" ".join(rows[-1]))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=(names := ["llama", "gpt2", "resnet"]), default=names)
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    flags = parser.parse_args()
    options: Any = SimpleNamespace(device="cpu", contenders=[])
    cases: list[Any] = [SimpleNamespace(ranks=n, label=f"{n} rank(s)", models=flags.models) for n in flags.ranks]
    prepare(options)
    rows = [row for case in cases for row in launch(options, measure, case)]
    print(f"MiB that the peak grows by, from a batch of {BATCHES[0]} to one of {BATCHES[1]}:\n")
    print(table(["model", "checkpointed", "ranks", "measured", "estimated", "error"], rows))


if __name__ == "__main__":
    main()
