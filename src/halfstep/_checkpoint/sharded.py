"""A rank's boxes of a whole tensor, in the form that torch.distributed.checkpoint saves and loads."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .._torch.boxes import Box, Boxed
from .._torch.private import NO_TORCH_FUNCTION, hollow_tensor


class Sharded(Tensor):
    """Has the whole tensor's shape and no memory of its own.

    Masters also carry `weights`, this rank's copy of the elements that others update. With those, and by asking a
    checkpoint for all of them, `load_state_dict` sets every weight without communication.
    """

    boxes: list[Box]
    weights: Box | None
    gives: bool  # False on the copies that leave saving to another

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, held: Boxed, gives: bool, weights: Box | None = None) -> "Sharded":
        self = hollow_tensor(cls, held.shape, dtype=held.dtype, device=torch.device("cpu"))
        self.boxes, self.gives, self.weights = list(held.boxes), gives, weights
        return self

    def boxed(self) -> Boxed:
        if self.weights is None:
            return Boxed(tuple(self.shape), self.dtype, self.boxes)
        merged = Box(self.weights.offset, self.weights.values.to(self.dtype, copy=True))
        Boxed(tuple(self.shape), self.dtype, self.boxes).read_into(merged)
        return Boxed(tuple(self.shape), self.dtype, [merged])

    def __create_write_items__(self, name: str, _: Any) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties(self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in _chunks(self.boxes if self.gives else [])
        ]

    def __create_chunk_list__(self) -> list[Any]:
        self.boxes, self.weights = list(self.boxed().boxes), None
        return _chunks(self.boxes)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return next(values for offset, values in self.boxes if offset == tuple(index.offset))

    def to(self, *_: Any, **__: Any) -> "Sharded":
        """Frameworks move state dicts between devices. The boxes load from where they are."""
        return self

    cpu = cuda = detach = to

    def __deepcopy__(self, memo: Any = None, **_: Any) -> "Sharded":
        held = Boxed(tuple(self.shape), self.dtype, self.boxes).copied()
        return Sharded(held, self.gives, self.weights)

    clone = __deepcopy__

    def new_empty(self, *_: Any, **__: Any) -> "Sharded":
        """`async_save` stages a tensor by asking for an empty one and copying the attributes."""
        return Sharded(Boxed(tuple(self.shape), self.dtype, []), self.gives)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        held = sum(values.numel() for _, values in self.boxes)
        return f"<{held} elements of a sharded {self.dtype} tensor of shape {tuple(self.shape)}>"

    def __reduce_ex__(self, _: Any) -> NoReturn:
        _refuse()

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        _refuse()


def _chunks(boxes: list[Box]) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return [ChunkStorageMetadata(torch.Size(offset), values.shape) for offset, values in boxes if values.numel()]


def _refuse() -> NoReturn:
    raise RuntimeError(
        "This state dict holds only one rank's part of the optimizer. Call opt.save(path) on every rank, or give "
        "the optimizer to torch.distributed.checkpoint.save. To read a parameter's state, call opt.full_state(p) on "
        "every rank."
    )
