"""The GPU back end: one launch for each call, however many segments it covers."""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from .._torch.tensors import upload
from . import Unavailable, triton_programs
from .compiled import CompiledKernels, Sum, Update, addresses, prepared, tabulate
from .interface import Operand, Segments
from .triton_programs import PIECE_SIZE, UPDATE_PIECE_SIZE


class _Plan(NamedTuple):
    """Launches that share one must not overlap, since they share its scratch space."""

    table: Tensor
    piece_rows: Tensor
    partials: Tensor  # each piece's sum of squares
    arrivals: Tensor  # how many of each segment's pieces have ended; zero between launches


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
    partials = torch.empty(len(rows), dtype=torch.float64, device=device)
    arrivals = torch.zeros(len(table), dtype=torch.int32, device=device)
    return _Plan(_upload(table, device), _upload(rows, device, torch.int32), partials, arrivals)


@prepared
def _table(operand: Operand, device: torch.device) -> Tensor:
    """Its int64 addresses, labelled with the type that they point to, for which Triton then compiles the program."""
    return _upload(addresses(operand), device).view(operand.dtype)


def _launch(program: Any, pieces: int, device: torch.device, *args: Any) -> None:
    warps = 4 if program is triton_programs.update else 8
    try:
        with torch.cuda.device(device.index if device.type == "cuda" else -1):  # -1: in the interpreter
            # No fused multiply-add: a program's two copies must round alike, or layout would matter.
            program[(pieces,)](*args, num_warps=warps, enable_fp_fusion=False)
    except Exception as error:  # Triton raises before it queues the program, never after
        raise Unavailable from error


class TritonKernels(CompiledKernels):
    description = f"Triton {triton.__version__}, the default on CUDA"

    def _run_combine(self, out: Tensor, a: Tensor, b: Tensor | None, length: int) -> None:
        _launch(triton_programs.combine, -(-length // PIECE_SIZE), out.device, out, a, b, length)

    def _run_sum(self, segments: Segments, call: Sum) -> None:
        grad, parts, squares, add, draw = call
        plan = _plan(segments, PIECE_SIZE, squares.device)
        ranks, stride = (0, 0) if parts is None else parts.shape
        args = (*plan, squares, _table(grad, squares.device), parts, ranks, stride, int(add), draw)
        _launch(triton_programs.sum_pieces, len(plan.piece_rows), squares.device, *args)

    def _run_update(self, segments: Segments, update: Update, device: torch.device) -> None:
        plan = _plan(segments, UPDATE_PIECE_SIZE, device)
        tables = [_table(operand, device) for operand in update.operands]
        variant = (int(update.action), int(update.format), update.states)
        draws = (update.draw, update.state_draw)
        args = (plan.table, plan.piece_rows, *draws, update.coefficients, update.prints, *tables, *variant)
        _launch(triton_programs.update, len(plan.piece_rows), device, *args)

    def _run_checksum(self, segments: Segments, weights: Operand, prints: Tensor) -> None:
        plan = _plan(segments, PIECE_SIZE, prints.device)
        args = (plan.table, plan.piece_rows, _table(weights, prints.device), prints)
        _launch(triton_programs.checksum, len(plan.piece_rows), prints.device, *args)
