"""TRL's generation through vLLM, which reads the model's weights itself, and finds no sign that they are shards."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor


def send_whole_weights(generation: Any) -> None:
    """Every rank of TRL walks the weights, so each can be gathered as it is sent."""
    if not hasattr(generation, "_iter_named_params"):
        raise ValueError("At zero_stage=3 this release of TRL would send shards to vLLM. Upgrade trl, or use stage 2.")
    generation._iter_named_params = partial(_gathering, generation._iter_named_params)


def _gathering(walk: Callable[[], Iterator[tuple[str, Any]]]) -> Iterator[tuple[str, Tensor]]:
    for name, weight in walk():
        yield name, weight.full_tensor() if hasattr(weight, "to_local") else weight
