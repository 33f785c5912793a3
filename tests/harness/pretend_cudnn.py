"""cuDNN's recurrent networks on the pretend card: they want one buffer of weights, and autocast only to fp16."""

import functools
import itertools
import warnings

import torch
import torch.backends.cudnn.rnn
from torch.utils._pytree import tree_map_only

_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}


def install(library):
    for name, overload in itertools.product(("lstm", "gru", "rnn_tanh", "rnn_relu"), ("input", "data")):
        kernel = functools.partial(_run, getattr(getattr(torch.ops.aten, name), overload), 2 + (overload == "data"))
        for key in ("AutogradCUDA", "CUDA"):
            library.impl(f"{name}.{overload}", kernel, key)
    torch.backends.cudnn.is_acceptable = lambda t: t.is_cuda and t.dtype in torch.backends.cudnn.CUDNN_TENSOR_DTYPES
    torch.backends.cudnn.rnn.get_cudnn_mode = lambda mode: mode
    torch._use_cudnn_rnn_flatten_weight = lambda: True
    torch._cudnn_rnn_flatten_weight = _flatten


def _flatten(weights, per_layer, input_size, mode, hidden_size, proj_size, layers, batch_first, bidirectional):
    rows = _GATES[mode] * hidden_size
    assert len(weights) == per_layer * layers * (1 + bidirectional)
    assert (weights[0].shape, weights[1].shape) == ((rows, input_size), (rows, proj_size or hidden_size))
    flat = torch.cat([weight.flatten() for weight in weights])
    for weight, part in zip(weights, flat.split([weight.numel() for weight in weights])):
        weight.set_(part.view(weight.shape))


def _is_packed(weights):
    storage = weights[0].untyped_storage()
    starts = list(itertools.accumulate((weight.nbytes for weight in weights), initial=storage.data_ptr()))
    return [weight.data_ptr() for weight in weights] == starts[:-1] and starts[-1] - starts[0] <= storage.nbytes()


def _run(op, weights_at, *args):
    weights, device = args[weights_at], args[0].device
    dtype = torch.float16 if torch.is_autocast_enabled("cuda") else weights[0].dtype
    if dtype == weights[0].dtype and not _is_packed(weights):
        warnings.warn("RNN module weights are not part of single contiguous chunk of memory.", stacklevel=2)

    def to_host(tensor):
        if not tensor.is_floating_point():
            return tensor
        if tensor.dtype != dtype and not torch.is_autocast_enabled("cuda"):
            raise RuntimeError(f"Input and parameter tensors are not the same dtype: {tensor.dtype} and {dtype}")
        return tensor.to(dtype).float().cpu()

    return tuple(result.to(device).to(dtype) for result in op(*tree_map_only(torch.Tensor, to_host, args)))
