"""A run's step, on the GPT as `--tp` and `--pp` split it with PyTorch's own tools."""

from collections.abc import Callable

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import halfstep
from halfstep._cli.batches import IGNORED, Batch, Batches
from halfstep._cli.errors import UserError
from halfstep._cli.model import GPT, head_size, next_byte_loss
from halfstep._cli.ranks import Ranks
from halfstep._cli.train_flags import Settings

TakeStep = Callable[[int], None]  # Is given the step's number.


def check_sizes(settings: Settings, world: int) -> None:
    tp, pp = settings.tp, settings.pp
    if (heads := settings.width // head_size(settings.width)) % tp:
        raise UserError(f"--tp {tp} does not divide the {heads} heads of --width {settings.width}: change either")
    if pp > settings.layers:
        raise UserError(f"--pp {pp} needs a block for each stage: lower it, or raise --layers from {settings.layers}")
    if pp > 1 and settings.zero_stage == 3:
        raise UserError(f"--zero-stage 3 does not work with --pp {pp}: use --zero-stage 2, or leave --pp out")
    if world % (tp * pp):
        raise UserError(
            f"--tp {tp} and --pp {pp} need a multiple of {tp * pp} ranks, not {world}: "
            "set --nproc, or under torchrun --nproc-per-node"
        )


def make_mesh(settings: Settings, device: torch.device, ranks: Ranks) -> DeviceMesh | None:
    if settings.tp == settings.pp == 1:
        return None
    # tp sends the most, so it comes last, where ranks share a host.
    shape = (settings.pp, ranks.size // (settings.pp * settings.tp), settings.tp)
    return init_device_mesh(device.type, shape, mesh_dim_names=("pp", "dp", "tp"))


def own_part(model: GPT, settings: Settings, mesh: DeviceMesh | None, device: torch.device) -> GPT:
    """Cut the whole model, which every rank has built alike, down to this rank's part."""
    if mesh is None:
        return model.to(device)
    model.keep_stage(mesh.get_local_rank("pp"), settings.pp)
    model.to(device)
    if settings.tp > 1:
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        columns = {name: ColwiseParallel() for name in ("attention.q", "attention.k", "attention.v", "up")}
        rows = {name: RowwiseParallel() for name in ("attention.out", "down")}
        for block in model.blocks.values():
            parallelize_module(block, mesh["tp"], {**columns, **rows}, src_data_rank=None)
    return model


def make_step(
    settings: Settings,
    model: GPT,
    optimizer: halfstep.Optimizer,
    batches: Batches,
    mesh: DeviceMesh | None,
    ranks: Ranks,
) -> TakeStep:
    share = (ranks.rank, ranks.size) if mesh is None else (mesh.get_local_rank("dp"), mesh["dp"].size())

    def train_on(window: list[Batch]) -> None:
        for batch in window:
            loss = next_byte_loss(model(batch.inputs), batch.targets)
            optimizer.backward(loss, weight=batch.weight, sync=batch is window[-1])
        optimizer.step()

    quickest = train_on if settings.zero_stage == 3 else optimizer.graphed(train_on)

    def in_turn(step: int) -> None:
        quickest(batches.micro_batches(settings.seed, step, *share, settings.accumulate))

    if mesh is None or settings.pp == 1:
        return in_turn

    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    count = max(settings.accumulate, settings.pp)  # With fewer, the pipeline would never fill.
    stage = PipelineStage(model, mesh.get_local_rank("pp"), settings.pp, batches.device, group=mesh.get_group("pp"))
    schedule = Schedule1F1B(stage, count, loss_fn=next_byte_loss)
    optimizer.attach(schedule, weight_fn=lambda targets: (targets != IGNORED).sum())

    def pipelined(step: int) -> None:
        batch = batches.padded(settings.seed, step, *share, count)
        inputs = (batch.inputs,) if stage.is_first else ()
        schedule.step(*inputs, target=batch.targets if stage.is_last else None, return_outputs=False)
        optimizer.step()

    return pipelined
