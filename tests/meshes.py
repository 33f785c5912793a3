"""A tiny language model that can be split along every mesh dimension, and its comparison with one process."""

import copy
import math
from contextlib import nullcontext

import harness
import pytest
import torch
import torch.distributed as dist
from internals import nccl_branches
from reference import DTYPES, ROUNDOFF, stock_step, two_groups
from small import NARROW
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.functional import cross_entropy

import halfstep

VOCABULARY, WIDTH, HIDDEN, LAYERS, EXPERTS = 11, 8, 13, 4, 4  # two ranks split 11 and 13 unevenly
MICRO, ROWS, LENGTH = 4, 2, 4
IGNORED = -100
SCHEDULES = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
    "v-shaped": pipelining.ScheduleZBVZeroBubble,
}


def make_mesh(**sizes):
    return init_device_mesh(harness.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


class Stage(pipelining.PipelineStage):
    if torch.__version__ < "2.13":

        def _get_init_p2p_neighbors_ops(self):
            """Only NCCL needs this warm-up. It sends to its own rank, and receives into a tensor that it sends."""
            return super()._get_init_p2p_neighbors_ops() if dist.get_backend(self.group) == "nccl" else []


class Summed(torch.autograd.Function):
    """An all-reduce through which each rank's loss reaches every rank's input."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group, total = group, x.to(torch.float32, copy=True).contiguous()
        dist.all_reduce(total, group=group)
        return total.to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return Summed.apply(grad, ctx.group), None


def gathered(x, dim, group):
    parts = [x if rank == group.rank() else torch.zeros_like(x) for rank in range(group.size())]
    return Summed.apply(torch.cat(parts, dim), group)


class Experts(nn.ModuleDict):
    """Position p goes to expert p, except that the last expert gets nothing."""

    group = None

    def forward(self, x):
        x = x if self.group is None else gathered(x, 0, self.group)
        out = x * 0
        for key, expert in self.items():
            if int(key) < EXPERTS - 1:
                out = out + expert(x) * (torch.arange(LENGTH, device=x.device) == int(key))[:, None]
        return out if self.group is None else Summed.apply(out, self.group).chunk(self.group.size())[self.group.rank()]


class Block(nn.Module):
    context_group = None

    def __init__(self, mixes, experts):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.mixes = mixes
        self.experts = Experts({str(i): nn.Linear(WIDTH, WIDTH) for i in range(EXPERTS)}) if experts else None

    def forward(self, x):
        hidden = self.up(self.norm(x))
        if group := self.context_group:
            hidden = gathered(hidden, 1, group).cumsum(1).chunk(group.size(), 1)[group.rank()]
        elif self.mixes:
            hidden = hidden.cumsum(1)
        x = x + self.down(hidden.tanh())
        return x if self.experts is None else x + self.experts(x)


class Language(nn.Module):
    def __init__(self, tied=False, mixes=False, experts=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.4)
        self.layers = nn.ModuleDict({str(i): Block(mixes, experts and i == 1) for i in range(LAYERS)})
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, x):
        x = x if self.embed is None else self.embed(x)
        for layer in self.layers.values():
            x = layer(x)
        return x if self.head is None else self.head(self.norm(x))

    def stage(self, index, count):
        """A copy with one stage's layers. Of two stages, the first is the smaller."""
        part = copy.deepcopy(self)
        bounds = [0, 1, LAYERS] if count == 2 else [i * LAYERS // count for i in range(count + 1)]
        part.layers = nn.ModuleDict({str(i): part.layers[str(i)] for i in range(bounds[index], bounds[index + 1])})
        if index > 0:
            part.embed = None
        if index < count - 1:
            part.norm = part.head = None
        return part


def split_layers(part, mesh, sequence_parallel=False):
    """Tensor parallelism with a vocabulary-parallel embedding and head, and this rank's experts and context."""
    names = mesh.mesh_dim_names
    for block in part.layers.values():
        if "cp" in names:
            block.context_group = mesh.get_group("cp")
        if "ep" in names and block.experts is not None:
            block.experts.group = group = mesh.get_group("ep")
            for key in [key for key in block.experts if int(key) % group.size() != group.rank()]:
                del block.experts[key]
    if "tp" in names:
        between = Shard(1) if sequence_parallel else Replicate()
        plan = {
            "layers.*.up": ColwiseParallel(input_layouts=between, use_local_output=False),
            "layers.*.down": RowwiseParallel(output_layouts=between),
        }
        if sequence_parallel:
            plan["layers.*.norm"] = SequenceParallel()
        if part.embed is not None:
            plan["embed"] = RowwiseParallel(input_layouts=Replicate(), output_layouts=between)
        if part.head is not None:
            plan["head"] = ColwiseParallel(input_layouts=between, use_local_output=False)
            if sequence_parallel:
                plan["norm"] = SequenceParallel()
        parallelize_module(part, mesh["tp"], plan)
    return part


def tokens(step, source, padded):
    """One data rank's batch. Padding leaves micro-batches unequal, one empty, and one with an empty first half."""
    generator = torch.Generator().manual_seed(100 * step + source)
    x, y = torch.randint(VOCABULARY, (2, MICRO * ROWS, LENGTH), generator=generator)
    if padded:
        empty = (1 + source % 2) * ROWS
        y[:ROWS, : LENGTH // 2] = y[empty : empty + ROWS] = y[-1, source % LENGTH :] = IGNORED
    return x, y


def count(target):
    return (target != IGNORED).sum()


def mean_loss(logits, target):
    """Where no token counts, its gradient is NaN too, as that of a masked sum divided by 0 is."""
    assert logits.dtype == torch.float32
    return stock_loss(logits if count(target) else logits * math.nan, target)


def stock_loss(logits, target):
    """NaN, with a gradient of zeros, where no token counts."""
    return cross_entropy(logits.flatten(0, 1), target.flatten())


class Run:
    """The model on a mesh, beside the same model on one process."""

    def __init__(
        self,
        sizes,
        precision="fp32",
        *,
        schedule="1f1b",
        sequence_parallel=False,
        tied=False,
        weighted=False,
        frozen=(),
        groups=two_groups,
        loss_fn=mean_loss,
        rule=None,
        **options,
    ):
        self.mesh, self.sizes, self.weighted, self.precision = make_mesh(**sizes), sizes, weighted, precision
        self.loss_fn = loss_fn
        self.plain = Language(tied, mixes="cp" in sizes, experts="ep" in sizes)
        for name, p in self.plain.named_parameters():
            if name.startswith(frozen):  # it will be cast, and have no master
                p.requires_grad_(False).copy_(p.to(DTYPES[precision]))
        self.start = {name: p.detach().clone() for name, p in self.plain.named_parameters(remove_duplicate=False)}
        rule = rule or (lambda model: torch.optim.SGD(groups(model), lr=0.5, momentum=0.5))
        self.stock = rule(self.plain)

        depth, at = sizes.get("pp", 1), self.position("pp")
        indices = [at]
        if "pp" in sizes and schedule not in ("gpipe", "1f1b"):
            indices.append(2 * depth - 1 - at if schedule == "v-shaped" else at + depth)
        stage_count = depth * len(indices)
        self.parts = nn.ModuleList(
            split_layers(self.plain.stage(i, stage_count).to(harness.device), self.mesh, sequence_parallel)
            for i in indices
        )
        self.first, self.last = 0 in indices, stage_count - 1 in indices
        if tied and self.first and self.last:
            self.parts[-1].head.weight = self.parts[0].embed.weight
        elif tied and schedule != "v-shaped":
            options["tied"] = [("embed.weight", "head.weight")]
        options = {"max_grad_norm": 0.1, "bucket_mb": 5e-4} | options
        if precision == "fp16":
            options.setdefault("loss_scale", halfstep.LossScale(init_scale=256, growth_interval=1))
        self.limit = options["max_grad_norm"]
        self.opt = halfstep.Optimizer(
            list(self.parts) if "pp" in sizes else self.parts[0],
            rule(self.parts),
            precision=precision,
            mesh=self.mesh,
            **NARROW | options,
        )
        self.params = {name: p for part in self.parts for name, p in part.named_parameters()}
        self.schedule = None
        if "pp" in sizes:
            group = self.mesh.get_group("pp")
            stages = [Stage(part, i, stage_count, harness.device, group=group) for part, i in zip(self.parts, indices)]
            self.new_schedule = lambda **kw: SCHEDULES[schedule](
                stages if len(stages) > 1 else stages[0], MICRO, loss_fn, **kw
            )
            self.schedule = self.new_schedule()
            self.opt.attach(self.schedule, weight_fn=count if weighted else None)

        data = [dim for dim in sizes if dim not in ("tp", "pp", "cp")]
        self.sources, self.source = math.prod(sizes[dim] for dim in data), 0
        for dim in data:
            self.source = self.source * sizes[dim] + self.position(dim)
        # A gradient is rounded to 16 bits about 100 times on its way through 4 blocks. Errors add in squares.
        self.tolerance = 2e-5 if precision == "fp32" else 10 * ROUNDOFF[precision]

    def position(self, dim):
        return self.mesh.get_local_rank(dim) if dim in self.sizes else 0

    def batch(self, step):
        return [
            t.chunk(self.sizes.get("cp", 1), 1)[self.position("cp")].to(harness.device)
            for t in tokens(step, self.source, self.weighted)
        ]

    def context(self):
        return loss_parallel() if "tp" in self.sizes else nullcontext()

    def pipe(self, method, step, **kwargs):
        x, y = self.batch(step)
        with self.context():
            return method(*[x] * self.first, target=y if self.last else None, **kwargs)

    def backward(self, step):
        if self.schedule is not None:
            self.pipe(self.schedule.step, step, return_outputs=False)
            return
        for i, (x, y) in enumerate(zip(*(t.chunk(MICRO) for t in self.batch(step)))):
            with self.context():
                loss = self.loss_fn(self.parts[0](x), y)
                if self.weighted:
                    self.opt.backward(loss, weight=count(y), sync=i == MICRO - 1)
                else:
                    self.opt.backward(loss / MICRO, sync=i == MICRO - 1)

    def plain_backward(self, step):
        """The global batch at once."""
        x, y = map(torch.cat, zip(*(tokens(step, source, self.weighted) for source in range(self.sources))))
        loss = mean_loss(self.plain(x), y)
        loss.backward()
        return loss.item()

    def step(self, loss):
        """Step on both sides, and compare the reports."""
        self.opt.step()
        norm, report = stock_step(self.stock, self.limit), self.opt.last_step
        assert self.limit is None or norm > self.limit, "the clip must be active"
        assert not report.skipped, report
        assert report.grad_norm == pytest.approx(norm, rel=self.tolerance)
        assert report.loss == pytest.approx(loss, rel=self.tolerance)
        return repr(report)

    def compare_weights(self):
        """Each parameter on its own, so that a small one cannot hide behind the others."""
        moved = {name: p.detach() - self.start[name] for name, p in self.plain.named_parameters(remove_duplicate=False)}
        typical = torch.cat([move.flatten() for move in moved.values()]).square().mean().sqrt()
        for name, p in self.params.items():
            got, want = self.opt.full_param(p).cpu(), self.plain.get_parameter(name).detach()
            # Where a gradient's terms cancel, their rounding errors do not shrink with the sum.
            size = max(moved[name].norm(), typical * want.numel() ** 0.5)
            assert (got - want).norm() <= self.tolerance * size + 4 * ROUNDOFF["fp32"] * want.norm(), name
        self.opt.check_replicas()

    def train(self, steps=2):
        reports = []
        for step in range(steps):
            self.backward(step)
            reports.append(self.step(self.plain_backward(step)))
        self.compare_weights()
        return reports


def train(sizes, precision, steps=2, **options):
    on_gpu = harness.device.type == "cuda"
    with nccl_branches() if on_gpu else nullcontext():
        return Run(sizes, precision, **options).train(steps)


def check_training(ranks, sizes, precision, device="cpu", strict=False, **options):
    """Equal to one process, with one report on every rank."""
    world = math.prod(sizes.values())
    first, *others = ranks.run(world, train, sizes, precision, device=device, strict=strict, timeout=120, **options)
    assert all(other == first for other in others)
