"""Uses of `p.grad`: torch's clipping functions on any number of ranks, and everything else on one."""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from ..._distributed.message import TORCHS_CLIP
from ..._plan.flat_buffer import Param
from ..._store.store import Store
from ..._utils.private import edit_count, running_backward
from ..clipping import Clipping
from ..norms import Reduced
from .param_grads import ParamGrads
from .placeholders import CONSUMED, GONE, NONE, VIEWED, ZEROED

_SPREAD = (
    "p.grad is a placeholder: on several ranks halfstep holds this gradient in parts. Read it with opt.full_grad(p) or "
    "opt.grad_norms() on every rank, and change it with p.register_hook. torch's clip_grad_norm_ and clip_grad_value_ "
    "work on it. A pipeline schedule needs opt.attach(schedule)."
)
_INSIDE_DDP = (
    " DistributedDataParallel (DDP) reads it during backward, so a wrapped model must stay out of DDP, which "
    "accelerator.prepare and fabric.setup add. Give the plain model and the stock optimizer to "
    "halfstep.integrations.accelerate.Accelerator, or to Fabric with halfstep.integrations.lightning.Strategy."
)
_IN_PARTS = (
    "torch's clipping functions see only this rank's parameters, and on this mesh others hold the rest. Wrap with "
    "max_grad_norm, or call opt.clip_grad_norm(max_norm)."
)


class Access:
    """`reduce` finishes the reduction, with the other ranks, under a name for the call."""

    def __init__(
        self, store: Store, param_grads: ParamGrads, clipping: Clipping, reduce: Callable[[str], Reduced]
    ) -> None:
        self._store, self._param_grads, self._placeholders = store, param_grads, param_grads.placeholders
        self._clipping, self._reduce, self._values = clipping, reduce, param_grads.values
        self._is_alone = len(store.plan.hosts) == 1
        self._job_indices = store.plan.job_indices
        self._clip: _Clip | None = None

    def is_readable(self, param: Param) -> bool:
        index = param.index
        has_values = self._placeholders.states[index] not in (NONE, CONSUMED)
        return self._is_alone and (has_values or self._placeholders.touched[index] == ZEROED)

    @contextmanager
    def values(self, param: Param, writes: bool, outlives: bool) -> Iterator[Tensor]:
        placeholders = self._placeholders
        if not self.is_readable(param):
            is_gone = placeholders.states[param.index] in (NONE, CONSUMED) and not placeholders.touched[param.index]
            raise RuntimeError(GONE if is_gone else _SPREAD + _INSIDE_DDP * (running_backward() >= 0))
        self._store.require_unparked()
        self._values.require_scale()
        if placeholders.touched[param.index] == ZEROED:
            with self._keeping_views():
                self._param_grads.review()
        self._param_grads.batchers[param.flat].deliver()
        if writes or outlives:
            self._values.apply_clip(param)
        self._param_grads.has_shown_values = True
        self._param_grads.writes += writes or outlives
        values = (
            self._values.views[param] if param in self._values.views else self._values.read(param, writes or outlives)
        )
        yield values
        if outlives:
            self._values.note_view(param, values)
            placeholders.touched[param.index] = VIEWED
        elif writes and param not in self._values.views:
            self._param_grads.write(param, values)

    def zero(self, param: Param) -> None:
        """Before the gradient is marked as zeroed. The user's views show the zeros, and may be written to again."""
        values = self._values
        if param in values.aliased and param not in values.views and values.is_stored(param):
            values.views[param] = values.read(param, editable=True)
        if param in values.views:
            values.views[param].zero_()

    # These three leave a gradient of which the user has a view to `values`, which keeps that view right.

    def norm(self, param: Param, order: float) -> Tensor | None:
        if self._is_viewed(param):
            return None
        clip = self._agree(param, f"clip_grad_norm_ of order {order}", needs_norms=True)
        if not (norms := clip.norms.get(order)) or norms[0].is_inference() or edit_count(norms[0]):  # by the user
            stored = self._clipping.by_parameter(clip.reduced, order)
            clip.norms[order] = (stored * clip.reduced.unscale).float().unbind()
        norm, factor = clip.norms[order][param.index], self._values.clip_of(param)
        return norm if factor is None else (norm * factor).float()

    def scale(self, param: Param, factor: Tensor) -> bool:
        """The factor of a clip waits for the update, which applies it as it reads."""
        if not (self._clip and self._clip.norms and self._is_current(param)):
            return False
        if not self._values.clip(param, factor):
            self._clip.stale.add(param)
        self._param_grads.note_clip(param)
        return True

    def clamp(self, param: Param, low: float | None, high: float | None) -> bool:
        if self._is_viewed(param):
            return False
        assigned = [] if self._is_current(param) else self._placeholders.changes()[1]
        if assigned and not self._is_alone:
            raise RuntimeError(
                f"A tensor was assigned to the gradient of {assigned[0][0].name!r}, and has yet to be averaged over "
                "the ranks. Call opt.grad_norms() on every rank before clipping by value."
            )
        reduced = self._agree(param, f"clip_grad_value_ to {low}, {high}", needs_norms=False).reduced
        for other, grad in assigned:  # torch has listed these tensors, and may have yet to clamp them
            self._values.views[other], self._placeholders.touched[other.index] = grad, VIEWED
        if reduced.used[param.role.index]:
            bounds = -math.inf if low is None else low, math.inf if high is None else high
            self._values.clamp(param, reduced.unscale, *bounds)
            self._param_grads.note_clip(param)
            assert self._clip is not None
            self._clip.stale.add(param)
        return True

    def _is_viewed(self, param: Param) -> bool:
        return self._is_alone and param in self._values.views

    @contextmanager
    def _keeping_views(self) -> Iterator[None]:
        """Around a review, which takes what was written to the views and lets go of them."""
        shown = self._placeholders.shown
        views = {
            p: view for p, view in self._values.views.items() if self._is_alone and p.tensor.grad is shown[p.index]
        }
        yield
        for param, view in views.items():
            self._values.views[param], self._placeholders.touched[param.index] = view, VIEWED

    def _is_current(self, param: Param) -> bool:
        param_grads = self._param_grads
        is_same = self._clip is not None and self._clip.writes == param_grads.writes and param_grads.settled
        return is_same and not self._placeholders.has_changed(param)

    def _agree(self, param: Param, call: str, needs_norms: bool) -> "_Clip":
        """Torch goes through the gradients one by one. The first reaches the other ranks, and compares their lists."""
        if not self._store.plan.topology.same_names:
            raise RuntimeError(_IN_PARTS)
        if not (self._clip and self._is_current(param)) or (needs_norms and param in self._clip.stale):
            with self._keeping_views():
                self._param_grads.review()
                listed = np.sort(self._job_indices[np.frombuffer(self._placeholders.states, np.uint8) != NONE])
                reduced = self._reduce(f"{TORCHS_CLIP}{call}, on {len(listed)} gradients ({zlib.crc32(listed.data):x})")
            self._clip = _Clip(reduced, self._param_grads.writes)
        if self._placeholders.states[param.index] == CONSUMED:
            raise RuntimeError(GONE)
        return self._clip


class _Clip:
    def __init__(self, reduced: Reduced, writes: int) -> None:
        self.reduced, self.writes = reduced, writes
        self.norms: dict[float, tuple[Tensor, ...]] = {}  # by order and index, unscaled
        self.stale: set[Param] = set()  # clamped since
