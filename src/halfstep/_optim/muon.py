"""Muon: momentum stays on the shards, and only the arithmetic on whole matrices is dealt out to the ranks.

Both element-wise parts are SGD's kernel. On zeros in place of weights, with a rate of -1, it moves the momentum and
leaves the direction. With the orthogonalised direction in place of a gradient, it decays and updates the weights.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._distributed.collectives import ProcessGroup, Ranks, waiting_for
from .._kernels.decision import UNUSED
from .._kernels.interface import Action, Operand, Segment, Segments, Sgd, Weights
from .._muon import iteration, matrices
from .._plan.flat_buffer import FlatBuffer, Param
from .._plan.optimizers import muon_budget
from .._store.store import Store
from .._utils.uploads import upload
from .fused import FusedRule, Launch
from .muon_dealing import Block, Holding, Piece, Transfer, Turn, Wave, plan_turns
from .rule import Order, Writers


class _Pass(NamedTuple):
    """A flat buffer's part in this step."""

    launch: Launch  # its table moves the momentum
    applying: Tensor  # ... and this one the weights


class MuonRule(FusedRule):
    def __init__(
        self,
        store: Store,
        optimizer: torch.optim.Optimizer,
        flats: Sequence[FlatBuffer],
        holdings: Sequence[Mapping[str, Holding]],
    ) -> None:
        super().__init__(store, optimizer, flats)
        self._like_torch, self._holdings = isinstance(optimizer, torch.optim.Muon), holdings
        self._device = store.plan.device
        # Ours normalises in fp32: a bf16 direction alone would be further from exact than the whole iteration is.
        self._types = (torch.bfloat16,) * 2 if self._like_torch else (torch.float32, iteration.exact_type(self._device))
        self.description = f"Muon, fused, with {'torch' if self._like_torch else 'halfstep'}'s iteration"
        self._params = sorted((param for flat in flats for param in flat.params), key=lambda param: param.role.index)
        self._turns: list[tuple[Ranks, Turn]] = []
        self._planned_for = ""
        self._follow_options()

    def options(self) -> np.ndarray:
        self._follow_options()  # refuses a bad option while the step can still be taken again
        return super().options()

    def prepare(self, order: Order, options: Tensor) -> Writers:
        """It writes each batch's weights as it goes, so that no update waits in memory."""
        turns = [(ranks, turn) for ranks, turn in self._turns if (order.clips[turn.indices] != UNUSED).any()]
        try:
            passes = {flat: self._pass(flat, launch) for flat, launch in self._launches(order, options).items()}
            for ranks, turn in turns:
                self._take_turn(turn, self._store.process_groups[ranks], passes)
        except torch.OutOfMemoryError as error:
            if all(len(ranks) == 1 for ranks, _ in turns):
                raise
            raise RuntimeError(
                "Muon ran out of memory halfway through a step, while other ranks wait for its matrices, so this job "
                "cannot go on. Start it again with a smaller bucket_mb, which bounds Muon's batch."
            ) from error
        return {flat: lambda segments: None for flat in passes}

    def _take_turn(self, turn: Turn, pg: ProcessGroup, passes: Mapping[FlatBuffer, _Pass]) -> None:
        (wide, narrow), device = self._types, self._device
        directions = {block: torch.empty(block.shape, dtype=wide, device=device) for block in turn.batch}
        for wave in turn.directions:
            self._bring(wave, pg, passes, directions)
        # The iteration reads a batch before it writes it, so one tensor can be both.
        updates = {block: d if wide == narrow else torch.empty_like(d, dtype=narrow) for block, d in directions.items()}
        matrices.orthogonalise([(directions[b], updates[b], b.param.options) for b in turn.batch], self._like_torch)
        del directions
        for wave in turn.updates:
            self._return(wave, pg, passes, updates)

    def _bring(
        self, wave: Wave, pg: ProcessGroup, passes: Mapping[FlatBuffer, _Pass], directions: Mapping[Block, Tensor]
    ) -> None:
        sent = torch.zeros(sum(wave.sent_sizes), dtype=self._types[0], device=self._device)
        for flat, rows in _by_flat(wave.sent, sent).items():
            self._move_momentum(rows, passes[flat].launch)
        for transfer, values in _cut(wave.received, _exchange(pg, wave, sent)):
            if transfer.is_needed:
                for part, place in transfer.piece.beside(values, directions[transfer.piece.block]):
                    place.copy_(part)

    def _return(
        self, wave: Wave, pg: ProcessGroup, passes: Mapping[FlatBuffer, _Pass], updates: Mapping[Block, Tensor]
    ) -> None:
        sent = torch.empty(sum(wave.sent_sizes), dtype=self._types[1], device=self._device)
        for transfer, values in _cut(wave.sent, sent):
            for part, place in transfer.piece.beside(values, updates[transfer.piece.block]):
                part.copy_(place)
        for flat, rows in _by_flat(wave.received, _exchange(pg, wave, sent)).items():
            self._move_weights(rows, passes[flat])

    def _move_momentum(self, rows: "_Rows", launch: Launch) -> None:
        # Stochastic rounding follows an element's number, which stays what it is in the parameter.
        runs = [
            Segment(0, 0, 0, run.length, 0, run.numbering._replace(base=run.numbering.base + run.first))
            for run in rows.runs
        ]
        state, table = [rows.owned(operand) for operand in launch.state], rows.of(launch.table)
        for grad in launch.grads:
            arguments = Weights(rows.values), rows.owned(grad), table, state, launch.draw
            self._store.kernels.update(Action.SGD, _numbered(runs), *arguments)

    def _move_weights(self, rows: "_Rows", this: _Pass) -> None:
        values, extra, draw, average, rest = this.launch.weights
        whole = Operand(values.dtype, [values.tensors[slot] for slot in rows.slots])
        weights = Weights(whole, extra and rows.owned(extra), draw, average and rows.owned(average), rest)
        runs = _numbered([run._replace(owned=0) for run in rows.runs])
        self._store.kernels.update(Action.SGD, runs, weights, rows.values, rows.of(this.applying))

    def _pass(self, flat: FlatBuffer, launch: Launch) -> _Pass:
        table, applying = launch.table, launch.table.clone()
        applying[:, Sgd.FACTOR].copy_(upload([self._scale(param) for param in flat.params], self._device))
        table[:, Sgd.FACTOR].mul_(table[:, Sgd.UNDAMPED])  # Nesterov's direction takes the damped gradient too
        for column, value in ((Sgd.UNDAMPED, 1), (Sgd.L2, 0), (Sgd.LR, -1)):
            table[:, column].fill_(value)
        return _Pass(launch, applying)

    def _scale(self, param: Param) -> float:
        shape = param.role.shape
        return matrices.scale(shape[0], shape[1], param.options) if self._like_torch else 1.0

    def _follow_options(self) -> None:
        """Check and plan again if a load, or the user, has changed the matrices or their iteration."""
        options = repr([[group.get(key) for key in self._rule.host_options] for group in self._groups])
        if options != self._planned_for:
            for group in self._groups:
                matrices.check_options(group, self._like_torch)
            self._turns, self._planned_for = self._plan_turns(), options

    def _plan_turns(self) -> list[tuple[Ranks, Turn]]:
        plan, together = self._store.plan, defaultdict(list)
        for param in self._params:
            matrices.check_split(param.role.shape, param.options)
            # A weight that is tied across pipeline stages goes alone, so that each stage rounds alike.
            sharing = param.role.sharing
            is_tied = not set(sharing.copies) <= set(sharing.stage)
            together[sharing.stage, param.role.name if is_tied else ""].append(param)
        budget = muon_budget(plan.settings, plan.device)
        return [
            (ranks, turn)
            for (ranks, _), params in sorted(together.items())
            for turn in plan_turns(params, self._holdings, ranks, plan.rank, budget)
        ]


class _Rows:
    """Pieces of one flat buffer's parameters as the slots of a launch, since several may be of one parameter."""

    def __init__(self, pieces: Sequence[tuple[Piece, Tensor]]) -> None:
        self.slots, self.runs = [piece.block.param.slot for piece, _ in pieces], [piece.run for piece, _ in pieces]
        self.values = Operand(pieces[0][1].dtype, [values for _, values in pieces])

    def owned(self, operand: Operand) -> Operand:
        tensors = (operand.tensors[slot] for slot in self.slots)
        return Operand(
            operand.dtype,
            [
                None if tensor is None else tensor.as_strided((run.length,), (1,), tensor.storage_offset() + run.owned)
                for tensor, run in zip(tensors, self.runs)
            ],
        )

    def of(self, table: Tensor) -> Tensor:
        return table.index_select(0, upload(self.slots, table.device, torch.int64))


def _cut(transfers: Sequence[Transfer], buffer: Tensor) -> Iterator[tuple[Transfer, Tensor]]:
    return zip(transfers, buffer.split([transfer.piece.run.length for transfer in transfers]))


def _by_flat(transfers: Sequence[Transfer], buffer: Tensor) -> dict[FlatBuffer, _Rows]:
    pieces = defaultdict(list)
    for transfer, values in _cut(transfers, buffer):
        pieces[transfer.piece.block.param.flat].append((transfer.piece, values))
    return {flat: _Rows(some) for flat, some in pieces.items()}


def _numbered(runs: Sequence[Segment]) -> Segments:
    return Segments([run._replace(slot=slot) for slot, run in enumerate(runs)])


def _exchange(pg: ProcessGroup, wave: Wave, sent: Tensor) -> Tensor:
    if not wave.travels:
        return sent
    with waiting_for("the other ranks' parts of Muon's matrices"):
        return pg.exchange(sent, wave.sent_sizes, wave.received_sizes)
