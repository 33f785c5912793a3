"""The two sides of one sequence, as one rank holds them."""

import random

import harness
import pytest
from small import rank_and_world
from torch.distributed.tensor import DTensor

import halfstep
from sequences.model import Model
from sequences.oracle import Oracle
from sequences.settings import draw_group_moments, draw_options, draw_rules, packed_names, refused_at_stage_3


class Trial:
    def __init__(self, seed, directory, journal):
        self.rng, self.directory, self._journal = random.Random(seed), directory, journal
        self.rank, self.world = rank_and_world()
        twin = Model(seed)
        self.names = [name for name, _ in twin.named_parameters()]
        self.rules = draw_rules(self.rng, self.names)
        self.note(*self.rules)
        self.oracle = Oracle(twin, self.rules, self.world)
        self.saved = None  # the oracle's snapshot of the checkpoint in `directory`
        self.build(seed + self.rank)  # wrapping copies the first rank's weights
        self.wrap()

    def build(self, seed):
        self.model, self.shards = Model(seed).to(harness.device), {}
        self.stocks = [rule.build(self.model) for rule in self.rules]

    def wrap(self):
        """Settings that must be refused are tried too, and must leave no trace."""
        while True:
            options, group_moments = draw_options(self.rng), draw_group_moments(self.rng, self.rules)
            self.note(options, f"moments of the groups: {group_moments}")
            packed = packed_names(self.rules, options["moments"], group_moments)
            if not (refused := refused_at_stage_3(self.rules, options)) and packed is not None:
                break
            with pytest.raises(ValueError, match="zero_stage=3" if refused else "moments='packed'"):
                self._wrapper(options, group_moments)
        self.opt = self._wrapper(options, group_moments)
        self.sharded = self.model.is_anchored = options["zero_stage"] == 3 and self.world > 1
        self.shards = dict(self.model.named_parameters()) if self.sharded else {}
        self.oracle.wrap(options, packed)

    def _wrapper(self, options, group_moments):
        for group, own in zip([group for stock in self.stocks for group in stock.param_groups], group_moments):
            group.pop("moments", None)
            group.update({"moments": own} if own else {})
        return halfstep.Optimizer(self.model, self.stocks if len(self.stocks) > 1 else self.stocks[0], **options)

    def param(self, name):
        """After a forward without a backward, a sharded model shows the weights that it has gathered."""
        return self.shards[name] if name in self.shards else self.model.get_parameter(name)

    def weight(self, name):
        p = self.param(name).detach()
        return (p.full_tensor() if isinstance(p, DTensor) else p).to("cpu", copy=True)

    def set_trainable(self, name, trainable):
        self.param(name).requires_grad_(trainable)
        self.oracle.params[name].requires_grad_(trainable)

    def choose(self, what, choices):
        """Draw one of `choices`, and write it in the journal."""
        choice = self.rng.choice(list(choices))
        self.note(f"{what}: {choice}")
        return choice

    def note(self, *lines):
        for line in lines:
            print("   ", line, file=self._journal)
