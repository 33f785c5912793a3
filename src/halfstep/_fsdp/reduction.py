"""Stage 3: a unit's gradients, from the weights that FSDP2 gathered to the ranks that hold their shards.

FSDP2's own reduction is not used. It sums in the wire's type, cannot leave out a loss of weight 0, and hangs if ranks
used different parameters of a unit. Here every rank sends all of a unit, with zeros for what it did not use.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate, groupby

import torch
from torch import Tensor

from .._distributed.collectives import ProcessGroup, Ranks, waiting_for
from .._grads.accumulators import plain_gradient
from .._grads.grad_buffer import GradBuffer
from .._grads.wire import PolledWire, StreamWire, Transfer
from .._kernels.interface import Kernels, Segment, Segments
from .._plan.flat_buffer import Param
from .._plan.layout import fill_buckets
from .._store.buffer import only
from .._store.store import Store
from .._utils.private import hook_functions, local_part, phase

_ALIGNED = 8  # elements
USED_AS_A_SHARD = (
    "A gradient reached the shard of {!r}, which at zero_stage=3 is whole only within the model's forward. Use the "
    "weight there, as for a penalty on it, and do not assign p.grad."
)


def own_term(param: Param, gathered: Tensor, grad: Tensor) -> Tensor:
    """This rank's gradient of a gathered weight, after the hooks that the user put on its shard."""
    for hook in hook_functions(param.tensor):
        grad = grad if (changed := hook(grad)) is None else changed
    return plain_gradient(grad, param if type(grad) is Tensor else replace(param, tensor=gathered))


class _Chunk:
    """Parameters of one flat buffer. It has a row for each rank, in which that rank's shards lie side by side."""

    def __init__(self, params: list[Param]) -> None:
        self.params, self.flat = params, params[0].flat
        self.cuts = [cut for param in params for cut in (param.padded_size, -param.padded_size % _ALIGNED)]
        *starts, self.width = accumulate(self.cuts, initial=0)
        self.starts, self.row = starts[::2], Segments([Segment(0, 0, 0, self.width)])

    def pack(self, data: Tensor, terms: Iterable[Tensor | None]) -> None:
        for param, term, rows in zip(self.params, terms, data.view(-1, self.width).split(self.cuts, 1)[::2]):
            _pack(rows, term, param)

    def sum(self, kernels: Kernels, terms: Tensor, dtype: torch.dtype) -> Tensor:
        total = terms.new_empty(self.width, dtype=dtype if len(terms) <= 2 else torch.float32)
        if len(terms) <= 2:
            kernels.combine(total, *terms)
        else:
            kernels.reduce(self.row, only(total), terms, total.new_zeros(1, dtype=torch.float64), False)
        return total.to(dtype)


class ShardReduction:
    """All ranks send the same units at the same points, so nothing waits in a queue."""

    def __init__(self, store: Store, buffer: GradBuffer) -> None:
        self._store, self._buffer = store, buffer
        streamed = store.plan.nccl and store.plan.gathers
        self._wire = StreamWire(store.plan.device, store.pool.in_flight) if streamed else PolledWire(store.pool)
        self._chunks = lru_cache(len(store.plan.params))(_chunks)
        self.progress = 0, 0  # units sent, and chunks of the next. Ranks along tp may cut a unit differently

    @torch.no_grad()
    def send(self, ranks: Ranks, terms: Mapping[Param, Tensor | None], synced: bool) -> None:
        with waiting_for("the other ranks' gradients"):
            self._wire.poll()
            chunks = self._chunks(tuple(terms), len(ranks))
            # On a stream, backward waits only for earlier units' chunks. All of this one's travel beside the next unit.
            most = max(self._store.pool.in_flight, len(chunks) if isinstance(self._wire, StreamWire) else 0)
            for chunk in chunks:
                while len(self._wire.flying) >= most:
                    self._wire.wait_for_oldest()
                own = [terms[param] for param in chunk.params]
                self._send(self._store.process_groups[ranks], chunk, own, synced)
                self.progress = self.progress[0], self.progress[1] + 1
        self.progress = self.progress[0] + 1, 0

    @torch.no_grad()
    def drain(self) -> None:
        with phase("halfstep.wait_for_gradients"), waiting_for("the other ranks' gradients"):
            while self._wire.flying:
                self._wire.wait_for_oldest()

    def _send(self, pg: ProcessGroup, chunk: _Chunk, terms: list[Tensor | None], synced: bool) -> None:
        params, flat, width = chunk.params, chunk.flat, chunk.width
        with phase("halfstep.pack"):
            data, _, give_back = self._store.pool.take(pg.size * width, flat.family.wire_dtype)
            chunk.pack(data, terms)
        adds = [self._buffer.note_reduced(p.index, term is not None) for p, term in zip(params, terms)]
        # More is likely to follow a backward that is not synced, and then nothing need be rounded.
        dtype = torch.bfloat16 if flat.narrows_sums and synced and not any(adds) else torch.float32
        add_up = partial(self._add_up, chunk, adds, dtype)
        if pg.size == 1:  # as on a mesh that the user has sharded along a dimension of one rank
            add_up(data[None])
            return give_back()
        sums = self._store.grad_storage[flat].memory(params)
        with phase("halfstep.send"):
            self._wire.send(Transfer(pg, tuple(range(0, len(data) + 1, width)), data, add_up, sums, give_back))

    def _add_up(self, chunk: _Chunk, adds: list[bool], dtype: torch.dtype, terms: Tensor) -> None:
        with phase("halfstep.sum"):
            total = chunk.sum(self._store.kernels, terms, dtype)
            values = [param.shaped(total, start) for param, start in zip(chunk.params, chunk.starts)]
            self._store.grad_storage[chunk.flat].accumulate(chunk.params, values, adds, may_keep=True)


@torch.no_grad()
def rehearse(store: Store) -> None:
    """Send and sum zeros for each shape of chunk, so that NCCL connects and CUDA loads kernels before any hook runs."""
    plan, units = store.plan, defaultdict(list)
    for param in plan.trained.values():
        if (shard := param.shard) and plan.nccl and len(shard.ranks) > 1:
            units[shard.unit, shard.ranks].append(param)
    shapes = {
        (ranks, chunk.flat, tuple(_as_gathered(param).shape for param in chunk.params)): chunk
        for (_, ranks), params in units.items()
        for chunk in _chunks(params, len(ranks))
    }
    for (ranks, flat, _), chunk in shapes.items():
        pg, wire = store.process_groups[ranks], flat.family.wire_dtype
        data = torch.zeros(pg.size * chunk.width, dtype=wire, device=plan.device)
        new = partial(torch.zeros_like, dtype=flat.specs.weights.dtype, device=plan.device)
        chunk.pack(data, [None] * len(chunk.params))
        chunk.pack(data, (new(_as_gathered(param)) for param in chunk.params))
        terms = data.new_empty(pg.scatter_rows(wire), chunk.width)
        pg.start_scatter(data, range(0, len(data) + 1, chunk.width), terms).wait()
        for dtype in (torch.float32, *[torch.bfloat16] * flat.narrows_sums):
            chunk.sum(store.kernels, terms, dtype)


def _as_gathered(param: Param) -> Tensor:
    assert param.shard is not None
    return local_part(param.shard.gathered)


def _chunks(params: Sequence[Param], ranks: int) -> list[_Chunk]:
    """Each about a bucket long. A larger parameter travels alone."""
    chunks = []
    for flat, found in groupby(sorted(params, key=lambda param: param.index), lambda param: param.flat):
        alike = list(found)
        for members in fill_buckets([param.padded_size * ranks for param in alike], flat.family.capacity):
            chunks.append(_Chunk([alike[member] for member in members]))
    return chunks


def _pack(rows: Tensor, term: Tensor | None, param: Param) -> None:
    """Each rank's shard of `term` into its row. Padding stays as it is: its sums are never read."""
    assert param.shard is not None
    if term is None:
        rows.zero_()
        return
    axis, length = param.shard.axis, param.shard.length
    if axis == 0 and term.numel() == rows.numel() and term.is_contiguous():  # as nearly all are
        rows.copy_(term.view_as(rows))
        return
    whole, rest = divmod(term.shape[axis], length)
    shards = rows.unflatten(1, (*term.shape[:axis], length, *term.shape[axis + 1 :]))
    shards[:whole].copy_(term.narrow(axis, 0, whole * length).unflatten(axis, (whole, length)).movedim(axis, 0))
    if rest:
        shards[whole].narrow(axis, 0, rest).copy_(term.narrow(axis, whole * length, rest))
