"""The job's totals, from one small all-reduce on the device: squared norms, the loss and the weight."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._plan.settings import group_limit
from .._store.store import Store
from .._torch.collectives import waiting_for
from .._torch.tensors import upload
from .agreement import Facts, Flag
from .losses import Losses


class Totals(NamedTuple):
    """Tensors are fp64, on the device, and the same on every rank."""

    used: np.ndarray  # by parameter index, as are `squares`
    squares: Tensor  # of the gradient as it is stored: scaled, and summed over ranks
    clip_squares: Tensor  # of each group that has its own clip, and last of all the others together
    unscale: Tensor  # turns the stored gradient into the true one
    loss: Tensor | None
    weight_per_rank: Tensor | None
    bad_weight: Tensor  # nonzero if some weight was negative or not finite


class Norms:
    def __init__(self, store: Store) -> None:
        plan, device = store.plan, store.plan.device
        self._params, self._topology, self._device = plan.params, plan.topology, device
        self._sums, self._counters, self._everyone = store.sums, store.counters, store.teams[store.teams.everyone]
        self._groups = {param.role.group: param.options for param in self._params}
        self._host_indices = np.array([param.role.index for param in self._params], dtype=np.int64)
        self._indices = upload(self._host_indices, device, torch.int64)
        self._group_of = upload([param.role.group for param in self._params], device, torch.int64)
        # Other copies count 0 times rather than not at all: 0 * inf is NaN, so their overflow still skips.
        self._counts = upload([param.role.sharing.counts for param in self._params], device)

    def group_limits(self) -> list[float | None]:
        """Each group's own limit, for the groups that this rank holds."""
        return [group_limit(self._groups.get(group, {})) for group in range(self._topology.group_count)]

    def _clips(self) -> tuple[Tensor, Tensor]:
        """The positions in `clip_squares` that are in use here, and each local parameter's."""
        shared = self._topology.group_count
        clips = [shared if limit is None else group for group, limit in enumerate(self.group_limits())]
        both = upload([*clips, *set(clips)], self._device, torch.int64)
        return both[shared:], both[self._group_of]

    def total(self, losses: Losses, agreed: Facts) -> Totals:
        count, device, counters = len(self._topology.trained), self._device, self._counters
        sums = torch.zeros(count + self._topology.group_count + 4, dtype=torch.float64, device=device)
        squares, clip_squares, (loss, weight, bad_weight) = sums[:count], sums[count:-3], sums[-3:]
        if self._params:
            used = upload(agreed.used[self._host_indices], device, torch.bool)
            mine = torch.where(used, torch.cat([held.squares for held in self._sums.values()]) * self._counts, 0)
            squares.index_copy_(0, self._indices, mine)
            in_use, clip_of = self._clips()  # not index_add_, whose order of sums varies on a GPU
            clip_squares.index_copy_(0, in_use, torch.where(clip_of == in_use[:, None], mine, 0).sum(1))
        if losses.values and self._topology.counts_loss:
            loss += torch.stack([value.double() for value in losses.values]).sum()
            weight += sum(w for w in losses.weights if isinstance(w, float))
        if on_device := [w for w in losses.weights if isinstance(w, Tensor)]:
            weights = torch.stack(on_device)
            bad_weight += (~(weights.isfinite() & (weights >= 0))).sum()
            weight += weights.sum() * self._topology.counts_loss
        with waiting_for("the other ranks' norms"):
            self._everyone.sum(sums)

        ranks = self._topology.data_ranks
        saw_losses = not agreed.flags[Flag.PLAIN] and agreed.flags[[Flag.WEIGHTED, Flag.UNWEIGHTED]].any()
        if not agreed.flags[Flag.WEIGHTED]:
            unscale = 1 / (counters.scale * ranks)
            mean = loss / ranks if saw_losses else None
            return Totals(agreed.used, squares, clip_squares, unscale, mean, None, bad_weight)
        weight = torch.where(bad_weight > 0, 0, weight)
        inverse = torch.where(weight > 0, 1 / weight, 0)
        unscale = counters.reference / counters.scale * inverse
        return Totals(agreed.used, squares, clip_squares, unscale, loss * inverse, weight / ranks, bad_weight)

    def shared_norm(self, totals: Totals, order: float) -> Tensor:
        """The true norm of the parameters whose group has no clip of its own."""
        if order == 2:
            return totals.clip_squares[-1].sqrt() * totals.unscale
        limits = self.group_limits()
        norms = [
            torch.linalg.vector_norm(self._sums[param.arena].read(param).read(segment), order, dtype=torch.float64)
            for param in self._params
            if param.role.sharing.counts and totals.used[param.role.index] and limits[param.role.group] is None
            for segment in param.reduced
        ]
        parts = torch.stack([totals.unscale.new_zeros(()), *norms])
        norm = parts.max() if order == math.inf else parts.pow(order).sum()
        (self._everyone.max if order == math.inf else self._everyone.sum)(norm)
        norm = norm if order == math.inf else norm.pow(1 / order)
        # A MAX all-reduce may lose a NaN; the squares have kept it.
        return torch.where(totals.clip_squares[-1].isnan(), math.nan, norm) * totals.unscale

    def factors(self, totals: Totals, max_norm: float | None, shared: Tensor | None) -> list[Tensor]:
        """For each arena, the one number per parameter that unscales, averages and clips its gradient."""
        limits = upload([limit or math.inf for limit in [*self.group_limits(), max_norm]], self._device)
        clips = clip_factor(totals.clip_squares.sqrt() * totals.unscale, limits)
        if shared is not None:
            clips[-1] = shared
        factors = (clips * totals.unscale)[self._clips()[1]]
        return list(factors.split([len(arena.params) for arena in self._sums])) if self._sums else []


def clip_factor(norm: Tensor, limit: Tensor | float) -> Tensor:
    return (limit / (norm + 1e-6)).clamp(max=1)
