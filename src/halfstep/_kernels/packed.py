"""Both of Adam's moments in one 16-bit word, with no blocks and no scales: the specification, in plain torch.

| Bits    | Hold                                                                                         |
|---------|----------------------------------------------------------------------------------------------|
| 15      | the sign of m                                                                                |
| 14 to 6 | v, as an unsigned float with 7 bits of exponent and 2 of fraction: 2**-96 to 1.75 * 2**31    |
| 5 to 0  | the ratio `|m| / root`, as the float `ratio + 2**-5` with 3 bits of each: 0 to `MAX_RATIO`   |

`root` is the first power of two above the square root of the stored v. So no square root or division is needed, and
rounding v down cannot push the ratio out of range. The code works on `|m| + offset`, where `offset = root * 2**-5`.

An update works on unrounded fp32 moments, so the range limits only what the next step remembers. Outside it:

- **v under 2**-96** (gradients under 4e-15) is raised to that. This can only shorten a step, and m is never left
  without a v to divide it, whatever `eps` is. An update reads even the word 0 so; `unpack_moments` gives zeros for it.
- **v over the top** (gradients that stay over 6e4) is lowered to it, and m shrinks with its root, so a spike is
  forgotten sooner. While gradients stay that large, steps are longer than fp32's, as if v had just been reset.
- **A ratio over `MAX_RATIO`** is lowered to it and keeps its sign, which shortens steps. See `holds_ratio`.
- **inf or NaN** in either is stored as m = 0 beside the largest v, which all but stops the element. No word is
  non-finite, but nothing is hidden: that update writes the weight that it would with fp32 moments.

So whatever was stored, the |m| that is read back is under `2 * MAX_RATIO * sqrt(v)`.
"""

import math

import torch
from torch import Tensor

MAX_RATIO = 7.5 - 2**-5
V_ZERO, OFFSET_ZERO = (127 - 96) << 23, (127 - 47 - 5) << 23  # the fp32 bits of the smallest v, and of its offset
NON_FINITE = 0x7FC0


def _float(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def _pack(m: Tensor, v: Tensor, v_nudge: Tensor | int, m_nudge: Tensor | int) -> Tensor:
    """The nudges are added to the bits that are dropped: 21 of v's, and 20 of m's."""
    code = (v.view(torch.int32).clamp(min=V_ZERO) - V_ZERO + v_nudge) >> 21
    offset = (code >> 3 << 23) + OFFSET_ZERO
    size = ((m.abs() + _float(offset)).view(torch.int32) - offset + m_nudge) >> 20
    word = ((m.view(torch.int32) >> 16) & -0x8000) | (code.clamp(max=511) << 6) | size.clamp(max=63)
    return word.masked_fill(~((v < math.inf) & (m.abs() < math.inf)), NON_FINITE).to(torch.int16)


def pack_moments(m: Tensor, v: Tensor) -> Tensor:
    """The nearest int16 words. What `unpack_moments` gave becomes the word that it came from."""
    return _pack(m.float(), v.float(), 1 << 20, 1 << 19)


def pack_stochastically(m: Tensor, v: Tensor, noise: Tensor) -> Tensor:
    """Without bias, from 32 random bits each. The bits that both use are v's last 9, which decide once in 4,096."""
    return _pack(m, v, (noise >> 11).int(), (noise & 0xFFFFF).int())


def moments_to_update(words: Tensor) -> tuple[Tensor, Tensor]:
    """m and v in fp32, as an update reads them: v is never 0, and m never -0."""
    word = words.int()
    offset = ((word << 14) & -0x60800000) + OFFSET_ZERO  # with m's sign
    return _float(offset + ((word & 63) << 20)) - _float(offset), _float(((word & 0x7FC0) << 15) + V_ZERO)


def unpack_moments(words: Tensor) -> tuple[Tensor, Tensor]:
    """m and v in fp32, distinct for every word."""
    m, v = moments_to_update(words)
    return m.copysign(words), v.masked_fill(words == 0, 0)


def holds_ratio(beta1: float, beta2: float) -> bool:
    """Whether the largest |m| / sqrt(v) that any gradients can give fits. With `beta1` 0, the stored m is not used."""
    if beta1 == 0:
        return True
    # By Cauchy-Schwarz its square is (1 - beta1)**2 / (1 - beta2) times the sum of all powers of beta1**2 / beta2.
    return beta1**2 < beta2 and (1 - beta1) ** 2 <= MAX_RATIO**2 * (1 - beta2) * (1 - beta1**2 / beta2)
