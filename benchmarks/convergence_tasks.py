"""What the convergence benchmark trains: a small GPT from scratch, and distilgpt2 from its published weights."""

import math
import re
import sysconfig
import tokenize
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from benchmarks import finetune
from benchmarks.work import GPT, Case

MICRO_BATCHES, TOKENS = 2, 32
SMALL_GPT = Case("small GPT", MICRO_BATCHES, TOKENS, sequences=16, width=128, layers=2, vocabulary=4096)
PRETRAINING_STEPS, FINE_TUNING_STEPS = 2000, 160
HELD_OUT = 4096
NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "turtledemo", "encodings"}


@dataclass(frozen=True)
class Task:
    """`batches` is [step, micro-batch, sequence, token + 1], and the model maps tokens to logits."""

    name: str
    make_model: Callable[[], nn.Module]
    batches: torch.Tensor
    held_out: torch.Tensor
    lr: float
    beta2: float


class Pretrained(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner = finetune.load()
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0  # so that only rounding tells the variants apart

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.inner(tokens, use_cache=False).logits


def small_gpt(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = GPT(SMALL_GPT)
    for p in model.parameters():
        if p.dim() == 2:
            nn.init.normal_(p, std=0.02)
    return model


def library_sources() -> Iterator[str]:
    root = Path(sysconfig.get_path("stdlib"))
    for path in sorted(root.rglob("*.py")):
        if NOT_THE_LIBRARY.isdisjoint(path.relative_to(root).parts):
            with tokenize.open(path) as source:
                yield source.read()


def read_words() -> tuple[torch.Tensor, torch.Tensor]:
    """Python's standard library, each line once, to train on and to hold out. The rarest words share id 0."""
    lines = dict.fromkeys(line.strip() for text in library_sources() for line in text.lower().splitlines())
    words = re.findall(r"[a-z]+|\d+|[.,;:()=]", " ".join(lines))
    known = {word: i for i, (word, _) in enumerate(Counter(words).most_common(SMALL_GPT.vocabulary - 1), 1)}
    rows = torch.tensor([known.get(word, 0) for word in words]).unfold(0, TOKENS + 1, TOKENS + 1)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[HELD_OUT:], rows[:HELD_OUT]


def draw(rows: torch.Tensor, steps: int, sequences: int, seed: int) -> torch.Tensor:
    """No row comes again before all have come."""
    generator, count = torch.Generator().manual_seed(seed), steps * MICRO_BATCHES * sequences
    order = torch.cat([torch.randperm(len(rows), generator=generator) for _ in range(math.ceil(count / len(rows)))])
    return rows[order[:count]].view(steps, MICRO_BATCHES, sequences, -1)


def pretraining(scale: float) -> Iterator[Task]:
    rows, held_out = read_words()
    for beta2 in (0.95, 0.999):
        for seed in (0, 1):
            batches = draw(rows, math.ceil(PRETRAINING_STEPS * scale), SMALL_GPT.sequences, seed)
            name = f"small GPT, beta2 {beta2}, seed {seed}"
            yield Task(name, partial(small_gpt, seed), batches, held_out, 2e-3, beta2)


def fine_tuning(scale: float) -> Task:
    rows, held_out = finetune.read_text(TOKENS + 1)
    batches = draw(rows, math.ceil(FINE_TUNING_STEPS * scale), 1, 0)
    return Task("distilgpt2, beta2 0.999", Pretrained, batches, held_out, 2e-5, 0.999)
