"""Which ranks' gradients have left them in this step, which decides who may discard alone."""


class Rounds:
    def __init__(self, world, stage):
        self._ranks, self._every_backward = set(range(world)), stage >= 2
        self.senders = set()  # have sent something that is not discarded
        self.spent = False  # every rank has sent its one round, so what comes now waits
        self.unsure = False  # others may have sent too
        self.cleared = set()  # names whose p.grad all ranks have set to None
        self.failed = set()  # their last backward began a round and failed, and their next skip() stands for it

    @property
    def even(self):
        return self.senders == self._ranks or not (self.senders or self.unsure)

    def backward(self, rank, sync):
        self.failed.discard(rank)
        if self._every_backward or (sync and not self.spent):
            self.senders.add(rank)

    def meet(self):
        """In a collective call, ranks join a round that another has begun."""
        self.failed = set()
        if self.senders:
            self.reduce()

    def reduce(self):
        self.senders = set(self._ranks)

    def discard(self):
        """On all ranks."""
        self.spent |= self.senders == self._ranks
        self.senders = set()
