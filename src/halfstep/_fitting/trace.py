"""One micro-batch's forward and backward, on a fake copy of the model, in the types and the autocast of a plan."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._plan.model import Model
from .._plan.plan import Plan
from .._plan.weight_types import Precision
from .._precision.autocast import install_autocast
from .._precision.param_views import widen_statistics
from .._utils.patches import Undo, strip_patches
from .._utils.private import NEEDS_VALUES
from .fakes import AsOnCuda, Counting

Step = Callable[[Any], Tensor]


class Stretch(NamedTuple):
    """From one gradient's arrival to the next. Bytes leave out the weights, and the gradients that have arrived."""

    peak: int
    ends_with: str | None  # the parameter whose gradient arrives. None: the end of backward
    left: int


class Trace(NamedTuple):
    stretches: list[Stretch]
    could_widen: bool  # CUDA's autocast would have kept more in fp32

    @property
    def peak(self) -> int:
        return max(stretch.peak for stretch in self.stretches)


def trace(plan: Plan, step: Step, widens: bool = False, keeps_outputs: bool = True) -> Trace:
    counting, stretches, outputs = Counting(), list[Stretch](), list[Any]()
    on_cuda, copied = AsOnCuda(counting.has_values, widens), _on_fakes(plan, counting)

    def arrive(name: str, param: Tensor) -> None:
        param.grad = None
        stretches.append(Stretch(counting.peak, name, counting.now))
        counting.peak = counting.now

    for param in plan.params:
        copied.tensors[param.name].tensor.register_post_accumulate_grad_hook(partial(arrive, param.name))
    for _, root in copied.model.roots if keeps_outputs else ():
        root.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    try:
        with (
            torch.random.fork_rng([]),
            torch.compiler.set_stance("force_eager"),
            torch.enable_grad(),
            counting,
            on_cuda,
        ):
            loss = step(copied.model.given)
            if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
                raise ValueError(
                    "step must return the loss of the model that it is given: one number that requires a gradient, as "
                    "in step=lambda model: model(x, labels=y).loss."
                )
            # From its edge: a tensor's own method would leave `on_cuda`, which checkpointing needs in backward.
            torch.autograd.backward([torch.autograd.graph.get_gradient_edge(loss)], [torch.ones_like(loss)])
    except NEEDS_VALUES as error:
        raise ValueError(
            f"The step reads a tensor's values ({getattr(error.func, '__name__', error.func)}), as a router or "
            "loss.item() does, and a trace has none. Give it a path whose shapes are fixed, such as Hugging Face's "
            "experts_implementation='grouped_mm', or leave step out, and measure the activations in a run."
        ) from error
    return Trace([*stretches, Stretch(counting.peak, None, counting.now)], on_cuda.could_widen)


def _on_fakes(plan: Plan, counting: Counting) -> Plan:
    """The plan for a copy of the model. It lies on the CPU: autograd aborts on fake CUDA tensors if there is no GPU."""
    attributes = (value for module in plan.model.distinct_modules() for value in vars(module).values())
    fakes = {id(value): counting.fake(value) for value in attributes if isinstance(value, Tensor)}
    for named in plan.tensors.values():
        fake = counting.fake(named.tensor, plan.precision.dtype_of(named.tensor) if named.is_parameter else None)
        fakes[id(named.tensor)] = nn.Parameter(fake, named.tensor.requires_grad) if named.is_parameter else fake
    model = Model(copy.deepcopy(plan.model.given, dict(fakes)), pipelined=False)
    tensors = {name: replace(named, tensor=fakes[id(named.tensor)]) for name, named in plan.tensors.items()}
    precision = Precision(model, tensors, plan.settings)
    copied = replace(plan, model=model, tensors=tensors, precision=precision, device=torch.device("cpu"))
    for module in model.distinct_modules():
        strip_patches(module)
    install_autocast(copied, Undo())
    widen_statistics(model)
    return copied
