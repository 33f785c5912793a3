"""The models: Hugging Face's classes, built from their published configs with random weights."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

LORA_RANK = 16

# With "sdpa", transformers makes the host wait in an eager step, to look for packed sequences, and under capture it
# builds a mask, which rules out flash attention. Under a name that has no mask function it does neither, so eager and
# graphed steps run the same kernels. No batch here is padded, and each layer knows whether it is causal.
ATTENTION = "unmasked"
transformers.AttentionInterface.register(ATTENTION, sdpa_attention_forward)


@dataclass(frozen=True)
class Family:
    model: type[transformers.PreTrainedModel]
    block: str  # the class that is compiled, and that is FSDP2's unit
    reads: str  # "text" predicts each next token; "sentences" and "images" get one label each
    config: dict[str, Any]
    tiny: dict[str, Any]  # what --smoke changes


def llama(*, width: int, mlp: int, layers: int, rope_factor: float, tied: bool) -> Family:
    rope = dict(rope_type="llama3", rope_theta=500_000.0, factor=rope_factor, original_max_position_embeddings=8192)
    config = dict(
        vocab_size=128_256,
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        rope_parameters=dict(rope, low_freq_factor=1.0, high_freq_factor=4.0),
        tie_word_embeddings=tied,
        use_cache=False,
    )
    tiny = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1)
    tiny.update(num_attention_heads=4, num_key_value_heads=2)
    return Family(transformers.LlamaForCausalLM, "LlamaDecoderLayer", "text", config, tiny)


FAMILIES = {
    "llama-3.2-1b": llama(width=2048, mlp=8192, layers=16, rope_factor=32.0, tied=True),
    "llama-3.1-8b": llama(width=4096, mlp=14_336, layers=32, rope_factor=8.0, tied=False),
    "gpt2": Family(
        transformers.GPT2LMHeadModel,
        "GPT2Block",
        "text",
        dict(vocab_size=50_257, n_positions=1024, n_embd=768, n_layer=12, n_head=12, use_cache=False),
        dict(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0),
    ),
    "bert-base": Family(
        transformers.BertForSequenceClassification,
        "BertLayer",
        "sentences",
        dict(vocab_size=30_522, hidden_size=768, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=12),
        dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2),
    ),
    "resnet-50": Family(
        transformers.ResNetForImageClassification,
        "ResNetBottleNeckLayer",
        "images",
        dict(embedding_size=64, hidden_sizes=[256, 512, 1024, 2048], depths=[3, 4, 6, 3], num_labels=1000),
        dict(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=10),
    ),
}


class LoRA(nn.Module):
    """A frozen linear layer plus a trained product of low rank, which starts at zero."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        like = {"bias": False, "device": base.weight.device, "dtype": base.weight.dtype}
        self.base = base
        self.down = nn.Linear(base.in_features, LORA_RANK, **like)
        self.up = nn.Linear(LORA_RANK, base.out_features, **like)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


def build(family: Family, device: torch.device, *, tiny: bool, lora: bool) -> nn.Module:
    """The same weights on every call: bf16, so that no contender needs room for a copy that it does not use."""
    config = family.model.config_class(**family.config | (family.tiny if tiny else {}))
    attention = {} if family.reads == "images" else {"attn_implementation": ATTENTION}
    torch.manual_seed(0)
    with device:
        model = family.model._from_config(config, dtype=torch.bfloat16, **attention)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):  # bf16 cannot hold running statistics
            module.float()
    if lora:
        model.requires_grad_(False)
        for parent in [module for block in blocks(model, family) for module in block.modules()]:
            for name, child in list(parent.named_children()):
                if isinstance(child, nn.Linear):
                    setattr(parent, name, LoRA(child))
    return model.to(memory_format=torch.channels_last).train()


def blocks(model: nn.Module, family: Family) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ == family.block]
