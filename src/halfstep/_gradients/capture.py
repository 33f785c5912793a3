"""Taking gradients from autograd, and what stands in `p.grad` in their place until the step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, repeat
from operator import attrgetter, is_, is_not
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .._plan.arena import Param
from .._plan.mesh import is_partial_sum
from .._plan.topology import DATA_DIMS
from .._torch.private import NO_TORCH_FUNCTION, arrived_part, hollow_tensor, is_dtensor, running_backward

_grad_of = attrgetter("grad")


class Capture:
    def __init__(self, params: Sequence[Param], device: torch.device) -> None:
        self._params, self._device = params, device
        self._stream = self._current_stream()  # autograd runs an accumulator's hooks on the one it was made on
        self.nodes: list[Any] = []  # autograd's accumulators, by index. Each lives only while something holds it
        self._hooks: list[Any] = []

    def attach(self, hook_for: Callable[[Param], Callable[..., Any]]) -> None:
        """Hook each parameter's accumulator. Autograd makes a new one when a parameter's dtype changes."""
        self.detach()
        for param in self._params:
            if param.shard:  # its gradient comes with its unit's
                self.nodes.append(None)
                continue
            trainable = param.tensor.requires_grad
            with torch.enable_grad():
                self.nodes.append(get_gradient_edge(param.tensor.requires_grad_()).node)
            param.tensor.requires_grad_(trainable)
            self._hooks.append(self.nodes[-1].register_prehook(hook_for(param)))

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.nodes, self._hooks = [], []

    def move_to_this_stream(self) -> None:
        """Between steps, and before `attach`. A change of type parts a parameter from an accumulator that lives on."""
        self.detach()
        self._stream, other = self._current_stream(), torch.empty(0, dtype=torch.float64, device=self._device)
        for tensor in (param.tensor for param in self._params):
            own = tensor.data
            tensor.data = own.new_empty(0, dtype=other.dtype) if is_dtensor(tensor) else other
            tensor.data = own

    def on_another_stream(self) -> bool:
        """Autograd orders two streams only when a real gradient passes from one to the other."""
        return self._stream is not None and self._current_stream() != self._stream

    def _current_stream(self) -> Any:
        return torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None


def plain_gradient(grad: Tensor, param: Param) -> Tensor:
    """This rank's term, as a dense tensor outside autograd."""
    if grad.requires_grad:
        grad = grad.detach()
    if type(grad) is not Tensor and is_dtensor(grad):
        grad = _local_gradient(grad, param.tensor, param.tp_dim)
    return grad if grad.layout is torch.strided else grad.float().to_dense()


def _local_gradient(grad: Any, param: Any, tp_dim: int | None) -> Tensor:
    """This rank's term of a DTensor parameter's gradient.

    Whether the gradient of a weight replicated along tp comes whole or as a partial sum shows only in
    backward. So it is always summed, and a whole one is kept on the first rank only.
    """
    mesh = param.device_mesh
    for dim, size, got in zip(mesh.mesh_dim_names or (), mesh.shape, grad.placements):
        # Its terms may belong to one loss of the whole batch, or to a loss on each rank: only the latter are averaged.
        if dim in DATA_DIMS and dim != "ep" and size > 1 and not got.is_replicate():
            raise RuntimeError(
                f"A DTensor's gradient is {got!r} along {dim!r}, which halfstep reduces itself. Keep DTensors on "
                "mesh['tp'] or mesh['ep'], and compute each rank's loss from its own plain batch."
            )
    wanted = [
        got if held.is_replicate() and is_partial_sum(got) else held
        for held, got in zip(param.placements, grad.placements)
    ]
    if tuple(wanted) != tuple(grad.placements):
        grad = grad.redistribute(placements=wanted)
    local = arrived_part(grad)
    if tp_dim is not None and wanted[tp_dim].is_replicate() and mesh.get_local_rank(tp_dim):
        return local * 0  # not zeros_like: an overflow here must still skip the step
    return local


_INSIDE_DDP = (
    " DistributedDataParallel (DDP) reads it during backward, so a wrapped model must stay out of DDP, which "
    "accelerator.prepare and fabric.setup add. Give the plain model and the stock optimizer to "
    "halfstep.integrations.accelerate.Accelerator, or to Fabric with halfstep.integrations.lightning.Strategy."
)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "p.grad is a placeholder: halfstep holds this gradient, scaled and spread over the ranks. Read it "
        "with opt.full_grad(p) or opt.grad_norms(), and clip with opt.clip_grad_norm(max_norm). "
        "A pipeline schedule needs opt.attach(schedule)." + (_INSIDE_DDP if running_backward() >= 0 else "")
    )


class Placeholder(Tensor):
    """Stands for a gradient that halfstep holds. It has no values; zeroing it discards the gradient."""

    __torch_function__ = NO_TORCH_FUNCTION
    numpy = tolist = __reduce_ex__ = _refuse  # these never reach the dispatcher
    zeroed: memoryview  # one flag, shared with the aliases that `.data` and `.detach()` make

    @staticmethod
    def __new__(cls, like: Tensor, **changes: Any) -> "Placeholder":
        self = hollow_tensor(
            cls, like.shape, strides=like.stride(), **{"dtype": like.dtype, "device": like.device} | changes
        )
        self.zeroed = like.zeroed if isinstance(like, Placeholder) else memoryview(bytearray(1))
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0])
        if func is torch.ops.aten._to_copy.default:  # casting or moving a model does so to its gradients too
            return cls(args[0], **{key: kwargs[key] for key in ("dtype", "device") if kwargs.get(key) is not None})
        if func is torch.ops.aten.zero_.default:
            args[0].zeroed[0] = True
            return args[0]
        if func is torch.ops.aten._foreach_zero_.default:
            for tensor in args[0]:
                tensor.zero_()
            return None
        _refuse()

    def share_memory_(self) -> "Placeholder":
        """`Module.share_memory` calls this on gradients too, and torch would copy from a null pointer."""
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<gradient of shape {tuple(self.shape)} held by halfstep: see Optimizer.full_grad>"


class Placeholders:
    """Shows a placeholder in `p.grad` while a gradient is held, and sees what the user does to it."""

    def __init__(self, params: Sequence[Param]) -> None:
        self._params = params
        self._tensors = [param.tensor for param in params]
        self.own = [Placeholder(tensor) for tensor in self._tensors]
        self.zeroed = bytearray(len(params))
        for index, placeholder in enumerate(self.own):
            placeholder.zeroed = memoryview(self.zeroed)[index : index + 1]
        self.shown: list[Placeholder | None] = [None] * len(params)  # what p.grad is unless the user changed it

    def visible(self) -> list[Param]:
        return list(compress(self._params, map(is_not, self.shown, repeat(None))))

    def show(self, params: Iterable[Param]) -> None:
        for param in params:
            if self.shown[param.index] is None:
                param.tensor.grad = self.shown[param.index] = self.own[param.index]

    def hide(self, params: Iterable[Param]) -> None:
        for param in params:
            param.tensor.grad = self.shown[param.index] = None
            self.zeroed[param.index] = False

    def hide_all(self) -> None:
        for tensor in self._tensors:
            tensor.grad = None
        self.shown[:], self.zeroed[:] = [None] * len(self.shown), bytes(len(self.zeroed))

    @contextmanager
    def probing(self, params: Iterable[Param]) -> Iterator[list[Param]]:
        """On exit the list holds those of `params` that had no gradient, and would have lost one inside."""
        empty = [param for param in params if self.shown[param.index] is param.tensor.grad is None]
        probes = {param: Placeholder(param.tensor) for param in empty}
        cleared: list[Param] = []
        try:
            for param, probe in probes.items():
                param.tensor.grad = probe
            yield cleared
            cleared += [param for param, probe in probes.items() if param.tensor.grad is None or probe.zeroed[0]]
        finally:
            for param in probes:
                param.tensor.grad = None

    def renew(self) -> None:
        """After the parameters were cast or moved and came back, perhaps with their placeholders."""
        for param, old in zip(self._params, self.own):
            self.own[param.index] = new = Placeholder(old, dtype=param.tensor.dtype, device=param.tensor.device)
            if self.shown[param.index] is not None:
                self.shown[param.index] = new
                if isinstance(param.tensor.grad, Placeholder):
                    param.tensor.grad = new

    def has_changed(self, param: Param) -> bool:
        return param.tensor.grad is not self.shown[param.index] or bool(self.zeroed[param.index])

    def changes(self) -> tuple[list[Param], list[tuple[Param, Tensor]]]:
        """The placeholders that were cleared or replaced, and the tensors that were assigned to `p.grad`."""
        if all(map(is_, map(_grad_of, self._tensors), self.shown)) and 1 not in self.zeroed:
            return [], []  # as it nearly always is, and found without running Python for each parameter
        changed = [
            (param, shown, grad)
            for param, shown, own in zip(self._params, self.shown, self.own)
            if (grad := param.tensor.grad) is not shown or own.zeroed[0]
        ]
        assigned = [(param, grad) for param, shown, grad in changed if grad is not None and grad is not shown]
        return [param for param, shown, _ in changed if shown is not None], assigned
