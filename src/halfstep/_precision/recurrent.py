"""`nn.LSTM`, `nn.GRU` and `nn.RNN` on cuDNN, which wants their weights in one buffer and autocasts only to fp16."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._pickled import pickled_as
from .._plan.plan import Plan
from .._utils.patches import Link, Undo
from .._utils.private import map_leaves, pack_for_cudnn
from .._utils.tensors import HALVES

_MODES = {torch.lstm: "LSTM", torch.gru: "GRU", torch.rnn_tanh: "RNN_TANH", torch.rnn_relu: "RNN_RELU"}


def install_recurrent(plan: Plan, undo: Undo, lasting: bool) -> None:
    mixed = plan.settings.precision != torch.float32
    for module in plan.model.distinct_modules() if plan.device.type == "cuda" else ():
        if isinstance(module, nn.RNNBase) and (mixed or any(id(p) in plan.trained for p in module.parameters())):
            undo.patch(module, "forward", _run_on_packed_copies, lasting=lasting)
            undo.patch(module, "flatten_parameters", _flatten_unless_wrapped, undo.link(True))


@pickled_as("flatten_unless_wrapped")
def _flatten_unless_wrapped(flatten: Callable[[], None], wrapped: Link[bool], /) -> None:
    """Many models call it in every forward, and it would move the weights out of the store."""
    if not wrapped.target:
        flatten()


@pickled_as("run_on_packed_copies")
def _run_on_packed_copies(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return torch.compiler.disable(_run_in_mode)(run, args, kwargs)  # the compiler leaves these modules alone too


def _run_in_mode(run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with _PackedCopies():
        return run(*args, **kwargs)


class _PackedCopies(TorchFunctionMode):
    """Meets the operator itself, so a subclass's forward and computed weights are served too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _MODES or kwargs or not args[0].is_cuda:
            return func(*args, **(kwargs or {}))
        at = 3 if isinstance(args[3], list | tuple) else 2  # a packed sequence brings its batch sizes
        inputs, weights, options = args[:at], args[at], args[at + 1 :]
        dtype = weights[0].dtype
        autocasts = torch.is_autocast_enabled("cuda") and dtype != torch.float64
        if autocasts or dtype == torch.bfloat16:
            # Not bf16: torch hands it to cuDNN, but does not pack it.
            dtype = torch.float16 if autocasts and torch.get_autocast_dtype("cuda") == torch.float16 else torch.float32
            inputs = map_leaves(Tensor, lambda x: x.to(dtype) if x.dtype in (torch.float32, *HALVES) else x, inputs)
        copies = [weight.to(dtype, copy=True, memory_format=torch.contiguous_format) for weight in weights]
        has_biases, layers, _dropout, _training, bidirectional, *_ = options
        with torch.autocast("cuda", enabled=False):
            pack_for_cudnn(copies, _MODES[func], has_biases, layers, bidirectional)
            outputs = func(*inputs, copies, *options)
        return outputs if autocasts else map_leaves(Tensor, lambda x: x.to(weights[0].dtype), outputs)
