"""The GPU programs for decision.py, which names and specifies each step of them."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from .. import decision
from ..decision import Given, Outcome, Reason, Scaler
from ..interface import Adam, Sgd
from .programs import (
    ACTIVE,
    AMSGRAD,
    BETA2,
    DECAY,
    EPS,
    FACTOR,
    FIRST_STEP,
    INFINITY,
    L2,
    LR,
    MOMENTUM,
    NESTEROV,
    REST1,
    REST2,
    ROOT_BIAS2,
    STEP_SIZE,
    UNDAMPED,
    constants,
)

BLOCK_SIZE = 256
BLOCK, UNUSED, ADAM_OPTIONS = constants(BLOCK_SIZE, decision.UNUSED, len(decision.ADAM_OPTIONS))
ADAM_COLUMNS, SGD_COLUMNS = constants(len(Adam), len(Sgd))
(
    COMMITS, HAS_GRADIENT, WEIGHTED, WEIGHT, COUNTS_LOSS, POSITION, CLIPPED, CLIP_FACTOR, SPIKE, EMA_REST, FP16,
    DYNAMIC, GROWTH_FACTOR, BACKOFF_FACTOR, GROWTH_INTERVAL, BACKOFF_AFTER, MIN_SCALE, LOWEST, HIGHEST, LIMITS,
) = constants(*Given)  # fmt: skip
SCALE, CLEAN_STEPS, OVERFLOWS, REFERENCE = constants(*Scaler)
SKIPPED, STUCK, SCALE_USED, UNSCALE, LOSS, REST_USED = constants(*Outcome)
_, FOR_NONFINITE, FOR_SPIKE, FOR_EMPTY = constants(*Reason)
CLIP_EPS = tl.constexpr(decision.CLIP_EPS)
LARGEST_FACTOR, UNDERFLOW = tl.constexpr(decision.LARGEST_FACTOR), tl.constexpr(decision.UNDERFLOW)


@triton.jit
def _sum(values, count):
    sums, done = tl.zeros([BLOCK], tl.float64), tl.zeros_like(count)
    while done < count:
        at = done + tl.arange(0, BLOCK)
        sums += tl.load(values + at, mask=at < count, other=0.0)
        done += BLOCK
    return tl.sum(sums)


@triton.jit(do_not_specialize=["ranks", "in_job", "loss_count", "weight_count"])
def tally(
    bad_weights, losses, weights, clip_squares, squares, given,
    own_squares, counted, clips, indices, own_losses, own_weights,
    ranks: tl.int64, in_job: tl.int64, loss_count: tl.int64, weight_count: tl.int64,
):  # fmt: skip
    """One instance for each clip. The first also does the rest."""
    clip, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    sums, done = tl.zeros([BLOCK], tl.float64), tl.zeros_like(in_job)
    while done < in_job:
        inside = done + lanes < in_job
        index = tl.load(indices + done + lanes, mask=inside, other=0)
        its_clip = tl.load(clips + index, mask=inside, other=UNUSED)
        used = its_clip != UNUSED
        square = tl.load(own_squares + index, mask=used, other=0.0) * tl.load(counted + index, mask=used, other=0.0)
        sums += tl.where(its_clip == clip, square, 0.0)
        if clip == 0:
            tl.store(squares + done + lanes, square, mask=inside)
        done += BLOCK
    tl.store(clip_squares + clip, tl.sum(sums))
    if clip == 0:
        loss, weight = _sum(own_losses, loss_count), tl.load(given + WEIGHT) + _sum(own_weights, weight_count)
        position = tl.where(tl.load(given + COUNTS_LOSS) != 0, tl.load(given + POSITION), -1.0)
        done = tl.zeros_like(in_job)
        while done < ranks:
            at = done + lanes
            tl.store(losses + at, tl.where(at == position, loss, 0.0), mask=at < ranks)
            tl.store(weights + at, tl.where(at == position, weight, 0.0), mask=at < ranks)
            done += BLOCK
        bad, done = tl.zeros([BLOCK], tl.float64), tl.zeros_like(in_job)
        while done < weight_count:
            value = tl.load(own_weights + done + lanes, mask=done + lanes < weight_count, other=0.0)
            bad += tl.where((value >= 0) & (value < INFINITY), 0.0, 1.0)
            done += BLOCK
        tl.store(bad_weights, tl.sum(bad))


@triton.jit(do_not_specialize=["ranks", "clip_count", "in_job"])
def decide(
    outcome, factors, bad_weights, losses, weights, clip_squares, squares, given, scaler,
    ranks: tl.int64, clip_count: tl.int64, in_job: tl.int64,
):  # fmt: skip
    scale, clean_steps = tl.load(scaler + SCALE), tl.load(scaler + CLEAN_STEPS)
    overflows, reference = tl.load(scaler + OVERFLOWS), tl.load(scaler + REFERENCE)
    weighted, fp16 = tl.load(given + WEIGHTED) != 0, tl.load(given + FP16) != 0
    weight, size = tl.where(tl.load(bad_weights) > 0, 0.0, _sum(weights, ranks)), ranks.to(tl.float64)
    inverse, per_rank = tl.where(weight > 0, 1 / weight, 0.0), weight / size
    unscale = tl.where(weighted, reference / scale * inverse, 1 / (scale * size))
    loss = _sum(losses, ranks)

    chosen, done = tl.where(tl.load(given + CLIPPED) != 0, clip_count - 1, -1), tl.zeros_like(clip_count)
    while done < clip_count:
        at = done + tl.arange(0, BLOCK)
        norm = tl.sqrt(tl.load(clip_squares + at, mask=at < clip_count, other=0.0)) * unscale
        limit = tl.load(given + LIMITS + at, mask=at < clip_count, other=0.0)
        clip = limit / (norm + tl.full([], CLIP_EPS, tl.float64))
        clip = tl.where(at == chosen, tl.load(given + CLIP_FACTOR), tl.where(clip > 1, 1.0, clip))
        tl.store(factors + at, clip * unscale, mask=at < clip_count)
        done += BLOCK

    square = _sum(squares, in_job)
    finite, spike = square < INFINITY, tl.sqrt(square) * unscale > tl.load(given + SPIKE)
    has_weight = (per_rank > 0) & (per_rank >= tl.where(fp16, reference * UNDERFLOW, 0.0)) & (unscale < LARGEST_FACTOR)
    counts = (tl.load(given + HAS_GRADIENT) != 0) & (has_weight | (weighted == 0))
    reason = tl.where(finite, tl.where(counts, tl.where(spike, FOR_SPIKE, 0), FOR_EMPTY), FOR_NONFINITE)

    commits = tl.load(given + COMMITS) != 0
    moves = commits & counts & (reason != FOR_SPIKE) & (tl.load(given + DYNAMIC) != 0)
    overflows = tl.where(moves, tl.where(finite, 0.0, overflows + 1), overflows)
    clean_steps = tl.where(moves, tl.where(finite, clean_steps + 1, 0.0), clean_steps)
    shrink = moves & (overflows >= tl.load(given + BACKOFF_AFTER))
    grow = moves & (clean_steps >= tl.load(given + GROWTH_INTERVAL))
    moved = tl.where(shrink, scale * tl.load(given + BACKOFF_FACTOR), scale)
    moved = tl.where(grow, moved * tl.load(given + GROWTH_FACTOR), moved)
    moved = tl.minimum(tl.maximum(moved, tl.load(given + LOWEST)), tl.load(given + HIGHEST))
    # The nearest power of two: from a fraction of sqrt(2) - 1 on, this carries into the exponent.
    power = ((per_rank.to(tl.int64, bitcast=True) + 0x95F619980C433) >> 52 << 52).to(tl.float64, bitcast=True)

    tl.debug_barrier()  # every thread has read the scaler
    tl.store(outcome + SKIPPED, reason.to(tl.float64))
    tl.store(outcome + STUCK, tl.where(shrink & (scale <= tl.load(given + MIN_SCALE)), 1.0, 0.0))
    tl.store(outcome + SCALE_USED, scale)
    tl.store(outcome + UNSCALE, unscale)
    tl.store(outcome + LOSS, tl.where(weighted, loss * inverse, loss / size))
    tl.store(outcome + REST_USED, tl.where(reason == 0, tl.load(given + EMA_REST), 0.0))
    tl.store(scaler + SCALE, tl.where(moves, moved, scale))
    tl.store(scaler + CLEAN_STEPS, tl.where(grow, 0.0, clean_steps))
    tl.store(scaler + OVERFLOWS, tl.where(shrink, 0.0, overflows))
    tl.store(scaler + REFERENCE, tl.where(commits & weighted & fp16 & (per_rank > 0), power, reference))


@triton.jit
def _bias(beta, steps):
    return 1 - tl.exp(steps * tl.log(beta))


@triton.jit(do_not_specialize=["count"])
def coefficients(outcome, factors, table, steps, clips, groups, values, count: tl.int64, WIDTH: tl.constexpr):
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = slot < count
    clip = tl.load(clips + slot, mask=inside, other=UNUSED)
    active = tl.where(tl.load(outcome + SKIPPED) == 0, clip != UNUSED, False)
    row = values + tl.load(groups + slot, mask=inside, other=0) * WIDTH
    out = table + slot * (ADAM_COLUMNS if WIDTH == ADAM_OPTIONS else SGD_COLUMNS)
    factor = tl.load(factors + clip, mask=active, other=0.0) * (1 - 2 * tl.load(row + WIDTH - 1))
    taken = tl.load(steps + slot, mask=inside, other=0.0)
    tl.store(out + ACTIVE, tl.where(active, 1.0, 0.0), mask=inside)
    tl.store(out + FACTOR, factor, mask=active)
    if WIDTH == ADAM_OPTIONS:
        beta1, beta2, lr = tl.load(row), tl.load(row + 1), tl.load(row + 2)
        decay, decoupled = tl.load(row + 4), tl.load(row + 5)
        tl.store(steps + slot, taken + 1, mask=active)
        tl.store(out + L2, decay * (1 - decoupled), mask=active)
        tl.store(out + DECAY, 1 - lr * decay * decoupled, mask=active)
        tl.store(out + REST1, 1 - beta1, mask=active)
        tl.store(out + BETA2, beta2, mask=active)
        tl.store(out + REST2, 1 - beta2, mask=active)
        tl.store(out + STEP_SIZE, lr / _bias(beta1, taken + 1), mask=active)
        tl.store(out + ROOT_BIAS2, tl.sqrt(_bias(beta2, taken + 1)), mask=active)
        tl.store(out + EPS, tl.load(row + 3), mask=active)
        tl.store(out + AMSGRAD, tl.load(row + 6), mask=active)
    else:
        momentum = tl.load(row + 1)
        tl.store(steps + slot, taken + 1, mask=active & (momentum != 0))
        tl.store(out + L2, tl.load(row + 3), mask=active)
        tl.store(out + LR, tl.load(row), mask=active)
        tl.store(out + MOMENTUM, momentum, mask=active)
        tl.store(out + UNDAMPED, 1 - tl.load(row + 2), mask=active)
        tl.store(out + FIRST_STEP, tl.where(taken == 0, 1.0, 0.0), mask=active)
        tl.store(out + NESTEROV, tl.load(row + 4), mask=active)
