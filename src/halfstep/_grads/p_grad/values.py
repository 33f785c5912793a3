"""Gradients as the user sees them. What is stored is scaled, weighted and not yet clipped, and is a factor away."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..._distributed.message import Flag
from ..._plan.flat_buffer import Param
from ..._store.store import Store
from ..._utils.private import edit_count
from ..grad_buffer import GradBuffer
from ..losses import SCALE_IT, Losses
from ..reducer import Reducer


class Values:
    def __init__(self, store: Store, buffer: GradBuffer, reducer: Reducer, losses: Losses) -> None:
        self._store, self._buffer, self._reducer, self._losses = store, buffer, reducer, losses
        self.forget()

    def forget(self) -> None:
        self.shared_clip: Tensor | None = None  # the factor that `clip_grad_norm` chose
        self.clips: dict[Param, Tensor] = {}  # those that torch's `clip_grad_norm_` chose
        self.views: dict[Param, Tensor] = {}  # what the user may still be writing to
        self.aliased: set[Param] = set()  # whose stored gradient the user has been given a view of
        self._last_factor: tuple[Tensor, int, Tensor] | None = None  # the user's, its version, and our copy

    # Clips

    def clip_of(self, param: Param) -> Tensor | None:
        is_shared = param.options.get("clip_grad_norm") is None
        return _product(self.clips.get(param), self.shared_clip if is_shared else None)

    def clip(self, param: Param, factor: Tensor) -> bool:
        """Returns whether that can wait for the update. It cannot if the user may have a view of what is stored."""
        factor = self._own_copy(factor)
        if param in self.aliased and self.is_stored(param):
            with self._editing(param) as stored:
                stored.mul_(factor)
            return False
        self.clips[param] = self.clips[param] * factor if param in self.clips else factor
        return True

    def clips_by_index(self) -> Tensor | None:
        if not self.clips:
            return None
        one = torch.ones((), dtype=torch.float32, device=self._store.plan.device)
        return torch.stack([self.clips.get(param, one) for param in self._store.plan.params])

    def apply_clips(self) -> None:
        """Before more is added to what has been clipped."""
        for param in list(self.clips):
            self.apply_clip(param)

    def apply_clip(self, param: Param) -> None:
        """Before a write too: the factor may be zero, and could not be divided out."""
        if (factor := self.clips.pop(param, None)) is not None and self.is_stored(param):
            with self._editing(param) as stored:
                stored.mul_(factor)

    def _own_copy(self, factor: Tensor) -> Tensor:
        """The user may change theirs before the update. A clip gives one for all gradients, which is copied once."""
        version, last = -1 if factor.is_inference() else edit_count(factor), self._last_factor
        if not (last and last[0] is factor and last[1] == version >= 0):
            last = factor, version, factor.detach().to(self._store.plan.device, torch.float32, copy=True)
        self._last_factor = last
        return last[2]

    def clamp(self, param: Param, unscale: Tensor, low: float, high: float) -> None:
        factor = _product(unscale, self.clip_of(param))
        assert factor is not None
        with self._editing(param) as stored:
            bounds = ((bound / factor).nan_to_num(0, torch.inf, -torch.inf).to(stored.dtype) for bound in (low, high))
            self._overwrite(stored, stored.clamp(*bounds))

    @contextmanager
    def _editing(self, param: Param) -> Iterator[Tensor]:
        yield (stored := self._reducer.editable(param))
        self._store.grad_storage[param.flat].put_back(param, stored)

    # On one rank

    def require_scale(self) -> None:
        if Flag.UNSCALED in self._losses.flags:
            raise RuntimeError(f"A backward ran without the loss scale, so p.grad has no right value. {SCALE_IT}")

    def is_stored(self, param: Param) -> bool:
        return self._buffer.holds(param)

    def factor_of(self, param: Param) -> Tensor | None:
        return _product(self._losses.unscale(), self.clip_of(param))

    def read(self, param: Param, editable: bool) -> Tensor:
        """The stored tensor itself if it can be. Unscaled, many gradients are too small for fp16, so those are fp32."""
        dtype = param.flat.specs.weights.dtype
        if dtype == torch.float16 and self._store.counters.loss_scale.is_on:
            dtype, param.tensor.grad_dtype = torch.float32, None
        if not self.is_stored(param):
            return torch.zeros_like(self._store.view(param), dtype=dtype)
        stored = self._reducer.editable(param) if editable else self._store.grad_storage[param.flat].fetched(param)
        return param.shaped(self._unscaled(param, stored).to(dtype))

    def note_view(self, param: Param, values: Tensor) -> None:
        self.views[param] = values
        if self.is_stored(param) and values.data_ptr() == self._store.grad_storage[param.flat].owned(param).data_ptr():
            self.aliased.add(param)

    def write(self, param: Param, values: Tensor) -> None:
        """Elements that read as they did keep what was rounded away for the reading."""
        with self._editing(param) as stored:
            if values.data_ptr() != stored.data_ptr() or values.stride() != param.strides:
                new = param.flattened(values, values.dtype, stored.device)
                is_same = new == self._unscaled(param, stored).to(new.dtype)
                self._overwrite(stored, stored.where(is_same, self.scaled(param, new)))

    def scaled(self, param: Param, values: Tensor) -> Tensor:
        return values if (factor := self.factor_of(param)) is None else values.float() / factor.float()

    def _unscaled(self, param: Param, stored: Tensor) -> Tensor:
        return stored if (factor := self.factor_of(param)) is None else stored.float() * factor.float()

    def _overwrite(self, stored: Tensor, new: Tensor) -> None:
        """Under a loss scale, an overflow must still skip the step."""
        stored.copy_(new.where(stored.isfinite(), stored) if self._store.counters.loss_scale.is_on else new)


def _product(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    return other if one is None else one if other is None else one * other
