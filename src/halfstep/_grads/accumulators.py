"""Taking gradients from autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .._plan.flat_buffer import Param
from .._plan.mesh import is_partial_sum
from .._plan.topology import DATA_DIMS
from .._utils.private import arrived_part, is_dtensor


class Accumulators:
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
