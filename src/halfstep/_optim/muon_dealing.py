"""Which rank orthogonalises which of Muon's matrices, and how their shards travel there and back. Pure planning.

A *block* is what one rank, its *worker*, needs whole: a parameter, or some matrices of a stack. In a *turn*, each rank
works on a batch of blocks. Their *pieces* come and go in *waves*, of one all-to-all each. No rank has more than a
budget of elements in a batch or a wave, or one block if that is more, however many ranks there are.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._distributed.collectives import Ranks
from .._kernels.interface import Segment
from .._muon.iteration import products
from .._muon.matrices import is_stack, matrices
from .._plan.flat_buffer import Param
from .._utils.regions import Shape


class Holding(NamedTuple):
    """What a rank updates of a parameter."""

    offset: Shape
    shape: Shape
    strides: Shape
    runs: tuple[tuple[int, int, int], ...]  # a `Segment`'s first, owned and length
    leads: bool  # the ranks for which this is true hold each element once

    @classmethod
    def of(cls, param: Param, rank: int) -> "Holding":
        sharing, runs = param.role.sharing, tuple((run.first, run.owned, run.length) for run in param.segments)
        leads = sharing.leads and (sharing.sharded or sharing.exchange[0] == rank)
        return cls(param.role.offset, param.shape, param.strides, runs, leads)

    @property
    def lies_by_matrix(self) -> bool:
        return self.shape[0] <= 1 or self.strides[0] == self.shape[1] * self.shape[2]


@dataclass(frozen=True, eq=False)
class Block:
    param: Param
    start: int  # in the whole tensor's first dimension
    shape: torch.Size

    @property
    def cost(self) -> int:
        stacks = matrices(torch.empty(self.shape, device="meta"), self.param.options)
        return sum(len(stack) * products(*stack.shape[1:]) for stack in stacks)


class Piece(NamedTuple):
    """A run of one rank's memory, within one block."""

    block: Block
    holding: Holding
    run: Segment

    @property
    def elements(self) -> tuple[object, ...]:
        """Equal for copies that lie alike."""
        return *self.holding[:3], self.run.first, self.run.length

    def beside(self, flat: Tensor, whole: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs of views of the same elements, in `flat`, which holds the run, and in the `whole` block."""
        param, (offset, shape, strides, *_) = self.block.param, self.holding
        if whole.shape[1:] == shape[1:] and whole.stride() == strides:
            start = (offset[0] - self.block.start) * strides[0] + self.run.first
            yield flat, whole.view(-1)[start : start + self.run.length]
            return
        role = param.role._replace(offset=(offset[0] - self.block.start, *offset[1:]))
        for at, values in replace(param, shape=shape, strides=strides, role=role).regions(self.run, flat):
            yield values, whole[tuple(slice(start, start + size) for start, size in zip(at, values.shape))]


class Transfer(NamedTuple):
    source: int  # a position among the ranks
    target: int
    piece: Piece
    is_needed: bool = True  # False for a replica's direction, which is only a by-product of moving its momentum


class Wave(NamedTuple):
    """One rank's part, in the order of the all-to-all's buffers."""

    sent: list[Transfer]
    received: list[Transfer]
    sent_sizes: list[int]  # by position
    received_sizes: list[int]
    travels: bool  # some rank sends to another


class Turn(NamedTuple):
    indices: list[int]  # of the parameters in any rank's batch
    batch: list[Block]
    directions: list[Wave]
    updates: list[Wave]


def plan_turns(
    params: Sequence[Param], holdings: Sequence[Mapping[str, Holding]], ranks: Ranks, rank: int, budget: int
) -> list[Turn]:
    """`holdings` are by rank in the job. All of `ranks` plan the same turns."""
    pieces: dict[Block, list[tuple[int, Piece]]] = {}
    for param in params:
        held = [holdings[one][param.role.name] for one in ranks]
        for block in _blocks(param, held, budget):
            pieces[block] = [(at, piece) for at, holding in enumerate(held) for piece in _pieces(block, holding)]
    turns, count, me = [], len(ranks), ranks.index(rank)
    for workers in _deal(pieces, count, budget):
        there = [one for block, worker in workers.items() for one in _towards(worker, pieces[block])]
        back = [Transfer(worker, at, piece) for block, worker in workers.items() for at, piece in pieces[block]]
        batch = [block for block, worker in workers.items() if worker == me]
        indices = [block.param.index for block in workers]
        turns.append(Turn(indices, batch, _waves(there, count, me, budget), _waves(back, count, me, budget)))
    return turns


def _blocks(param: Param, held: Sequence[Holding], budget: int) -> Iterator[Block]:
    shape = torch.Size(param.role.shape)
    length = shape[0]
    if shape.numel() and is_stack(shape, param.options) and all(holding.lies_by_matrix for holding in held):
        length = max(1, min(budget // shape[1:].numel(), shape[0] // len(held)))
    for start in range(0, shape[0], length) if shape.numel() else ():
        yield Block(param, start, torch.Size((min(length, shape[0] - start), *shape[1:])))


def _pieces(block: Block, holding: Holding) -> Iterator[Piece]:
    low, high = 0, torch.Size(holding.shape).numel()
    if block.shape != block.param.role.shape:
        size = holding.shape[1] * holding.shape[2]
        low = (block.start - holding.offset[0]) * size
        high = low + block.shape[0] * size
    for first, owned, length in holding.runs:
        if (start := max(first, low)) < (stop := min(first + length, high)):
            run = Segment(0, start, owned + start - first, stop - start, 0, block.param.numbering)
            yield Piece(block, holding, run)


def _deal(pieces: Mapping[Block, list[tuple[int, Piece]]], count: int, budget: int) -> Iterator[dict[Block, int]]:
    """Each turn's workers. The costliest block goes first, to a rank with least arithmetic so far."""
    costs, loads, sizes = {block: block.cost for block in pieces}, [0] * count, [0] * count
    workers: dict[Block, int] = {}
    for block in sorted(pieces, key=lambda block: (-costs[block], block.param.role.group)):
        held = [0] * count
        for at, piece in pieces[block]:
            held[at] += piece.run.length
        worker = min(range(count), key=lambda at: (loads[at], -held[at]))
        if sizes[worker] and sizes[worker] + block.shape.numel() > budget:
            yield workers
            workers, sizes = {}, [0] * count
        workers[block] = worker
        loads[worker] += costs[block]
        sizes[worker] += block.shape.numel()
    if workers:
        yield workers


def _towards(worker: int, pieces: Sequence[tuple[int, Piece]]) -> Iterator[Transfer]:
    """Each element comes from its nearest copy."""
    copies = defaultdict(list)
    for at, piece in pieces:
        copies[piece.elements].append((at, piece))
    for alike in copies.values():
        is_needed = any(piece.holding.leads for _, piece in alike)
        nearest = min((at for at, _ in alike), key=lambda at: abs(at - worker)) if is_needed else None
        for at, piece in alike:
            yield Transfer(at, worker if at == nearest else at, piece, at == nearest)


def _waves(transfers: Sequence[Transfer], count: int, me: int, budget: int) -> list[Wave]:
    waves: list[tuple[list[Transfer], list[int], list[int]]] = []
    # By distance, so that replicas pass their updates around in a ring, and every link is busy.
    for one in sorted(transfers, key=lambda one: (one.target - one.source) % count):
        size = one.piece.run.length
        for members, out, into in waves:  # noqa: B007
            if all(taken == 0 or taken + size <= budget for taken in (out[one.source], into[one.target])):
                break
        else:
            members, out, into = [], [0] * count, [0] * count
            waves.append((members, out, into))
        members.append(one)
        out[one.source] += size
        into[one.target] += size
    return [_own_part(members, count, me) for members, _, _ in waves]


def _own_part(transfers: Sequence[Transfer], count: int, me: int) -> Wave:
    sent = sorted((one for one in transfers if one.source == me), key=lambda one: one.target)
    received = sorted((one for one in transfers if one.target == me), key=lambda one: one.source)
    out, into = [0] * count, [0] * count
    for one in sent:
        out[one.target] += one.piece.run.length
    for one in received:
        into[one.source] += one.piece.run.length
    return Wave(sent, received, out, into, any(one.source != one.target for one in transfers))
