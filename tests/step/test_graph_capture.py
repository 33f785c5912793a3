"""The start and the end of a capture, as each version of torch makes them, and what a failure there leaves behind."""

import gc

import harness
import pytest
import torch
from graphing import compare, doing
from harness import pretend_graphs

from halfstep._cuda_graphs.capture import capture

pytestmark = pytest.mark.skipif(torch.backends.cuda.is_built(), reason="steers the pretend device")
versions = pytest.mark.parametrize("version", ["2.11", "2.13", "2.14"])


def draw():
    return torch.rand(2, device=harness.device)


def try_capturing(run=draw):
    return capture(run, torch.cuda.Stream(), torch.cuda.graph_pool_handle())


def assert_sound():
    assert torch.cuda.get_sync_debug_mode() == 0 and gc.isenabled()
    assert draw().isfinite().all()
    try_capturing().replay()


def where_it_waits(version):
    pretend_graphs.behave_as(version)
    torch.cuda.set_sync_debug_mode("error")
    graph, waits = torch.cuda.CUDAGraph(), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for call in (graph.capture_begin, draw):
            try:
                call()
            except RuntimeError as error:
                assert "synchronizing" in str(error) and torch.cuda.is_current_stream_capturing()
                waits.append(call.__name__)
        torch.cuda.set_sync_debug_mode(0)
        graph.capture_end()
    return waits[:1]


@pytest.mark.parametrize(("version", "waits"), [("2.11", []), ("2.13", ["capture_begin"]), ("2.14", ["draw"])])
def test_the_pretend_card_waits_where_torch_does(ranks, version, waits):
    assert ranks.run(0, where_it_waits, version, device="cuda") == [waits]


def trains_with_dropout(version):
    pretend_graphs.behave_as(version)
    compare(doing(lambda *_: None), replays=3)


@versions
def test_a_model_with_dropout_is_captured(ranks, version):
    ranks.run(0, trains_with_dropout, version, device="cuda")


def waits_itself(version):
    pretend_graphs.behave_as(version)
    with pytest.raises(RuntimeError, match="synchronizing"):
        try_capturing(lambda: draw().sum().item())
    assert_sound()


@versions
def test_a_wait_of_the_function_is_refused_before_cuda_hears_of_it(ranks, version):
    ranks.run(0, waits_itself, version, device="cuda")


def bans_waits_itself(version):
    pretend_graphs.behave_as(version)
    torch.cuda.set_sync_debug_mode(2)
    try_capturing().replay()
    assert torch.cuda.get_sync_debug_mode() == 2


@versions
def test_a_programs_own_ban_on_waits_is_no_obstacle_and_stays(ranks, version):
    ranks.run(0, bans_waits_itself, version, device="cuda")


def cannot_begin(version, cause):
    pretend_graphs.behave_as(version)
    pretend_graphs.fail_to_begin(cause)
    compare(doing(lambda *_: None), {"stream": "cannot begin a capture", "memory": "out of memory"}[cause])
    assert_sound()


@pytest.mark.parametrize(
    ("version", "cause"),
    [("2.11", "stream"), ("2.13", "stream"), ("2.14", "stream"), ("2.13", "memory"), ("2.14", "memory")],
)
def test_a_capture_that_cannot_begin_gives_way_to_eager_steps(ranks, version, cause):
    ranks.run(0, cannot_begin, version, cause, device="cuda")


def is_spoiled(version, *later):
    def spoil():
        pretend_graphs.fail_to_begin(*later)
        with pytest.raises(harness.DeviceFault):
            torch.cuda.Event().query()

    pretend_graphs.behave_as(version)
    with pytest.raises(harness.DeviceFault, match="the capture failed"):
        try_capturing(spoil)
    assert_sound()


@versions
def test_a_capture_that_cannot_end_leaves_the_process_sound(ranks, version):
    ranks.run(0, is_spoiled, version, device="cuda")


@pytest.mark.parametrize("cause", ["stream", "memory"])
def test_a_failure_of_the_clean_up_leaves_no_capture_open_and_hides_no_error(ranks, cause):
    ranks.run(0, is_spoiled, "2.13", cause, device="cuda")
