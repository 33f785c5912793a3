"""The step's only calls of `torch.distributed`, and what a rank says when one fails or times out."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._utils.private import copy_all
from .._utils.regions import Regions, ShardRegion
from .._utils.tensors import as_bytes, unexpanded

Ranks = tuple[int, ...]


def sums_on_the_way(dtype: torch.dtype) -> bool:
    """Whether NCCL's own reductions will do. They sum in the wire's type."""
    return dtype == torch.float32


class ProcessGroup:
    """Some ranks and their private process group. One rank alone sends nothing."""

    def __init__(self, ranks: Ranks, rank: int, group: Any = None, nccl: bool = False) -> None:
        self.ranks, self.group, self.nccl = ranks, group, nccl
        self.pairwise = group  # for sends between any two ranks. It may be another group, with fewer of NCCL's channels
        self.size, self.position = len(ranks), ranks.index(rank)

    def sum(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)

    def max(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)

    def start_max(self, tensor: Tensor) -> Any:
        return dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group, async_op=True)

    def copy_from_first(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        """Overwrite tensors with the first rank's. They travel together, as bytes."""
        if self.size == 1 or not (tensors := [tensor for tensor in tensors if tensor.numel()]):
            return
        tensors = sorted(tensors, key=lambda tensor: -tensor.itemsize)  # so that each part is aligned
        with torch.inference_mode():  # in which some may have been made
            packed = torch.cat([as_bytes(tensor).to(device) for tensor in tensors])
            dist.broadcast(packed, self.ranks[0], group=self.group)
            if self.position:
                parts = packed.split([tensor.numel() * tensor.itemsize for tensor in tensors])
                _overwrite(
                    tensors, [part.view(tensor.dtype).view(tensor.shape) for tensor, part in zip(tensors, parts)]
                )

    def assemble(self, given: Regions, zeros: ShardRegion) -> Tensor:
        """Fill `zeros`, which has no gaps, with the regions that the ranks give. No two give the same element."""
        given.read_into(zeros)
        bits = as_bytes(zeros.values.as_strided((zeros.values.numel(),), (1,)))
        if len(bits):
            self.sum(bits if len(bits) % 4 else bits.view(torch.int32))  # all but one add zero bits, which is exact
        return zeros.values

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def scatter_rows(self, dtype: torch.dtype) -> int:
        """How many terms `start_scatter` delivers: one if NCCL can sum in fp32 itself, else one a rank."""
        return 1 if self.nccl and sums_on_the_way(dtype) else self.size

    def start_scatter(self, chunk: Tensor, bounds: Sequence[int], terms: Tensor) -> Any:
        """Send each rank its part of `chunk`, and receive the terms of this rank's part."""
        sizes = [stop - start for start, stop in pairwise(bounds)]
        if len(terms) > 1:
            return dist.all_to_all_single(
                terms.view(-1), chunk, [terms.shape[1]] * self.size, sizes, group=self.pairwise, async_op=True
            )
        if _is_even(bounds):
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            return scatter(terms[0], chunk, group=self.group, async_op=True)
        # Whole parameters: each is summed on its way to its owner, in place there.
        parts = list(chunk.split(sizes))
        parts[self.position] = terms[0].copy_(parts[self.position])
        owned = [(owner, part) for owner, part in zip(self.ranks, parts) if len(part)]
        return _Works([dist.reduce(part, owner, group=self.group, async_op=True) for owner, part in owned])

    def exchange(self, sent: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        """Send each rank so many elements, in order, and return what they send this one."""
        received = sent.new_empty(sum(received_sizes))
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=self.pairwise)
        return received

    def start_gather(self, flat: Tensor, bounds: Sequence[int], may_outlive: bool = False) -> list[Any]:
        """Fill `flat[bounds[0]:bounds[-1]]` in place with each owner's part.

        With `may_outlive`, the program might end before it waits: a group then finishes collectives, but not sends.
        """
        parts = [flat[start:stop] for start, stop in pairwise(bounds)]
        if self.nccl and _is_even(bounds):
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return [gather(flat[bounds[0] : bounds[-1]], parts[self.position], group=self.group, async_op=True)]
        # Gloo's all-gather copies through temporaries; sends and broadcasts work in place. Its broadcasts
        # wait for each other, which leaves one direction of a link idle, but only they take tensors on a GPU.
        if flat.is_cpu and not may_outlive:
            mine, others = parts[self.position], [at for at in range(self.size) if at != self.position]
            receipts = [dist.irecv(parts[at], self.ranks[at], self.group) for at in others if len(parts[at])]
            return receipts + [dist.isend(mine, self.ranks[at], self.group) for at in others if len(mine)]
        return [
            dist.broadcast(part, owner, group=self.group, async_op=True)
            for owner, part in zip(self.ranks, parts)
            if len(part)
        ]


class _Works(NamedTuple):
    works: list[Any]

    def wait(self) -> None:
        for work in self.works:
            work.wait()


def _overwrite(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """With a launch for each type. The first rank's version counters stay, and so do these."""
    alike: dict[Any, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for tensor, new in zip(tensors, values):
        if tensor.layout != torch.strided:
            tensor.copy_(new.to_sparse(layout=tensor.layout))
        elif tensor.is_contiguous():
            alike[tensor.dtype, tensor.device].append((tensor.data, new))
        else:
            tensor.data[unexpanded(tensor)].copy_(new[unexpanded(tensor)])
    for pairs in alike.values():
        copy_all([tensor for tensor, _ in pairs], [new for _, new in pairs])


def _is_even(bounds: Sequence[int]) -> bool:
    return len({stop - start for start, stop in pairwise(bounds)}) == 1


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Around collectives, whose own errors speak only of sockets and timeouts."""
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or re.search("gloo|pair closure", str(error), re.IGNORECASE)):
            raise
        raise dist.DistBackendError(
            f"halfstep was waiting for {what}, and the connection failed or timed out. Usually a rank has died: look "
            "for an earlier error in the other ranks' logs. Or ranks take unequal numbers of steps: give each as "
            "many batches. At zero_stage=2 they also need equal numbers of backward calls, with opt.skip() in place of "
            "one that a rank cannot run. At zero_stage=3 they must run the same modules: "
            f"TORCH_DISTRIBUTED_DEBUG=DETAIL shows where they part. The back end said: {error}"
        ) from error
