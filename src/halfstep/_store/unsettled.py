"""Edits to an arena's weights that the next update has yet to make final.

Until then the stored masters stay as the last update left them, so an edit that is undone leaves no trace. Whether
it was undone takes no copy: an fp32 master rounds to its weight, and beside split masters there is a checksum.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.interface import Action, Kernels, Segment, Segments, Weights
from .._plan.arena import Arena, Code, Param, runs
from .._torch.tensors import bytes_in
from .buffer import Buffer


class _Loaded(NamedTuple):
    """What `load_state_dict` brought for the elements that this rank owns."""

    extra: Tensor | None  # on the host. None: the stored one holds
    checksum: Tensor
    weights: Tensor | None  # on the host, for a parameter whose edits are followed element by element


class Difference(NamedTuple):
    """How the weights that this rank owns differ."""

    from_update: bool
    from_load: bool


class Unsettled:
    def __init__(self, arena: Arena, weights: Buffer, extra: Buffer, kernels: Kernels) -> None:
        self._arena, self._weights, self._extra, self._kernels = arena, weights, extra, kernels
        self._split = extra.form.code is Code.LOW_BITS
        # By slot, of the owned weights as halfstep last wrote them. A fused update takes them as it writes.
        self.checksums = self._no_checksums() if self._split else None
        self._recount = True
        self._edited: set[Param] = set()  # since the load, if there was one
        self._loaded: dict[Param, _Loaded] = {}
        # A checksum cannot tell which elements were edited. Once an edit has stayed, a copy of the parameter's
        # weights can, so that a clamp after every step does not keep rounding the whole master.
        self._followed: dict[Param, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return bytes_in(list(self._followed.values()))

    def extra(self, param: Param, run: Segment) -> Tensor:
        """What makes masters of a run's weights as they are now."""
        loaded, weights = self._loaded.get(param), self._weights.get(param, run)
        if loaded is None or loaded.extra is None:
            extra = self._extra.get(param, run)
        else:
            extra = _part(loaded.extra, run).to(weights.device)
        if param not in self._edited:
            return extra
        if not self._split:
            return torch.where(extra.to(weights.dtype) == weights, extra, weights)
        before = self._followed.get(param) if loaded is None else loaded.weights
        if before is None:
            return torch.zeros_like(extra)
        return extra.masked_fill(_part(before, run).to(weights.device) != weights, 0)

    def compare(self, param: Param) -> Difference:
        """This waits for the device."""
        now, loaded = self.checksum(param, param.segments), self._loaded.get(param)
        from_load = loaded is not None and bool(now != loaded.checksum)
        if self.checksums is not None:
            return Difference(bool(now != self.checksums[param.slot]), from_load)
        return Difference(any(bool(self._changed(param, run).any()) for run in runs(param.segments)), from_load)

    def note(self, param: Param, difference: Difference, load_undone: bool) -> bool:
        """Take the verdict of all ranks. Returns whether anything is still unsettled."""
        if not difference.from_update and (difference.from_load or load_undone):
            self._loaded.pop(param, None)
        edited = difference.from_load if param in self._loaded else difference.from_update
        (self._edited.add if edited else self._edited.discard)(param)
        return edited or param in self._loaded

    def load(self, param: Param, extra: Tensor | None) -> None:
        """The weights have just been set, and `extra` goes with them."""
        weights = self._owned(param).cpu() if param in self._followed else None
        self._loaded[param] = _Loaded(
            None if extra is None else extra.cpu(), self.checksum(param, param.segments), weights
        )
        self._edited.discard(param)

    def settle(self) -> list[Param]:
        """Make the edits final. Returns the parameters of which much was edited, and not by a clamp or a mask."""
        rewritten = [param for param in self._edited if self._is_rewritten(param)]
        for param in {*self._edited, *self._loaded}:
            for run in runs(param.segments):
                self._extra.put(param, run, self.extra(param, run))
            if self._split and param in self._edited:
                self._followed[param] = self._owned(param)
            self._recount = True
        if self._recount:
            self.note_written()
        return rewritten

    def note_overwritten(self) -> None:
        """By a kernel that takes no checksum."""
        self._recount = True

    def note_written(self) -> None:
        """The weights and the stored masters agree again."""
        self._edited, self._loaded = set(), {}
        for param in self._followed:
            self._followed[param] = self._owned(param)
        if self._recount and self.checksums is not None:
            self.checksums.zero_()
            for segments in self._arena.updated:
                self._add_checksums(segments, self.checksums)
        self._recount = False

    def move(self, place: torch.device) -> None:
        self._followed = {param: weights.to(place) for param, weights in self._followed.items()}

    def snapshot(self) -> tuple[set[Param], dict[Param, _Loaded]]:
        return set(self._edited), dict(self._loaded)

    def restore(self, snapshot: tuple[set[Param], dict[Param, _Loaded]]) -> None:
        self._edited, self._loaded = snapshot

    def checksum(self, param: Param, segments: list[Segment]) -> Tensor:
        sums = self._no_checksums()
        for segment in segments:
            self._add_checksums(Segments([segment]), sums)
        return sums[param.slot].clone()

    def _no_checksums(self) -> Tensor:
        return torch.zeros(len(self._arena.params), dtype=torch.int32, device=self._weights.form.place)

    def _add_checksums(self, segments: Segments, sums: Tensor) -> None:
        self._kernels.update(
            Action.CHECKSUM, segments, Weights(self._weights.operand, prints=sums), self._weights.operand
        )

    def _owned(self, param: Param) -> Tensor:
        return param.owned_part(self._weights.part(param))

    def _changed(self, param: Param, run: Segment) -> Tensor:
        """Which elements differ from the last update's, for masters that can tell."""
        weights = self._weights.get(param, run)
        before = _part(self._followed[param], run) if self._split else self._extra.get(param, run)
        return before.to(weights.dtype).view(torch.int16) != weights.view(torch.int16)

    def _is_rewritten(self, param: Param) -> bool:
        if param in self._loaded or not param.segments or (self._split and param not in self._followed):
            return False
        run = next(runs(param.segments))  # a sample
        weights = self._weights.get(param, run)
        inside = (weights > weights.min()) & (weights < weights.max()) & (weights != 0)
        return int((self._changed(param, run) & inside).sum()) > max(4, run.length // 16)


def _part(owned: Tensor, run: Segment) -> Tensor:
    return owned.narrow(0, run.owned, run.length)
