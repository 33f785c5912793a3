"""One backward, top to bottom, and `skip`, which takes the place of one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._engine import Engine
from ._plan.settings import one_of
from ._utils.private import phase


def backward(engine: Engine, loss: Tensor, weight: float | Tensor | None, sync: bool, keywords: dict[str, Any]) -> None:
    if unknown := keywords.keys() - {"gradient", "retain_graph", "create_graph", "inputs"}:
        raise TypeError(f"backward takes weight, sync and the keywords of Tensor.backward, not {min(unknown)!r}.")
    sync = one_of("sync", bool(sync) if isinstance(sync, np.bool_) else sync, (True, False))
    if isinstance(gradient := keywords.get("gradient"), Tensor) and gradient.numel() == 1:
        keywords["gradient"] = gradient.reshape(())  # as the loss will be
    if "inputs" in keywords:
        keywords["inputs"] = engine.unit_hooks.as_gathered(keywords["inputs"])
    accumulation = engine.accumulation
    engine.param_views.require()
    accumulation.prepare()
    with torch.enable_grad():  # Tensor.backward works under no_grad too
        scaled = accumulation.losses.weigh(loss, weight)
    with phase("halfstep.backward"), accumulation.backward(sync):
        try:
            if scaled.requires_grad:  # a rank with nothing to learn from contributes zeros
                scaled.backward(**keywords)
        except BaseException as error:
            accumulation.losses.retract()
            engine.unit_hooks.explain(error)
            raise


def skip(engine: Engine) -> None:
    engine.store.require_unparked()
    engine.accumulation.skip()
