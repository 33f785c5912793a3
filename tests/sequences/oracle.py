"""What the manual promises, for all ranks at once, from fp32 tensors and the stock optimizers."""

import copy
import math
from dataclasses import dataclass, field

import torch
from reference import DTYPES
from torch import nn

from sequences.formats import bf16_sum_error
from sequences.model import tied_terms
from sequences.rounds import Rounds
from sequences.weights import Weight, weight_of


@dataclass
class Window:
    """What has happened since the last step."""

    batches: list = field(default_factory=list)  # (rank, micro-batch, its gradients by name)
    max_norm: float | None = None  # from clip_grad_norm
    factor: float | None = None  # from torch's clip_grad_norm_
    plain: bool = False  # some loss went through Tensor.backward
    rounded: dict = field(default_factory=dict)  # averages that bf16 may have rounded, as the wrapper has them
    clamped: dict = field(default_factory=dict)  # what torch's clip_grad_value_ left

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
    """`params` are the masters as they were last read. `weights` makes them from what the model holds."""

    def __init__(self, model, rules, world):
        self.model, self.world = model, world
        self.params = dict(model.named_parameters())
        self.optimizers = [rule.build(model) for rule in rules]
        self.scale, self.window = None, Window()
        self.counts = [0] * world  # each rank's value of the model's buffer
        self.kept = {}  # masters of weights that no wrapper is training
        self.averages = {}  # as `checks.note_averages` left them
        self.steps, self.largest_gradient, self.largest_move = 0, 0.0, 0.0  # for the tolerances

    @property
    def groups(self):
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    # Weights

    def wrap(self, options, packed, arriving):
        """`arriving` holds the weights as the model has them."""
        self.options, self.scale = options, Scale(options["loss_scale"], self.scale)
        self.trained = [name for name, p in self.params.items() if p.requires_grad]
        self.packable, self.packed = packed, packed.intersection(self.trained)
        self.weights, self.counts = {}, self.counts[:1] * self.world
        for name, value in arriving.items():
            self._take(name, value)
        self.forget_gradients()
        self.end_step()

    def thaw(self, name):
        """It was frozen at wrapping."""
        self.trained = [other for other in self.params if other == name or other in self.trained]
        self.packed = self.packable.intersection(self.trained)
        self._take(name, self.weights[name].value)

    def _take(self, name, value):
        has_master = name in self.trained and self.options["storage"] != "stochastic"
        self.weights[name] = Weight(value, self._dtype_for(name, value.dtype), has_master)
        if name in self.trained:
            self.weights[name].refine(self.kept.pop(name, None))

    def _dtype_for(self, name, arrives):
        storage, precision = self.options["storage"], DTYPES[self.options["precision"]]
        if torch.float32 == precision or storage == "fp32" or name in self.options["keep_fp32"]:
            return torch.float32
        is_auto = storage == "auto" and self.options["autocast"]
        return arrives if is_auto and (arrives == torch.float32 or name not in self.trained) else precision

    def drop(self):
        self.kept |= {name: weight.master() for name, weight in self.weights.items() if weight.has_master}

    def dtype(self, name):
        return self.weights[name].dtype

    def read_masters(self):
        for name, weight in self.weights.items():
            self.params[name].data.copy_(weight.master())

    def assign(self, masters):
        for name, master in masters.items():
            self.weights[name].reset(master)
        self.read_masters()

    def forget_loads(self):
        for weight in self.weights.values():
            weight.aside = None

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
        self.unsure, self.consumed = self.unsure | self.consumed, set()

    def end_step(self):
        """What `zero_grad` leaves alone."""
        self.rounds = Rounds(self.world, self.options["zero_stage"])
        self.skippers = set()  # ranks that have called skip()

    def drop_step(self):
        """No rank takes it. Nothing says which `p.grad` are None afterwards."""
        self.forget_gradients()
        self.unsure = set(self.params)
        self.end_step()

    def forget_gradients(self):
        self.zeros = set()  # gradients that were zeroed in place
        self.consumed = set()  # by the last step, with no backward since
        self.unsure = set()  # nothing says whether p.grad is None: an earlier step's, or a failed backward's
        self.discard()

    def zero_gradients(self):
        """Returns whether it is certain which parameters now have a gradient of zeros."""
        zeros, unsure = self.consumed.union(self.gradients()), self.unsure
        self.forget_gradients()
        self.zeros = zeros
        return unsure <= zeros

    def discard(self, rank=None):
        kept = [] if rank is None else [entry for entry in self.window.batches if entry[0] != rank]
        self.window = Window(kept, plain=self.window.plain) if kept else Window()

    def clear(self, name):
        self.zeros.discard(name)
        for gradients in (self.window.rounded, *(gradients for _, _, gradients in self.window.batches)):
            gradients.pop(name, None)

    def divisor(self):
        return sum(batch.weight for _, batch, _ in self.window.batches) if self.window.weighted else self.world

    def gradients(self):
        """Averaged and not clipped by a norm, for the parameters that have one on some rank."""
        sums = {name: torch.zeros_like(p) for name, p in self.params.items() if name in self.zeros}
        for _, batch, gradients in self.window.batches:
            for name, gradient in gradients.items():
                sums[name] = sums.get(name, 0) + _weighed(gradient, batch.weight)
        averages = {name: total / (self.divisor() or 1) for name, total in sums.items()}
        return averages | self.window.rounded | self.window.clamped

    def rounding_error(self, name):
        """How far `grad_dtype` may move each element of an average."""
        batches = [(batch, gradients[name]) for _, batch, gradients in self.window.batches if name in gradients]
        if not batches:
            return torch.zeros(())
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
        norm = _norm([gradient for name, gradient in self.gradients().items() if self.params[name] in shared])
        return norm if self.window.factor is None else norm * self.window.factor

    def clip_as_torch(self, max_norm):
        norm = _norm(self.gradients().values())
        self.window.factor = min(1.0, max_norm / (norm + 1e-6))
        return norm

    def reason_to_skip(self, gradients):
        if not all(gradient.isfinite().all() for gradient in gradients.values()):
            return "nonfinite"
        if not self.divisor():
            return "empty"
        return "spike" if _norm(gradients.values()) > (self.options["skip_norm_above"] or math.inf) else None

    def step(self):
        """Returns what `last_step` must say, or None if there is no gradient."""
        gradients, report = self.gradients(), None
        if self.options["broadcast_buffers"]:
            self.counts = self.counts[:1] * self.world
        if self.skippers:
            report = Report(True, self.scale.value, set(), "requested")
            self.drop_step()
        elif gradients:
            self.read_masters()
            self.forget_loads()
            self.zeros, self.consumed = set(), set(gradients)
            nonfinite = {name for name, gradient in gradients.items() if not gradient.isfinite().all()}
            reason = self.reason_to_skip(gradients)
            report = Report(reason is not None, self.scale.value, nonfinite, reason)
            if self.divisor() and reason != "spike":
                self.scale.advance(overflow=bool(nonfinite))
            if not report.skipped:
                report.grad_norm, report.moved = _norm(gradients.values()), set(gradients)
                report.loss = None if self.window.plain or not self.window.batches else self.loss()
                self._update(gradients, self.window.max_norm or self.options["max_grad_norm"])
        self.discard()
        self.end_step()
        return report

    def _update(self, gradients, max_norm):
        before = {name: self.params[name].detach().clone() for name in gradients}
        for name, gradient in gradients.items():
            self.params[name].grad = gradient if self.window.factor is None else gradient * self.window.factor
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
        self.read_masters()
        wide = {name for name in self.params if name in self.trained or self.dtype(name) == torch.float32}
        averages = self.averages if self.options["ema_decay"] else {}
        return copy.deepcopy(
            Snapshot(self.params, states, self.scale, self.trained, wide, self.kept, averages, self.counts[0])
        )

    def restore(self, snapshot):
        self.assign(snapshot.masters)
        self.forget_loads()
        self.kept, self.averages, self.counts = (
            dict(snapshot.kept),
            dict(snapshot.averages),
            [snapshot.count] * self.world,
        )
        for optimizer, state in zip(self.optimizers, snapshot.states):
            optimizer.load_state_dict(copy.deepcopy(state))
        self.scale = Scale(self.options["loss_scale"], snapshot.scale if snapshot.scale.rule else self.scale)
        for name, weight in self.weights.items():
            was_trained = name in snapshot.trained or self.state(name) or name in self.kept or name in self.averages
            if name in self.trained:
                weight.refine(self.kept.pop(name, None))
            elif was_trained and name in snapshot.wide and weight.dtype != torch.float32:
                self.kept[name] = snapshot.masters[name].detach()
                weight.value = weight_of(self.kept[name], weight.dtype)
        self.forget_gradients()
        self.end_step()


@dataclass
class Snapshot:
    masters: dict
    states: list
    scale: Scale
    trained: list
    wide: set  # saved in fp32
    kept: dict
    averages: dict
    count: int


def _weighed(value, weight):
    if weight == 0:
        return torch.zeros_like(value)
    return value if weight is None else value * weight


def _norm(gradients):
    return sum(float(gradient.double().square().sum()) for gradient in gradients) ** 0.5
