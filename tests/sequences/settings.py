"""Draws what a sequence runs with."""

from dataclasses import dataclass

import torch
from small import STAGES, TINY_BUCKETS

import halfstep

# The wrapper's options. They are drawn again at every wrap, so checkpoints and state cross between them.
OPTIONS = {
    "precision": ("fp32", "bf16", "bf16", "fp16"),
    "storage": ("auto", "auto", "master", "master", "fp32", "stochastic"),
    "zero_stage": (*STAGES, 3),
    "keep_fp32": ((), (), ("vector",), ("matrix", "linear.bias")),
    "loss_scale": (
        None,
        8.0,
        halfstep.LossScale(init_scale=64.0, growth_interval=2, max_scale=256.0),
        halfstep.LossScale(init_scale=16.0, growth_factor=4.0, growth_interval=3, backoff_after=2, max_scale=256.0),
    ),
    "max_grad_norm": (None, 0.5, 4.0),
    "reduce_dtype": (None, None, torch.float32, torch.bfloat16, torch.float16),
    "bucket_mb": (None, TINY_BUCKETS, 3 * TINY_BUCKETS),
    "fuse_wgrad": (False, True),
    "overlap_gather": (False, True),
    "moments": ("fp32", "packed"),
    "grad_dtype": (None, None, torch.bfloat16),
    "offload": (False, True),
    "autocast": (True, True, False),
    "broadcast_buffers": (True, True, False),
    "ema_decay": (None, 0.75),
    "skip_norm_above": (None, None, None, 3.1416),
}
ARRIVALS = (torch.float32, torch.float32, torch.bfloat16, torch.float16)  # the model's type before wrapping
GROUP_MOMENTS = (None, None, None, None, "fp32", "packed")  # a group's own, also drawn at every wrap

# Combinations that the manual refuses or warns of.
RULED_OUT = (
    lambda options: options["reduce_dtype"] == torch.float16 and options["loss_scale"] is None,
    lambda options: options["storage"] == "fp32" and not options["autocast"],
)

# A large eps keeps a rule from magnifying the rounding of a gradient that weight decay has nearly cancelled.
RULES = {
    "AdamW": {"weight_decay": (0.0, 0.1), "amsgrad": (False, True), "betas": ((0.8, 0.9),), "eps": (1e-2,)},
    "Adam": {"weight_decay": (0.0, 0.1), "maximize": (False, True), "betas": ((0.8, 0.9),), "eps": (1e-2,)},
    "SGD": {"weight_decay": (0.0, 0.1), "momentum": (0.0, 0.9, 0.9), "dampening": (0.0, 0.5)},
    "RMSprop": {"weight_decay": (0.0, 0.1), "momentum": (0.0, 0.5), "alpha": (0.9,), "eps": (1e-2,)},
    "Adafactor": {"weight_decay": (0.0, 0.1)},
}
# Two mild steps, where the usual five would magnify the rounding of a small singular value 500 times.
MUON = {"weight_decay": (0.0, 0.1), "nesterov": (False, True), "momentum": (0.5, 0.9), "ns_steps": (2,)}
MUON |= {"ns_coefficients": ((1.5, -0.5, 0.125),), "adjust_lr_fn": (None, "match_rms_adamw")}
MATRICES = ("matrix", "filters", "linear.weight")
LEARNING_RATES = (0.05, 0.01, 0.001)
GROUP_OPTIONS = ({}, {}, {"lr": 0.02}, {"clip_grad_norm": 0.25}, {"clip_grad_norm": float("inf")})


@dataclass(frozen=True)
class Rule:
    """A stock optimizer, with its parameters by name. A sequence keeps its rules throughout."""

    name: str
    options: dict
    groups: list[dict]

    @property
    def can_pack(self):
        return self.name in ("AdamW", "Adam", "SGD", "Muon")

    def build(self, model):
        groups = [{**group, "params": list(map(model.get_parameter, group["params"]))} for group in self.groups]
        return getattr(halfstep if self.name == "Muon" else torch.optim, self.name)(groups, **self.options)


def draw_options(rng, **fixed):
    while True:
        options = _draw(rng, OPTIONS) | fixed
        if options["zero_stage"] == 3 and rng.random() < 0.9:
            options |= {"fuse_wgrad": False, "overlap_gather": False}
        if not any(ruled_out(options) for ruled_out in RULED_OUT):
            return options


def refused_at_stage_3(rules, options):
    return options["zero_stage"] == 3 and (
        options["fuse_wgrad"] or options["overlap_gather"] or any(rule.name == "Adafactor" for rule in rules)
    )


def draw_group_moments(rng, rules):
    return [rng.choice(GROUP_MOMENTS) for rule in rules for _ in rule.groups]


def packed_names(rules, default, group_moments):
    """The parameters whose moments these settings pack, or None if the manual refuses the settings."""
    if default == "packed" and not any(rule.can_pack for rule in rules):
        return None
    names, groups = set(), [(rule, group) for rule in rules for group in rule.groups]
    for (rule, group), own in zip(groups, group_moments):
        if own == "packed" or (own is None and default == "packed" and rule.can_pack):
            if not rule.can_pack or rule.options.get("amsgrad"):
                return None
            names.update(group["params"])
    return names


def draw_rules(rng, names):
    """One or two optimizers, of one or two groups each, that share out `names`. Or Muon, and one for the rest."""
    if rng.random() < 0.2:
        rest = [name for name in names if name not in MATRICES]
        return [
            _draw_rule(rng, "Muon", MUON, MATRICES),
            _draw_rule(rng, name := rng.choice(list(RULES)), RULES[name], rest),
        ]
    shares = _deal(rng, names, rng.choice((1, 1, 2)))
    return [_draw_rule(rng, name := rng.choice(list(RULES)), RULES[name], share) for share in shares]


def _draw_rule(rng, name, options, names):
    groups = [{"params": part, **rng.choice(GROUP_OPTIONS)} for part in _deal(rng, names, rng.choice((1, 2)))]
    return Rule(name, {"lr": rng.choice(LEARNING_RATES), **_draw(rng, options)}, groups)


def draw_plain_rule(rng, names):
    """One element-wise optimizer, with nothing in its groups that only halfstep reads."""
    name = rng.choice([name for name in RULES if name != "Adafactor"])
    first, second = _deal(rng, names, 2)
    options = {"lr": rng.choice(LEARNING_RATES), **_draw(rng, RULES[name])}
    return Rule(name, options, [{"params": first}, {"params": second, "lr": 0.02}])


def _draw(rng, table):
    return {name: rng.choice(choices) for name, choices in table.items()}


def _deal(rng, names, hands):
    shuffled = rng.sample(names, len(names))
    return [shuffled[hand::hands] for hand in range(hands)]
