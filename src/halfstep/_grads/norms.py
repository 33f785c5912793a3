"""The job's totals, from one small all-reduce on the device, and the decision that follows from them."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._distributed.collectives import waiting_for
from .._distributed.message import Flag, Message
from .._kernels.decision import UNUSED, Given, Outcome, Tally, Totals
from .._plan.settings import group_limit
from .._plan.topology import DATA_DIMS
from .._store.store import Store
from .._utils.private import phase
from .._utils.uploads import upload, upload_together
from .losses import Losses
from .storage.local import LocalGradStorage


class Reduced(NamedTuple):
    """A step's gradient, summed up. Tensors are on the device, and all but `uploaded` the same on every rank."""

    used: np.ndarray  # by index in the job
    is_void: bool  # a rank has called `skip`, so no other is waiting to add up totals
    has_loss: bool
    weighted: bool
    clips: np.ndarray  # by index on this rank
    uploaded: dict[Any, Tensor]
    numbers: Tensor  # the memory of `totals`
    totals: Totals

    @property
    def unscale(self) -> Tensor:
        return self.totals.outcome[Outcome.UNSCALE]


class Norms:
    def __init__(self, store: Store) -> None:
        plan, device, topology = store.plan, store.plan.device, store.plan.topology
        self._store, self._params = store, plan.params
        self._everyone = store.process_groups[store.process_groups.everyone]
        groups = [topology.roles[param.name].group for param in self._params]  # they move when a group is added
        self._groups = {group: param.options for group, param in zip(groups, self._params)}
        self.shared = topology.group_count  # the clip of all groups that have none of their own
        self._group_of = np.array(groups, dtype=np.int64)
        # One more index than parameters stands for those that other ranks hold.
        indices = np.full(len(topology.trained), len(self._params))
        indices[plan.job_indices] = np.arange(len(self._params))
        self.own_indices, self._zero = upload(indices, device, torch.int64), upload([0], device)
        self.job_indices = upload(plan.job_indices, device, torch.int64)
        self._counted = upload([*(param.role.sharing.counts for param in self._params), 0], device)
        clip_count, ranks = self.shared + 1, topology.data_ranks
        self.sizes = Totals(len(Outcome), clip_count, 1, ranks, ranks, clip_count, len(topology.trained))
        self._constants = _constants(store)

    def total(
        self, losses: Losses, agreed: Message, commits: bool, along: Mapping[Any, Callable[[], np.ndarray]]
    ) -> Reduced:
        """Begins with the step's one upload, which takes `along` what others need on the device."""
        store, device, used, weighted = self._store, self._store.plan.device, agreed.used, agreed.flags[Flag.WEIGHTED]
        given = self._constants.copy()
        given[[Given.COMMITS, Given.HAS_GRADIENT, Given.WEIGHTED]] = commits, used.any(), weighted
        given[Given.WEIGHT] = sum(weight for weight in losses.weights if isinstance(weight, float))
        lone = [
            sums for sums in store.grad_storage.values() if isinstance(sums, LocalGradStorage) and not sums.measured
        ]
        operands = [operand for sums in lone for operand in sums.operands()]
        makers: dict[Any, Any] = {
            "given": partial(self._with_live_options, given),
            "clips": partial(self._clips, used),
            **along,
        }
        uploaded = upload_together(makers | {operand: operand.addresses.view for operand in operands}, device)
        for operand in operands:
            operand.table = uploaded.pop(operand)  # as a key, it would keep the gradients alive
        with phase("halfstep.norm"):
            for sums in lone:
                sums.measure()
            for storage in store.grad_storage.values():
                storage.wait()

        numbers = torch.empty(sum(self.sizes), dtype=torch.float64, device=device)
        totals = Totals(*numbers.split(self.sizes))
        squares = torch.cat([*(sums.squares for sums in store.grad_storage.values()), self._zero])
        on_device = self._stack(losses.values), self._stack([w for w in losses.weights if isinstance(w, Tensor)])
        mine = Tally(squares, self._counted, uploaded["clips"], self.own_indices, *on_device)
        store.kernels.tally(totals, uploaded["given"], mine)
        if not (is_void := bool(agreed.flags[Flag.SKIPPED])):
            with waiting_for("the other ranks' norms"):
                self._everyone.sum(numbers[self.sizes.outcome + self.sizes.factors :])
        has_loss = not agreed.flags[Flag.PLAIN] and agreed.flags[[Flag.WEIGHTED, Flag.UNWEIGHTED]].any()
        return Reduced(used, is_void, bool(has_loss), bool(weighted), self._clips(used), uploaded, numbers, totals)

    def decide(self, reduced: Reduced, shared_clip: Tensor | None, clips: Tensor | None) -> None:
        """Whether to skip, by what to multiply each gradient and, in a step, the next loss scale.

        `clips` are torch's factors, by index. halfstep's own limits apply to what those leave.
        """
        given, totals = reduced.uploaded["given"], reduced.totals
        if shared_clip is not None:
            given[Given.CLIPPED].fill_(1)
            given[Given.CLIP_FACTOR].copy_(shared_clip)
        if clips is not None:
            squares = totals.squares[self.job_indices] * clips.square()
            numbers = torch.arange(len(totals.clip_squares), device=clips.device)[:, None]
            totals.clip_squares.copy_(squares.where(reduced.uploaded["clips"][:-1] == numbers, 0).sum(1))
        self._store.kernels.decide(totals, given, self._store.counters.loss_scale.numbers)

    def _limits(self) -> list[float | None]:
        """Each group's own, for the groups that this rank holds."""
        return [group_limit(self._groups.get(group, {})) for group in range(self.shared)]

    def _with_live_options(self, given: np.ndarray) -> np.ndarray:
        limits = [*self._limits(), self._store.plan.settings.max_grad_norm]
        given, counters = np.append(given, [limit or math.inf for limit in limits]), self._store.counters
        given[Given.SPIKE] = counters.skip_norm_above or math.inf
        given[Given.EMA_REST] = counters.ema_decay.rest()
        return given

    def _clips(self, used: np.ndarray) -> np.ndarray:
        clips = np.array([self.shared if limit is None else group for group, limit in enumerate(self._limits())])
        return np.append(np.where(used[self._store.plan.job_indices], clips[self._group_of], UNUSED), UNUSED)

    def _stack(self, numbers: list[Tensor]) -> Tensor:
        return torch.stack(numbers).double() if numbers else self._zero[:0]


def _constants(store: Store) -> np.ndarray:
    plan, given = store.plan, np.zeros(Given.LIMITS)
    given[Given.COUNTS_LOSS] = plan.topology.counts_loss
    given[Given.POSITION] = plan.settings.meshes[0].position(plan.rank, *DATA_DIMS)
    given[Given.FP16] = plan.settings.precision == torch.float16
    given[Given.DYNAMIC :] = store.counters.loss_scale.rule()
    return given
