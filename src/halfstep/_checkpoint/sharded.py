"""A rank's regions of a whole tensor, in the form that torch.distributed.checkpoint saves and loads."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .._utils.private import NO_TORCH_FUNCTION, hollow_tensor
from .._utils.regions import Regions, ShardRegion


class Sharded(Tensor):
    """Has the whole tensor's shape and no memory of its own.

    Masters also carry `weights`, this rank's copy of the elements that others update. With those, and by asking a
    checkpoint for all of them, `load_state_dict` sets every weight without communication.
    """

    regions: list[ShardRegion]
    weights: ShardRegion | None
    gives: bool  # False on the copies that leave saving to another

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, held: Regions, gives: bool, weights: ShardRegion | None = None) -> "Sharded":
        self = hollow_tensor(cls, held.shape, dtype=held.dtype, device=torch.device("cpu"))
        self.regions, self.gives, self.weights = list(held.regions), gives, weights
        return self

    def __create_write_items__(self, name: str, _: Any) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties(self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in _chunks(self.regions if self.gives else [])
        ]

    def __create_chunk_list__(self) -> list[Any]:
        if self.weights:
            merged = ShardRegion(self.weights.offset, self.weights.values.to(self.dtype, copy=True))
            Regions(tuple(self.shape), self.dtype, self.regions).read_into(merged)
            self.regions, self.weights = [merged], None
        return _chunks(self.regions)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return next(values for offset, values in self.regions if offset == tuple(index.offset))

    def to(self, *_: Any, **__: Any) -> "Sharded":
        """Frameworks move state dicts between devices. The regions load from where they are."""
        return self

    cpu = cuda = detach = to

    def __deepcopy__(self, memo: Any = None, **_: Any) -> "Sharded":
        held = Regions(tuple(self.shape), self.dtype, self.regions).copied()
        return Sharded(held, self.gives, self.weights)

    clone = __deepcopy__

    def new_empty(self, *_: Any, **__: Any) -> "Sharded":
        """`async_save` stages a tensor by asking for an empty one and copying the attributes."""
        return Sharded(Regions(tuple(self.shape), self.dtype, []), self.gives)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        held = sum(values.numel() for _, values in self.regions)
        return f"<{held} elements of a sharded {self.dtype} tensor of shape {tuple(self.shape)}>"

    def __reduce_ex__(self, _: Any) -> NoReturn:
        _refuse()

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        _refuse()


def _chunks(regions: list[ShardRegion]) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return [ChunkStorageMetadata(torch.Size(offset), values.shape) for offset, values in regions if values.numel()]


def _refuse() -> NoReturn:
    raise RuntimeError(
        "This state dict holds only one rank's part of the optimizer. Call opt.save(path) on every rank, or give "
        "the optimizer to torch.distributed.checkpoint.save. To read a parameter's state, call opt.full_state(p) on "
        "every rank."
    )
