"""What the manual promises, for all ranks at once, from fp32 tensors and the stock optimizers."""

import copy
import math
from dataclasses import dataclass, field

import torch
from reference import DTYPES
from torch import nn

from sequences.formats import bf16_sum_error
from sequences.model import tied_terms
from sequences.weights import Weight


@dataclass
class Window:
    """What has happened since the last step."""

    batches: list = field(default_factory=list)  # (rank, micro-batch, its gradients by name)
    max_norm: float | None = None  # from clip_grad_norm
    plain: bool = False  # some loss went through Tensor.backward
    shared: bool = False  # gradients may have left their ranks
    rounded: dict = field(default_factory=dict)  # averages that bf16 may have rounded, as the wrapper has them

    @property
    def weighted(self):
        return any(batch.weight is not None for _, batch, _ in self.batches)


@dataclass
class Report:
    skipped: bool
    loss_scale: float
    nonfinite: set
    reason: str | None
    grad_norm: float | None = None  # None where the manual promises no value
    loss: float | None = None
    moved: set = field(default_factory=set)


class Scale:
    def __init__(self, setting, before=None):
        self.rule = None if setting is None or isinstance(setting, float) else setting
        self.value, self.clean, self.overflows = self.rule.init_scale if self.rule else setting or 1.0, 0, 0
        if self.rule and before and before.rule:
            self.value, self.clean, self.overflows = before.value, before.clean, before.overflows

    def advance(self, overflow):
        if not self.rule:
            return
        self.clean, self.overflows = (0, self.overflows + 1) if overflow else (self.clean + 1, 0)
        if self.overflows >= self.rule.backoff_after:
            self.value, self.overflows = self.value * self.rule.backoff_factor, 0
        if self.clean >= self.rule.growth_interval:
            self.value, self.clean = min(self.value * self.rule.growth_factor, self.rule.max_scale), 0


class Oracle:
    """`params` are the masters as they were last read. `weights` has what each went through since the last update."""

    def __init__(self, model, rules, world):
        self.model, self.world = model, world
        self.params = dict(model.named_parameters())
        self.optimizers = [rule.build(model) for rule in rules]
        self.scale, self.window = None, Window()
        self.steps, self.largest_gradient, self.largest_move = 0, 0.0, 0.0  # for the tolerances

    @property
    def groups(self):
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    # Weights

    def wrap(self, options, packed):
        self.options, self.scale = options, Scale(options["loss_scale"], self.scale)
        self.trained = [name for name, p in self.params.items() if p.requires_grad]
        self.packable, self.packed = packed, packed.intersection(self.trained)
        self.weights = {name: Weight(p, self.dtype(name), self.has_master(name)) for name, p in self.params.items()}
        self.assign(self.params)

    def thaw(self, name):
        """It was frozen at wrapping, and its master starts from its weight."""
        self.trained = [other for other in self.params if other == name or other in self.trained]
        self.packed, value = self.packable.intersection(self.trained), self.weights[name].value.float()
        self.weights[name] = Weight(value, self.dtype(name), self.has_master(name))
        self.assign({name: value})

    def dtype(self, name):
        kept = self.options["storage"] == "fp32" or name in self.options["keep_fp32"]
        return torch.float32 if kept else DTYPES[self.options["precision"]]

    def has_master(self, name):
        return name in self.trained and self.options["storage"] == "master"

    def assign(self, masters):
        for name, master in masters.items():
            self.weights[name].reset(master)
            self.params[name].data.copy_(self.weights[name].settled)

    def state(self, name):
        """The stock optimizer's own dict."""
        p = self.params[name]
        return next((optimizer.state[p] for optimizer in self.optimizers if p in optimizer.state), {})

    # Gradients

    def gradients_of(self, batch):
        loss, gradients = self.model(batch), {}
        if loss.requires_grad:
            loss.backward()
            gradients = {name: p.grad for name, p in self.params.items() if p.grad is not None}
            self.model.zero_grad()
        return gradients

    def backward(self, rank, batch):
        self.window.batches.append((rank, batch, self.gradients_of(batch)))
        self.window.rounded.clear()

    def discard(self, rank=None):
        kept = [] if rank is None else [entry for entry in self.window.batches if entry[0] != rank]
        self.window = Window(kept, plain=self.window.plain) if kept else Window()

    def divisor(self):
        return sum(batch.weight for _, batch, _ in self.window.batches) if self.window.weighted else self.world

    def gradients(self):
        """Averaged and not clipped, for the parameters that some rank used."""
        sums = {}
        for _, batch, gradients in self.window.batches:
            for name, gradient in gradients.items():
                sums[name] = sums.get(name, 0) + _weighed(gradient, batch.weight)
        return {name: total / (self.divisor() or 1) for name, total in sums.items()} | self.window.rounded

    def rounding_error(self, name):
        """How far `grad_dtype` may move each element of an average."""
        batches = [(batch, gradients[name]) for _, batch, gradients in self.window.batches if name in gradients]
        is_fused = name == "linear.weight" and self.options["fuse_wgrad"]
        terms = [
            _weighed(term, batch.weight)
            for batch, gradient in batches
            for term in (tied_terms(batch) if is_fused else [gradient])
        ]
        return bf16_sum_error(terms, min(batch.size for batch, _ in batches) / 16) / self.divisor()

    def loss(self):
        losses = [_weighed(self.model(batch).detach(), batch.weight) for _, batch, _ in self.window.batches]
        return float(sum(losses)) / self.divisor()

    def shared_norm(self):
        shared = {p for group in self.groups if "clip_grad_norm" not in group for p in group["params"]}
        return _norm([gradient for name, gradient in self.gradients().items() if self.params[name] in shared])

    def reason_to_skip(self, gradients):
        if not all(gradient.isfinite().all() for gradient in gradients.values()):
            return "nonfinite"
        if not self.divisor():
            return "empty"
        return "spike" if _norm(gradients.values()) > (self.options["skip_norm_above"] or math.inf) else None

    def step(self):
        """Returns what `last_step` must say, or None if there is no gradient."""
        gradients, report = self.gradients(), None
        if gradients:
            for name, weight in self.weights.items():
                weight.settle(self.params[name])
            nonfinite = {name for name, gradient in gradients.items() if not gradient.isfinite().all()}
            reason = self.reason_to_skip(gradients)
            report = Report(reason is not None, self.scale.value, nonfinite, reason)
            if self.divisor() and reason != "spike":
                self.scale.advance(overflow=bool(nonfinite))
            if not report.skipped:
                report.grad_norm, report.moved = _norm(gradients.values()), set(gradients)
                report.loss = None if self.window.plain else self.loss()
                self._update(gradients, self.window.max_norm or self.options["max_grad_norm"])
        self.discard()
        return report

    def _update(self, gradients, max_norm):
        before = {name: self.params[name].detach().clone() for name in gradients}
        for name, gradient in gradients.items():
            self.params[name].grad = gradient
        shared = [p for group in self.groups if "clip_grad_norm" not in group for p in group["params"]]
        own = [(group["params"], group["clip_grad_norm"]) for group in self.groups if "clip_grad_norm" in group]
        for params, limit in [(shared, max_norm), *own]:
            if params and limit is not None:
                nn.utils.clip_grad_norm_(params, limit)
        for optimizer in self.optimizers:
            optimizer.step()
        self.steps += 1
        for name, gradient in gradients.items():
            self.largest_gradient = max(self.largest_gradient, float(gradient.abs().max()))
            self.largest_move = max(self.largest_move, float((self.params[name].detach() - before[name]).abs().max()))
        self.model.zero_grad()

    # Checkpoints

    def snapshot(self):
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        return copy.deepcopy(Snapshot(self.params, states, self.scale, self.trained))

    def restore(self, snapshot):
        self.assign(snapshot.masters)
        for optimizer, state in zip(self.optimizers, snapshot.states):
            optimizer.load_state_dict(copy.deepcopy(state))
        self.scale = Scale(self.options["loss_scale"], snapshot.scale if snapshot.scale.rule else self.scale)
        self.discard()


@dataclass
class Snapshot:
    masters: dict
    states: list
    scale: Scale
    trained: list
    average: dict | None = None


def _weighed(value, weight):
    if weight == 0:
        return torch.zeros_like(value)
    return value if weight is None else value * weight


def _norm(gradients):
    return sum(float(gradient.double().square().sum()) for gradient in gradients) ** 0.5
