"""`cast_like`: another model gets the wrapped one's weight types and autocast."""

from dataclasses import replace

import torch
from torch import nn

from .._kernels.reference import weight_of
from .._plan.model import Model
from .._plan.plan import Plan
from .._plan.validate import CLAIMED
from .._plan.weight_types import Precision
from .._utils.patches import Undo, strip_patches
from .._utils.private import local_part, point_at, uncompiled
from .._utils.tensors import HALVES
from .autocast import install_autocast
from .param_views import widen_statistics


def cast_like(plan: Plan, module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"cast_like takes a torch.nn.Module, not {type(module).__name__}.")
    model, root = Model(module, pipelined=False), uncompiled(module)
    # Among a list of wrapped modules, it takes the names of the first of its class.
    model.roots = [(next((name for name, ours in plan.model.roots if isinstance(ours, type(root))), ""), root)]
    namesakes = {name: param for param in plan.params for name in plan.tensors[param.name].names}
    trained = {id(named.tensor): namesakes[name] for name, named in model.tensors(()).items() if name in namesakes}
    tensors = model.tensors(trained)
    if taken := [name for name, named in tensors.items() if id(named.tensor) in CLAIMED]:
        raise ValueError(
            f"{taken[0]!r} is trained by a halfstep.Optimizer, which has set its type already. "
            "Give cast_like a model with weights of its own, such as a copy.deepcopy."
        )
    precision = Precision(model, tensors, plan.settings)
    for tensor in (named.tensor for named in tensors.values() if named.is_parameter):
        if (dtype := precision.dtype_of(tensor)) != tensor.dtype:
            local = local_part(tensor).detach()
            has_master = id(tensor) in trained and trained[id(tensor)].flat.specs.masters is not None
            tensor.grad = None
            point_at(tensor, weight_of(local.float(), dtype) if has_master and dtype in HALVES else local.to(dtype))
    widen_statistics(model)
    for part in set(model.distinct_modules()).difference(plan.model.distinct_modules()):
        strip_patches(part)
    if plan.settings.precision != torch.float32:
        install_autocast(replace(plan, model=model, tensors=tensors, precision=precision), Undo())
