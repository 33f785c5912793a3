"""Compares the wrapper with the oracle.

Sums of gradients are exact, so the two differ only in how they round in fp32 from there on. After each step the oracle
takes over the wrapper's masters. Errors therefore pile up in optimizer state alone, and whatever is not a step must
leave the masters equal bit for bit.

Packed moments and sums in bf16 widen no tolerance. What they round is held to its format's bound and then taken over
too, so each step is judged as strictly as any other.
"""

import math

import pytest
import torch
from reference import ROUNDOFF

from sequences.formats import packed_gap

# Either side rounds up to 16 times on the way from a sum to a weight: 3 to average it, 4 to clip, 9 in Adam.
STEP_ERROR = 2 * 16 * ROUNDOFF["fp32"]
# The oracle divides; the wrapper may multiply by a rounded inverse, and again to unscale.
GRADIENT_ERROR = 4 * ROUNDOFF["fp32"]


def weight_tolerance(oracle, name):
    """This step's roundings, and those that every step so far has left in the state."""
    return STEP_ERROR * (float(oracle.params[name].detach().abs().max()) + oracle.steps * oracle.largest_move)


def state_tolerance(oracle, expected):
    """State sums gradients or their squares, and a sum's error is relative to its largest term."""
    largest = max(float(expected.abs().max()), oracle.largest_gradient, oracle.largest_gradient**2)
    return STEP_ERROR * oracle.steps * largest


def same(what, actual, expected, atol=0.0, rtol=0.0):
    if torch.is_tensor(actual) and actual.dtype == expected.dtype and torch.equal(actual.cpu(), expected):
        return  # much faster
    torch.testing.assert_close(
        actual, expected, atol=atol, rtol=rtol, check_device=False, msg=lambda text: f"{what}: {text}"
    )


def norm(what, actual, expected):
    if math.isfinite(expected):
        assert float(actual) == pytest.approx(expected, rel=STEP_ERROR, abs=0), what
    else:
        assert not math.isfinite(actual), what


def report(actual, expected):
    assert (actual.skipped, actual.loss_scale) == (expected.skipped, expected.loss_scale)
    assert actual.reason == expected.reason
    assert set(actual.nonfinite) == expected.nonfinite
    if expected.grad_norm is not None:
        norm("last_step.grad_norm", actual.grad_norm, expected.grad_norm)
    if expected.loss is not None:
        assert actual.loss == pytest.approx(expected.loss, rel=GRADIENT_ERROR, abs=0, nan_ok=True), "last_step.loss"


def gradient(name, actual, expected):
    if expected is None:
        assert actual is None, f"{name} has a gradient"
    elif expected.isfinite().all():
        same(f"gradient of {name}", actual, expected, rtol=GRADIENT_ERROR)
    else:
        assert not actual.isfinite().all(), f"the gradient of {name} is finite"


def _within(what, actual, expected, bound):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    off = ~((actual.double() - expected.double()).abs() <= bound)
    assert not off.any(), f"{what}: {actual[off]} is further than {bound[off]} from {expected[off]}"


def take_rounded_gradients(t):
    """The wrapper is read only where `grad_dtype` cannot hold some partial sum."""
    if t.oracle.options["grad_dtype"] is None or t.oracle.skippers:
        return
    for name, expected in t.oracle.gradients().items():
        if name in t.oracle.window.rounded | t.oracle.window.clamped or not expected.isfinite().all():
            continue
        if (bound := t.oracle.rounding_error(name)).any():
            actual = t.opt.full_grad(t.param(name)).to("cpu", copy=True)
            _within(f"bf16 gradient of {name}", actual, expected, bound + GRADIENT_ERROR * expected.abs())
            t.oracle.window.rounded[name] = torch.empty_like(expected).copy_(actual)


def take_packed(t, names, nearest=False):
    """A step stores either neighbour of each moment. Wrapping and loading store the `nearest`."""
    for name in sorted(t.oracle.packed.intersection(names)):
        stored = {key: value.cpu() for key, value in t.opt.full_state(t.param(name)).items()}
        for key, expected in t.oracle.state(name).items():
            if key != "step":
                slack = state_tolerance(t.oracle, expected)
                gap = packed_gap(key, expected.abs() + slack, stored)
                _within(f"packed {key} of {name}", stored[key], expected, gap / (2 if nearest else 1) + slack)
                expected.copy_(stored[key])
        state(t, name, stored)


def state(t, name, actual):
    expected = t.oracle.state(name)
    assert actual.keys() == expected.keys(), f"state of {name}"
    for key, value in expected.items():
        exact = key == "step" or name in t.oracle.packed
        same(f"{key} of {name}", actual[key], value, 0.0 if exact else state_tolerance(t.oracle, value))


def weights(t, moved=()):
    """Compare weights and masters. Those that a step has just `moved` may differ, and the oracle takes them over."""
    # Read first: with overlap_gather each use must wait by itself, and export would wait for all.
    seen = {name: t.weight(name) for name in t.names}
    exported = t.opt.export(rank0_only=False)
    for name, weight in t.oracle.weights.items():
        if name in moved:
            _updated(t.oracle, name, exported[name])
            weight.reset(exported[name])
        same(f"master of {name}", exported[name], weight.master())
        same(f"weight {name}", seen[name], weight.value)
    t.oracle.read_masters()
    assert t.model.count.item() == t.oracle.counts[t.rank]
    assert t.opt.loss_scale == t.oracle.scale.value


def average(t):
    """The wrapper's own, if it keeps one. Each step and each load is judged from the one before."""
    if t.oracle.options["ema_decay"]:
        exported = t.opt.export(ema=True, rank0_only=False)
        return {name: exported[name] for name in t.oracle.trained}
    return None


def note_averages(t):
    """Before they are saved, or left for the next wrapper. None stands for one that nothing is promised of."""
    oracle, averages = t.oracle, average(t)
    frozen = {
        name: value if averages else None for name, value in oracle.averages.items() if name not in oracle.trained
    }
    # Until its first update an average is the master itself, and follows it.
    oracle.averages = frozen | {
        name: (value, torch.equal(value, oracle.weights[name].master())) for name, value in (averages or {}).items()
    }


def averages_go_on(t, names):
    for name, actual in (average(t) or {}).items():
        master = t.oracle.weights[name].master()
        if name in names and (noted := t.oracle.averages.get(name, (master, True))):
            expected, may_follow = noted
            if not (may_follow and torch.equal(actual, master)):
                same(f"average of {name} that goes on", actual, expected)


def moved_average(t, before, skipped):
    for name, actual in (average(t) or {}).items():
        master, rest = t.oracle.params[name].detach(), 0 if skipped else 1 - t.oracle.options["ema_decay"]
        tolerance = GRADIENT_ERROR * float(master.abs().max() + before[name].abs().max())
        same(f"average of {name}", actual, before[name].lerp(master, rest), atol=tolerance)


def full_param(t, name):
    same(f"master of {name}", t.opt.full_param(t.param(name)), t.oracle.weights[name].master())


def _updated(oracle, name, master):
    expected, tolerance = oracle.params[name].detach(), weight_tolerance(oracle, name)
    if oracle.weights[name].has_master or oracle.dtype(name) == torch.float32:
        same(f"updated master of {name}", master, expected, atol=tolerance)
        return
    weight = master.to(oracle.dtype(name))
    below, above = (weight.nextafter(torch.full_like(weight, end)).float() for end in (-math.inf, math.inf))
    neighbours = (below < expected + tolerance) & (expected - tolerance < above)
    assert neighbours.all(), f"{name}: {expected[~neighbours]} was rounded to {master[~neighbours]}"


def unwrapped(t, with_state):
    for name, expected in t.oracle.params.items():
        actual = t.param(name)
        same(f"unwrapped {name}", actual.detach(), expected.detach())
        assert (actual.stride(), actual.requires_grad) == (expected.stride(), expected.requires_grad), name
        if not with_state:
            continue
        held = [stock.state[actual] for stock in t.stocks if stock.state.get(actual)]
        owners = [bool(twin.state.get(expected)) for twin in t.oracle.optimizers]
        assert [bool(stock.state.get(actual)) for stock in t.stocks] == owners, f"state of {name}"
        state(t, name, held[0] if held else {})
