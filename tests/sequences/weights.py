"""What the manual promises of one parameter's weight and master, from one update to the next."""

import torch


class Weight:
    """`value` is what the model holds, and `settled` the master that the last update left."""

    def __init__(self, master, dtype, has_master):
        self.dtype, self.has_master = dtype, has_master and dtype != torch.float32
        self._edit_has_stayed = False
        self.reset(master)

    def reset(self, master):
        self.value = self.rounded(master.detach())
        self.settled = master.detach().clone() if self.has_master else self.value.float()
        self._loads, self._loaded_over_a_change, self._load_was_undone = [], False, False

    def rounded(self, master):
        if self.has_master and self.dtype == torch.bfloat16:  # ties go away from zero
            master = ((master.view(torch.int32) + 0x8000) & ~0xFFFF).view(torch.float32)
        return master.to(self.dtype, copy=True)

    def write(self, value):
        self._load_was_undone |= bool(self._loads) and self._holds(self.settled)
        self.value = value.clone()

    def load(self, values):
        self._load_was_undone = False
        self._loaded_over_a_change = bool(self._loads) or not self._holds(self.settled)
        self._loads.append(values.detach().clone())
        self.value = self.rounded(values.detach().float())

    def settle(self, master):
        self._edit_has_stayed |= not any(map(self._holds, [self.settled, *self._loads[-1:]]))
        self.reset(master)

    def masters(self):
        """What a read may show. Each element comes from one of these, and usually there is only one."""
        if not self.has_master:
            return [self.value.float()]
        wide = [values for values in self._loads if values.dtype == torch.float32]
        if self._holds(self.settled):  # nobody can tell whether a load that changed no weight was undone
            return [self.settled, *filter(self._holds, wide)]
        if not self._loads:
            rounds_all = self.dtype == torch.bfloat16 and not self._edit_has_stayed
            return [self.value.float() if rounds_all else self._where_unchanged(self.settled)]
        # An edit may happen to repeat an undone load, which is forgotten only if something looked in between.
        if self._holds(last := self._loads[-1]) and not self._load_was_undone:
            if last.dtype == torch.float32:
                return [last]
            if not self._loaded_over_a_change:
                return [self._where_unchanged(self.settled)]
        return self._any_master()  # the manual does not say which of several changes in a row an element follows

    def masters_without_asking(self):
        """The same, when each rank judges only the part that it owns."""
        return self.masters() + ([self._where_unchanged(self.settled)] if self.has_master else [])

    def _any_master(self):
        """The weight itself, or a master that it has had since the last update and that still rounds to it."""
        return [self.value.float(), *(self._where_unchanged(each.float()) for each in (self.settled, *self._loads))]

    def _holds(self, master):
        return torch.equal(self.rounded(master.float()), self.value)

    def _where_unchanged(self, master):
        return torch.where(self.rounded(master) == self.value, master, self.value.float())
