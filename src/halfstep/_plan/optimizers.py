"""The user's optimizers: their groups, and how much of the model each one's rule must see at once."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from .._kernels.rules import AdamRule, KernelRule, MuonMomentum, SgdRule
from .._muon import matrices
from .._muon.optimizer import Muon, batch_elements
from .._utils.private import flatten, is_dtensor
from .settings import Settings, one_of

ELEMENTWISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)
FUSED: dict[type, KernelRule] = {optim.AdamW: AdamRule(), optim.Adam: AdamRule(), optim.SGD: SgdRule()}
MUONS = (optim.Muon, Muon)
FUSED |= dict.fromkeys(MUONS, MuonMomentum())
SCOPES = ("element", "parameter", "model")
_KNOWN: dict[type, str] = {
    **dict.fromkeys(ELEMENTWISE, "element"),
    optim.Adafactor: "parameter",
    **dict.fromkeys(MUONS, "parameter"),
    optim.LBFGS: "model",
}


class Optimizers:
    def __init__(self, given: Any, scopes: Any, stage: int | None) -> None:
        self.given, self.stock = given, _read_optimizers(given)
        self.asked_scopes = list(scopes) if isinstance(scopes, list | tuple) else [scopes] * len(self.stock)
        self.scopes = _read_scopes(self.asked_scopes, self.stock)
        self.stage = _choose_stage(stage, self.stock, self.scopes)
        self.by_closure = _needs_closure(self.stock[0])
        self.groups = self.groups_now()
        # For each parameter's id, the positions of its optimizer and its group.
        self.places = {
            id(param): (position, number)
            for position, optimizer in enumerate(self.stock)
            for number, group in enumerate(optimizer.param_groups)
            for param in group["params"]
        }

    def groups_now(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.stock for group in optimizer.param_groups]

    def group_at(self, place: tuple[int, int]) -> dict[str, Any]:
        return self.stock[place[0]].param_groups[place[1]]

    def state_of(self, param: Tensor) -> dict[str, Tensor]:
        """The tensors that its optimizer kept for a parameter before wrapping."""
        state = self.stock[self.places[id(param)][0]].state.get(param, {})
        return {key: state[key] for key in sorted(state, key=str) if isinstance(state[key], Tensor)}

    def is_fused(self, position: int) -> bool:
        return type(self.stock[position]) in FUSED

    def is_muon(self, position: int) -> bool:
        return type(self.stock[position]) in MUONS

    def sees_own_parameters(self, position: int) -> bool:
        """Otherwise its `step` is given main parameters. An unknown class may tell the difference."""
        optimizer = self.stock[position]
        if self.stage > 0 or self.scopes[position] == "element" or self.by_closure or is_torchs_own(optimizer):
            return False
        return not any(is_dtensor(param) for group in optimizer.param_groups for param in group["params"])

    def checksums(self) -> dict[int, int]:
        """By id of a group, a hash of its numbers on the host. Unknown classes may keep local values in theirs."""
        return {
            id(group): _hash([group.get(key) for key in keys])
            for optimizer in self.stock
            for keys in [[*(sorted(optimizer.defaults) if type(optimizer) in _KNOWN else ()), "clip_grad_norm"]]
            for group in optimizer.param_groups
        }


def is_torchs_own(optimizer: optim.Optimizer) -> bool:
    return type(optimizer) in _KNOWN


def fused_state_keys(optimizer: optim.Optimizer, options: dict[str, Any]) -> tuple[str, ...]:
    """The element-wise state of a group of one of the `FUSED` classes."""
    return FUSED[type(optimizer)].keys(options)


def host_options(optimizer: optim.Optimizer, options: dict[str, Any]) -> list[Any]:
    return [options.get(key) for key in FUSED[type(optimizer)].host_options]


def muon_budget(settings: Settings, device: torch.device) -> int:
    """The elements in a rank's batch of matrices."""
    return max(1, int(settings.bucket_mb * 2**20 / 4)) if settings.bucket_mb else batch_elements(device)


def _needs_closure(optimizer: optim.Optimizer) -> bool:
    """Whether `step` evaluates the loss itself, perhaps several times, as LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def held_by(optimizer: optim.Optimizer) -> list[optim.Optimizer]:
    """The optimizers within one that wraps others, as Lookahead does."""
    values = (item for value in vars(optimizer).values() for item in (value if type(value) is list else [value]))
    return [value for value in values if isinstance(value, optim.Optimizer)]


def _read_optimizers(given: Any) -> list[optim.Optimizer]:
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    if not optimizers or not all(isinstance(one, optim.Optimizer) for one in optimizers):
        raise TypeError(
            f"optimizer must be an instance of torch.optim.Optimizer or a list of them, not {given!r}. "
            "The call is halfstep.Optimizer(model, torch.optim.AdamW(model.parameters()), precision=...)."
        )
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if isinstance(optimizer, optim.SparseAdam):
            raise ValueError(
                "SparseAdam needs sparse gradients, and halfstep reduces them as dense ones. Use Adam: "
                "Embedding(sparse=True) works with it here."
            )
        if any(group.get("differentiable") for group in optimizer.param_groups):
            raise ValueError(f"halfstep's step is not differentiable. Build {name} without differentiable=True.")
        for group in optimizer.param_groups if type(optimizer) in MUONS else ():
            matrices.check(group, like_torch=isinstance(optimizer, optim.Muon))
        for inner in held_by(optimizer):
            if not {id(group) for group in inner.param_groups} <= {id(group) for group in optimizer.param_groups}:
                raise ValueError(
                    f"{name} steps an inner {type(inner).__name__} whose parameter groups it does not share, so "
                    f"halfstep cannot hand it gradients. Pass that {type(inner).__name__} itself, built on all its "
                    "parameters; several optimizers go in a list."
                )
        try:
            optimizer.register_state_dict_pre_hook(lambda _: None).remove()
        except AttributeError:
            raise ValueError(
                f"{name} did not call torch.optim.Optimizer.__init__, so it takes no hooks. Call it there or, "
                "if it only wraps another optimizer, pass that one."
            ) from None
        if _needs_closure(optimizer) and len(optimizers) > 1:
            raise ValueError(f"{name} re-evaluates the loss as it steps, so it must be the wrapper's only optimizer.")
    return optimizers


def _read_scopes(asked: Sequence[Any], optimizers: Sequence[optim.Optimizer]) -> list[str]:
    if len(asked) != len(optimizers):
        raise ValueError(f"update_scope has {len(asked)} entries for {len(optimizers)} optimizers. Give one each.")
    read = []
    for scope, optimizer in zip(asked, optimizers):
        known = "model" if _needs_closure(optimizer) else _KNOWN.get(type(optimizer))
        scope = one_of("update_scope", scope, (None, *SCOPES)) or known or "model"
        if known and SCOPES.index(scope) < SCOPES.index(known):
            raise ValueError(
                f"{type(optimizer).__name__} needs update_scope={known!r}, and {scope!r} would change its "
                "update. Leave update_scope out."
            )
        read.append(scope)
    return read


def _choose_stage(asked: int | None, optimizers: Sequence[optim.Optimizer], scopes: Sequence[str]) -> int:
    whole = [type(one).__name__ for one, scope in zip(optimizers, scopes) if scope == "model"]
    for optimizer, scope in zip(optimizers, scopes) if asked == 3 else ():
        if scope != "element" and type(optimizer) not in FUSED:
            known = type(optimizer) in _KNOWN or _needs_closure(optimizer)
            raise ValueError(
                f"At zero_stage=3 no rank holds a whole tensor, and {type(optimizer).__name__} "
                f"{'needs' if known else 'may need'} them. Use a lower stage, or an element-wise optimizer such as "
                + ("AdamW." if known else "AdamW. If this is one, say so with update_scope='element'.")
            )
    if whole and asked:
        raise ValueError(
            f"zero_stage={asked} shards the update, but {whole[0]} may mix information across parameters. "
            "Use zero_stage=0 or, if it does not, say so with update_scope='element' or 'parameter'."
        )
    return 0 if whole else 1 if asked is None else asked


def keeps_more_than_state(optimizer: optim.Optimizer) -> bool:
    """Whether an inner optimizer, or its own `state_dict`, holds something that `state` and the groups do not."""
    if any(inner.state is not optimizer.state for inner in held_by(optimizer)):
        return True
    if type(optimizer).state_dict is optim.Optimizer.state_dict:
        return False
    (own, own_shape), (usual, usual_shape) = (
        flatten(optimizer.state_dict()),
        flatten(optim.Optimizer.state_dict(optimizer)),
    )
    return own_shape != usual_shape or any(a is not b and not (type(a) is int and a == b) for a, b in zip(own, usual))


def check_main_params(optimizers: Optimizers) -> None:
    for position, optimizer in enumerate(optimizers.stock):
        if is_torchs_own(optimizer) or optimizers.sees_own_parameters(position):
            continue
        if where := _remembers_parameters(optimizer):
            problem = f"keeps parameters in {where!r}, where it would not find the stand-ins that its step() is given"
        elif keeps_more_than_state(optimizer):
            problem = "keeps state outside its `state` and its groups, which a checkpoint could not shard"
        else:
            continue
        raise ValueError(
            f"{type(optimizer).__name__} {problem}. Leave update_scope and zero_stage out, so that it sees the model's "
            "own parameters. That takes plain tensors, and a step() that needs no closure."
        )


def warn_about_unknown(optimizers: Optimizers) -> None:
    for scope, optimizer in zip(optimizers.asked_scopes, optimizers.stock):
        if scope is None and type(optimizer) not in _KNOWN:
            warnings.warn(
                f"halfstep does not know {type(optimizer).__name__}, so every rank runs its whole update "
                "(zero_stage=0). To shard it, pass update_scope='element' if it treats each element alone, "
                "or 'parameter' if it needs whole tensors; 'model' keeps this and silences the warning.",
                stacklevel=5,
            )


def _remembers_parameters(optimizer: optim.Optimizer) -> str | None:
    """The attribute or option, if any, that holds parameters or their ids outside the groups' own lists."""
    groups = optimizer.param_groups
    ids = {id(param) for group in groups for param in group["params"]}
    own = {id(optimizer.state), *(id(group["params"]) for group in groups)}
    for key, value in (item for holder in (vars(optimizer), *groups) for item in holder.items()):
        if id(value) not in own and isinstance(value, list | tuple | set | frozenset | dict):
            items = [*value, *value.values()] if isinstance(value, dict) else value
            if any((item if type(item) is int else id(item)) in ids for item in items):
                return key
    return None


def _hash(value: Any) -> int:
    """The same in every process, which `hash` of a string, None or NaN is not."""
    if isinstance(value, Tensor) and value.is_cpu:
        value = value.tolist()
    if isinstance(value, list | tuple):
        return hash(tuple(map(_hash, value)))
    return hash(value) if isinstance(value, int | float) and value == value else 0
