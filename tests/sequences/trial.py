"""The two sides of one sequence, as one rank holds them."""

import harness
import pytest
from torch.distributed.tensor import DTensor

import halfstep
from sequences.model import Model
from sequences.oracle import Oracle
from sequences.running import Draws
from sequences.settings import ARRIVALS, draw_group_moments, draw_options, draw_rules, packed_names, refused_at_stage_3


class Trial(Draws):
    def __init__(self, seed, directory, journal):
        super().__init__(seed, journal)
        self.directory, self.sharded = directory, False
        twin = Model(seed)
        self.names = [name for name, _ in twin.named_parameters()]
        self.rules = draw_rules(self.rng, self.names)
        self.note(*self.rules)
        self.oracle = Oracle(twin, self.rules, self.world)
        self.saved = None  # the oracle's snapshot of the checkpoint in `directory`
        self.build(seed + self.rank)  # wrapping copies the first rank's weights
        self.freeze_at_most_one()
        self.wrap(self.cast(self.oracle.params))

    def build(self, seed):
        self.model, self.shards = Model(seed).to(harness.device), {}
        self.stocks = [rule.build(self.model) for rule in self.rules]

    def freeze_at_most_one(self):
        frozen = self.choose("frozen", [None] * len(self.names) + self.names)
        for name in self.names:
            self.set_trainable(name, name != frozen)

    def cast(self, weights):
        """The model, which is not wrapped and holds these `weights`. Returns what becomes of them."""
        self.model.to(dtype := self.choose("arrives in", ARRIVALS))
        return {name: weight.detach().to(dtype) for name, weight in weights.items()}

    def wrap(self, arriving, again=False):
        """Settings that must be refused are tried too, and must leave no trace. `again` repeats the last ones."""
        while True:
            options = draw_options(self.rng, **{"zero_stage": 3} if self.shards else {})
            group_moments = draw_group_moments(self.rng, self.rules)
            if again:
                options, group_moments = self._settings
            self.note(options, f"moments of the groups: {group_moments}")
            packed = packed_names(self.rules, options["moments"], group_moments)
            if not (refused := refused_at_stage_3(self.rules, options)) and packed is not None:
                break
            with pytest.raises(ValueError, match="zero_stage=3" if refused else "moments='packed'"):
                self._wrapper(options, group_moments)
        self.opt, self._settings = self._wrapper(options, group_moments), (options, group_moments)
        self.sharded = self.model.is_anchored = options["zero_stage"] == 3 and self.world > 1
        self.shards = dict(self.model.named_parameters()) if self.sharded else {}
        self.oracle.wrap(options, packed, arriving)
        self._messages = 0

    def _wrapper(self, options, group_moments):
        for group, own in zip([group for stock in self.stocks for group in stock.param_groups], group_moments):
            group.pop("moments", None)
            group.update({"moments": own} if own else {})
        return halfstep.Optimizer(self.model, self.stocks if len(self.stocks) > 1 else self.stocks[0], **options)

    @property
    def rounds(self):
        """The oracle's, told whether some collective call has been made, as many checks do."""
        before, self._messages = self._messages, self.opt._engine.accumulation.messenger.count
        if self._messages != before:
            self.oracle.rounds.meet()
        return self.oracle.rounds

    @property
    def sends_in_every_backward(self):
        return self.oracle.options["zero_stage"] == 2 and self.world > 1

    @property
    def sends_together(self):
        """Unlike NCCL's, the harness's wait() blocks the host. So on its GPU no rank can send before the others do."""
        is_on_gpu = harness.device.type == "cuda" and self.world > 1 and not self.sharded
        return self.sends_in_every_backward or is_on_gpu

    def param(self, name):
        """After a forward without a backward, a sharded model shows the weights that it has gathered."""
        return self.shards[name] if name in self.shards else self.model.get_parameter(name)

    def weight(self, name):
        p = self.param(name).detach()
        return (p.full_tensor() if isinstance(p, DTensor) else p).to("cpu", copy=True)

    def set_trainable(self, name, trainable):
        self.param(name).requires_grad_(trainable)
        self.oracle.params[name].requires_grad_(trainable)
