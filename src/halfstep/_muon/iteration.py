"""The Newton-Schulz iteration, which brings a matrix's singular values near 1, on batches of wide matrices."""

from collections.abc import Sequence

import torch
from torch import Tensor, baddbmm

Triple = tuple[float, float, float]  # one step maps each singular value s to a s + b s**3 + c s**5

# From Polar Express, by Amsel, Persson, Musco and Gower (arXiv 2505.16932).
_POLAR_EXPRESS = (
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
)
_SAFETY = 1.05  # rounding may lift a singular value above the range that its step was fitted to
POLAR_EXPRESS = tuple((a / _SAFETY, b / _SAFETY**3, c / _SAFETY**5) for a, b, c in _POLAR_EXPRESS)


def direct(x: Tensor, steps: Sequence[Triple]) -> Tensor:
    for a, b, c in steps:
        gram = x @ x.mT
        x = baddbmm(x, baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def on_the_gram(x: Tensor, steps: Sequence[Triple]) -> Tensor:
    """The same polynomials, with most products among the smaller, square Gram matrices."""
    for stretch in _stretches(steps):
        gram, total = x @ x.mT, None
        for number, (a, b, c) in enumerate(stretch, 1):
            rest = baddbmm(gram, gram, gram, beta=b, alpha=c)  # this step's factor, less a times the identity
            if total is None:
                total = rest.clone()
                total.diagonal(dim1=1, dim2=2).add_(a)
            else:
                total = baddbmm(total, total, rest, beta=a)
            if number < len(stretch):
                half = baddbmm(gram, gram, rest, beta=a)
                gram = baddbmm(half, rest, half, beta=a)
        assert total is not None
        x = total @ x
    return x


def cheapest(x: Tensor, steps: Sequence[Triple]) -> Tensor:
    rows, columns = x.shape[1:]
    return on_the_gram(x, steps) if 2 * columns > 3 * rows else direct(x, steps)


def products(rows: int, columns: int) -> int:
    """The multiplications of `cheapest`, in five steps."""
    short, long = sorted((rows, columns))
    return short * short * min(10 * long + 5 * short, 4 * long + 14 * short)


def _stretches(steps: Sequence[Triple]) -> list[Sequence[Triple]]:
    """Rounding gives the Gram matrix negative eigenvalues, which grow. So it is formed anew after 2 or 3 steps."""
    return [part for part in (steps[:2], *(steps[at : at + 3] for at in range(2, len(steps), 3))) if part]


def exact_type(device: torch.device) -> torch.dtype:
    """The fastest with more bits than bf16. Nearly all CPUs emulate fp16."""
    return torch.float16 if device.type == "cuda" else torch.float32
