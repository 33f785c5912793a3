"""A `cuda:0` with real values, on a CPU build of torch.

Its tensors lie in host memory and only say that they are on the card. Each operation is checked as CUDA would
check it; then its tensors are labelled as the CPU's for as long as the CPU kernel runs.
"""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
import types
from pathlib import Path

import torch

from harness import pretend_cudnn, pretend_driver, pretend_graphs, pretend_memory, streams
from harness.streams import CARD, DeviceFault

aten = torch.ops.aten
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_INDEXING = {"index", "index_put", "_index_put_impl"}
_READS_VALUE_ON_HOST = {"masked_fill", "index_fill"}
_TAKES_HOST_SCALARS = {"fill", "where", "_fused_adam", "_fused_adamw", "_fused_sgd"}

_native = None
_registrations = []  # a Library takes its kernels with it when it is collected


def build():
    """The path of the compiled helper, which is built once for each source and version of torch."""
    source, root = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "halfstep-tests")
    library = cache / f"pretend_cuda-{digest}.so"
    cache.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_suffix(".partial")
            flags = ["-std=c++20", "-shared", "-fPIC", "-fno-access-control", f"-I{root / 'include'}"]
            links = [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *flags, source, *links, "-o", partial], check=True, timeout=280)
            partial.replace(library)
    return library


def installed():
    return _native is not None


def install():
    """Give this process the pretend device, for good."""
    global _native
    _native = ctypes.PyDLL(str(build()))
    _native.relabel.argtypes = [ctypes.c_void_p, ctypes.c_bool]
    _native.mark_as_number.argtypes = [ctypes.c_void_p]
    _native.set_pinned.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _native.keep_memory.argtypes = _native.let_go.argtypes = [ctypes.c_void_p]
    _native.keep_memory.restype = ctypes.c_void_p
    _native.install()
    _register_kernels()
    _replace_torch_cuda()
    pretend_driver.install()
    pretend_graphs.install(_native)
    # Relabelling is not safe between threads.
    torch.autograd.set_multithreading_enabled(False)


@contextlib.contextmanager
def on_host(what, reads, writes=()):
    """One operation of the current stream, during which its device tensors are CPU tensors."""
    reads, writes = [t for t in reads if t.is_cuda], [t for t in writes if t.is_cuda]
    if reads or writes:
        streams.access(what, reads, writes)
    _relabel(reads + writes, as_cuda=False)
    try:
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            yield
    finally:
        _relabel(reads + writes, as_cuda=True)


def poison(tensor):
    """Fill with NaN; integers get all bits set, which is NaN too if they carry floats."""
    tensor.fill_(torch.nan if tensor.is_floating_point() else -1 if tensor.is_signed() else 255)


def snapshot(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def same_bytes(tensor, earlier):
    return torch.equal(*(each.flatten().view(torch.uint8) for each in (snapshot(tensor), earlier)))


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return [t for item in value for t in tensors_in(item)] if isinstance(value, list | tuple) else []


def _relabel(tensors, as_cuda):
    for tensor in tensors:
        _native.relabel(tensor._cdata, as_cuda)


class _Operator:
    """The CUDA kernel of one operator: checks, and then its CPU kernel or `compute`."""

    def __init__(self, op, compute=None):
        self.op, self.label = op, str(op)
        self.compute = compute or functools.partial(op.redispatch, _CPU_KERNEL)
        self.name = op.overloadpacket.__name__.rstrip("_")
        schema = op._schema.arguments
        self.argument_names = [a.name for a in schema]
        self.written = {a.name for a in schema if a.alias_info and a.alias_info.is_write}
        self.written |= {"running_mean", "running_var"} if "backward" not in self.name else set()  # its schema is wrong
        self.tensor_arguments = {a.name for a in schema if str(a.type) in ("Tensor", "Optional[Tensor]")}
        family = getattr(aten, self.name, op.overloadpacket)
        tags = {tag for overload in family.overloads() for tag in _tags(family, overload)}
        self.takes_host_scalars = torch.Tag.pointwise in tags or self.name in (
            _TAKES_HOST_SCALARS | _READS_VALUE_ON_HOST | _INDEXING
        )
        self.draws = torch.Tag.nondeterministic_seeded in tags
        self.returns_to_host = self.name not in _INDEXING and bool(
            tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        )

    def __call__(self, *args, **kwargs):
        named = dict(zip(self.argument_names, args), **kwargs)
        reads, writes = [], []
        for name, value in named.items():
            if name in self.tensor_arguments and isinstance(value, int | float | complex):
                named[name] = _as_tensor(value)
            elif name == "device" and value is not None:
                if value.index not in (None, 0):
                    raise DeviceFault(f"there is no {value}: every rank's pretend card is cuda:0")
                named[name] = torch.device("cpu")
            for tensor in tensors_in(value):
                self._check_device(name, tensor)
                (writes if name in self.written else reads).append(tensor)
        waits = self._waits(named)
        addresses = [tensor.data_ptr() for tensor in writes]
        if waits:
            streams.refuse_wait_in_capture(self.label)
        recorded = pretend_graphs.note(self, args, kwargs, writes)
        if not self.name.startswith("empty"):
            pretend_driver.launch(self.label, writes + reads)
        with on_host(self.label, reads, writes), pretend_graphs.generator(self.draws):
            values = list(named.values())
            result = self.compute(*values[: len(args)], **dict(zip(kwargs, values[len(args) :])))
        fresh = [tensor for tensor in tensors_in(result) if not tensor.is_cuda]
        _relabel(fresh, as_cuda=True)
        fresh += [tensor for tensor, address in zip(writes, addresses) if tensor.data_ptr() != address]
        for tensor in fresh:
            pretend_memory.allocated(tensor)
        if recorded:
            recorded.gave(result, fresh)
        if fresh and not self.name.startswith("empty"):
            streams.access(self.label, [], fresh)
        if waits:
            streams.block_host(self.label)
        return result

    def _check_device(self, name, tensor):
        if tensor.is_cuda or (self.name in _INDEXING and name == "indices"):
            return
        if tensor.dim() or name in self.written or not self.takes_host_scalars:
            raise DeviceFault(
                f"Expected all tensors to be on the same device, but {self.label} got '{name}' on "
                f"{tensor.device} and others on {CARD}"
            )

    def _waits(self, named):
        if self.name in _INDEXING:
            indices = tensors_in(named["indices"])
            masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
            values = named.get("values")
            if len(indices) == len(masks) == 1 and masks[0].is_cuda and values is not None and values.is_cpu:
                return False  # x[mask] = number is a masked fill
            return bool(masks) or any(t.is_cpu for t in tensors_in([indices, values]))
        if self.name in _READS_VALUE_ON_HOST:
            return any(value.is_cuda for value in tensors_in(named["value"]))
        return self.returns_to_host and named.get("output_size") is None


def _tags(family, overload):
    try:
        return getattr(family, overload).tags
    except AttributeError:  # listed, but known to TorchScript alone
        return ()


def _as_tensor(number):
    """Undo the dispatcher's unwrapping, so that the number still takes no part in type promotion."""
    tensor = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu")
    _native.mark_as_number(tensor._cdata)
    return tensor


_operator = functools.cache(_Operator)


def _run(op, *args, **kwargs):
    if op.is_view or op.overloadpacket is aten.set_:  # these kernels touch no bytes and keep the device
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    return _operator(op)(*args, **kwargs)


def _copy(target, source, non_blocking=False):
    if not isinstance(source, torch.Tensor):
        source = _as_tensor(source)
    to_host, to_card = not target.is_cuda, not source.is_cuda
    if streams.now.capture and target.numel():
        if (to_host or to_card) and not (non_blocking and (target if to_host else source).is_pinned()):
            streams.refuse_wait_in_capture("a copy that is blocking, or of memory that is not pinned")
        pretend_graphs.note(_copy, (target, source, non_blocking), {}, [target])
        with on_host("copy_", [source], [target]):
            return target.copy_(source)
    if not (to_host or to_card) or not target.numel():
        if target.dtype != source.dtype or not (target.is_contiguous() and source.is_contiguous()):  # or it is a memcpy
            pretend_driver.launch("copy_", [target, source])
        with on_host("copy_", [source], [target]):
            return target.copy_(source)
    host = (target if to_host else source).data
    if not non_blocking:
        streams.block_host(f"a blocking copy to the {'host' if to_host else 'device'}")
    elif to_host and not host.is_pinned():
        streams.block_host("a copy to host memory that is not pinned")
    earlier = _transfers_touching(host)
    if any((to_host or each.writes) and not streams.follows(each.stream, each.tick) for each in earlier):
        raise DeviceFault("a copy races with another stream's for pinned memory, with no wait between")
    with _rewriting(host):
        for each in earlier:  # the device sees what the host may not yet
            if each.writes:
                each.host.copy_(each.bytes)
        with on_host("copy_", [source], [target]):
            target.copy_(source)
        if non_blocking and host.is_pinned():
            _Transfer(host, writes=to_host)
    if not non_blocking:
        streams.block_host("a blocking copy")
    return target


class _Transfer:
    """A non-blocking copy from or to pinned memory, until the host has waited for it."""

    def __init__(self, host, writes):
        self.host, self.writes, self.span = host, writes, streams.byte_range(host)
        self.bytes = snapshot(host)  # what it will have written, or what the host must leave alone
        self.stream = streams.now.stream
        self.tick = self.stream.clock[self.stream]
        streams.now.transfers.append(self)
        streams.when_host_knows(self.finish)

    def finish(self):
        try:
            with _rewriting(self.host):
                if self.writes:
                    self.host.copy_(self.bytes)
                self.writes = False
        finally:
            streams.now.transfers.remove(self)


def _transfers_touching(host):
    start, end = streams.byte_range(host)
    return [each for each in streams.now.transfers if each.span[0] < end and start < each.span[1]]


@contextlib.contextmanager
def _rewriting(host):
    """Lets the device change `host`: checks that the host has not, and afterwards hides what is still on its way."""
    spans = [host, *(each.host for each in _transfers_touching(host) if each.writes)]
    near = list(dict.fromkeys(each for span in spans for each in _transfers_touching(span)))
    if not all(each.writes or same_bytes(each.host, each.bytes) for each in near):
        raise DeviceFault("pinned memory was overwritten while a non-blocking copy could still be reading it")
    yield
    near = list(dict.fromkeys(near + _transfers_touching(host)))
    for each in near:
        if each.writes:
            poison(each.host)
    for each in near:
        if not each.writes:
            each.bytes = snapshot(each.host)


def _widened_product(product, *operands, out=None, **scalars):
    *addend, left, right, out_dtype = operands
    if left.dtype != right.dtype or out_dtype not in (left.dtype, torch.float32):
        raise DeviceFault(f"no product of {left.dtype} and {right.dtype} gives out_dtype={out_dtype}")
    if out is not None and out.dtype != out_dtype:
        raise DeviceFault(f"out is {out.dtype}, but out_dtype is {out_dtype}")
    return product(*(tensor.to(out_dtype) for tensor in (*addend, left, right)), **scalars, out=out)


def _softmax(op, tensor, dim, half_to_float):
    return op(tensor.float() if half_to_float else tensor, dim, False)


def _softmax_backward(op, grad, output, dim, input_dtype):
    return op(grad, output, dim, grad.dtype).to(input_dtype)


def _register_kernels():
    kernels = {}
    # A fallback alone would lose to the composite kernels that many of these operators also have.
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        namespace, _, name = qualified.partition("::")
        if namespace == "aten":
            kernels[name] = functools.partial(_run_by_name, name)
    kernels["copy_"] = _copy
    kernels["set_"] = lambda tensor: tensor.set_(tensor.new_empty(0))

    only_on_cuda = {}
    for name in ("mm", "addmm", "bmm"):
        product = functools.partial(_widened_product, getattr(torch, name))
        only_on_cuda |= {f"{name}.dtype": product, f"{name}.dtype_out": product}
    for name in ("_softmax", "_log_softmax"):
        backward = f"{name}_backward_data"
        only_on_cuda[name] = functools.partial(_softmax, _lookup(name))
        only_on_cuda[backward] = functools.partial(_softmax_backward, _lookup(backward))
    kernels |= {name: _Operator(_lookup(name), compute) for name, compute in only_on_cuda.items()}

    for_aten, for_the_rest = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for name, kernel in kernels.items():
        for_aten.impl(name, kernel, "CUDA")
    pretend_cudnn.install(for_aten)
    for_the_rest.fallback(_run, "CUDA")
    _registrations.extend([for_aten, for_the_rest])


@functools.cache
def _lookup(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _run_by_name(name, /, *args, **kwargs):
    return _run(_lookup(name), *args, **kwargs)


class _DeviceContext(contextlib.nullcontext):
    def __init__(self, device):
        super().__init__()


def _clone_storage(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _resize_storage(storage, size, resize=torch.UntypedStorage.resize_):
    """To or from no bytes, which is all that FSDP2 does."""
    if storage.device.type != "cuda":
        return resize(storage, size)
    storage._swap_data_ptr_(torch.empty(size, dtype=torch.uint8, device=CARD).untyped_storage())
    pretend_memory.allocated(torch.empty(0, dtype=torch.uint8, device=CARD).set_(storage))
    return storage


def _set_pinned(address, size):
    _native.set_pinned(address, size)
    pretend_driver.register(address, size)
    return 0  # cudaSuccess


def _replace_torch_cuda():
    properties = types.SimpleNamespace(name="pretend", major=9, minor=0, total_memory=pretend_memory.TOTAL)
    runtime = types.SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: _set_pinned(address, size),
        cudaHostUnregister=lambda address: _set_pinned(address, 0),
    )
    vars(torch.cuda).update(
        _initialized=True,
        default_generators=(torch.default_generator,),
        is_available=lambda: True,
        is_bf16_supported=lambda including_emulation=True: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=_DeviceContext,
        device_of=_DeviceContext,
        empty_cache=lambda: None,
        cudart=lambda: runtime,
        mem_get_info=pretend_memory.free_and_total,
        memory_allocated=pretend_memory.in_use,
        memory_reserved=pretend_memory.in_use,
        max_memory_allocated=pretend_memory.peak,
        reset_peak_memory_stats=pretend_memory.reset_peak,
        get_device_name=lambda device=None: "a pretend card",
        get_device_properties=lambda device=None: properties,
        get_rng_state=pretend_graphs.get_rng_state,
        set_rng_state=pretend_graphs.set_rng_state,
        manual_seed=torch.default_generator.manual_seed,
        manual_seed_all=torch.default_generator.manual_seed,
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.use_stream,
        set_stream=streams.set_stream,
        current_stream=lambda device=None: streams.now.stream,
        default_stream=lambda device=None: streams.now.default_stream,
        synchronize=streams.synchronize,
    )
    torch.accelerator.current_stream = lambda device=None: streams.now.stream  # FSDP2 asks, after an unused prefetch
    torch.Tensor.record_stream = streams.record_stream
    torch.UntypedStorage.resize_ = _resize_storage
    torch.UntypedStorage.clone = _clone_storage  # for deepcopy: this build cannot make a bare CUDA storage
