"""All the models and optimizers of somebody else's loop, and the calls that may concern several wrappers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from halfstep import Optimizer

from ._options import known_scope
from ._shares import Share, divide, ids_in, matching, parameters_of
from ._wrapping import HALVES, Wrapping

_BACKWARD_ARGUMENTS = ("gradient", "retain_graph", "create_graph", "inputs")


class Loop:
    """Models and optimizers are added in any order, and `arrange` then wraps them.

    `open_ended` says that more may come later, as in a script. `before_wrapping` is called with each module.
    """

    def __init__(
        self, options: Mapping[str, Any], open_ended: bool, before_wrapping: Callable[[nn.Module], None] | None = None
    ) -> None:
        self.options, self._open_ended, self._before_wrapping = dict(options), open_ended, before_wrapping
        self.models: list[nn.Module] = []
        self.stocks: list[torch.optim.Optimizer] = []
        self.shares: dict[Wrapping, Share] = {}
        self.yet_to_step: set[torch.optim.Optimizer] = set()  # whose update another's step() has made
        self._untrained: dict[nn.Module, ExitStack] = {}
        self._limits: dict[torch.optim.Optimizer, float | None] = {}  # the skip_norm_above of released wrappers
        self._showing_masters = False
        # Releasing a model widens its trained weights, so these names were 16-bit before that.
        self.were_narrow: dict[nn.Module, set[str]] = {}

    @property
    def _keeps_types(self) -> bool:
        return self.options.get("storage", "auto") == "auto" and self.options.get("autocast", True)

    # What is wrapped

    def add_model(self, model: nn.Module) -> None:
        """Call this before moving it."""
        if model not in self.models:
            inside = ids_in([model])
            self.release(w for w, share in self.shares.items() if not inside.isdisjoint(map(id, share.loose)))
            self.models.append(model)

    def add_optimizer(self, stock: torch.optim.Optimizer) -> None:
        if isinstance(stock, Optimizer):
            raise TypeError("The trainer wraps the optimizer itself. Give it the stock one, not a halfstep.Optimizer.")
        if stock not in self.stocks:
            self.stocks.append(stock)

    def arrange(self) -> None:
        """A wrapper whose share has changed is made anew, and its state carries over."""
        wanted = {share.key: share for share in divide(self.models, self.stocks) if self._is_ready(share)}
        self.release(wrapping for wrapping, share in self.shares.items() if share.key not in wanted)
        known = {module for share in wanted.values() for root in share.modules for module in root.modules()}
        self.were_narrow = {module: names for module, names in self.were_narrow.items() if module in known}
        held = {share.key for share in self.shares.values()}
        for share in (share for key, share in wanted.items() if key not in held):
            for module in share.modules if self._before_wrapping else ():
                self._before_wrapping(module)  # type: ignore[misc]
            stock = share.stocks if len(share.stocks) > 1 else share.stocks[0]
            self.shares[Wrapping(share.model(), stock, self._options_for(share))] = share
        trained = set(map(id, parameters_of(self.stocks)))
        for model in self.models if self._open_ended else ():
            if not trained.isdisjoint(ids_in([model])):
                self._untrained.pop(model, ExitStack()).close()
            elif model not in self._untrained:
                self._untrained[model] = _stand_aside(model)

    def release(self, wrappings: Iterable[Wrapping], for_good: bool = False) -> None:
        for wrapping in list(wrappings):
            self._limits |= dict.fromkeys(wrapping.stocks, wrapping.optimizer.skip_norm_above)
            if self._keeps_types:
                for module in (inner for root in wrapping.modules for inner in root.modules()):
                    own = module.named_parameters(recurse=False)
                    self.were_narrow[module] = {name for name, p in own if p.dtype in HALVES}
            wrapping.release(for_good)
            self.yet_to_step -= set(self.shares.pop(wrapping).stocks)

    def forget(self, wrapping: Wrapping) -> None:
        """One that the user has unwrapped."""
        share = self.shares.pop(wrapping)
        self.yet_to_step -= set(share.stocks)
        self.stocks = [stock for stock in self.stocks if stock not in share.stocks]
        self.models = [model for model in self.models if model not in share.modules]

    def close(self) -> None:
        """Leave everything plain, and forget it."""
        self.release(self.shares, for_good=True)
        for hooks in self._untrained.values():
            hooks.close()
        self.models, self.stocks, self._untrained, self._limits = [], [], {}, {}

    def wrapping_of(self, stock: torch.optim.Optimizer) -> Wrapping | None:
        return next((wrapping for wrapping in self.shares if stock in wrapping.stocks), None)

    def _is_ready(self, share: Share) -> bool:
        """An optimizer may come before its model, which has then not been moved to the device yet."""
        devices = {p.device for model in self.models for p in model.parameters()}
        return not self._open_ended or all(p.device in devices for p in share.loose)

    def _options_for(self, share: Share) -> dict[str, Any]:
        options, asked = dict(self.options), self.options.get("update_scope")
        if not any(p.is_meta for module in share.modules for p in module.parameters()):
            options.pop("init_weights", None)  # a model is wrapped again for each run, and filled only for its first
        if not isinstance(asked, list | tuple):
            asked = [asked] * len(self.stocks)
        elif len(asked) != len(self.stocks):
            raise ValueError(f"update_scope has {len(asked)} entries for {len(self.stocks)} optimizers. Give one each.")
        options["update_scope"] = [asked[self.stocks.index(stock)] or known_scope(stock) for stock in share.stocks]
        for stock in filter(self._limits.__contains__, share.stocks):
            options["skip_norm_above"] = self._limits[stock]
        # A weight whose optimizer may yet come must not be rounded meanwhile.
        awaited = {
            id(p) for module in share.modules if self._open_ended for p in module.parameters() if p.requires_grad
        }
        awaited -= set(map(id, parameters_of(share.stocks)))
        if self._keeps_types:
            awaited = self._keep_narrow(share, options)
        if awaited or share.is_listed or share.modules != self.models:
            options["keep_fp32"] = share.names_of(awaited | matching(options.get("keep_fp32", ()), self.models))
        return options

    def _keep_narrow(self, share: Share, options: dict[str, Any]) -> set[int]:
        """Have weights that a release has widened narrowed again. Returns the ids of those that must then stay fp32."""
        modules = [inner for root in share.modules for inner in root.modules()]
        wide = {
            p: name in self.were_narrow.get(module, ())
            for module in modules
            for name, p in module.named_parameters(recurse=False)
            if p.dtype == torch.float32
        }
        if not any(wide.values()):
            return set()
        options["storage"] = "master"
        return {id(p) for p, was_narrow in wide.items() if not was_narrow}

    # The step

    @property
    def scales(self) -> bool:
        scale = self.options.get("loss_scale", "auto")
        return self.options["precision"] == "fp16" if scale == "auto" else scale is not None

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapping in self.shares:
                stack.enter_context(wrapping.optimizer.no_sync())
            yield

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """As `Tensor.backward`, it reaches every optimizer's parameters."""
        kwargs |= zip(_BACKWARD_ARGUMENTS, args)
        if len(self.shares) == 1:
            next(iter(self.shares)).optimizer.backward(loss, **kwargs)
        elif self.shares and self.scales:
            self._backward_for_each(loss, **kwargs)
        else:
            loss.backward(**kwargs)

    def _backward_for_each(self, loss: Tensor, inputs: Any = None, **kwargs: Any) -> None:
        """Each wrapper has a loss scale of its own. Autograd skips whatever does not lead to its parameters."""
        asked = None if inputs is None else set(map(id, [inputs] if isinstance(inputs, Tensor) else inputs))
        passes = [
            (wrapping.optimizer, reached)
            for wrapping in self.shares
            for trained in [[p for p in parameters_of(wrapping.stocks) if p.requires_grad]]
            if (reached := [p for p in trained if asked is None or id(p) in asked])
        ]
        for left, (optimizer, reached) in zip(reversed(range(len(passes))), passes):
            optimizer.backward(loss, inputs=reached, **kwargs | ({"retain_graph": True} if left else {}))

    def clip(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float) -> Tensor | None:
        """By one norm over these parameters. None leaves it to torch, as for a part of a wrapper's."""
        given, optimizers = set(parameters), []
        rest = set(given)
        for wrapping, share in self.shares.items():
            groups = [g for stock in share.stocks for g in stock.param_groups if g.get("clip_grad_norm") is None]
            trained = {p for group in groups for p in group["params"] if p.requires_grad}
            if not given.isdisjoint(own := parameters_of(share.stocks)):
                if not trained <= given:
                    return None
                optimizers.append(wrapping.optimizer)
                rest.difference_update(own)
        if any(p.grad is not None for p in rest):
            return None
        if len(optimizers) <= 1:
            return optimizers[0].clip_grad_norm(max_norm, norm_type) if optimizers else None
        norms = torch.stack([optimizer.clip_grad_norm(max_norm, norm_type) for optimizer in optimizers])
        total = torch.linalg.vector_norm(norms, float(norm_type))
        if 0 < (factor := max_norm / (total.item() + 1e-6)) < 1:
            for optimizer, norm in zip(optimizers, norms.tolist()):
                optimizer.clip_grad_norm(factor * (norm + 1e-6), norm_type)  # the tighter of two clips holds
        return total

    # Saving

    def roll_call(self, member: str) -> None:
        for wrapping in list(self.shares)[:1]:
            wrapping.roll_call(member)

    @contextmanager
    def showing_masters(
        self, member: str | None, everywhere: bool = False, of: nn.Module | None = None
    ) -> Iterator[None]:
        """Within, the `state_dict` of any module has the fp32 masters, on the first rank or `everywhere`.

        `member` names a call that a user might make on one rank only. `of` leaves out wrappers that it does not need.
        """
        inside = None if of is None else ids_in([of])
        needed = [w for w in self.shares if inside is None or not inside.isdisjoint(map(id, parameters_of(w.stocks)))]
        with ExitStack() as stack:
            if not self._showing_masters:
                if member and any(wrapping.has_masters for wrapping in needed):
                    self.roll_call(member)
                stack.enter_context(self._showing(w.masters(everywhere, not self._open_ended) for w in needed))
                self._showing_masters = True
                stack.callback(setattr, self, "_showing_masters", False)
            yield

    def hiding_shards(self) -> ExitStack:
        """Around safetensors' `load_model`, which cannot look at a DTensor."""
        return self._showing(wrapping.blanks() for wrapping in self.shares)

    def _showing(self, by_wrapper: Iterable[dict[int, Tensor]]) -> ExitStack:
        shown, hooks = {key: value for values in by_wrapper for key, value in values.items()}, ExitStack()
        for module in {module for model in self.models for module in model.modules()}:
            if any(id(p) in shown for p in module.parameters(recurse=False)):
                hooks.callback(module.register_state_dict_post_hook(partial(_show, shown)).remove)
        return hooks


def _show(masters: Mapping[int, Tensor], module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, p in module.named_parameters(recurse=False, remove_duplicate=False):
        if prefix + name in state and id(p) in masters:
            state[prefix + name] = masters[id(p)]


def _stand_aside(model: nn.Module) -> ExitStack:
    """A model that no optimizer trains starts as the first rank's, as in DDP, and must then get no gradient."""
    trainable, hooks = {name: p for name, p in model.named_parameters() if p.requires_grad}, ExitStack()
    for tensor in (*model.parameters(), *model.buffers()) if trainable and dist.is_initialized() else ():
        with torch.no_grad():
            dist.broadcast(dense := tensor.detach().contiguous(), 0)
            tensor.copy_(dense)
    for name, p in trainable.items():
        hooks.callback(p.register_post_accumulate_grad_hook(partial(_refuse_gradient, name)).remove)
    return hooks


def _refuse_gradient(name: str, _: Tensor) -> NoReturn:
    raise RuntimeError(
        f"{name!r} got a gradient, but halfstep has no optimizer for its model, so nothing would reduce it. Give the "
        "optimizer to prepare() or setup() too, or freeze the model with requires_grad_(False)."
    )
