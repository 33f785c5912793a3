"""One wrapper around a trainer's model, which is plain before and after it."""

import gc
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import Optimizer

from ._muon import Bundle
from ._shares import parameters_of

STATE_KEY = "halfstep_state"  # one level down, so that a stock optimizer cannot take it for its own
HALVES = (torch.bfloat16, torch.float16)
_PATIENCE = timedelta(minutes=5)  # for ranks that have yet to make a collective call
_UNWRAPPED_BYTES = 16  # for each trained element: an fp32 weight and up to three moments
_DOES_NOT_FIT = "The checkpoint's optimizer state does not fit this model and optimizer. Build them as they were."


class Wrapping:
    """Takes what `Optimizer` takes. Every rank constructs it and calls its methods."""

    def __init__(self, model: nn.Module | list[nn.Module], stock: Any, options: Mapping[str, Any]) -> None:
        self.model, self.modules = model, model if isinstance(model, list) else [model]
        self.stocks: list[torch.optim.Optimizer] = stock if isinstance(stock, list) else [stock]
        if isinstance(stock, Bundle):
            stock, options = stock.members, {**options, "update_scope": options["update_scope"] * len(stock.members)}
        self.optimizer = Optimizer(model, stock, **options)
        self.emas = options.get("ema_decay") is not None
        self.alone = not dist.is_initialized() or dist.get_world_size() == 1
        self.host_group: Any = _new_host_group() if dist.is_initialized() else None
        self.is_sharded = any(hasattr(p, "to_local") for module in self.modules for p in module.parameters())
        self.broadcasts_buffers = options.get("broadcast_buffers", True)
        self._trained = {p for p in parameters_of(self.stocks) if p.requires_grad}  # they keep their masters if frozen

    @property
    def has_masters(self) -> bool:
        """Whether the model's own weights are only a rounded copy, or a part."""
        is_narrow = any(p.dtype in HALVES for p in parameters_of(self.stocks) if p.requires_grad or p in self._trained)
        return self.is_sharded or (is_narrow and self.optimizer.storage != "stochastic")

    @property
    def skipped(self) -> bool:
        return (report := self.optimizer.last_step) is not None and report.skipped

    def masters(self, everywhere: bool, for_a_trainer: bool) -> dict[int, Tensor]:
        """By id of their parameters, on the first rank or on all. Without masters, one rank may call alone."""
        self.optimizer.wait_for_params()
        if not self.has_masters:
            return {}
        # Frozen weights are sharded too, but of a PEFT model's a trainer saves at most the embeddings.
        adapters_only = self.is_sharded and for_a_trainer and is_peft(self.model)
        whole = self.optimizer.export(
            trainable_only=adapters_only or not self.is_sharded, clean_names=False, rank0_only=not everywhere
        )
        frozen = _frozen_embeddings(self.model) if adapters_only else []
        embeddings = {id(p): self.optimizer.full_param(p).to(p.dtype).cpu() for p in frozen}
        if not whole:
            return self.blanks()
        prefixes = [f"{number}." if isinstance(self.model, list) else "" for number in range(len(self.modules))]
        return embeddings | {
            id(p): whole[prefix + key]
            for prefix, module in zip(prefixes, self.modules)
            for key, p in module.state_dict(keep_vars=True).items()
            if prefix + key in whole
        }

    def blanks(self) -> dict[int, Tensor]:
        """In place of shards, for code that only looks at which of a state dict's tensors share their memory."""
        states = [module.state_dict(keep_vars=True) for module in self.modules if self.is_sharded]  # which reshards
        return {id(p): torch.zeros(1) for state in states for p in state.values() if hasattr(p, "to_local")}

    def whole_state(self, everywhere: bool) -> dict[str, Any]:
        """Unlike `save`, this works while gradients are held, as a GAN's always are."""
        return {STATE_KEY: self.optimizer.export(optimizer_state=True, rank0_only=not everywhere)}

    def load_whole_state(self, state: Mapping[str, Any]) -> None:
        self.optimizer.zero_grad()
        try:
            self.optimizer.load_state_dict(dict(state))
        except ValueError as error:
            raise ValueError(f"{_DOES_NOT_FIT} {error}") from None

    def on_any_rank(self, condition: bool) -> bool:
        """Agreed on the host, so that it does not wait for a GPU."""
        flag = torch.tensor(int(condition), device="cpu")
        if not self.alone:
            dist.all_reduce(flag, dist.ReduceOp.MAX, self.host_group)
        return bool(flag)

    def roll_call(self, member: str) -> None:
        """Raise, rather than hang, if other ranks do not come."""
        try:
            if not self.alone:
                dist.monitored_barrier(self.host_group, timeout=_PATIENCE)
        except RuntimeError as error:
            raise RuntimeError(
                f"{member} was not called on every rank. During training the fp32 weights are spread over the "
                "ranks, so call it on all of them; only the first writes."
            ) from error

    def stays_sharded(self) -> bool:
        """Whether the end of training leaves the model wrapped, since no rank could hold it whole."""
        params = list(nn.ModuleList(self.modules).parameters())
        if stays := self.is_sharded and self.on_any_rank(_whole_bytes(params) > _free_bytes(params[0].device)):
            warnings.warn(
                "The trained model does not fit on one device, so it stays sharded and wrapped. Save it "
                "through the trainer, on every rank.",
                stacklevel=2,
            )
        return stays

    def release(self, for_good: bool = True) -> None:
        """Leave a plain fp32 model, and the stock optimizer with its state. `for_good` may leave that in shards."""
        self.optimizer.zero_grad()  # training may have stopped between a backward and its step
        if for_good and self.emas:
            vars(self.stocks[0])["ema_state_dict"] = self.optimizer.export(ema=True)
        lacks_room = for_good and self.on_any_rank(self._lacks_room())
        # Beside halfstep's buffers there may be no room for fp32 weights either, so they go by way of the host.
        device = parameters_of(self.stocks)[0].device
        self.optimizer.unwrap(keep_state="sharded" if lacks_room else True, widen_frozen=False, on_cpu=lacks_room)
        if lacks_room:
            self._return_to(device)
        self.close()

    def close(self) -> None:
        if self.host_group is not None:
            dist.destroy_process_group(self.host_group)

    def _return_to(self, device: torch.device) -> None:
        model = nn.ModuleList(self.modules)
        away = sum(p.numel() * p.element_size() for p in model.parameters() if p.device != device)
        gc.collect()
        if self.on_any_rank(away > _free_bytes(device)):
            device = torch.device("cpu")
            warnings.warn(
                "The trained model does not fit on one device in fp32, so it is left on the CPU, whole. Save it from "
                "there. To evaluate it, cast it to 16 bits and move it back.",
                stacklevel=3,
            )
        model.to(device)

    def _lacks_room(self) -> bool:
        trained = [p for p in parameters_of(self.stocks) if p.requires_grad]
        frozen = [p for p in nn.ModuleList(self.modules).parameters() if self.is_sharded and not p.requires_grad]
        needed = _UNWRAPPED_BYTES * sum(p.numel() for p in trained) + _whole_bytes(frozen)
        return bool(trained) and needed > _free_bytes(trained[0].device)


def moves_by_itself(model: nn.Module, options: Mapping[str, Any]) -> bool:
    """Whether a trainer must leave it to the wrapper to put this model on the device, where it may not fit whole."""
    has_gpus = dist.is_initialized() and dist.get_world_size() > 1 and "cpu:" not in dist.get_backend_config()
    return (options.get("zero_stage") == 3 and has_gpus) or any(p.is_meta for p in model.parameters())


def is_peft(model: Any) -> bool:
    return hasattr(type(model), "peft_config")


def _frozen_embeddings(model: Any) -> list[Tensor]:
    """PEFT saves them beside the adapters if they were resized, or are adapted."""
    getters = (getattr(model, f"get_{end}_embeddings", None) for end in ("input", "output"))
    layers = nn.ModuleList(layer for get in getters if get and (layer := get()) is not None)
    return [p for p in layers.parameters() if not p.requires_grad]


def holds_gradients(stocks: list[torch.optim.Optimizer]) -> bool:
    """After a step, `p.grad` stands for a gradient that is gone."""
    return any(p.grad is not None and getattr(p.grad, "is_held", True) for p in parameters_of(stocks))


def has_state_to_move(stock: torch.optim.Optimizer) -> bool:
    """What a wrapper has left for the next one is no dict. It stays on the host, and may refuse to be read."""
    return isinstance(stock.state, dict)


def _whole_bytes(params: list[nn.Parameter]) -> int:
    return 4 * sum(p.numel() for p in params)


@torch.no_grad()
def share_statistics(model: nn.Module) -> None:
    """Give every rank the first one's batch norm statistics, also before a step, or outside every wrapper."""
    for module in model.modules() if dist.is_initialized() and dist.get_world_size() > 1 else ():
        if getattr(module, "track_running_stats", False):
            for buffer in module.buffers(recurse=False):
                dist.broadcast(buffer, 0)


def _new_host_group() -> Any:
    """A new group would not inherit the trainer's timeout, which `init_process_group` also gives to its store."""
    store: Any = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    return dist.new_group(backend="gloo", timeout=None if store is None else store.timeout)


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
