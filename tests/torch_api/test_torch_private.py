"""What halfstep assumes of torch's private API. After an upgrade of torch, read these failures first."""

import threading
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from reference import assert_equal
from torch import nn
from torch.utils.checkpoint import checkpoint

from halfstep._grads.ownership import holders_of_fresh_gradients
from halfstep._utils import private


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Loud(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return "seen"


def test_torch_functions_can_be_switched_off():
    class Quiet(torch.Tensor):
        __torch_function__ = private.NO_TORCH_FUNCTION

    loud = torch.ones(2).as_subclass(Loud)
    assert loud.sum() == "seen"
    with private.without_torch_function():
        assert loud.sum() == 2
    assert type(torch.ones(2).as_subclass(Quiet) + 1) is torch.Tensor


def test_tensor_without_storage():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    hollow = private.hollow_tensor(Hollow, (3, 2), strides=(1, 3), dtype=torch.bfloat16)
    assert (type(hollow), hollow.shape, hollow.stride(), hollow.dtype) == (Hollow, (3, 2), (1, 3), torch.bfloat16)
    assert hollow.data_ptr() == 0


def test_norms_with_statistics():
    kinds = (nn.BatchNorm1d, nn.SyncBatchNorm, nn.InstanceNorm2d, nn.LayerNorm, nn.GroupNorm)
    assert [issubclass(kind, private.NormWithStatistics) for kind in kinds] == [True, True, True, False, False]


def dtensors():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    whole = torch.arange(6.0).view(3, 2)
    sharded = nn.Parameter(distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)]))
    assert private.is_dtensor(sharded) and not private.is_dtensor(whole) and private.local_part(whole) is whole
    assert_equal(private.local_part(sharded), whole.chunk(2)[dist.get_rank()])
    for param in (sharded, nn.Parameter(whole.clone())):
        param.note = "kept"
        memory = private.local_part(param).detach().bfloat16()
        private.point_at(param, memory)
        memory *= 2
        assert (param.note, param.dtype, (param + 0).dtype) == ("kept", torch.bfloat16, torch.bfloat16)
        assert_equal(param.full_tensor() if param is sharded else param, 2 * whole.bfloat16())
        param.sum().backward()
        assert param.grad.dtype == torch.bfloat16


def test_local_parts_and_pointing_a_parameter_at_other_memory(ranks):
    ranks.run(2, dtensors)


def test_edit_count_follows_writes_in_place_but_not_through_data():
    tensor = torch.ones(2)
    before = private.edit_count(tensor)
    tensor.data.add_(1)
    assert private.edit_count(tensor) == before
    tensor[:1].add_(1)
    assert private.edit_count(tensor) > before


def test_tensor_hooks():
    param = nn.Parameter(torch.ones(2))
    param.register_post_accumulate_grad_hook(print)
    assert not private.tensor_hooks(param)
    with param.register_hook(print):
        assert private.tensor_hooks(param)
    assert not private.tensor_hooks(param)


def test_will_accumulate_tells_the_kinds_of_backward_apart():
    weight, x, answers = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(())), []
    node = torch.autograd.graph.get_gradient_edge(weight).node

    def loss():
        product = weight * x
        product.register_hook(lambda _: answers.append(private.will_accumulate(node)))
        return product

    loss().backward()
    loss().backward(inputs=[weight])
    loss().backward(inputs=[x])
    torch.autograd.grad(loss(), x)
    torch.autograd.grad(loss(), weight)
    assert answers == [True, True, False, False, None]


def test_after_this_backward():
    weight, order = nn.Parameter(torch.ones(())), []
    loss = weight * 2
    loss.register_hook(lambda _: private.after_this_backward(lambda: order.append("end")))
    weight.register_hook(lambda _: order.append("leaf"))
    loss.backward()
    assert order == ["leaf", "end"]


def test_running_backward_differs_only_between_backwards():
    weight, numbers = nn.Parameter(torch.ones(())), []
    loss = weight * 2
    for tensor in (loss, weight):
        tensor.register_hook(lambda _: numbers.append(private.running_backward()))
    loss.backward(retain_graph=True)
    loss.backward()
    assert numbers[0] == numbers[1] != numbers[2] == numbers[3]


def test_after_whole_backward_outlasts_nested_reentrant_checkpoints():
    inner, outer, order = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(())), []
    inner.register_hook(lambda _: private.after_whole_backward(lambda: order.append("end")))
    outer.register_hook(lambda _: order.append("outer"))
    segment = partial(checkpoint, inner.mul, use_reentrant=True)
    checkpoint(segment, outer * 2, use_reentrant=True).backward()
    assert order == ["outer", "end"]


def test_under_transform():
    answers = []

    def ask(x):
        answers.append(private.under_transform())
        return x.sum()

    for call in (torch.vmap(ask), torch.func.grad(ask), ask):
        call(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        ask(torch.ones(2))
    assert answers == [True, True, False, True]


def test_is_persistent():
    module = nn.Module()
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("derived", torch.ones(1), persistent=False)
    assert [name for name, _ in module.named_buffers() if private.is_persistent(module, name)] == ["saved"]


class Layer(nn.Linear):
    def forward(self, x):
        return x @ self.weight


def test_compiled_modules_are_recognised_and_their_call_can_be_replaced(fresh_compiler):
    inner, in_place, x = Layer(2, 2), Layer(2, 2), torch.eye(2)
    outer = torch.compile(inner, backend="eager")
    assert private.uncompiled(outer) is private.uncompiled(inner) is inner
    assert private.compiled_call(inner) is None
    in_place.compile(backend="eager")
    for module in (outer, in_place):
        torch.compiler.reset()  # or the second would reuse the first one's graph, untraced
        assert not private.was_traced(module.weight)
        spy = mock.Mock(wraps=private.compiled_call(module))
        private.replace_compiled_call(module, spy)
        assert_equal(module(x), module.weight)
        assert spy.call_count == 1 and private.compiled_call(module) is spy and private.was_traced(module.weight)


def test_before_compiling_is_called_once_for_each_trace(fresh_compiler):
    traces = []
    private.before_compiling(traces.append)
    stop = private.before_compiling(traces.append)
    double = torch.compile(lambda x: 2 * x, backend="eager")
    double(torch.ones(2)), double(torch.ones(2))
    stop(), stop()
    double(torch.ones(2, 2))
    assert len(traces) == 1


def test_rechecked_parameters_of_another_class_fail_the_guards(fresh_compiler):
    layer = Layer(2, 2)
    compiled = torch.compile(layer, backend="eager")
    with torch.no_grad():
        compiled(torch.ones(2)), compiled(torch.ones(2))
        with torch.compiler.set_stance("fail_on_recompile"):
            private.recheck_parameters(layer)
            compiled(torch.ones(2))
            layer.weight.__class__ = type("Other", (nn.Parameter,), {"__slots__": ()})
            private.recheck_parameters(layer)
            with pytest.raises(RuntimeError, match="recompile"):
                compiled(torch.ones(2))
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"]


def test_cpu_capabilities_agree_with_the_kernel():
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        pytest.skip("needs Linux")
    assert bool(private.cpu_capabilities().get("avx512_bf16")) == ("avx512_bf16" in cpuinfo.read_text().split())


def timeout_of_a_new_world():
    assert private.default_timeout(torch.device("cpu")) is None
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=77))
    return private.default_timeout(torch.device("cpu"))


def test_default_timeout(ranks):
    assert ranks.run(0, timeout_of_a_new_world) == [timedelta(seconds=77)]


def test_note_step_satisfies_a_scheduler():
    ignored, noted = (torch.optim.SGD([nn.Parameter(torch.ones(1))]) for _ in range(2))
    with pytest.warns(UserWarning, match="before"):
        torch.optim.lr_scheduler.StepLR(ignored, 1).step()
    scheduler = torch.optim.lr_scheduler.StepLR(noted, 1)
    private.note_step(noted)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()


def test_step_hooks_are_called_as_step_calls_them():
    optimizer, calls = torch.optim.SGD([nn.Parameter(torch.ones(1))]), mock.Mock()
    optimizer.register_step_pre_hook(lambda *args: calls.before(*args) and None)
    optimizer.register_step_post_hook(calls.after)
    optimizer.step()
    before, after = calls.method_calls
    staying = optimizer.register_step_pre_hook(lambda *_: calls.staying() and None)
    with private.step_hooks(optimizer, but=staying.id):
        optimizer.step()
        calls.update()
    optimizer.step()
    assert calls.method_calls[2:6] == [before, mock.call.staying(), mock.call.update(), after]
    assert calls.method_calls[6:] == [before, mock.call.staying(), after]


def test_a_phase_is_a_range_only_under_a_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler, private.phase("seen"):
        pass
    assert [event.name for event in profiler.events()] == ["seen"]
    assert not isinstance(private.phase("unseen"), torch.profiler.record_function)


def test_a_backwards_mark_is_seen_in_its_hooks_and_on_no_other_thread():
    seen, x = [], torch.ones(1, requires_grad=True)

    def look(_):
        seen.append(private.is_marked_backward())
        thread = threading.Thread(target=lambda: seen.append(private.is_marked_backward()))
        thread.start()
        thread.join()

    x.register_hook(look)
    with private.marking_backward():
        checkpoint(torch.sin, x, use_reentrant=True).sum().backward()
    assert [*seen, private.is_marked_backward()] == [True, False, False]


def test_leaves_of_nested_containers():
    nested = {"a": [torch.ones(1), 2], "b": (torch.zeros(1),)}
    assert private.leaves(private.map_leaves(torch.Tensor, torch.Tensor.item, nested)) == [1.0, 2, 0.0]


def test_every_cast_and_move_of_a_module_goes_through_one_method():
    model = nn.Sequential(nn.Linear(2, 2))
    for cast in (model.double, model.bfloat16, model.cpu, model.share_memory, partial(model.to, torch.float16)):
        with mock.patch.object(model[0], private.CASTS_MODULE) as spy:
            cast()
        assert spy.call_count == 1


def test_a_function_outside_the_compiler_is_not_traced(fresh_compiler):
    def ask():
        return torch.compiler.is_compiling()

    outside = private.outside_compiler(ask)
    assert torch.compile(lambda x: (x + 1, ask(), outside()), backend="eager")(torch.ones(1))[1:] == (True, False)


def parts_and_store():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    whole = torch.arange(6.0).view(3, 2)
    sharded = distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)])
    travelling = sharded.redistribute(placements=[Replicate()], async_op=True)
    assert type(private.local_part(travelling)) is not torch.Tensor
    assert type(arrived := private.arrived_part(travelling)) is torch.Tensor and torch.equal(arrived, whole)
    assert private.arrived_part(whole) is private.like_parameter(arrived, whole) is whole
    assert_equal(private.like_parameter(sharded, 2 * sharded.to_local()).full_tensor(), 2 * whole)
    private.default_store().add("arrivals", 1)
    dist.barrier()
    assert private.default_store().add("arrivals", 0) == 2


def test_arrived_parts_uneven_dtensors_and_the_store_that_ranks_share(ranks):
    ranks.run(2, parts_and_store)


def test_however_backward_ends_tells_success_from_failure():
    weight, ends = nn.Parameter(torch.ones(())), []

    def loss():
        product = weight * 2
        product.register_hook(lambda _: private.however_backward_ends(ends.append))
        return product

    loss().backward()
    weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss().backward()
    assert ends == [True, False]


def test_under_compiled_autograd(fresh_compiler):
    from torch._dynamo import compiled_autograd

    with compiled_autograd._enable(lambda graph: graph):
        assert private.under_compiled_autograd()
    assert not private.under_compiled_autograd()
    with mock.patch.object(compiled_autograd, "in_compiled_autograd_region", True):
        assert private.under_compiled_autograd()


def test_past_cpu_autocast_skips_one_kernel_and_leaves_autocast_on():
    with torch.library._scoped_library("halfstep_test", "DEF") as library:
        library.define("square(Tensor x) -> Tensor")
        library.impl("square", lambda x: x @ x, "CPU")
        operator = torch.ops.halfstep_test.square.default
        kernel = mock.Mock(wraps=partial(private.past_cpu_autocast, operator))
        library.impl("square", kernel, "AutocastCPU", with_keyset=True)
        with torch.autocast("cpu", torch.bfloat16):
            assert operator(torch.eye(2)).dtype == torch.bfloat16
    assert kernel.call_count == 1


def packs():
    for network in (nn.LSTM(3, 4, 2, bidirectional=True), nn.LSTM(3, 4, proj_size=2, bias=False), nn.GRU(3, 4)):
        copies = [p.detach().cuda() for p in network.parameters()]
        private.pack_for_cudnn(copies, network.mode, network.bias, network.num_layers, network.bidirectional)
        assert len({weight.untyped_storage().data_ptr() for weight in copies}) == 1
        assert_equal([weight.cpu() for weight in copies], [p.detach() for p in network.parameters()])


@pytest.mark.cuda
def test_pack_for_cudnn_leaves_the_values_in_one_buffer(ranks):
    ranks.run(1, packs, device="cuda")


@pytest.mark.parametrize("foreach", [False, True])
def test_torchs_clips_use_the_foreach_operators_or_their_single_forms(foreach):
    seen = set()

    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add(func)
            return func(*args, **kwargs or {})

    param = nn.Parameter(torch.ones(2))
    param.grad = torch.ones(2)
    with Recording():
        nn.utils.clip_grad_norm_([param], 1.0, foreach=foreach)
        nn.utils.clip_grad_value_([param], 0.5, foreach=foreach)
    single = {torch.linalg.vector_norm, torch.Tensor.mul_, torch.Tensor.clamp_}
    assert (set(private.FOREACH_IN_CLIPS) if foreach else single) <= seen


def test_each_foreach_operator_of_the_clips_equals_its_single_form():
    for each, one in private.FOREACH_IN_CLIPS.items():
        listed, alone = torch.arange(5.0), torch.arange(5.0)
        assert_equal(each([listed], 2)[0], one(alone, 2))
        assert_equal(listed, alone)


def test_an_operator_says_whether_it_writes_to_an_argument():
    aten = torch.ops.aten
    assert all(map(private.is_mutating, (aten.add_.Tensor, aten.add.out, aten._foreach_mul_.Scalar)))
    assert not any(map(private.is_mutating, (aten.add.Tensor, aten.view.default, aten._foreach_norm.Scalar)))


def test_a_modules_buffer_tables_stay_live():
    module = nn.Module()
    buffers, transient = private.buffer_tables(module)
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("cache", None, persistent=False)
    module.double()
    assert list(buffers) == ["kept", "cache"] and transient == {"cache"}
    assert buffers["kept"] is module.kept and buffers["cache"] is None


@pytest.mark.parametrize("which", ["state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"])
def test_state_dict_hooks_are_called_as_torch_calls_them(which):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    replacement = optimizer.state_dict()
    hook = mock.Mock(return_value=replacement)
    getattr(optimizer, f"register_{which}_hook")(hook)
    optimizer.load_state_dict(optimizer.state_dict())
    given = hook.call_args.args[1:]
    assert private.run_state_dict_hooks(optimizer, which, *given) is (replacement if given else None)
    assert hook.call_args_list == [mock.call(optimizer, *given)] * 2


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch cannot swap a storage's memory")
def test_rehousing_copies_a_storage_only_if_another_tensor_is_on_it():
    memory = torch.arange(4.0)
    view = memory.new_empty(0).set_(memory.untyped_storage()[0:16], 0, (4,), (1,))
    assert private.rehouse_aliases(view) and view.data_ptr() == memory.data_ptr()
    alias = view.data
    assert private.rehouse_aliases(view)
    memory.zero_()
    assert alias.tolist() == [0, 1, 2, 3]


def test_holders_sees_one_in_cpp_and_one_of_the_storage():
    gradient, leaf = torch.ones(2), torch.ones(2, requires_grad=True)
    alone = private.holders((gradient,))
    alias = gradient.detach()
    aliased = private.holders((gradient,))
    del alias
    again = private.holders((gradient,))
    leaf.grad = gradient
    assigned = private.holders((gradient,))
    assert aliased != alone == again != assigned


def test_holders_are_the_same_under_a_frame_evaluator():
    """Dynamo and debuggers install one. A call then holds its arguments twice, which must not look like a holder."""
    measure = holders_of_fresh_gradients.__wrapped__
    assert torch._dynamo.run(measure)() == measure()
