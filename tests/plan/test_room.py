"""What the errors about memory advise, on a card and a host that are made to look small."""

import contextlib
import errno
import gc
import re
import warnings
from unittest import mock

import harness
import pytest
import torch
from internals import as_on_nccl
from probes import says
from reference import Probe, assert_close, assert_equal, masters, stock_step, twin, weights
from small import NARROW

import halfstep
from halfstep._optim.state import FlatState
from halfstep._store.buffer import Buffer
from halfstep._utils import pinned

pytestmark = pytest.mark.cuda

SHAPES = dict.fromkeys("abcd", (64, 64))
SIZE = 4 * 64 * 64
LR = 0.125
BUILD_AGAIN = "build .* again"


class Run:
    """A model with AdamW on the card, beside a plain one."""

    def __init__(self, trained="abcd", **options):
        warnings.filterwarnings("ignore", "halfstep runs its slower")
        self.model = Probe(**SHAPES)
        self.plain = twin(self.model)
        self.model.to(harness.device)
        self.stock, self.plain_stock = (
            torch.optim.AdamW([getattr(model, name) for name in trained], lr=LR, **options)
            for model in (self.model, self.plain)
        )
        self.freeze(set(SHAPES) - set(trained))

    def freeze(self, names):
        for model in (self.model, self.plain):
            for name in names:
                getattr(model, name).requires_grad_(False)

    def wrap(self, **settings):
        self.opt = halfstep.Optimizer(self.model, self.stock, precision="bf16", **NARROW | settings)
        return self

    def train(self, tolerance=1e-5):
        trained = [name for name, p in self.plain.named_parameters() if p.requires_grad]
        for gradient in (0.5, 0.25):
            self.opt.minimize(self.model(**dict.fromkeys(trained, gradient)))
            self.plain(**dict.fromkeys(trained, gradient)).backward()
            stock_step(self.plain_stock)
        got, want = masters(self.opt, self.model), weights(self.plain)
        assert_close([got[name] for name in trained], [want[name] for name in trained], tolerance)

    def train_with(self, **settings):
        # Packed moments keep few bits, so an update is right to a few percent.
        self.wrap(**settings).train(LR / 10 if settings.get("moments") == "packed" else 1e-5)


@contextlib.contextmanager
def card_of(size):
    """`size` is in bytes a parameter, of which the fp32 model has taken 4."""
    gc.collect()
    total = torch.cuda.memory_allocated() + (size - 4) * SIZE
    with (
        mock.patch("torch.cuda.mem_get_info", lambda _: (total - torch.cuda.memory_allocated(), total)),
        mock.patch("torch.cuda.memory_reserved", torch.cuda.memory_allocated),
    ):
        yield


def refusal(run, **settings):
    with pytest.raises(torch.OutOfMemoryError, match="as they were") as caught:
        run.wrap(**settings)
    assert_equal(weights(run.model), weights(run.plain))
    return str(caught.value)


def takes_what_fits(size, host, advised):
    for settings in advised:
        run = Run()
        with card_of(size), mock.patch("halfstep._plan.footprint.free_host_bytes", return_value=host * SIZE):
            message = refusal(run)
            words, needs = zip(*re.findall(r"With ([^,]*?) it needs ([\d.]+) MiB[^,]*, which fits", message))
            assert list(words) == [" and ".join(f"{k}={v!r}" for k, v in one.items()) for one in advised]
            if settings == PACKED:
                assert f"needs {14 * SIZE / 2**20:.2f} MiB" in message and needs[-1] == f"{8 * SIZE / 2**20:.2f}"
            run.train_with(**settings)


PACKED, BF16_SUMS, OFFLOAD = {"moments": "packed"}, {"grad_dtype": torch.bfloat16}, {"offload": True}


@pytest.mark.parametrize(
    ("world", "size", "host", "advised"),
    [(0, 9, 99, [OFFLOAD, PACKED]), (0, 5, 5, [PACKED | OFFLOAD]), (2, 5, 0, [PACKED | BF16_SUMS])],
)
def test_the_settings_that_are_said_to_fit_train(ranks, world, size, host, advised):
    ranks.run(world, as_on_nccl, takes_what_fits, size, host, advised, device="cuda")


def freezes():
    run = Run()
    with card_of(6):
        assert re.search(r"freezing.*halfstep\.estimate", refusal(run))
        run.freeze("bcd")
        assert halfstep.estimate(run.model, **NARROW).total <= 6 * SIZE
        run.train_with()


def test_frozen_weights_make_room(ranks):
    ranks.run(0, freezes, device="cuda")


def shards(fits):
    run = Run()
    with card_of(11):
        if fits:
            run.train_with(zero_stage=3)
        else:
            assert "zero_stage=3" in refusal(run)


def test_more_ranks_at_stage_3_make_room(ranks):
    ranks.run(0, shards, False, device="cuda")
    ranks.run(2, as_on_nccl, shards, True, device="cuda")


def host_with(size):
    return mock.patch("halfstep._plan.room.free_host_bytes", return_value=size * SIZE)


@contextlib.contextmanager
def pinning_at_most(size, refuser):
    """Whichever of the system and CUDA refuses, it does so beyond `size` bytes a parameter in all."""
    left, runtime, pages = size * SIZE, torch.cuda.cudart(), pinned._Pages
    register = runtime.cudaHostRegister

    def is_refused(asked):
        nonlocal left
        left -= asked
        return left < 0

    def map_pages(file, asked, **flags):
        if is_refused(asked):
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        return pages(file, asked, **flags)

    def pin(address, asked, flags):
        return 2 if is_refused(asked) else register(address, asked, flags)

    target = (pinned, "_Pages", map_pages) if refuser == "system" else (runtime, "cudaHostRegister", pin)
    with mock.patch.object(*target):
        yield


def offloads(refuser):
    limit = host_with if refuser == "plan" else lambda size: pinning_at_most(size, refuser)
    for size, settings in ((5, {"offload": True} | PACKED), (11, {"offload": True}), (0, {})):
        run = Run()
        with limit(5), pytest.raises(MemoryError, match=r"leave offload out.*moments='packed' needs less") as caught:
            run.wrap(offload=True)
        assert "free host memory" in str(caught.value).lower()
        caught.match("as they were" if refuser == "plan" else BUILD_AGAIN)  # pinning comes after the weights were cast
        if refuser == "plan":
            assert_equal(weights(run.model), weights(run.plain))
        else:
            run = Run()
        with limit(size):
            run.train_with(**settings)


@pytest.mark.parametrize("refuser", ["plan", "system", "cuda"])
def test_a_host_short_of_memory_takes_packed_moments_more_memory_or_no_offload(ranks, refuser):
    ranks.run(0, offloads, refuser, device="cuda")


def cannot_pack():
    run = Run(amsgrad=True)
    with card_of(5):
        message = refusal(run)
        assert re.search(r"With offload=True it needs [^,]*, which fits", message) and "packed" not in message
        run.train_with(offload=True)
    for limit in (lambda: host_with(0), lambda: pinning_at_most(0, "cuda")):
        for options, settings in (({"amsgrad": True}, {}), ({}, PACKED)):
            with limit(), pytest.raises(MemoryError, match="leave offload out") as caught:
                Run(**options).wrap(offload=True, **settings)
            assert "packed" not in str(caught.value)


def test_packed_moments_are_advised_only_where_they_help(ranks):
    ranks.run(0, cannot_pack, device="cuda")


def runs_out_once_sharded():
    with (
        mock.patch("halfstep._plan.room.device_room", side_effect=[1e9, 0]),
        pytest.raises(torch.OutOfMemoryError, match=BUILD_AGAIN) as caught,
    ):
        Run().wrap(zero_stage=3)
    assert "as they were" not in str(caught.value)
    Run().train_with(zero_stage=3)


def test_a_model_that_was_sharded_before_room_ran_out_is_built_again(ranks):
    ranks.run(2, as_on_nccl, runs_out_once_sharded, device="cuda")


def fails_late():
    for error in (torch.OutOfMemoryError, KeyboardInterrupt):
        with mock.patch("halfstep._engine.load_kernels", side_effect=error), pytest.raises(error, match=BUILD_AGAIN):
            Run().wrap()
    Run().train_with()


def test_any_failure_after_the_weights_were_cast_says_so(ranks):
    ranks.run(0, fails_late, device="cuda")


def test_a_model_whose_init_weights_failed_is_built_again():
    def wrap(init_weights):
        model = torch.nn.Linear(2, 2, bias=False, device="meta")
        stock = torch.optim.AdamW(model.parameters())
        return halfstep.Optimizer(
            model, stock, precision="bf16", storage="master", init_weights=init_weights
        ).full_param(model.weight)

    with pytest.raises(torch.OutOfMemoryError, match=BUILD_AGAIN):
        wrap(mock.Mock(side_effect=torch.OutOfMemoryError))
    assert wrap(lambda model: torch.nn.init.ones_(model.weight)).tolist() == [[1, 1], [1, 1]]


def no_room_for_state():
    return mock.patch.object(FlatState, "__init__", side_effect=torch.OutOfMemoryError("pretend"))


def builds_again():
    with no_room_for_state(), says("Wrapping ran out", "moments='packed'") as caught:
        Run().wrap()
    caught.match(BUILD_AGAIN)
    Run().train_with(**PACKED)


def test_a_model_is_built_again_after_wrapping_ran_out(ranks):
    ranks.run(0, builds_again, device="cuda")


def trains_no_more():
    run = Run(trained="ab").wrap()
    run.train()
    with no_room_for_state(), says("Training more ran out", "is intact"):
        run.opt.add_param_group({"params": [run.model.c.requires_grad_()]})
    run.model.c.requires_grad_(False)
    run.train()


def test_what_was_trained_goes_on_after_training_more_ran_out(ranks):
    ranks.run(0, trains_no_more, device="cuda")


def parks_again(storage):
    run = Run().wrap(storage=storage)
    run.train()
    move, moved = Buffer.move, []

    def only_one(buffer, *args):
        if moved:
            raise torch.OutOfMemoryError("pretend")
        moved.append(move(buffer, *args))

    for weights_too in (False, True):
        moved.clear()
        with contextlib.ExitStack() as full, pytest.raises(torch.OutOfMemoryError), run.opt.parked(weights=weights_too):
            full.enter_context(mock.patch.object(Buffer, "move", only_one))
        with says("enter and leave"):
            run.opt.step()
        with run.opt.parked():
            pass
        run.train()


@pytest.mark.parametrize("storage", ["auto", "master"])
def test_a_block_that_could_not_be_left_is_entered_again(ranks, storage):
    ranks.run(0, parks_again, storage, device="cuda")
