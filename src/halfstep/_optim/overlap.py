"""`overlap_gather`: a step ends while weights still travel, and the first use of one waits for its bucket."""

import warnings
from collections.abc import Callable, Container, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from .._plan.flat_buffer import Bucket
from .._plan.plan import Plan
from .._utils import private
from .._utils.patches import Link, Undo
from .gather import Gather

_METADATA = ("grad", "requires_grad", "shape", "dtype", "device", "ndim", "is_leaf", "is_cpu", "is_cuda", "layout")
READS_NO_VALUES = {
    *(getattr(getattr(Tensor, name), access) for name in _METADATA for access in ("__get__", "__set__")),
    *(Tensor.size, Tensor.numel, Tensor.dim, Tensor.element_size, Tensor.is_floating_point, Tensor.__hash__),
}


class Overlap:
    """A module's hook would miss a weight that is used without calling its module. So until its values are in,
    a parameter belongs to a subclass that sees every torch function applied to it.

    Compiled code calls no torch function. It is only ever traced with ordinary parameters, so its guards
    refuse that subclass. A compiled module waits for all its weights before the guards run; if other
    compiled code reads a weight, the overlap ends.
    """

    def __init__(self, plan: Plan, gather: Gather, undo: Undo) -> None:
        self._gather, self._undo, self._link = gather, undo, undo.link(self)
        asked = plan.settings.overlap_gather and any(flat.family.sharded for flat in plan.flats)
        self.why_off = None if asked else "no weights travel"
        self._arriving: dict[int, Bucket] = {}  # by id, the parameters whose new values are in flight
        self._modules = plan.model.distinct_modules() if asked else []
        self._watching = cache(partial(_watching, self._link, self._arriving))
        self._may_have_traced = True
        if asked:
            undo.set(gather, "on_arrival", self._on_arrival)
            undo.push(private.before_compiling(self._on_compile))
            for module in self._modules:
                if next(module.parameters(recurse=False), None) is not None:
                    undo.push(module.register_forward_pre_hook(partial(self._link.call, "before_forward")).remove)
            undo.push(gather.wait)

    def end_step(self) -> None:
        if not self.why_off and self._may_have_traced:
            self._follow_compiler()
        if self.why_off:
            self._gather.wait()
            return
        private.before_compiling(self._on_compile)  # again, in case torch.compiler.reset() has dropped it
        for module in self._modules:
            private.recheck_parameters(module)
        for bucket in self._gather.pending:
            for param in bucket.params:
                if id(param.tensor) not in self._arriving:
                    self._arriving[id(param.tensor)] = bucket
                    param.tensor.__class__ = self._watching(param.tensor.__class__)

    def wait_for(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors if self._arriving else ():
            if id(tensor) in self._arriving:
                self._gather.wait_for(self._arriving[id(tensor)])

    def before_forward(self, module: nn.Module, _: Any) -> None:
        """For `torch.tensor`, `torch.as_tensor` and extensions in C++, which read without a torch function."""
        self.wait_for(module.parameters(recurse=False))

    def _on_arrival(self, bucket: Bucket) -> None:
        for param in bucket.params:
            if self._arriving.pop(id(param.tensor), None):
                param.tensor.__class__ = param.tensor.ordinary_class

    def _on_compile(self, _: Any) -> None:
        self._gather.wait()
        self._may_have_traced = True

    def _follow_compiler(self) -> None:
        self._may_have_traced = False
        gated: set[int] = set()
        for module in dict.fromkeys(each for parent in self._modules for each in (parent, *parent.children())):
            call = private.compiled_call(module)
            if call is None or (isinstance(call, _Gate) and not call.ran):  # compiled code around it skips a gate
                continue
            gated.update(map(id, module.parameters()))
            if not isinstance(call, _Gate):
                private.replace_compiled_call(module, _Gate(self._link, module, call))
                self._undo.push(partial(private.replace_compiled_call, module, call))
        params = (param for module in self._modules for param in module.parameters(recurse=False))
        if any(private.was_traced(param) and id(param) not in gated for param in params):
            self.why_off = "torch.compile is in use"
            warnings.warn(
                "Compiled code reads weights where halfstep cannot see it, so each step now waits for the new "
                "weights. Results are the same. Compile the model block by block, or leave overlap_gather out.",
                stacklevel=1,
            )


class _Gate:
    """Calls a compiled module once its weights are in."""

    def __init__(self, link: Link[Overlap], module: nn.Module, call: Callable[..., Any]) -> None:
        self._link, self._module, self._call, self.ran = link, module, call, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.ran = True
            self._link.call("wait_for", self._module.parameters())
        return self._call(*args, **kwargs)


def _watching(link: Link[Overlap], arriving: Container[int], ordinary: type) -> type:
    def torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        late = [leaf for leaf in private.leaves((args, kwargs)) if id(leaf) in arriving]
        if late and link.target and func not in READS_NO_VALUES:
            link.target.wait_for(late)
            return func(*args, **(kwargs or {}))  # afresh, so that other subclasses among the arguments see it
        with private.without_torch_function():
            return func(*args, **(kwargs or {}))

    def after_waiting(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any) -> Any:
            link.call("wait_for", [self])
            return getattr(ordinary, name)(self, *args)

        return method

    members = {name: after_waiting(name) for name in ("__deepcopy__", "__reduce_ex__")}
    return type(
        ordinary.__name__,
        (ordinary,),
        {"__torch_function__": classmethod(torch_function), "ordinary_class": ordinary, "__slots__": (), **members},
    )
