"""One backward, top to bottom, and `skip`, which takes the place of one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._assembly import Parts
from ._plan.settings import one_of
from ._torch.private import phase


def backward(parts: Parts, loss: Tensor, weight: float | Tensor | None, sync: bool, keywords: dict[str, Any]) -> None:
    if unknown := keywords.keys() - {"gradient", "retain_graph", "create_graph", "inputs"}:
        raise TypeError(f"backward takes weight, sync and the keywords of Tensor.backward, not {min(unknown)!r}.")
    sync = one_of("sync", bool(sync) if isinstance(sync, np.bool_) else sync, (True, False))
    if isinstance(gradient := keywords.get("gradient"), Tensor) and gradient.numel() == 1:
        keywords["gradient"] = gradient.reshape(())  # as the loss will be
    if "inputs" in keywords:
        keywords["inputs"] = parts.gathering.as_gathered(keywords["inputs"])
    window = parts.window
    parts.homes.require()
    window.prepare()
    with torch.enable_grad():  # Tensor.backward works under no_grad too
        scaled = window.losses.weigh(loss, weight)
    with phase("halfstep.backward"), window.backward(sync):
        try:
            if scaled.requires_grad:  # a rank with nothing to learn from contributes zeros
                scaled.backward(**keywords)
        except BaseException:
            window.losses.retract()
            raise


def skip(parts: Parts) -> None:
    parts.store.require_unparked()
    parts.window.skip()
