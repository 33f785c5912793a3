"""Hands a `torch.distributed.pipelining` schedule its loss scaling and reduction.

The schedule calls backward itself, and offers no hooks. So for the length of each `schedule.step`, a few methods
of its stages are replaced. This file holds every use of the schedules' private API.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining.schedules import PipelineScheduleMulti, PipelineScheduleSingle

from .._grads.accumulation import Accumulation
from .._plan.plan import Plan
from .._precision.autocast import cast_tensors
from .._store.store import Store
from .._utils.patches import Link, Undo, strip_patches
from .._utils.private import local_part, phase
from .together import together

WeightFn = Callable[[Any], float | Tensor] | None


def attach(
    schedule: Any, weight_fn: WeightFn, store: Store, accumulation: Accumulation, fuses_linears: bool, undo: Undo
) -> None:
    if len(set(together(store.process_groups.host, lambda: _check(store.plan, schedule, weight_fn)))) > 1:
        raise ValueError("Ranks disagree about the schedule's scale_grads. Pass the same value on every rank.")
    strip_patches(schedule, ["step"])  # a later attach takes an earlier one's place
    start_run = partial(_Run, store.plan, accumulation, fuses_linears, weight_fn)
    undo.patch(schedule, "step", _step, schedule, undo.link(start_run))


def _stages(schedule: Any) -> list[Any]:
    return [schedule._stage] if isinstance(schedule, PipelineScheduleSingle) else schedule._stages


def _check(plan: Plan, schedule: Any, weight_fn: WeightFn) -> bool:
    """Returns whether the schedule averages its micro-batches."""
    if not isinstance(schedule, PipelineScheduleSingle | PipelineScheduleMulti):
        raise TypeError(
            f"attach takes a schedule of torch.distributed.pipelining, such as Schedule1F1B(stage, ...), "
            f"not {type(schedule).__name__}."
        )
    if weight_fn is not None and not callable(weight_fn):
        raise TypeError(f"weight_fn must be a function from a micro-batch's target to its weight, not {weight_fn!r}.")
    wrapped = {id(named.tensor) for named in plan.tensors.values()}
    mesh = plan.settings.meshes[0]
    at = np.unravel_index(mesh.ranks.index(plan.rank), mesh.shape)
    line = tuple(slice(None) if name == "pp" else index for name, index in zip(mesh.names, at))
    pipeline = sorted(np.reshape(mesh.ranks, mesh.shape)[line].ravel().tolist())
    for stage in _stages(schedule):
        if stage.is_last and weight_fn is not None and schedule._loss_fn is None:
            raise ValueError("weight_fn weights losses, but the schedule has no loss_fn. Give it one.")
        for name, param in stage.submod.named_parameters():
            if id(param) not in wrapped:
                raise ValueError(
                    f"Stage {stage.stage_index} has the parameter {name!r}, which is not the wrapped model's. "
                    "Wrap the very modules of this rank's stages, as a list if there are several."
                )
        ranks = sorted(dist.get_process_group_ranks(stage.group or dist.group.WORLD))
        if ranks != pipeline:
            raise ValueError(
                f"The schedule's pipeline runs over the ranks {ranks}, but the mesh's 'pp' over {pipeline}. Pass "
                "halfstep a mesh with a 'pp' dimension, and PipelineStage group=mesh.get_group('pp')."
            )
    return bool(schedule.scale_grads)


def _step(stock: Any, schedule: Any, link: Link[Callable[[Any], "_Run"]], /, *args: Any, **kwargs: Any) -> Any:
    if link.target is None:
        return stock(*args, **kwargs)
    run = link.target(schedule)
    schedule._internal_losses.clear()  # a step that failed leaves its losses, and torch would use them for this one
    undo = Undo()
    try:
        if schedule._loss_fn is not None:
            undo.set(schedule, "_loss_fn", partial(run.loss, schedule._loss_fn))
        for stage in _stages(schedule):
            undo.set(stage, "scale_grads", lambda *_: None)  # the losses are divided instead
        if schedule._has_backward:
            run.accumulation.prepare()
            for stage in _stages(schedule):
                undo.patch(stage, "backward_one_chunk", run.backward, stage)
                undo.patch(stage, "backward_weight_one_chunk", run.backward_weight, stage)
        return run.cast(stock(*args, **kwargs))
    finally:
        undo.run(lasting_too=True)


class _Run:
    """One `schedule.step`. A loss is scaled only as its backward starts, so the schedule never sees the scale."""

    def __init__(
        self, plan: Plan, accumulation: Accumulation, fuses_linears: bool, weight_fn: WeightFn, schedule: Any
    ) -> None:
        self.accumulation, self._schedule, self._weight_fn = accumulation, schedule, weight_fn
        self._settings = plan.settings
        self._targets: dict[int, Any] = {}  # by micro-batch, as are the last stage's gates
        self._gates: dict[int, Tensor | None] = {}
        # In older releases, the node of a Python Function lives only while a later node refers to it.
        self._keeps_graphs = fuses_linears and torch.__version__ < "2.13"
        self._graphs: dict[tuple[int, int], list[Any]] = {}

    def cast(self, output: Any) -> Any:
        dtype = self._settings.output_dtype
        return output if dtype is None or self._settings.precision == torch.float32 else cast_tensors(output, dtype)

    def loss(self, loss_fn: Callable[..., Tensor], output: Any, target: Any, /, **kwargs: Any) -> Tensor:
        self._targets[len(self._schedule._internal_losses)] = target
        return loss_fn(self.cast(output), target, **kwargs)

    def backward(
        self,
        stock: Any,
        stage: Any,
        chunk: int,
        loss: Any = None,
        full_backward: bool = True,
        last_backward: bool = False,
    ) -> None:
        """A whole backward or, in a zero-bubble schedule, the half that gives the inputs' gradient."""
        if stage.is_last:
            loss = self._weigh(chunk, loss)
        reaches_weights = full_backward or stage.dw_builder is not None
        if not (reaches_weights or stage.is_first):
            self._before_detaching(stage, chunk, loss)
        with self._accumulating(stage, chunk, last_backward) if reaches_weights else nullcontext():
            stock(chunk, loss=loss, full_backward=full_backward, last_backward=last_backward)
        gate = self._gates[chunk] if stage.is_last else None
        # Earlier stages do not know the weight. Along cp, these gradients come from other ranks' losses too.
        if gate is not None and self._settings.meshes[0].size("cp") == 1:
            stage.bwd_cache[chunk] = tuple(
                grad if grad is None else _gated(grad, gate) for grad in stage.bwd_cache[chunk]
            )

    def backward_weight(self, stock: Any, stage: Any, chunk: int, last_backward: bool = False) -> None:
        """The other half. It adds to `p.grad` past autograd's hooks, so it must find no placeholder there."""
        with self._accumulating(stage, chunk, last_backward), self.accumulation.hooks.taking_assigned():
            stock(chunk, last_backward=last_backward)
        self._graphs.pop((stage.stage_index, chunk), None)

    def _before_detaching(self, stage: Any, chunk: int, loss: Any) -> None:
        """Between its halves, zero-bubble detaches the stage's outputs in place. Fused layers must survive that."""
        outputs, inputs = stage.fwd_cache[chunk]
        if not stage.is_last:  # a view cannot be detached in place
            outputs = tuple(out.clone() if out._is_view() else out for out in outputs)
            stage.fwd_cache[chunk] = outputs, inputs
        if self._keeps_graphs:
            ends = [loss] if stage.is_last else outputs
            self._graphs[stage.stage_index, chunk] = [end.view_as(end).grad_fn for end in ends]

    def _weigh(self, chunk: int, loss: Any) -> Tensor:
        schedule, losses = self._schedule, self.accumulation.losses
        if self._weight_fn is not None:
            weight = self._weight_fn(self._targets[chunk])
            if weight is None:
                raise TypeError("weight_fn returned None. Return the micro-batch's weight, such as its token count.")
            scaled = losses.weigh(loss, weight)
        else:
            emas = schedule.scale_grads and isinstance(loss, Tensor)
            scaled = losses.weigh(loss / schedule._n_microbatches if emas else loss, None)
        self._gates[chunk], losses.gate = losses.gate, None
        # Zero-bubble frees the graph by detaching the loss in place, which no other reference or view may hinder.
        schedule._internal_losses[chunk] = loss.detach()
        return scaled.clone()

    @contextmanager
    def _accumulating(self, stage: Any, chunk: int, sync: bool) -> Iterator[None]:
        with phase("halfstep.backward"), self.accumulation.backward(sync):
            self.accumulation.losses.gate = self._gates[chunk] if stage.is_last else None
            yield


def _gated(grad: Tensor, gate: Tensor) -> Tensor:
    grad = grad.detach().clone()
    local_part(grad).masked_fill_(~gate, 0)
    return grad
