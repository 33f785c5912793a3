"""`opt.clip_grad_norm`, and norms of any order. A step's own limits need neither: its decision applies them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._kernels.decision import CLIP_EPS, UNUSED
from .._plan.flat_buffer import Param
from .._plan.settings import read_limit
from .._store.store import Store
from .norms import Norms, Reduced
from .p_grad.values import Values


class Clipping:
    def __init__(self, store: Store, norms: Norms, values: Values) -> None:
        self._store, self._norms, self._values = store, norms, values
        self._everyone = store.process_groups[store.process_groups.everyone]

    def clip(self, max_norm: float, norm_type: float | str, reduce: Callable[[str], Reduced]) -> Tensor:
        """The factor waits for the update. Of several calls in a step, the tightest holds."""
        limit = read_limit("max_norm", max_norm)
        order = read_limit("norm_type", math.inf if norm_type == "inf" else norm_type)
        reduced, held = reduce(f"clip_grad_norm({limit}, {order})"), self._values
        norm = self._shared_norm(reduced, order)
        factor = (limit / (norm + CLIP_EPS)).clamp(max=1)
        if reduced.used.any():
            held.shared_clip = factor if held.shared_clip is None else factor.minimum(held.shared_clip)
        return norm.float()

    def by_parameter(self, reduced: Reduced, order: float) -> Tensor:
        """By index, the norms of the stored gradients. Unless `order` is 2, this is collective."""
        squares = reduced.totals.squares
        return (squares.sqrt() if order == 2 else self._of_order(reduced, order))[self._norms.job_indices]

    def _shared_norm(self, reduced: Reduced, order: float) -> Tensor:
        """The true norm of the parameters whose group has no clip of its own."""
        if order == 2:
            return reduced.totals.clip_squares[-1].sqrt() * reduced.unscale
        norms, clips = self._of_order(reduced, order, only_shared=True), self._values.clips_by_index()
        norms = norms if clips is None else norms[self._norms.job_indices] * clips
        return torch.linalg.vector_norm(norms, order) * reduced.unscale

    def _of_order(self, reduced: Reduced, order: float, only_shared: bool = False) -> Tensor:
        """By index in the job."""
        plan, sums, is_max = self._store.plan, self._store.grad_storage, order == math.inf
        zero = reduced.numbers.new_zeros(())

        def own(param: Param) -> Tensor:
            clip, read = reduced.clips[param.index], sums[param.flat].read(param).read
            counts = param.role.sharing.counts and (clip == self._norms.shared if only_shared else clip != UNUSED)
            parts = [torch.linalg.vector_norm(read(s), order, dtype=torch.float64) for s in param.reduced if counts]
            # A MAX all-reduce may lose a NaN.
            return torch.linalg.vector_norm(torch.stack([zero, *parts]), order).nan_to_num(math.inf, math.inf)

        norms = torch.stack([*map(own, plan.params), zero])[self._norms.own_indices]
        norms = norms if is_max else norms.pow(order)
        if not reduced.is_void:
            (self._everyone.max if is_max else self._everyone.sum)(norms)
        norms = norms if is_max else norms.pow(1 / order)
        return norms.masked_fill(norms.isinf() & reduced.totals.squares.isnan(), math.nan)
