"""Linear layers that write their weight gradient straight to where it is kept give autograd's gradient."""

import copy
import io
import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from internals import cpu_multiplies_in_16_bits
from reference import ROUNDOFF, assert_close, assert_equal, batch, masters, mlp, twin, weights
from small import NARROW, summary_layers, summary_switch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import halfstep

aten = torch.ops.aten
WIDTH = 6


def wrap(model, precision="fp32", fuse_wgrad=True, **options):
    stock = torch.optim.SGD(model.parameters(), lr=0.1)
    return halfstep.Optimizer(model, stock, precision=precision, fuse_wgrad=fuse_wgrad, **NARROW | options)


def gradients(opt, model):
    return {name: opt.full_grad(p) for name, p in model.named_parameters()}


def stock_gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


class Products(TorchDispatchMode):
    """Records the shapes of the tensors that operations allocate, and the products that they write in place."""

    def __init__(self):
        super().__init__()
        self.allocated, self.written, self.factors = [], [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (aten.mm, aten.addmm):
            self.factors.append(args[1].dtype)
        if func in (aten.mm.out, aten.addmm.out):
            self.written.append((func, args[-1].dtype))
        elif isinstance(result, torch.Tensor) and not any(value.alias_info for value in func._schema.returns):
            self.allocated.append(sorted(result.shape))
        return result


class Net(nn.Module):
    def __init__(self, run, layer=nn.Linear):
        super().__init__()
        torch.manual_seed(0)
        self.run = run
        self.embed = nn.Embedding(WIDTH, WIDTH)
        self.a, self.b, self.head = layer(WIDTH, WIDTH), layer(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.head.weight = self.embed.weight
        self.b.weight.data = self.b.weight.data.t().contiguous().t()

    def block(self, x):
        return self.b(self.a(x).tanh()).tanh()

    def forward(self, x):
        return self.head(self.run(self, x + self.embed(torch.arange(len(x))))).square().mean()


def checkpointed(net, x, **options):
    return checkpoint(net.block, checkpoint(net.block, x, **options), **options)


USES = {
    "once": Net.block,
    "reused": lambda net, x: net.block(net.block(x)),
    "also outside its module": lambda net, x: net.block(x) @ net.a.weight,
    "in-place activations": lambda net, x: net.b(net.a(x).relu_().view(2, 2, WIDTH)).mul_(2),
    "a vector": lambda net, x: net.block(x[0]),
    "strided input": lambda net, x: net.block(x.view(2, 2, WIDTH).transpose(0, 1)),
    "no rows": lambda net, x: net.block(x) + net.block(x[:0]).sum(),
    "by keyword": lambda net, x: net.block(x) + net.head(input=x),
    "reentrant": partial(checkpointed, use_reentrant=True),
    "non-reentrant": partial(checkpointed, use_reentrant=False),
    "selective": partial(
        checkpointed,
        use_reentrant=False,
        context_fn=partial(create_selective_checkpoint_contexts, [aten.mm.default, aten.addmm.default]),
    ),
}


def every_use(stage):
    rank, world = dist.get_rank(), dist.get_world_size()
    model = Net(Net.block)
    plain = twin(model)
    opt = wrap(model, zero_stage=stage, bucket_mb=2e-4)
    for (name, use), micros in itertools.product(USES.items(), (1, 2)):
        model.run = plain.run = use
        for source, micro in itertools.product(range(world), range(micros)):
            x = batch(source, micro)[0]
            (plain(x) / world).backward()
            if source == rank:
                loss = model(x)
                with Products() as products:
                    opt.backward(loss, sync=micro == micros - 1)
                assert len(products.written) >= 3, name
        assert_close({name: gradients(opt, model)}, {name: stock_gradients(plain)})
        opt.zero_grad()
        plain.zero_grad()


@pytest.mark.parametrize(("world", "stage"), [(1, 1), (2, 1), (2, 2)])
def test_tied_reused_transposed_and_checkpointed_weights(ranks, world, stage):
    ranks.run(world, every_use, stage, strict=True)


def test_conv1d_of_transformers():
    from transformers.pytorch_utils import Conv1D

    torch.manual_seed(0)
    model = nn.Sequential(Conv1D(5, WIDTH), nn.ReLU(inplace=True), Conv1D(5, 5))
    plain, x = twin(model), torch.randn(2, 4, WIDTH)
    opt = wrap(model)
    for _ in range(2):
        plain(x).square().sum().backward()
        with Products() as products:
            opt.backward(model(x).square().sum())
        assert len(products.written) == 2
    assert_close(gradients(opt, model), stock_gradients(plain))


@pytest.fixture
def pair():
    model = mlp()
    plain = twin(model)
    return wrap(model), model, plain


def loss_of(model, x=None):
    inputs, targets = batch(0)
    return mse_loss(model(inputs if x is None else x), targets)


def test_autograd_grad_returns_real_gradients_and_accumulates_nothing(pair):
    opt, model, plain = pair
    x = batch(0)[0].requires_grad_()
    for wanted in (lambda m: [x], lambda m: [m[0].weight], lambda m: [x, *m.parameters()]):
        assert_close(*(torch.autograd.grad(loss_of(m, x), wanted(m)) for m in (model, plain)))
    rows = torch.eye(3)
    assert_close(
        *(torch.autograd.grad(m(x)[0], m[0].weight, rows, is_grads_batched=True) for m in (model, plain)),
    )
    assert all(gradient is None for gradient in gradients(opt, model).values())


def test_backward_with_inputs_reaches_only_those(pair):
    opt, model, plain = pair
    opt.backward(loss_of(model), inputs=[model[3].weight])
    loss_of(plain).backward(inputs=[plain[3].weight])
    assert_close(gradients(opt, model), stock_gradients(plain))


def penalised(model):
    x = batch(0)[0].requires_grad_()
    loss = loss_of(model, x)
    return loss + sum(g.square().sum() for g in torch.autograd.grad(loss, [x, model[3].weight], create_graph=True))


def test_double_backward(pair):
    opt, model, plain = pair
    opt.backward(penalised(model))
    penalised(plain).backward()
    assert_close(gradients(opt, model), stock_gradients(plain))


def test_double_backward_reaches_fp32_weights_through_their_cast():
    found = []
    for fuse in (True, False):
        model = mlp()
        opt = wrap(model, "bf16", fuse, storage="fp32")
        opt.backward(penalised(model))
        found.append(torch.cat([g.flatten() for g in gradients(opt, model).values()]))
    assert (found[0] - found[1]).norm() <= 4 * ROUNDOFF["bf16"] * found[1].norm()


def test_tensor_hooks_see_and_replace_the_gradient_even_if_added_after_the_forward(pair):
    opt, model, plain = pair
    fired = []
    for m, backward in ((model, opt.backward), (plain, torch.Tensor.backward)):
        loss = loss_of(m)
        m[0].weight.register_hook(lambda grad: grad * 3)
        m[3].weight.register_post_accumulate_grad_hook(fired.append)
        backward(loss)
    assert len(fired) == 2
    assert_close(gradients(opt, model), stock_gradients(plain))


def test_function_transforms(pair):
    opt, model, plain = pair
    x = batch(0)[0]

    def transformed(m):
        def call(params, row):
            return torch.func.functional_call(m, params, row).sum()

        params = {name: p.detach() for name, p in m.named_parameters()}
        per_sample = torch.func.vmap(torch.func.grad(call), (None, 0))(params, x)
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.unpack_dual(m(torch.autograd.forward_ad.make_dual(x, x)))
        return per_sample, torch.func.jacrev(m)(x[0]), torch.func.jvp(m, (x,), (x,)), dual.tangent

    assert_close(transformed(model), transformed(plain))
    opt.backward(torch.vmap(model)(x).sum())
    plain(x).sum().backward()
    assert_close(gradients(opt, model), stock_gradients(plain))


def pickled(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_of_the_model_keeps_its_own_gradients(pair, duplicate):
    opt, model, plain = pair
    other = duplicate(model)
    loss_of(other).backward()
    loss_of(plain).backward()
    assert_close(stock_gradients(other), stock_gradients(plain))
    assert all(gradient is None for gradient in gradients(opt, model).values())


def test_a_frozen_layer_and_another_wrappers_layers_receive_nothing(pair):
    opt, model, _ = pair
    critic = nn.Linear(3, 1)
    critics = wrap(critic)
    model[3].weight.requires_grad_(False)
    opt.backward(critic(model(batch(0)[0])).sum())
    assert critics.full_grad(critic.weight) is None
    assert [name for name, gradient in gradients(opt, model).items() if gradient is None] == ["3.weight"]


def test_a_micro_batch_of_weight_zero_adds_nothing_though_it_holds_nan(pair):
    opt, model, plain = pair
    for x, weight in ((torch.full((4, WIDTH), torch.nan), 0), (None, 3), (torch.full((4, WIDTH), torch.inf), 0)):
        opt.backward(loss_of(model, x), weight=weight)
    loss_of(plain).backward()
    assert_close(gradients(opt, model), stock_gradients(plain))


def whole_numbers(*shape, seed):
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(seed)).float()


def exact_products(native):
    """With factors of -1, 0 and 1 every product and sum is exact in 16 bits."""
    cpu_multiplies_in_16_bits(native).start()
    rank, world = dist.get_rank(), dist.get_world_size()
    settings = [("bf16", "master", ()), ("bf16", "fp32", ()), ("fp16", "master", ()), ("bf16", "master", ["0"])]
    for precision, storage, keep_fp32 in [*settings, ("fp32", "master", ())]:
        model = nn.Sequential(nn.Linear(67, 70))
        opt = wrap(model, precision, storage=storage, keep_fp32=keep_fp32, loss_scale=None)
        for micros in (1, 3):
            expected = torch.zeros(70, 67)
            for source, micro in itertools.product(range(world), range(micros)):
                x, grad = (whole_numbers(4, size, seed=10 * source + micro) for size in (67, 70))
                expected += grad.t() @ x / world
                if source == rank:
                    loss = (model(x) * grad).sum()
                    with Products() as products:
                        opt.backward(loss, sync=micro == micros - 1)
                    # Alone, the gradient's own memory is made at the first write, and widened at the second.
                    grows = world == 1 and (micros, micro) in ((1, 0), (3, 1))
                    assert products.allocated.count([67, 70]) <= grows
                    ((product, dtype),) = products.written
                    assert (dtype == torch.float32) == (not native or precision == "fp32" or bool(keep_fp32))
                    assert micro or product is aten.mm.out  # the first overwrites
            assert_equal(opt.full_grad(model[0].weight), expected)
            opt.zero_grad()


@pytest.mark.parametrize("native", [True, False], ids=["with 16-bit instructions", "without"])
@pytest.mark.parametrize("world", [1, 2])
def test_every_precision_is_exact_and_makes_no_temporary_gradient(ranks, world, native):
    ranks.run(world, exact_products, native)


@pytest.mark.parametrize("native", [True, False], ids=["with 16-bit instructions", "without"])
def test_no_product_is_emulated(request, native):
    patch = cpu_multiplies_in_16_bits(native)
    patch.start()
    request.addfinalizer(patch.stop)
    model, x, grad = nn.Linear(67, 70), whole_numbers(4, 67, seed=0).requires_grad_(), whole_numbers(4, 70, seed=1)
    weight, bias = whole_numbers(70, 67, seed=2), whole_numbers(70, seed=3)
    model.load_state_dict({"weight": weight, "bias": bias})
    opt = wrap(model, "bf16", output_dtype=None)
    with Products() as products:
        out = model(x)
        opt.backward((out * grad).sum())
    assert products.factors == [torch.bfloat16 if native else torch.float32] * 3
    assert_equal(out, (x @ weight.t() + bias).bfloat16())
    assert_equal(x.grad, grad @ weight)


def test_without_fusion_the_temporary_gradient_is_there():
    model = nn.Linear(67, 70)
    opt = wrap(model, fuse_wgrad=False)
    with Products() as products:
        opt.backward(model(torch.ones(4, 67)).sum())
    assert [67, 70] in products.allocated and not products.written
    assert not summary_switch(opt, "fuse_wgrad")


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
        frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), Doubled(WIDTH, WIDTH), normed, frozen)
        self.attention = nn.MultiheadAttention(WIDTH, 2)

    def forward(self, x):
        return self.attention(*[self.layers(x)] * 3)[0][:, :3]


def test_layers_that_cannot_be_served_take_the_ordinary_path_and_the_summary_says_why():
    model, plain = Mixed(), Mixed()
    opt = wrap(model)
    with Products() as products:
        opt.backward(loss_of(model))
    loss_of(plain).backward()
    assert_close(gradients(opt, model), stock_gradients(plain))
    assert len(products.written) == 1
    assert summary_layers(opt, "fused", "forward", "computed", "trained", "Multihead") == [1, 1, 1, 1, 1]


def test_by_default_only_large_layers_are_fused():
    opt = wrap(nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 2)), fuse_wgrad=None)
    assert summary_layers(opt, "fused", "small") == [1, 1]


def on_and_off(precision):
    finals = []
    for fuse, overlap in itertools.product((False, True), repeat=2):
        model = mlp()
        start = weights(model)
        opt = wrap(model, precision, fuse, overlap_gather=overlap, bucket_mb=3e-4, max_grad_norm=1.0)
        for step, micro in itertools.product(range(4), range(2)):
            x, y = batch(step, micro, dist.get_rank())
            opt.backward(mse_loss(model(x), y), sync=micro == 1)
            if micro:
                opt.step()
        finals.append(torch.cat([(p - start[name]).flatten() for name, p in masters(opt, model).items()]))
    assert_equal(finals[1], finals[0])
    assert_equal(finals[3], finals[2])
    # The paths differ in how a gradient is rounded: once in its product, and once on the wire.
    assert (finals[2] - finals[0]).norm() <= max(2 * ROUNDOFF[precision], 1e-5) * finals[0].norm()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("world", [1, 2])
def test_fusion_and_overlap_on_and_off_train_alike(ranks, world, precision):
    ranks.run(world, on_and_off, precision, strict=True)


@pytest.mark.parametrize("fuse_wgrad", [False, True])
def test_a_weight_frozen_between_forward_and_backward_stays(fuse_wgrad):
    model = torch.nn.Linear(3, 2)
    opt = halfstep.Optimizer(model, torch.optim.SGD(model.parameters(), lr=1), precision="fp32", fuse_wgrad=fuse_wgrad)
    weight, bias = (p.detach().clone() for p in model.parameters())
    loss = model(torch.ones(1, 3)).sum()
    model.weight.requires_grad_(False)
    opt.minimize(loss)
    assert torch.equal(model.weight, weight) and torch.equal(model.bias, bias - 1)
