"""What halfstep promises of one parameter's weight and master."""

import torch

_SMALLEST_FP16 = 2.0**-24


def weight_of(master, dtype):
    """In bf16 ties go away from zero, and in fp16 only zero gives zero."""
    if dtype == torch.bfloat16:
        master = ((master.view(torch.int32) + 0x8000) & ~0xFFFF).view(torch.float32)
    elif dtype == torch.float16:
        master = master.sign() * master.abs().clamp(min=_SMALLEST_FP16)
    return master.to(dtype, copy=True)


class Weight:
    """`value` is what the model holds, and an edit changes nothing else. `stored` is the master as last written."""

    def __init__(self, values, dtype, has_master):
        self.dtype, self.has_master = dtype, has_master and dtype != torch.float32
        self.aside = None  # the value and the stored master that the first load since a step replaced
        self.reset(values)

    def reset(self, values):
        self.stored = values.detach().to(torch.float32, copy=True)
        self.value = self.rounded(self.stored)

    def rounded(self, master):
        return weight_of(master, self.dtype) if self.has_master else master.to(self.dtype, copy=True)

    def master(self):
        value = self.value.float()
        if not self.has_master:
            return value.clone()
        if self.dtype == torch.float16:
            return torch.where(self.rounded(self.stored) == self.value, self.stored, value)
        low_bits = self.stored.view(torch.int32) - self.rounded(self.stored).float().view(torch.int32)
        return torch.where(
            (value != 0) & value.isfinite(), (value.view(torch.int32) + low_bits).view(value.dtype), value
        )

    def load(self, values, shards=1):
        """`load_state_dict` does not communicate, so each of the `shards` judges its own rows."""
        self.aside = value, stored = self.aside or (self.value, self.stored)
        self.reset(values)
        rows = (torch.atleast_1d(each).chunk(shards) for each in (self.value, value, self.stored, stored))
        for now, before, master, master_before in zip(*rows):
            has_same_bits = torch.equal(now, before) and torch.equal(now.signbit(), before.signbit())
            if values.dtype == self.dtype and has_same_bits:
                master.copy_(master_before)

    def refine(self, kept):
        """A master that was kept while nothing trained the weight counts where it still rounds to it."""
        if kept is not None and self.has_master:
            self.stored = torch.where(self.rounded(kept) == self.value, kept, self.stored)
