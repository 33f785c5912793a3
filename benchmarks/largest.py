"""The manual's table of the largest models that fit, traced from their configs. Usage: python -m benchmarks.largest"""

from typing import Any

import torch
import transformers as hf

from benchmarks.report import table
from halfstep._fitting.budget import Budget

TOKENS, CARDS, GIB = 2048, (24, 48, 80), 2**30
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MODELS: dict[
    str, tuple[Any, tuple[int, ...], bool]
] = {  # the config's class, its `SIZES`, and whether its head is tied
    "1B": (hf.LlamaConfig, (128256, 2048, 8192, 16, 32), True),
    "3B": (hf.LlamaConfig, (128256, 3072, 8192, 28, 24), True),
    "8B": (hf.LlamaConfig, (128256, 4096, 14336, 32, 32), False),
    "14B": (hf.Qwen2Config, (152064, 5120, 13824, 48, 40), False),
    "32B": (hf.Qwen2Config, (152064, 5120, 27648, 64, 40), False),
    "70B": (hf.LlamaConfig, (128256, 8192, 28672, 80, 64), False),
}
PACKED: dict[str, Any] = {"moments": "packed"}
SETTINGS: list[tuple[int, dict[str, Any]]] = [
    *((1, options) for options in ({}, PACKED, {"offload": True}, {"offload_gradients": True})),
    *((8, options) for options in ({"zero_stage": 2}, {"zero_stage": 3}, {"zero_stage": 3} | PACKED)),
    *((8, {"zero_stage": 3, name: True}) for name in ("offload", "offload_gradients")),
]


def loss(model: Any) -> torch.Tensor:
    ids = torch.zeros(1, TOKENS, dtype=torch.long)
    return model(ids, labels=ids, use_cache=False).loss


def main() -> None:
    largest = [["none"] * len(CARDS) for _ in SETTINGS]
    for name, (kind, sizes, tied) in MODELS.items():
        config = kind(**dict(zip(SIZES, sizes)), num_key_value_heads=8, tie_word_embeddings=tied)
        with torch.device("meta"):
            model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        model.activation_checkpointing_enable()
        budgets = {ranks: Budget(model, min(CARDS) * GIB, None, ranks, loss, accumulating=False) for ranks in (1, 8)}
        for row, (ranks, options) in zip(largest, SETTINGS):
            need = budgets[ranks].need(options | {"output_dtype": None}).card
            row[:] = [name if need <= card * GIB else before for card, before in zip(CARDS, row)]
    rows = [[str(ranks), str(options), *row] for (ranks, options), row in zip(SETTINGS, largest)]
    print(table(["ranks", "settings", *(f"{card} GiB" for card in CARDS)], rows))


if __name__ == "__main__":
    main()
