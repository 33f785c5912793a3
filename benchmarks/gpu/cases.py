"""The work that every contender does: the named cases, their data and their loss."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedConfig

from benchmarks.gpu import models

# Inputs and labels, for each micro-batch of one step.
Batches = list[list[torch.Tensor]]


@dataclass(frozen=True)
class Case:
    name: str
    label: str
    model: str
    samples: int  # in a micro-batch
    size: int  # tokens in a sample, or an image's side
    micro_batches: int = 1
    lora: bool = False
    compiled: bool = False
    checkpointing: bool = False  # of activations
    card_gib: float | None = None  # a cap on the card's memory
    tiny: bool = False

    @property
    def family(self) -> models.Family:
        return models.FAMILIES[self.model]

    def shrunk(self) -> "Case":
        return replace(self, samples=4, size=16, micro_batches=min(self.micro_batches, 2), tiny=True)

    def make_model(self, device: torch.device) -> nn.Module:
        model = models.build(self.family, device, tiny=self.tiny, lora=self.lora)
        if self.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if self.compiled:
            for block in models.blocks(model, self.family):
                block.compile(backend="eager" if self.tiny and device.type == "cpu" else "inductor")
        return model

    def make_batches(self, config: PreTrainedConfig, device: torch.device, step: int) -> Batches:
        """Tokens and labels follow Zipf's law, so the loss of a contender that trains falls from the first steps."""
        generator = torch.Generator().manual_seed(step)

        def draw(choices: int, *shape: int) -> torch.Tensor:
            frequencies = 1 / torch.arange(1, choices + 1)
            return torch.multinomial(frequencies, torch.Size(shape).numel(), True, generator=generator).view(shape)

        def micro_batch() -> list[torch.Tensor]:
            if self.family.reads == "text":
                tokens = draw(config.vocab_size, self.samples, self.size + 1)
                return [tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()]
            if self.family.reads == "sentences":
                inputs = draw(config.vocab_size, self.samples, self.size)
            else:  # channels last
                pixels = torch.randn(self.samples, self.size, self.size, 3, generator=generator)
                inputs = pixels.bfloat16().permute(0, 3, 1, 2)
            return [inputs, draw(config.num_labels, self.samples)]

        return [[tensor.to(device) for tensor in micro_batch()] for _ in range(self.micro_batches)]


def loss_of(model: nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(inputs).logits.float().flatten(0, -2), labels.flatten())


_LLAMAS = [
    Case("llama-2048", "Llama 1B, 2,048 tokens", "llama-3.2-1b", 1, 2048),
    Case("llama-8192", "Llama 1B, 8,192 tokens", "llama-3.2-1b", 4, 2048),
    Case("llama-4x2048", "Llama 1B, 4 x 2,048 tokens", "llama-3.2-1b", 1, 2048, micro_batches=4),
]
_CAPPED = Case(
    "llama-8b-24gib",
    "Llama 8B, 4,096 tokens, checkpointed, in 24 GiB",
    "llama-3.1-8b",
    1,
    4096,
    checkpointing=True,
    card_gib=24,
)
# The slow starters come last.
CASES = {
    case.name: case
    for case in (
        *_LLAMAS,
        Case("lora", "LoRA on Llama 1B, 1,024 tokens", "llama-3.2-1b", 1, 1024, lora=True),
        Case("gpt2", "GPT-2, 8,192 tokens", "gpt2", 8, 1024),
        Case("bert", "BERT-base, 32 x 128 tokens", "bert-base", 32, 128),
        Case("resnet", "ResNet-50, 128 images", "resnet-50", 128, 224),
        Case("llama-8b", "Llama 8B, 2,048 tokens", "llama-3.1-8b", 1, 2048),
        *(replace(c, name=f"{c.name}-compiled", label=f"{c.label}, compiled blocks", compiled=True) for c in _LLAMAS),
        _CAPPED,
        replace(_CAPPED, name="llama-8b-24gib-2048", label=_CAPPED.label.replace("4,096", "2,048"), size=2048),
    )
}
