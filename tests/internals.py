"""The private names that several test files reach for, so that moving a module changes one line here."""

import contextlib
from pkgutil import resolve_name
from unittest import mock

import harness
import torch
from harness import pretend_cuda, stands_for_nccl

IS_NCCL = "halfstep._distributed.process_groups.is_nccl"
FSDP_GATHER = "torch.distributed.fsdp._fully_shard._fsdp_param_group.foreach_all_gather"
SEND_SHARDS = "halfstep._fsdp.reduction.ShardReduction._send"
RECEIVE_CHUNK = "halfstep._grads.storage.shared.SharedGradStorage.receive"
SELECT_KERNELS = "halfstep._kernels.select"
LINEAR = "halfstep._grads.linear"
TORCH_KERNELS = "halfstep._kernels.reference.TorchKernels"
TRITON_KERNELS = "halfstep._kernels.triton.kernels.TritonKernels"
CHECKPOINT = "halfstep._checkpoint.format.reader.Checkpoint"


def nccl_branches():
    """A patch under which the harness's device groups are treated as NCCL's."""
    return mock.patch(IS_NCCL, stands_for_nccl)


def as_on_nccl(job, *args, **kwargs):
    with nccl_branches():
        return job(*args, **kwargs)


def using_kernels(kernels):
    """A patch under which a new optimizer takes these kernels, whatever its device."""
    return mock.patch(SELECT_KERNELS, lambda _: kernels)


def torch_kernels():
    return resolve_name(TORCH_KERNELS)("plain torch")


def triton_kernels():
    return resolve_name(TRITON_KERNELS)()


@contextlib.contextmanager
def counting_launches():
    """The pretend card cannot run Triton's programs, and needs no values to count them."""
    from halfstep._kernels.triton.kernels import _launch

    def launch(*args):
        launches.append(args[0].__name__)
        if not pretend_cuda.installed():
            _launch(*args)

    launches = []
    kernels = using_kernels(triton_kernels()) if harness.device.type == "cuda" else contextlib.nullcontext()
    with nccl_branches(), kernels, mock.patch("halfstep._kernels.triton.kernels._launch", launch):
        yield launches


def cpu_multiplies_in_16_bits(native):
    """A patch that says whether this CPU has instructions for 16-bit products."""
    return mock.patch(f"{LINEAR}.has_instructions_for", lambda dtype: native)


def forget_what_the_card_multiplies():
    resolve_name(f"{LINEAR}._multiplies_into_fp32").cache_clear()


def watch_fused_gradients():
    """A patch whose mock is called for each weight gradient that takes the fused path."""
    owner = resolve_name(f"{LINEAR}.FusedLinears")
    return mock.patch.object(owner, "accumulate", autospec=True, side_effect=owner.accumulate)


def fused_names(watched):
    """The names of the weights that the mock of `watch_fused_gradients` saw."""
    return {call.args[1].name for call in watched.call_args_list}


def checkpoint_reader():
    return resolve_name(CHECKPOINT)


def muon_in_fp32():
    return mock.patch("halfstep._muon.iteration.exact_type", lambda device: torch.float32)
