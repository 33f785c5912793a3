"""From squared norms to each parameter's coefficients: the specification, for torch's arrays and numpy's alike.

Everything is fp64, and nothing is read on the host. A *clip* is a set of parameters that are clipped together: each
group has one, which it may leave empty, and the last holds all the others. `clips` gives each parameter's, or UNUSED.
"""

from enum import IntEnum, auto
from typing import Any, NamedTuple

UNUSED = -1
CLIP_EPS = 1e-6  # added to a norm, as in torch's clip_grad_norm_
LARGEST_FACTOR = 2.0**120  # beyond it the gradient has underflowed, and the factor is soon no fp32 number
UNDERFLOW = 2.0**-12  # under fp16, weights this far below their reference have flushed the gradient towards zero


class Given(IntEnum):
    """What the host tells the device. Each clip's limit follows."""

    COMMITS = 0  # this is a step, and not a question: the loss scale moves
    HAS_GRADIENT = auto()
    WEIGHTED = auto()
    WEIGHT = auto()  # the sum of this rank's weights that are numbers on the host
    COUNTS_LOSS = auto()  # no other rank reports this rank's losses
    POSITION = auto()  # among the data-parallel ranks
    CLIPPED = auto()  # `clip_grad_norm` has chosen the last clip's factor
    CLIP_FACTOR = auto()
    SPIKE = auto()  # a norm above this skips the step
    EMA_REST = auto()  # 1 - ema_decay
    FP16 = auto()
    DYNAMIC = auto()  # the rest are those of `LossScale`
    GROWTH_FACTOR = auto()
    BACKOFF_FACTOR = auto()
    GROWTH_INTERVAL = auto()
    BACKOFF_AFTER = auto()
    MIN_SCALE = auto()
    LOWEST = auto()
    HIGHEST = auto()
    LIMITS = auto()


class Scaler(IntEnum):
    """The loss scale's state."""

    SCALE = 0
    CLEAN_STEPS = 1
    OVERFLOWS = 2
    REFERENCE = 3  # under fp16 a weight is divided by this power of two near a rank's last total


class Outcome(IntEnum):
    SKIPPED = 0  # a `Reason`
    STUCK = 1  # the scale would have to shrink below its minimum
    SCALE = 2  # that this step used
    UNSCALE = 3  # turns the stored gradient into the true one
    LOSS = 4
    EMA_REST = 5  # 0 if the step is skipped


class Reason(IntEnum):
    NONE = 0
    NONFINITE = 1
    SPIKE = 2
    EMPTY = 3


class Totals(NamedTuple):
    """Views of one buffer. `tally` writes all but the first two, ranks add those up, and `decide` writes the two."""

    outcome: Any
    factors: Any  # by clip: the one number that unscales, averages and clips a gradient
    bad_weights: Any  # one count, of the weights that were negative or not finite
    losses: Any  # by data-parallel rank, each times its weight
    weights: Any
    clip_squares: Any
    squares: Any  # by index in the job, of the gradient as it is stored: scaled, and summed over ranks


class Tally(NamedTuple):
    """What a rank adds to the totals."""

    squares: Any  # by index on this rank
    counted: Any  # the same. Other copies count 0 times rather than not at all: 0 * inf is NaN, which still skips
    clips: Any  # the same, in int64
    indices: Any  # int64: for each parameter in the job its index on this rank, or one whose clip is UNUSED
    losses: Any
    weights: Any  # those that are on the device


class Slots(NamedTuple):
    """A flat buffer's part in a fused update, by slot."""

    coefficients: Any  # fp32, in the columns of `Adam` or `Sgd`. They are written
    steps: Any  # counted here
    clips: Any
    groups: Any  # int64: the row of `options`
    options: Any  # in the order of ADAM_OPTIONS or SGD_OPTIONS


ADAM_OPTIONS = ("beta1", "beta2", "lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")
SGD_OPTIONS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")


def tally(xp: Any, totals: Totals, given: Any, mine: Tally) -> None:
    def numbered(like: Any) -> Any:
        return xp.ones_like(like).cumsum(0) - 1

    squares = xp.where(mine.clips != UNUSED, mine.squares * mine.counted, 0)
    totals.squares[:] = squares[mine.indices]
    # Not index_add_, whose order of sums varies on a GPU.
    for first in range(0, len(totals.clip_squares), 64):
        some = totals.clip_squares[first : first + 64]
        some[:] = xp.where(mine.clips == (numbered(some) + first)[:, None], squares, 0).sum(1)
    is_mine = (numbered(totals.losses) == given[Given.POSITION]) & (given[Given.COUNTS_LOSS] != 0)
    totals.losses[:] = xp.where(is_mine, mine.losses.sum(), 0)
    totals.weights[:] = xp.where(is_mine, given[Given.WEIGHT] + mine.weights.sum(), 0)
    totals.bad_weights[:] = (~(xp.isfinite(mine.weights) & (mine.weights >= 0))).sum()


def decide(xp: Any, totals: Totals, given: Any, scaler: Any) -> None:
    (scale, clean_steps, overflows, reference), ranks = scaler, len(totals.losses)
    weighted, fp16 = given[Given.WEIGHTED] != 0, given[Given.FP16] != 0
    weight = xp.where(totals.bad_weights[0] > 0, 0, totals.weights.sum())
    inverse, per_rank = xp.where(weight > 0, 1 / weight, 0), weight / ranks
    unscale = xp.where(weighted, reference / scale * inverse, 1 / (scale * ranks))
    loss = xp.where(weighted, totals.losses.sum() * inverse, totals.losses.sum() / ranks)

    clips = (given[Given.LIMITS :] / (xp.sqrt(totals.clip_squares) * unscale + CLIP_EPS)).clip(max=1)
    clips[-1] = xp.where(given[Given.CLIPPED] != 0, given[Given.CLIP_FACTOR], clips[-1])
    totals.factors[:] = clips * unscale

    square = totals.squares.sum()
    overflow, spike = ~xp.isfinite(square), xp.sqrt(square) * unscale > given[Given.SPIKE]
    has_weight = (per_rank > 0) & ~(fp16 & (per_rank < reference * UNDERFLOW)) & (unscale < LARGEST_FACTOR)
    counts = (given[Given.HAS_GRADIENT] != 0) & (has_weight | ~weighted)
    reason = xp.where(counts, spike * Reason.SPIKE.value, Reason.EMPTY.value)
    reason = xp.where(overflow, Reason.NONFINITE.value, reason)

    commits = given[Given.COMMITS] != 0
    moves = commits & counts & (overflow | ~spike) & (given[Given.DYNAMIC] != 0)
    overflows = xp.where(moves, (overflows + 1) * overflow, overflows)
    clean_steps = xp.where(moves, (clean_steps + 1) * ~overflow, clean_steps)
    shrink = moves & (overflows >= given[Given.BACKOFF_AFTER])
    grow = moves & (clean_steps >= given[Given.GROWTH_INTERVAL])
    moved = xp.where(shrink, scale * given[Given.BACKOFF_FACTOR], scale)
    moved = xp.where(grow, moved * given[Given.GROWTH_FACTOR], moved).clip(given[Given.LOWEST], given[Given.HIGHEST])
    follows = commits & weighted & fp16 & (per_rank > 0)
    reference = xp.where(follows, xp.exp2(xp.round(xp.log2(per_rank))), reference)

    stuck, rest = shrink & (scale <= given[Given.MIN_SCALE]), given[Given.EMA_REST] * (reason == 0)
    totals.outcome[:] = xp.stack([reason, stuck, scale, unscale, loss, rest])
    scaler[:] = xp.stack([xp.where(moves, moved, scale), clean_steps * ~grow, overflows * ~shrink, reference])


def coefficients(xp: Any, totals: Totals, slots: Slots) -> None:
    """Also counts the step, in the slots that take one."""
    active = (slots.clips != UNUSED) & (totals.outcome[Outcome.SKIPPED] == 0)
    factor, steps = totals.factors[slots.clips], slots.steps
    options = slots.options[slots.groups].T
    if len(options) == len(ADAM_OPTIONS):
        beta1, beta2, lr, eps, decay, decoupled, amsgrad, maximize = options
        steps += active
        own = [decay * (1 - decoupled), 1 - lr * decay * decoupled, 1 - beta1, beta2, 1 - beta2]
        own += [lr / (1 - beta1**steps), xp.sqrt(1 - beta2**steps), eps, amsgrad]
    else:
        lr, momentum, dampening, decay, nesterov, maximize = options
        own = [decay, lr, momentum, 1 - dampening, steps == 0, nesterov]
        steps += active & (momentum != 0)
    slots.coefficients[:] = xp.stack([active, factor * (1 - 2 * maximize), *own], 1)
