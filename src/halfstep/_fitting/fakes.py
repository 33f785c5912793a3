"""Running a model on tensors that have no memory, and counting what they would take."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._utils.private import NEEDS_VALUES, FakeTensor, FakeTensorMode, TorchDispatchMode, leaves, map_leaves, written_by
from .._utils.tensors import HALVES, bytes_in

# What no weight went into keeps its values, up to these many elements. Models read their positions and masks: one that
# could not would build, and keep in every layer, an attention mask that the real run does without.
_REAL_INTEGERS, _REAL_FLOATS = 2**22, 2**12
# CUDA's autocast runs these in fp32, and the CPU's does not.
_WIDER_ON_CUDA = {"layer_norm", "group_norm", "pow", "__pow__", "softmax", "log_softmax", "softplus", "exp", "log"}
_WIDER_ON_CUDA |= {"log1p", "rsqrt", "reciprocal", "sum", "cumsum", "norm", "normalize"}
# cuDNN and oneDNN may copy their operands and results into a layout of their own.
_CONVOLUTIONS = torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default


class Counting(TorchDispatchMode):
    """A storage counts from the operator that makes it until it dies."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._mode = FakeTensorMode()
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stale: weakref.WeakSet[Any] = weakref.WeakSet()  # real, but something fake was to be written to them

    def fake(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        with self._mode:
            return torch.empty_strided(like.shape, like.stride(), dtype=dtype or like.dtype, device="cpu")

    def has_values(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, FakeTensor) and tensor.is_cpu and tensor.untyped_storage() not in self._stale

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return op(*args)
        kwargs = {key: torch.device("cpu") if key == "device" else value for key, value in (kwargs or {}).items()}
        result = self._run(op, args, kwargs, given := _tensors((args, kwargs)))
        self._seen.update(tensor.untyped_storage() for tensor in given)
        for storage in (tensor.untyped_storage() for tensor in _tensors(result)):
            if storage not in self._seen:
                self._seen.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        workspace = bytes_in([given, result]) if op in _CONVOLUTIONS else 0
        self.peak = max(self.peak, self.now + workspace)
        return result

    def _free(self, size: int) -> None:
        self.now -= size

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> Any:
        real = [tensor for tensor in given if not isinstance(tensor, FakeTensor)]
        if op is torch.ops.aten._grouped_mm.default and (dtype := args[0].dtype) != torch.bfloat16:  # its fake refuses
            narrow = (self.fake(operand, torch.bfloat16) for operand in args[:2])
            return self.fake(op(*narrow, *(self.fake(rest) for rest in _tensors(args[2:]))), dtype)
        if given and not real:
            return op(*args, **kwargs)
        if torch.is_grad_enabled() and any(isinstance(t, nn.Parameter) and t.requires_grad for t in real):
            raise ValueError("step uses a parameter that is not of the model that it is given. Call its argument.")
        if op.is_view or (torch.Tag.inplace_view in op.tags and len(real) == len(given)):
            return op(*args, **kwargs)
        if op is torch.ops.aten.rand.default and not args[0]:
            return torch.ones(()) - 2**-24  # LayerDrop's draw: the largest step drops no layer
        is_known = all(self.has_values(tensor) and _is_small(tensor) for tensor in given)
        fakes = map_leaves(Tensor, lambda t: t if isinstance(t, FakeTensor) else self.fake(t), (args, kwargs))
        try:
            with self._mode:
                result = op(*fakes[0], **fakes[1])
        except NEEDS_VALUES:
            if not is_known:
                raise
            result = None
        if is_known and all(map(_is_small, _tensors(result))):
            return op(*args, **kwargs)
        written = written_by(op, args, kwargs)
        self._stale.update(tensor.untyped_storage() for tensor in written if not isinstance(tensor, FakeTensor))
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result


class AsOnCuda(TorchFunctionMode):
    """Attention is fused, and keeps no scores. With `widens`, autocast is as wide as CUDA's."""

    def __init__(self, has_values: Callable[[Tensor], bool], widens: bool) -> None:
        super().__init__()
        self._has_values, self._widens = has_values, widens
        self.could_widen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is nn.functional.scaled_dot_product_attention:
            return _fused_attention(*args, **kwargs)
        if func is nn.functional.multi_head_attention_forward and not kwargs["need_weights"]:
            args = (*args[:10], 0.0, *args[11:])  # its dropout
        elif name in ("tolist", "numpy") and not self._has_values(args[0]):
            raise NEEDS_VALUES[0](func)
        elif name in _WIDER_ON_CUDA and torch.is_autocast_enabled("cpu") and "dtype" not in kwargs:
            self.could_widen |= any(tensor.dtype in HALVES for tensor in _tensors(args[:1]))
            args = map_leaves(Tensor, lambda t: t.float() if t.dtype in HALVES else t, args) if self._widens else args
        return func(*args, **kwargs)


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
) -> Tensor:
    """The CPU's fused kernel, unlike CUDA's, takes no dropout and no narrower values."""
    if narrower := max(0, query.shape[-1] - (width := value.shape[-1])):
        value = nn.functional.pad(value, (0, narrower))
    result = nn.functional.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, *args, **kwargs)
    return result[..., :width] if narrower else result


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= (_REAL_FLOATS if tensor.is_floating_point() else _REAL_INTEGERS)
