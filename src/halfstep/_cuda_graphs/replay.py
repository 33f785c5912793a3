"""One captured call: its graph, the tensors that go in and come out, and the host's part in each replay."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._report import StepReport
from .._utils.private import edit_count, flatten, unflatten
from .._utils.tape import Tape
from .._utils.tensors import unexpanded
from .capture import capture
from .snapshot import PLAIN


class Call:
    """The arguments of one call."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.leaves, self.structure = flatten((args, kwargs))

    def describe(self) -> dict[str, Any]:
        return {"the arguments": repr(self.structure)} | {
            f"argument {at}": repr(_describe(leaf)) for at, leaf in enumerate(self.leaves)
        }

    def obstacle(self, device: torch.device) -> str | None:
        for leaf in self.leaves:
            if isinstance(leaf, Tensor) and leaf.device != device:
                return f"it is given a tensor on {leaf.device}. Move that to {device} before the call"
            if isinstance(leaf, Tensor) and (type(leaf) is not Tensor or leaf.requires_grad or leaf.is_sparse):
                return "it is given a tensor that requires a gradient, is sparse or is of a subclass. Pass plain data"
            if not isinstance(leaf, (Tensor, *PLAIN)):
                return f"it is given a {type(leaf).__name__}. Pass tensors and numbers, also in lists and plain dicts"
        return None


class Replay:
    def __init__(self, call: Call, device: torch.device, upload_bytes: int) -> None:
        """What a replay fills is allocated here, outside the graph's own memory."""
        self._inputs = [
            leaf.new_empty_strided(leaf.shape, leaf.stride()) if isinstance(leaf, Tensor) else leaf
            for leaf in call.leaves
        ]
        self._arguments, self._tape = unflatten(self._inputs, call.structure), Tape(device, 2 * upload_bytes + 2**16)
        self._fill(call)
        self.graph: Any = None
        self._written: list[int] = []
        self._outputs: tuple[list[Any], Any] = flatten(None)

    def capture(self, run: Callable[[tuple[Any, ...], dict[str, Any]], Any], stream: Any, pool: Any) -> None:
        def run_on_own_inputs() -> None:
            outputs, structure = flatten(run(*self._arguments))
            self._outputs = [_to_keep(leaf) for leaf in outputs], structure

        counts = {at: edit_count(leaf) for at, leaf in enumerate(self._inputs) if isinstance(leaf, Tensor)}
        try:
            with self._tape.recording():
                self.graph = capture(run_on_own_inputs, stream, pool)
        except Exception:
            self._tape.send()  # a kernel may keep a table that it first asked for here
            raise
        self._written = [at for at, count in counts.items() if edit_count(self._inputs[at]) != count]

    def launch(self, call: Call) -> Any:
        self._fill(call)
        for action in self._tape.before:
            action()
        self._tape.send()
        self.graph.replay()
        for action in self._tape.after:
            action()
        for at in self._written:
            call.leaves[at].copy_(self._inputs[at])
        outputs, structure = self._outputs
        return unflatten([_to_return(leaf) for leaf in outputs], structure)

    def _fill(self, call: Call) -> None:
        for own, given in zip(self._inputs, call.leaves):
            if isinstance(own, Tensor):
                own[unexpanded(own)].copy_(given[unexpanded(own)])


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        strides = leaf.stride() if leaf.layout is torch.strided and not leaf.is_nested else None
        return type(leaf), leaf.device, leaf.dtype, strides and leaf.shape, strides, leaf.requires_grad
    return type(leaf), leaf if isinstance(leaf, PLAIN) else None


def _to_keep(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.is_cuda:
        return leaf.detach()
    if isinstance(leaf, PLAIN) or (isinstance(leaf, StepReport) and leaf._numbers is None):
        return leaf
    raise RuntimeError(
        f"it returns a {type(leaf).__name__} that a replay cannot renew. Return tensors on the GPU, or its own step's "
        "report, also in lists and plain dicts"
    )


def _to_return(leaf: Any) -> Any:
    """The next replay, of this graph or of another, overwrites the graph's own."""
    return leaf.clone() if isinstance(leaf, Tensor) else leaf._replayed if isinstance(leaf, StepReport) else leaf
