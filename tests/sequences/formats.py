"""How far a narrow format may move a value, from the formats' descriptions and without halfstep."""

import torch
from reference import ROUNDOFF

_SMALLEST_V = 2.0**-96


def _exponent(values):
    return values.double().frexp().exponent.double() - 1


def _gap(values, fraction_bits):
    """Between the floats around each of these non-negative values."""
    return torch.where(values > 0, 2 ** (_exponent(values) - fraction_bits), 0)


def packed_gap(key, size, stored):
    """Between the values that a packed moment of this `size` lies between. `stored` is the parameter's whole state."""
    if key == "momentum_buffer":
        return _gap(size, 7)
    if key == "exp_avg_sq":
        return _gap(size.clamp(min=_SMALLEST_V), 2)
    root = 2 ** ((_exponent(stored["exp_avg_sq"].clamp(min=_SMALLEST_V)) / 2).floor() + 1)
    return _gap(size + root / 32, 3)


def bf16_sum_error(terms, unit):
    """Of a sum of multiples of `unit`, in any order, that is rounded up or down once for each term."""
    size = sum(term.abs() for term in terms)
    if len(terms) == 1:
        return torch.zeros_like(size)
    return torch.where(size <= 256 * unit, 0, size * ((1 + 2 * ROUNDOFF["bf16"]) ** len(terms) - 1))
