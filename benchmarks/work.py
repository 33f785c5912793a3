"""The work that every contender does: models, data and the named cases."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn

MAX_TOKENS = 1024
HEAD_WIDTH = 64
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class Case:
    """One step's work on each rank: `micro_batches` times `sequences` of `tokens`."""

    name: str
    micro_batches: int
    tokens: int
    ranks: int = 2
    sequences: int = 1
    precision: str = "bf16"
    model: str = "gpt"
    width: int = 768
    layers: int = 6
    vocabulary: int = 4096

    @property
    def label(self) -> str:
        return f"{self.precision} {self.name}"


def stack_case(name: str, *, tensors: int, width: int, tokens: int) -> Case:
    return Case(name, 1, tokens, model="stack", width=width, layers=tensors // 2 - 1, vocabulary=64)


CASES = {
    case.name: case
    for case in (
        Case("1x128", 1, 128),
        Case("4x128", 4, 128),
        Case("1x1024", 1, 1024),
        Case("one-rank-1x128", 1, 128, ranks=1),
        Case("one-rank-4x128", 4, 128, ranks=1),
        stack_case("small-tensors", tensors=2000, width=32, tokens=128),
    )
}
# For ZeRO stage 3, where each block is a unit: so small that what a unit costs beside its products decides.
SMALL_UNITS = {
    name: Case(name, micro_batches, 16, model="small-gpt", width=HEAD_WIDTH, layers=32, vocabulary=256)
    for name, micro_batches in (("32-units", 1), ("4x32-units", 4))
}


def fit_to_cards(case: Case) -> Case:
    """Use every card, and widen the GPT as far as leaves room for all contenders at once."""
    ranks = 1 if case.ranks == 1 else torch.cuda.device_count()
    if case.model != "gpt":
        return replace(case, ranks=ranks)
    memory = min(torch.cuda.get_device_properties(card).total_memory for card in range(ranks))
    # Eight contenders of up to 20 bytes a parameter, and half as much again for activations.
    parameters = memory / (8 * 20 * 1.5)
    width = next((w for w in (2048, 1536, 1024, 768) if 12 * case.layers * w * w <= parameters), 512)
    return replace(case, ranks=ranks, width=width, sequences=8)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.embed = nn.Embedding(case.vocabulary, case.width)
        self.position = nn.Embedding(MAX_TOKENS, case.width)
        self.blocks = nn.Sequential(*(Block(case.width) for _ in range(case.layers)))
        self.norm = nn.LayerNorm(case.width)
        self.head = nn.Linear(case.width, case.vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens) + self.position(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x)))


class Residuals(nn.Module):
    def __init__(self, width: int, layers: int, gain: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.gain = gain

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = torch.add(x, layer(x), alpha=self.gain)
        return x


class Stack(nn.Module):
    """Linear layers alone, in `2 * layers + 2` tensors; a block of a hundred is FSDP's unit."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.embed = nn.Embedding(case.vocabulary, case.width)
        sizes = [min(100, case.layers - first) for first in range(0, case.layers, 100)]
        self.blocks = nn.Sequential(*(Residuals(case.width, size, case.layers**-0.5) for size in sizes))
        self.head = nn.Linear(case.width, case.vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        # Autocast alone would keep the running sum in fp32, where bf16 weights round it at every layer.
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return self.head(self.blocks(x))


def make_model(case: Case, device: torch.device | str) -> nn.Module:
    """The same fp32 weights on every call and every rank."""
    torch.manual_seed(0)
    with torch.device(device):
        model = {"gpt": GPT, "small-gpt": GPT, "stack": Stack}[case.model](case)
    # DeepSpeed makes its masters from the rounded weights, so all start from weights that bf16 can hold.
    for p in model.parameters():
        p.detach().copy_(p.detach().bfloat16())
    return model


def count_parameters(case: Case) -> int:
    return sum(p.numel() for p in make_model(case, "meta").parameters())


def make_batches(case: Case, device: torch.device, step: int, rank: int) -> torch.Tensor:
    """Tokens of shape [micro-batch, sequence, token + 1].

    They follow Zipf's law, so the loss falls from the first steps, and a contender that does not
    train parts from the others.
    """
    generator = torch.Generator().manual_seed(step * 1024 + rank)
    frequencies = 1 / torch.arange(1, case.vocabulary + 1)
    shape = (case.micro_batches, case.sequences, case.tokens + 1)
    draws = torch.multinomial(frequencies, torch.Size(shape).numel(), replacement=True, generator=generator)
    return draws.view(shape).to(device)


def next_token_loss(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(batch[:, :-1]).float().flatten(0, 1), batch[:, 1:].flatten())
