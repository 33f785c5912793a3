"""Actions that edit or cast the weights, for good or for a while."""

import contextlib

import pytest
import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from sequences import checks
from sequences.actions import Left, action, backward, between_steps, not_clipped, sums_stay_exact

CHANGES = {
    "clamp": lambda weight, _: weight.clamp(-0.375, 0.375),
    "clamp nothing": lambda weight, _: weight.clamp(-1000, 1000),
    "halve the first row": lambda weight, _: torch.cat([(rows := torch.atleast_1d(weight))[:1] / 2, rows[1:]]),
    "prune": lambda weight, _: weight.where(weight.abs() > 0.25, 0),
    "shrink below fp16": lambda weight, _: weight * 2.0**-24,
    "replace": lambda weight, generator: torch.randn(weight.shape, generator=generator),
}
ROUTES = ("in place", "through .data", "assigning .data", "load_state_dict", "load_state_dict in fp32")
LOOKS = {
    "nothing": lambda t: None,
    "full_param": lambda t: t.opt.full_param(t.param(t.choose("of", t.names))),
    "export": lambda t: t.opt.export(),
    "state_dict": lambda t: t.opt.state_dict(),
}


def _draw_route(t):
    """Torch ignores an assignment to a DTensor's `.data`."""
    return t.choose("route", [route for route in ROUTES if not (t.sharded and route == "assigning .data")])


def _some_names(t):
    return t.choose("of", [t.names, *(t.rng.sample(t.names, count) for count in (1, 1, 3))])


def _draw_values(t):
    change, weights = CHANGES[t.choose("change", CHANGES)], t.oracle.weights
    generator = torch.Generator().manual_seed(t.rng.randrange(10**9))
    values = {name: weights[name].value.float() for name in _some_names(t)}
    return {name: change(value, generator).reshape(value.shape) for name, value in values.items()}


def _write(t, values, route):
    """On the wrapper's side. Returns the values in the type in which they were given."""
    if route != "load_state_dict in fp32":
        values = {name: value.to(t.oracle.dtype(name)) for name, value in values.items()}
    if route.startswith("load_state_dict"):
        twice = {"tied.weight": values["linear.weight"]} if "linear.weight" in values else {}
        t.model.load_state_dict(values | twice, strict=False)
        return values
    for name, value in values.items():
        p = t.param(name)
        if isinstance(p, DTensor):
            value = distribute_tensor(value.contiguous(), p.device_mesh, p.placements, src_data_rank=None)
        if route == "assigning .data":
            p.data = torch.empty_like(p).copy_(value)
        else:
            with torch.no_grad():
                (p if route == "in place" else p.data).copy_(value)
    return values


def _write_to_both(t, values):
    route = _draw_route(t)
    for name, value in _write(t, values, route).items():
        if route.startswith("load_state_dict"):
            t.oracle.weights[name].load(value, t.world if isinstance(t.param(name), DTensor) else 1)
        else:
            t.oracle.weights[name].value = value.clone()


@action(6)
def edit(t):
    _write_to_both(t, _draw_values(t))


@action(3)
def undo_edits(t):
    """Write the weights that go with the stored masters."""
    weights = {name: t.oracle.weights[name] for name in _some_names(t)}
    _write_to_both(t, {name: weight.rounded(weight.stored).float() for name, weight in weights.items()})


@action(3)
def edit_and_undo(t):
    kept = {name: weight.value.float() for name, weight in t.oracle.weights.items()}
    edit(t)
    LOOKS[t.choose("look", LOOKS)](t)
    _write_to_both(t, kept)


@action(1)
def look(t):
    LOOKS[t.choose("look", LOOKS)](t)


@action(1, lambda t: t.world > 1 and not t.sharded)
def edit_on_one_rank(t):
    name, rank = t.choose("of", t.oracle.trained), t.choose("rank", range(t.world))
    kept = t.oracle.weights[name].value
    if rank == t.rank:
        _write(t, {name: kept + 1}, "in place")
    saves = between_steps(t) and t.choose("save", (True, False))
    with pytest.raises(RuntimeError, match=f"{name!r} was edited differently"):
        t.opt.save(t.directory) if saves else t.opt.step()
    t.rounds.unsure = True
    route = t.choose("route", ROUTES[:3])
    if rank == t.rank:
        _write(t, {name: kept}, route)


@action(2)
def write_the_buffer(t):
    t.oracle.counts = [t.rng.randrange(100) for _ in range(t.world)]
    t.model.count.fill_(t.oracle.counts[t.rank])


# Casts


def _can_cast_back(t):
    return not (t.sharded and len({t.oracle.dtype(name) for name in t.names}) > 1)


def _cast_back(t, module):
    dtypes = {p: t.oracle.dtype(name) for name, p in t.model.named_parameters()}
    if len(wanted := {dtypes[p] for p in module.parameters()}) == 1:
        module.to(*wanted)
        return
    for p in module.parameters():  # one cast of them all would round those in keep_fp32
        p.data = p.data.to(dtypes[p])


@action(3, _can_cast_back)
def cast_and_undo(t):
    module = t.model.get_submodule(t.choose("module", ("", "", "linear")))
    module.to(t.choose("to", (torch.float32, torch.float64)))
    _cast_back(t, module)


@action(1, _can_cast_back)
def cast_that_stays_for_a_call(t):
    t.model.double()
    with pytest.raises(RuntimeError, match=r"'[\w.]+' changed after wrapping"):
        getattr(t.opt, t.choose("call", ("step", "export")))()
    t.rounds.unsure = True
    _cast_back(t, t.model)


@action(3)
def temporary_weights(t):
    calls = {
        "step": t.opt.step,
        "save": lambda: t.opt.save(t.directory),
        "load": lambda: t.opt.load(t.directory),
        "unwrap": t.opt.unwrap,
    }
    with contextlib.suppress(Left), t.opt.temporary_weights():
        for _ in range(t.choose("edits", (0, 1, 2))):
            _write(t, _draw_values(t), _draw_route(t))
            LOOKS[t.choose("look", LOOKS)](t)
        if not_clipped(t) and sums_stay_exact(t) and t.choose("backward", (True, False)):
            backward(t)
        if refused := t.choose("refused", (None, None, *calls)):
            with pytest.raises(RuntimeError, match="inside temporary_weights"):
                calls[refused]()
            t.rounds.unsure = True
        keeps_gradients = t.world > 1 or between_steps(t)  # on one rank a cast rounds them, as in plain PyTorch
        if dtype := t.choose("cast", (None, None, torch.float64, torch.bfloat16 if keeps_gradients else None)):
            t.model.to(dtype)
        if t.choose("raises", (True, False)):
            raise Left
    if t.choose("check", (True, False)):
        checks.weights(t)
