"""Each contender takes a bf16 model and returns the parts of its step: AdamW, unless it says Muon, with clipping."""

import contextlib
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import halfstep
from benchmarks.contenders import ADAMW, MAX_NORM, clip_and_update
from benchmarks.gpu.capture import Captured
from benchmarks.gpu.cases import Batches, Case, loss_of
from benchmarks.gpu.models import blocks

Step = Callable[[Batches], Tensor]


@dataclass(frozen=True)
class Loop:
    learn: Callable[[Tensor, Tensor, bool], Tensor]  # forward and backward, of (inputs, labels, is_last)
    update: Callable[[], Any]  # clips, updates and drops the gradients
    capture: Callable[[Step], Step] = Captured


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [p for p in model.parameters() if p.requires_grad]


def widen(model: nn.Module) -> list[nn.Parameter]:
    """Make the trained weights fp32. Frozen ones stay bf16, or autocast would convert them in every step."""
    for p in trained(model):
        p.data = p.data.float()
    return trained(model)


def make_contiguous(model: nn.Module) -> None:
    """For peers that cannot hold weights with channels last. The images, and so the convolutions, keep that layout."""
    model.to(memory_format=torch.contiguous_format)


def narrow_statistics(model: nn.Module) -> None:
    """For peers that cast a batch norm's weights and leave its buffers, which must have the same type."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.bfloat16()


def start_one_rank(device: torch.device) -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1", LOCAL_SIZE="1")
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def share(loss: Tensor, case: Case) -> Tensor:
    return loss / case.micro_batches if case.micro_batches > 1 else loss


def learner(model: nn.Module, case: Case, context: Callable[[], Any] = contextlib.nullcontext) -> Callable[..., Tensor]:
    def learn(inputs: Tensor, labels: Tensor, last: bool) -> Tensor:
        with context():
            loss = loss_of(model, inputs, labels)
        share(loss, case).backward()
        return loss

    return learn


def stock_update(optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    return clip_and_update(nn.ParameterList(optimizer.param_groups[0]["params"]), optimizer)


def floor(model: nn.Module, case: Case, device: torch.device) -> Loop:
    parameters = trained(model)

    def drop_gradients() -> None:
        for p in parameters:
            p.grad = None

    return Loop(learner(model, case), drop_gradients)


def plain(model: nn.Module, case: Case, device: torch.device, *, graphed: bool = False) -> Loop:
    optimizer = torch.optim.AdamW(widen(model), fused=True, capturable=graphed and device.type == "cuda", **ADAMW)
    # A graph must hold the casts of the weights, which autocast's cache could hide from it.
    autocast = partial(torch.autocast, device.type, torch.bfloat16, cache_enabled=not graphed)
    return Loop(learner(model, case, autocast), stock_update(optimizer))


def plain_muon(model: nn.Module, case: Case, device: torch.device) -> Loop:
    """The blocks' matrices under torch's Muon, and the rest under AdamW."""
    parameters = widen(model)
    hidden = {p: None for block in blocks(model, case.family) for p in trained(block) if p.ndim == 2}
    optimizers = [
        torch.optim.Muon(list(hidden), ADAMW["lr"], ADAMW["weight_decay"], adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([p for p in parameters if p not in hidden], fused=True, **ADAMW),
    ]

    def update() -> None:
        nn.utils.clip_grad_norm_(parameters, MAX_NORM, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return Loop(learner(model, case, partial(torch.autocast, device.type, torch.bfloat16)), update)


def pure_bf16(model: nn.Module, case: Case, device: torch.device) -> Loop:
    return Loop(learner(model, case), stock_update(torch.optim.AdamW(trained(model), fused=True, **ADAMW)))


def flashoptim(model: nn.Module, case: Case, device: torch.device) -> Loop:
    from flashoptim import FlashAdamW

    make_contiguous(model)  # its types are already those that its cast_model would choose
    return Loop(learner(model, case), stock_update(FlashAdamW(trained(model), **ADAMW)))


def bitsandbytes(model: nn.Module, case: Case, device: torch.device) -> Loop:
    from bitsandbytes.optim import AdamW8bit

    make_contiguous(model)
    return Loop(learner(model, case), stock_update(AdamW8bit(trained(model), **ADAMW)))


def fsdp2(model: nn.Module, case: Case, device: torch.device) -> Loop:
    start_one_rank(device)
    make_contiguous(model)
    narrow_statistics(model)
    widen(model)
    mesh = init_device_mesh(device.type, (1,))
    # With no wire to spare, gradients go straight to their masters' type.
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for unit in (*blocks(model, case.family), model):
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    once = learner(model, case)

    def learn(inputs: Tensor, labels: Tensor, last: bool) -> Tensor:
        if case.micro_batches > 1:
            model.set_requires_gradient_sync(last)
            model.set_reshard_after_backward(last)
            model.set_is_last_backward(last)
        return once(inputs, labels, last)

    return Loop(learn, stock_update(torch.optim.AdamW(trained(model), fused=True, **ADAMW)))


def deepspeed(model: nn.Module, case: Case, device: torch.device, *, offload: bool = False) -> Loop:
    os.environ["DS_ACCELERATOR"] = device.type
    from deepspeed import initialize

    start_one_rank(device)
    make_contiguous(model)
    narrow_statistics(model)
    config = {
        "train_micro_batch_size_per_gpu": case.samples,
        "gradient_accumulation_steps": case.micro_batches,
        "gradient_clipping": MAX_NORM,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 1},
    }
    if offload:  # ZeRO-Offload: gradients go to the host too, where DeepSpeed's own Adam runs on every core
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        torch.set_num_threads(len(os.sched_getaffinity(0)))
        config["zero_optimization"] = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}}
    stock = DeepSpeedCPUAdam if offload else partial(torch.optim.AdamW, fused=True)
    engine, *_ = initialize(model=model, optimizer=stock(trained(model), **ADAMW), config=config)

    def learn(inputs: Tensor, labels: Tensor, last: bool) -> Tensor:
        loss = loss_of(engine, inputs, labels)
        engine.backward(loss)
        if not last:
            engine.step()  # only counts the micro-batch
        return loss

    return Loop(learn, engine.step)


def ours(model: nn.Module, case: Case, device: torch.device, *, muon: bool = False, **settings: Any) -> Loop:
    if muon:
        stock = halfstep.muon_with_adamw(model, ADAMW["lr"], weight_decay=ADAMW["weight_decay"])
    else:
        stock = torch.optim.AdamW(trained(model), **ADAMW)
    optimizer = halfstep.Optimizer(model, stock, precision="bf16", max_grad_norm=MAX_NORM, **settings)

    def learn(inputs: Tensor, labels: Tensor, last: bool) -> Tensor:
        loss = loss_of(model, inputs, labels)
        optimizer.backward(share(loss, case), sync=last)
        return loss

    return Loop(learn, optimizer.step, lambda step: optimizer.graphed(step))


def ours_by_default(model: nn.Module, case: Case, device: torch.device) -> Loop:
    """The model of the plain loop, and no option."""
    widen(model)
    return ours(model, case, device)


@dataclass(frozen=True)
class Contender:
    name: str
    label: str
    build: Callable[[nn.Module, Case, torch.device], Loop]
    graphed: bool = False
    package: str = "torch"
    needs_gpu: bool = False
    only: Callable[[Case], Any] | None = None  # by default, every case that has the whole card

    def suits(self, case: Case) -> bool:
        return bool(self.only(case)) if self.only else not case.card_gib

    def obstacle(self, device: str) -> str | None:
        if importlib.util.find_spec(self.package) is None:
            return f"{self.package} is not installed"
        return "needs a GPU" if self.needs_gpu and device != "cuda" else None


_master = partial(ours, storage="master")
_lean = partial(_master, autocast=False)
_offloading = partial(_master, offload_gradients=True, output_dtype=None)
_with_muon = partial(Contender, only=lambda case: case.name == "llama-8192")
_capped = partial(Contender, only=lambda case: case.card_gib)
CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender("floor", "floor", floor),
        Contender("plain", "autocast + fused AdamW", plain),
        Contender("fsdp2", "FSDP2", fsdp2),
        Contender("deepspeed", "DeepSpeed", deepspeed, package="deepspeed"),
        Contender("flashoptim", "FlashOptim", flashoptim, package="flashoptim", needs_gpu=True),
        Contender("bitsandbytes", "bitsandbytes 8-bit AdamW (no masters)", bitsandbytes, package="bitsandbytes"),
        Contender("bf16", "pure bf16 AdamW (no masters)", pure_bf16),
        Contender("halfstep-default", "halfstep, storage=auto, fp32 model", ours_by_default),
        Contender("halfstep", "halfstep, storage=master", _master),
        Contender("halfstep-packed", "halfstep, storage=master, packed", partial(_master, moments="packed")),
        Contender("floor-graphed", "graphed floor", floor, graphed=True),
        Contender("plain-graphed", "graphed autocast + fused AdamW", partial(plain, graphed=True), graphed=True),
        Contender("halfstep-graphed", "graphed halfstep, storage=master", _lean, graphed=True),
        Contender(
            "halfstep-graphed-packed",
            "graphed halfstep, storage=master, packed",
            partial(_lean, moments="packed"),
            graphed=True,
        ),
        Contender(
            "halfstep-graphed-fused",
            "graphed halfstep, storage=master, fuse_wgrad",
            partial(_lean, fuse_wgrad=True),
            graphed=True,
            only=lambda case: case.micro_batches > 1,
        ),
        _with_muon("plain-muon", "autocast + torch's Muon and fused AdamW", plain_muon),
        _with_muon("halfstep-muon", "halfstep, Muon and AdamW", partial(_master, muon=True)),
        _capped(
            "deepspeed-offload",
            "DeepSpeed, ZeRO-Offload",
            partial(deepspeed, offload=True),
            package="deepspeed",
            needs_gpu=True,
        ),
        _capped("halfstep-offload", "halfstep, offload_gradients", _offloading),
        _capped(
            "halfstep-offload-packed",
            "halfstep, offload_gradients, packed, bf16 sums",
            partial(_offloading, moments="packed", grad_dtype=torch.bfloat16),
        ),
    )
}
