"""Edited and infinite weights on every back end, against plain formulas and stock optimizers."""

import math
import struct

import pytest
import torch
from kernel_cases import ALL_BACK_ENDS, INF, NAN, STORAGES, assert_same, make_checker, one_row, operand, whole

from halfstep._kernels.interface import Action, Adam, Sgd, Weights

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter

ADAM = {"FACTOR": 1, "REST1": 0.5, "BETA2": 0.75, "REST2": 0.25, "ROOT_BIAS2": 1, "EPS": 1e-3, "DECAY": 1}
SIZE = 200  # several of Numba's vectors, and a tail


@pytest.fixture(params=ALL_BACK_ENDS)
def back_end(request):
    return make_checker(request)


def run(back_end, action, weights, lead, table=None, state=()):
    size, table = len(lead.tensors[0]), None if table is None else table.to(back_end.device)
    back_end.kernels.update(action, whole(size), weights, lead, table, state, 3)


def put(back_end, tensor):
    return operand(tensor.to(back_end.device, copy=True), 1)


def got(operand):
    return operand.tensors[0].cpu()


def split_cases():
    """Rows of a bf16 weight, its extra and their master."""
    largest = torch.finfo(torch.bfloat16).max
    for weight in (1.0, -1.5, 2.0**-133, -(2.0**-133), largest, -largest, 0.0, -0.0, INF, -INF, NAN):
        for low in (0, 1, -1, 0x7FFF, -0x8000):
            (bits,) = struct.unpack("i", struct.pack("f", weight))
            counts = weight != 0 and math.isfinite(weight)
            yield weight, low, struct.unpack("f", struct.pack("i", bits + low))[0] if counts else weight


def backed_cases():
    """The same for fp16. Python's `struct` rounds to nearest even, and no master here is zero."""
    odd = 1 + 2**-10
    ties = [1 + 2**-11, 1 + 2**-11 + 2**-23, odd + 2**-11, 1 - 2**-12, 2**-25, 2**-25 + 2**-48, 65520]
    for weight in (1.0, -1.0, odd, 2.0**-24, 65504, 0.0, -0.0, INF, -INF, NAN):
        for stored in (*ties, 1 + 2**-20, odd + 2**-20, -1 - 2**-20, 2**-30, -(2**-30), 65519, INF, -INF, NAN):
            rounded = stored * INF if abs(stored) >= 65520 else struct.unpack("e", struct.pack("e", stored))[0]
            rounded = math.copysign(2**-24, stored) if rounded == 0 else rounded
            yield weight, stored, stored if rounded == weight else weight


def edited(back_end, storage, keep=lambda weight, extra: True):
    rows = [row for row in (split_cases() if storage == "bf16-split" else backed_cases()) if keep(*row[:2])]
    dtypes = (*STORAGES[storage][:2], torch.float32)
    weight, extra, masters = (torch.tensor(column * 2, dtype=dtype) for column, dtype in zip(zip(*rows), dtypes))
    return Weights(put(back_end, weight), put(back_end, extra)), masters


@pytest.mark.parametrize(
    ("storage", "in_place"), [("bf16-split", False), ("fp16-backed", False), ("fp16-backed", True)]
)
def test_a_master_is_read_from_the_weight_as_it_is(back_end, storage, in_place):
    weights, masters = edited(back_end, storage)
    before, lead = got(weights.values).clone(), weights.extra if in_place else put(back_end, torch.ones_like(masters))
    run(back_end, Action.READ, weights, lead)
    assert_same(got(lead), masters)
    assert_same(got(weights.values), before)


@pytest.mark.parametrize("storage", ["bf16-split", "fp16-backed"])
def test_the_average_follows_the_weight_as_it_is(back_end, storage):
    weights, masters = edited(back_end, storage)
    average, rest = put(back_end, torch.zeros_like(masters)), torch.ones((), device=back_end.device).double()
    run(back_end, Action.EMA, weights._replace(rest=rest), average)
    assert_same(got(average), masters + 0)


@pytest.mark.parametrize("storage", ["bf16-split", "fp16-backed"])
@pytest.mark.parametrize("rule", ["sgd", "adam", "packed"])
def test_an_update_starts_from_the_weight_as_it_is(back_end, storage, rule):
    # Numba leaves its vectors at a result that is not finite. So try alone the infinities that would look finite.
    for keep in (lambda w, extra: True, lambda w, extra: math.isfinite(w) or (math.isinf(w) and extra < 0)):
        weights, masters = edited(back_end, storage, keep)
        zeros = torch.zeros_like(masters)
        if rule == "sgd":  # both rules halve the master
            run(back_end, Action.SGD, weights, put(back_end, zeros), one_row(Sgd, L2=1, LR=0.5))
            expected = masters - 0.5 * (masters + 0)
        else:
            state = [put(back_end, moment) for moment in ([zeros.short()] if rule == "packed" else [zeros] * 2)]
            table = one_row(Adam, **ADAM | {"DECAY": 0.5})
            run(back_end, Action.ADAM, weights, put(back_end, zeros.bfloat16()), table, state)
            expected = 0.5 * masters
        weight, extra = got(weights.values), got(weights.extra)
        if storage == "bf16-split":
            extra = ((weight.view(torch.int16).int() << 16) + extra).view(torch.float32)
        assert_same(extra, expected)


# The stock optimizer, the types of our state, and the coefficients that set the rule apart.
RULES = {
    "adamw": (lambda p: torch.optim.AdamW(p, 0.125, (0.5, 0.75), 1e-3, 0.25), [torch.float32] * 2, {"DECAY": 31 / 32}),
    "adam": (lambda p: torch.optim.Adam(p, 0.125, (0.5, 0.75), 1e-3), [torch.float32] * 2, {}),
    "adam-l2": (lambda p: torch.optim.Adam(p, 0.125, (0.5, 0.75), 1e-3, 0.25), [torch.float32] * 2, {"L2": 0.25}),
    "packed": (lambda p: torch.optim.AdamW(p, 0.125, (0.5, 0.75), 1e-3, 0.25), [torch.int16], {"DECAY": 31 / 32}),
    "sgd": (lambda p: torch.optim.SGD(p, 0.125, 0.5), [torch.float32], {}),
    "sgd-l2": (lambda p: torch.optim.SGD(p, 0.125, 0.5, weight_decay=0.25), [torch.float32], {"L2": 0.25}),
}


def train(back_end, storage, rule, start, grads):
    """The weights and state after a step with each gradient."""
    (dtype, extra_type, draw), (_, state_types, options) = STORAGES[storage], RULES[rule]
    extra = extra_type and put(back_end, start if extra_type == torch.float32 else torch.zeros(SIZE).short())
    weights = Weights(put(back_end, start.to(dtype)), extra, draw)
    state = [put(back_end, torch.zeros(SIZE, dtype=kind)) for kind in state_types]
    for t, grad in enumerate(grads, 1):
        if "sgd" in rule:
            action, table = Action.SGD, one_row(Sgd, FACTOR=1, LR=0.125, MOMENTUM=0.5, UNDAMPED=1, **options)
        else:
            bias = {"STEP_SIZE": 0.125 / (1 - 0.5**t), "ROOT_BIAS2": math.sqrt(1 - 0.75**t)}
            action, table = Action.ADAM, one_row(Adam, **ADAM | bias | options)
        run(back_end, action, weights, put(back_end, grad), table, state)
    return got(weights.values), [got(each) for each in state]


@pytest.mark.parametrize(
    ("storage", "rule"),
    [
        *((storage, "adamw") for storage in STORAGES if "nearest" not in storage),
        *(("bf16-split", rule) for rule in RULES if rule != "adamw"),
        ("bf16-stochastic", "packed"),
        ("fp32", "sgd"),
        ("fp16-backed", "sgd"),
    ],
)
def test_an_infinite_weight_updates_as_under_a_stock_optimizer(back_end, storage, rule):
    torch.manual_seed(0)
    plain, grads, at = torch.randn(SIZE).bfloat16().float(), torch.randn(3, SIZE).bfloat16(), [40, 41, 130, 199]
    grads[:, at[0]] = 0  # as behind a softmax
    masked, others = plain.clone(), torch.ones(SIZE, dtype=torch.bool)
    masked[at], others[at] = torch.tensor([-INF, INF, -INF, -INF]), False
    reference = masked.clone().requires_grad_()
    stock = RULES[rule][0]([reference])
    for grad in grads:
        reference.grad = grad.float()
        stock.step()

    weight, state = train(back_end, storage, rule, masked, grads)
    assert_same(weight[at].float(), reference.detach()[at])
    plain_weight, plain_state = train(back_end, storage, rule, plain, grads)
    assert_same(weight[others], plain_weight[others])
    if "l2" not in rule:  # the state then depends on the gradients alone
        assert weight[at].isinf().all() and all(map(torch.equal, state, plain_state))


def test_without_l2_a_zero_gradient_keeps_the_sign_that_the_formula_gives(back_end):
    start, grad = torch.tensor([1.0, -1.0] * 2), torch.tensor([0.0, 0.0, -0.0, -0.0])
    buffer, table = put(back_end, torch.ones(4)), one_row(Sgd, FACTOR=1, MOMENTUM=0.5, FIRST=1)
    run(back_end, Action.SGD, Weights(put(back_end, start)), put(back_end, grad), table, [buffer])
    assert_same(got(buffer), grad + 0 * start)


@pytest.mark.parametrize("storage", ["fp32", "bf16-split", "fp16-backed"])
@pytest.mark.parametrize("action", [Action.EMA, Action.SGD], ids=lambda action: action.name)
def test_the_average_of_an_infinite_weight_is_that_infinity(back_end, storage, action):
    (dtype, extra_type, _), start = STORAGES[storage], torch.tensor([-INF, INF, -INF, 3.0] * 20)
    extra = extra_type and put(back_end, start if extra_type == torch.float32 else torch.zeros(80).short())
    average, values = put(back_end, torch.tensor([-INF, INF, 1.0, 1.0] * 20)), put(back_end, start.to(dtype))
    for rest, expected in ((0, [-INF, INF, 1, 1]), (0.5, [-INF, INF, -INF, 2]), (0.5, [-INF, INF, -INF, 2.5])):
        weights = Weights(values, extra, None, average, torch.tensor(rest, device=back_end.device).double())
        if action == Action.EMA:
            run(back_end, action, weights, average)
        else:
            run(back_end, action, weights, put(back_end, torch.zeros(80)), one_row(Sgd, FACTOR=1, LR=1))
        assert got(average).tolist() == expected * 20
