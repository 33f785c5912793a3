"""The GPU back end: one launch for each call, however many segments it covers."""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from ..._utils.pinned import address_on_device
from ..._utils.uploads import upload
from .. import Unavailable
from ..compiled import CompiledKernels, Sum, Update, prepared, tabulate
from ..decision import Slots, Tally, Totals
from ..interface import Draw, Operand, Segments
from . import decision, programs
from .programs import PIECE_SIZE, UPDATE_PIECE_SIZE


class _Plan(NamedTuple):
    table: Tensor
    piece_rows: Tensor


def _upload(array: np.ndarray, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    try:
        return upload(array, device, dtype)
    except torch.OutOfMemoryError:  # may pass, so it is no reason to give up on Triton
        raise
    except RuntimeError as error:  # memory cannot be pinned
        raise Unavailable from error


@prepared
def _plan(segments: Segments, piece_size: int, device: torch.device) -> _Plan:
    table, rows = tabulate(segments.rows, piece_size)
    return _Plan(_upload(table, device), _upload(rows, device, torch.int32))


@prepared
def _scratch(segments: Segments, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each piece's sum of squares, and how many of each segment's pieces have ended, which is zero between launches.

    So two sums over the same segments must not overlap.
    """
    table, piece_rows = _plan(segments, PIECE_SIZE, device)
    return table.new_empty(len(piece_rows), dtype=torch.float64), table.new_zeros(len(table), dtype=torch.int32)


@prepared
def _table(operand: Operand, device: torch.device) -> Tensor:
    """Its int64 addresses, labelled with the type that they point to, for which Triton then compiles the program."""
    if operand.table is not None:
        return operand.table.view(operand.dtype)
    if operand.device in (device, None):
        return _upload(operand.addresses, device).view(operand.dtype)
    try:
        addresses = [0 if tensor is None else address_on_device(tensor) for tensor in operand.tensors]
    except OSError as error:
        raise Unavailable from error
    return _upload(np.array(addresses), device).view(operand.dtype)


def _number(draw: Draw) -> int:
    return -draw.data_ptr() if isinstance(draw, Tensor) else draw


def _launch(program: Any, pieces: int, device: torch.device, *args: Any) -> None:
    warps = 8 if program in (programs.combine, programs.sum_pieces) else 4
    try:
        with torch.cuda.device(device.index if device.type == "cuda" else -1):  # -1: in the interpreter
            # No fused multiply-add: a program's two copies must round alike, or layout would matter.
            # The hashes wrap on purpose, which TRITON_DEBUG=1 would otherwise take for a fault.
            program[(pieces,)](*args, num_warps=warps, enable_fp_fusion=False, sanitize_overflow=False)
    except Exception as error:  # Triton raises before it queues the program, never after
        raise Unavailable from error


class TritonKernels(CompiledKernels):
    description = f"Triton {triton.__version__}, the default on CUDA"

    def _run_combine(self, out: Tensor, a: Tensor, b: Tensor | None, length: int) -> None:
        _launch(programs.combine, -(-length // PIECE_SIZE), out.device, out, a, b, length)

    def _run_sum(self, segments: Segments, call: Sum) -> None:
        grad, parts, squares, add, draw = call
        plan = _plan(segments, PIECE_SIZE, squares.device)
        ranks, stride = (0, 0) if parts is None else parts.shape
        scratch, table = _scratch(segments, squares.device), _table(grad, squares.device)
        args = (*plan, *scratch, squares, table, parts, ranks, stride, int(add), _number(draw))
        _launch(programs.sum_pieces, len(plan.piece_rows), squares.device, *args)

    def _run_update(self, segments: Segments, update: Update, device: torch.device) -> None:
        plan = _plan(segments, UPDATE_PIECE_SIZE, device)
        tables = [_table(operand, device) for operand in update.operands]
        variant = (int(update.action), int(update.format), update.states)
        draws = (_number(update.draw), _number(update.state_draw))
        args = (plan.table, plan.piece_rows, *draws, update.coefficients, update.rest, *tables, *variant)
        _launch(programs.update, len(plan.piece_rows), device, *args)

    def tally(self, totals: Totals, given: Tensor, mine: Tally) -> None:
        counts = map(len, (totals.losses, totals.squares, mine.losses, mine.weights))
        _launch(decision.tally, len(totals.clip_squares), given.device, *totals[2:], given, *mine, *counts)

    def decide(self, totals: Totals, given: Tensor, scaler: Tensor) -> None:
        counts = map(len, (totals.losses, totals.factors, totals.squares))
        _launch(decision.decide, 1, given.device, *totals, given, scaler, *counts)

    def coefficients(self, totals: Totals, slots: Slots) -> None:
        count, width = len(slots.steps), slots.options.shape[1]
        blocks = -(-count // decision.BLOCK_SIZE)
        _launch(decision.coefficients, blocks, slots.steps.device, *totals[:2], *slots, count, width)
