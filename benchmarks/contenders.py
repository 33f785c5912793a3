"""Each contender takes an fp32 model and returns its training step: AdamW with clipping.

A step takes this rank's micro-batches and returns their mean loss, without waiting for the device.
"""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks.work import DTYPES, Case, next_token_loss

Step = Callable[[torch.Tensor], torch.Tensor]

ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}
MAX_NORM = 1.0


def accumulate(batches: torch.Tensor, micro_step: Callable[[torch.Tensor, bool], torch.Tensor]) -> torch.Tensor:
    """Call `micro_step(batch, is_last)` on each micro-batch, and average the losses it returns."""
    losses = [micro_step(batch, i == len(batches) - 1).detach() for i, batch in enumerate(batches)]
    return torch.stack(losses).mean()


def clip_and_update(model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    parameters = list(model.parameters())

    def update() -> None:
        nn.utils.clip_grad_norm_(parameters, MAX_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return update


def floor(model: nn.Module, case: Case, device: torch.device) -> Step:
    """Forward and backward alone, on weights that already have the case's precision."""
    parameters = list(model.to(DTYPES[case.precision]).parameters())

    def micro_step(batch: torch.Tensor, last: bool) -> torch.Tensor:
        loss = next_token_loss(model, batch)
        (loss / case.micro_batches).backward()
        if last:
            for p in parameters:
                p.grad = None
        return loss

    return partial(accumulate, micro_step=micro_step)


def autocast_loop(model: nn.Module, optimizer: torch.optim.Optimizer, case: Case, device: torch.device) -> Step:
    update = clip_and_update(model, optimizer)
    no_sync = getattr(model, "no_sync", contextlib.nullcontext)

    def micro_step(batch: torch.Tensor, last: bool) -> torch.Tensor:
        with contextlib.nullcontext() if last else no_sync():
            with torch.autocast(device.type, torch.bfloat16, enabled=case.precision == "bf16"):
                loss = next_token_loss(model, batch)
            (loss / case.micro_batches).backward()
        if last:
            update()
        return loss

    return partial(accumulate, micro_step=micro_step)


def plain(model: nn.Module, case: Case, device: torch.device) -> Step:
    return autocast_loop(model, torch.optim.AdamW(model.parameters(), fused=True, **ADAMW), case, device)


def ddp(model: nn.Module, case: Case, device: torch.device, *, zero: bool) -> Step:
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if case.precision == "bf16" and device.type == "cuda":  # DDP refuses this hook without NCCL
        wrapped.register_comm_hook(None, bf16_compress_hook)
    make = torch.optim.AdamW
    if zero:
        make = partial(ZeroRedundancyOptimizer, optimizer_class=make, parameters_as_bucket_view=True)
    return autocast_loop(wrapped, make(model.parameters(), fused=True, **ADAMW), case, device)


def reset_parameters(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()


def fsdp2(model: nn.Module, case: Case, device: torch.device, *, reshards: bool = False) -> Step:
    """It is fastest if weights stay gathered through a step. With `reshards` it is ZeRO stage 3, as by its default."""
    dtype = DTYPES[case.precision]
    mesh = init_device_mesh(device.type, (case.ranks,))
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=dtype)
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=None if reshards else False)
    if next(model.parameters()).is_meta:
        reset_parameters(model.to_empty(device=device))
    # DTensor plans each new call in a time that grows faster than its tensors; like groups share one plan.
    parameters = list(model.parameters())
    groups = [{"params": parameters[first : first + 200]} for first in range(0, len(parameters), 200)]
    update = clip_and_update(model, torch.optim.AdamW(groups, fused=True, **ADAMW))

    def micro_step(batch: torch.Tensor, last: bool) -> torch.Tensor:
        if case.micro_batches > 1 and not reshards:
            model.set_requires_gradient_sync(last)
            model.set_reshard_after_backward(last)
            model.set_is_last_backward(last)
        loss = next_token_loss(model, batch)
        (loss / case.micro_batches).backward()
        if last:
            update()
        return loss

    return partial(accumulate, micro_step=micro_step)


def deepspeed_zero(model: nn.Module, case: Case, device: torch.device, *, stage: int) -> Step:
    import deepspeed

    # Its shared-memory channel stays as it comes: only inference uses it, so it hides no bytes.
    config = {
        "train_micro_batch_size_per_gpu": case.sequences,
        "gradient_accumulation_steps": case.micro_batches,
        "gradient_clipping": MAX_NORM,
        "bf16": {"enabled": case.precision == "bf16"},
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": device.type == "cuda",
            # The default bucket is larger than the model, which costs both time and memory.
            "reduce_bucket_size": 50_000_000 if device.type == "cuda" else 5_000_000,
        },
    }
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def micro_step(batch: torch.Tensor, last: bool) -> torch.Tensor:
        loss = next_token_loss(engine, batch)
        engine.backward(loss)
        engine.step()  # the engine counts micro-batches, and updates on the last
        return loss

    return partial(accumulate, micro_step=micro_step)


def halfstep_step(
    model: nn.Module, case: Case, device: torch.device, package: str = "halfstep", **settings: Any
) -> Step:
    halfstep = importlib.import_module(package)
    if settings.pop("optimizer", None) == "muon":
        stock = halfstep.muon_with_adamw(model, ADAMW["lr"])
    else:
        stock = torch.optim.AdamW(model.parameters(), **ADAMW)
    if next(model.parameters()).is_meta:
        settings |= {"init_weights": reset_parameters}
    if settings.get("zero_stage") == 3:
        settings |= {"shard_units": [type(model.blocks[0])]}
    optimizer = halfstep.Optimizer(model, stock, precision=case.precision, max_grad_norm=MAX_NORM, **settings)

    def micro_step(batch: torch.Tensor, last: bool) -> torch.Tensor:
        loss = next_token_loss(model, batch)
        optimizer.backward(loss / case.micro_batches, sync=last)
        if last:
            optimizer.step()
        return loss

    step = partial(accumulate, micro_step=micro_step)
    step.optimizer = optimizer  # for peak_memory, which saves and loads
    return step


@dataclass(frozen=True)
class Contender:
    label: str
    build: Callable[[nn.Module, Case, torch.device], Step]
    peer: bool = True
    on_one_rank: bool = False
    on_many_ranks: bool = True
    package: str = "torch"
    settings: dict[str, Any] | None = None  # halfstep's keywords
    lean: bool = False  # It rounds what the others keep, or repeats another's step, so only its memory is compared.
    loaded: torch.dtype = torch.float32  # The model's type when the wrapper meets it.
    on_meta: bool = False  # Its memory is measured from a model on the meta device.

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def runs(self, case: Case) -> bool:
        if self.loaded not in (torch.float32, DTYPES[case.precision]):
            return False
        return self.on_one_rank if case.ranks == 1 else self.on_many_ranks


def ours(
    detail: str,
    settings: dict[str, Any],
    *,
    on_one_rank: bool = True,
    loaded: torch.dtype = torch.float32,
    **traits: bool,
) -> Contender:
    def build(model: nn.Module, case: Case, device: torch.device) -> Step:
        return halfstep_step(model if loaded == torch.float32 else model.to(loaded), case, device, **settings)

    label = ", ".join(filter(None, ["halfstep", f"storage={settings.get('storage', 'auto')}", detail]))
    return Contender(label, build, peer=False, on_one_rank=on_one_rank, settings=settings, loaded=loaded, **traits)


MASTER: dict[str, Any] = {"storage": "master"}
PACKED: dict[str, Any] = {"moments": "packed"}
UNFUSED: dict[str, Any] = {"fuse_wgrad": False}
MUON: dict[str, Any] = {"optimizer": "muon"}  # `estimate`'s keyword
CONTENDERS = {
    "floor": Contender("floor", floor, peer=False, on_one_rank=True),
    "plain": Contender("plain loop", plain, on_one_rank=True, on_many_ranks=False),
    "ddp": Contender("DDP", partial(ddp, zero=False)),
    "ddp-zero": Contender("DDP + ZeRO", partial(ddp, zero=True)),
    "fsdp2": Contender("FSDP2", fsdp2),
    "fsdp2-stage3": Contender("FSDP2, resharding", partial(fsdp2, reshards=True), on_meta=True),
    "deepspeed1": Contender("DeepSpeed 1", partial(deepspeed_zero, stage=1), package="deepspeed"),
    "deepspeed2": Contender("DeepSpeed 2", partial(deepspeed_zero, stage=2), package="deepspeed"),
    "halfstep-default": ours("fp32 model", {}),
    "halfstep": ours("", MASTER),
    "halfstep-unfused": ours("fuse_wgrad=False", MASTER | UNFUSED),
    "halfstep-packed": ours("packed", MASTER | PACKED, on_many_ranks=False, lean=True),
    "halfstep-stochastic": ours("packed", PACKED | {"storage": "stochastic"}, on_many_ranks=False, lean=True),
    "halfstep-bf16": ours(
        "bf16 model, fuse_wgrad=False", UNFUSED, loaded=torch.bfloat16, on_many_ranks=False, lean=True
    ),
    "halfstep-bf16-packed": ours(
        "bf16 model, fuse_wgrad=False, packed", UNFUSED | PACKED, loaded=torch.bfloat16, on_many_ranks=False, lean=True
    ),
    "halfstep-muon": ours(
        "bf16 model, fuse_wgrad=False, Muon", UNFUSED | MUON, loaded=torch.bfloat16, on_many_ranks=False, lean=True
    ),
    "halfstep-muon-packed": ours(
        "bf16 model, fuse_wgrad=False, Muon, packed",
        UNFUSED | MUON | PACKED,
        loaded=torch.bfloat16,
        on_many_ranks=False,
        lean=True,
    ),
    "halfstep-stage2": ours(
        "stage 2, packed, bf16 gradients",
        MASTER | PACKED | {"zero_stage": 2, "grad_dtype": torch.bfloat16},
        on_one_rank=False,
        lean=True,
    ),
    "halfstep-stage3": ours("stage 3", MASTER | {"zero_stage": 3}, on_one_rank=False, on_meta=True),
    "halfstep-stage3-packed": ours(
        "stage 3, packed", MASTER | PACKED | {"zero_stage": 3}, on_one_rank=False, lean=True, on_meta=True
    ),
}
