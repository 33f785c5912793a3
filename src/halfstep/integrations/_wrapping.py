"""What the trainers share: a model is wrapped for one run of training, and is plain before and after it."""

import gc
import inspect
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import Optimizer

_MESH_OPTIONS = ("mesh", "placements", "tied")
_UNWRAPPED_BYTES = 16  # for each trained element: an fp32 weight and up to three moments


def read_options(options: Mapping[str, Any], trainers_own: Mapping[str, str]) -> dict[str, Any]:
    """Check keywords for `Optimizer`. `trainers_own` names the trainer's argument for those that it sets itself."""
    if not isinstance(options, Mapping):
        raise TypeError(f"halfstep's options must be a dict such as {{'zero_stage': 2}}, not {options!r}.")
    keywords = [name for name, p in inspect.signature(Optimizer).parameters.items() if p.kind is p.KEYWORD_ONLY]
    for name in options:
        if name in trainers_own:
            raise ValueError(f"The trainer sets halfstep's {name}. Use {trainers_own[name]} instead.")
        if name in _MESH_OPTIONS:
            raise ValueError(f"{name} cannot be honoured: the trainer gives every rank its own data. Write the loop.")
        if name not in keywords:
            known = ", ".join(known for known in keywords if known not in (*trainers_own, *_MESH_OPTIONS))
            raise TypeError(f"{name!r} is not one of halfstep's options, which are {known}. Leave it out.")
    return dict(options)


class Wrapping:
    """Every rank constructs it and calls its methods."""

    def __init__(self, model: nn.Module, stock: torch.optim.Optimizer, options: Mapping[str, Any]) -> None:
        if isinstance(stock, Optimizer):
            raise TypeError("The trainer wraps the optimizer itself. Give it the stock one, not a halfstep.Optimizer.")
        self.model, self.stock = model, stock
        self.optimizer = Optimizer(model, stock, **options)
        self.alone = not dist.is_initialized() or dist.get_world_size() == 1
        self.host_group: Any = _new_host_group() if dist.is_initialized() else None

    @property
    def has_masters(self) -> bool:
        """Whether the model's own weights are only a rounded copy."""
        return self.optimizer.precision != "fp32" and self.optimizer.storage == "master"

    def weights(self) -> dict[str, Any]:
        """The model's `state_dict`, with the masters on the first rank. Without masters, one rank may call alone."""
        self.optimizer.wait_for_params()
        state = self.model.state_dict()
        state.update(self.optimizer.export(trainable_only=True, clean_names=False) if self.has_masters else {})
        return state

    def on_any_rank(self, condition: bool) -> bool:
        """Agreed on the host, so that it does not wait for a GPU."""
        flag = torch.tensor(int(condition), device="cpu")
        if not self.alone:
            dist.all_reduce(flag, dist.ReduceOp.MAX, self.host_group)
        return bool(flag)

    def roll_call(self, member: str, patience: timedelta) -> None:
        """Raise, rather than hang, if other ranks do not come."""
        try:
            if not self.alone:
                dist.monitored_barrier(self.host_group, timeout=patience)
        except RuntimeError as error:
            raise RuntimeError(
                f"{member} was not called on every rank. During training the fp32 weights are spread over the "
                "ranks, so call it on all of them; only the first writes."
            ) from error

    @torch.no_grad()
    def share_statistics(self) -> None:
        """Give every rank the first one's batch norm statistics, as DDP does, so that all evaluate one model."""
        for module in () if self.alone else self.model.modules():
            if getattr(module, "track_running_stats", False):
                for buffer in module.buffers(recurse=False):
                    dist.broadcast(buffer, 0)

    def release(self) -> None:
        """Leave a plain model with fp32 weights, and the stock optimizer with its state."""
        self.optimizer.zero_grad()  # training may have stopped inside a window
        if lacks_room := self.on_any_rank(self._lacks_room()):
            warnings.warn(
                "The optimizer's whole state does not fit on one device, so it is dropped now that training has "
                "ended. The weights are kept. To train on with that state, resume from a checkpoint of this run.",
                stacklevel=2,
            )
        # Beside halfstep's buffers there may be no room for fp32 weights either, so they go by way of the host.
        device = next(self.model.parameters()).device
        self.optimizer.unwrap(keep_state=not lacks_room, widen_frozen=False, on_cpu=lacks_room)
        if lacks_room:
            self._return_to(device)
        if self.host_group is not None:
            dist.destroy_process_group(self.host_group)

    def _return_to(self, device: torch.device) -> None:
        away = sum(p.numel() * p.element_size() for p in self.model.parameters() if p.device != device)
        gc.collect()
        if self.on_any_rank(away > _free_bytes(device)):
            device = torch.device("cpu")
            warnings.warn(
                "The trained model does not fit on one device in fp32, so it is left on the CPU, whole. Save it from "
                "there. To evaluate it, cast it to 16 bits and move it back.",
                stacklevel=3,
            )
        self.model.to(device)

    def _lacks_room(self) -> bool:
        trained: list[Tensor] = [p for group in self.stock.param_groups for p in group["params"] if p.requires_grad]
        return bool(trained) and _UNWRAPPED_BYTES * sum(p.numel() for p in trained) > _free_bytes(trained[0].device)


def _new_host_group() -> Any:
    """A new group would not inherit the trainer's timeout, which `init_process_group` also gives to its store."""
    store: Any = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    return dist.new_group(backend="gloo", timeout=None if store is None else store.timeout)


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
