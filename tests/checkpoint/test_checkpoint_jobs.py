"""Checkpoints beside other real processes, which save to the same path, die, or never finish."""

import multiprocessing
import os
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist
from harness.pool import PRELOADED
from reference import Probe, assert_equal, masters, weights
from small import sgd


def job(seed):
    model = Probe(seed, w=(8,))
    return model, sgd(model)


def save_with_a_pause(path, pipe):
    _, opt = job(1)
    replace = os.replace

    def paused(*args):
        pipe.send("written")
        pipe.recv()
        replace(*args)

    with mock.patch.object(os, "replace", paused):
        opt.save(path, extra=1)


@contextmanager
def another_job_about_to_commit(path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    pipe, theirs = context.Pipe()
    process = context.Process(target=save_with_a_pause, args=(path, theirs))
    process.start()
    theirs.close()
    try:
        assert pipe.recv() == "written"
        yield process, pipe
    finally:
        process.kill()
        process.join()


def assert_holds(path, seed):
    model, opt = job(9)
    assert opt.load(path) == seed
    assert_equal(masters(opt, model), weights(Probe(seed, w=(8,))))


@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.sampled(2)
def test_another_process_keeps_the_path_only_until_it_finishes_or_dies(tmp_path, dies):
    job(0)[1].save(tmp_path, extra=0)
    _, opt = job(2)
    with another_job_about_to_commit(tmp_path) as (process, pipe):
        with pytest.raises(OSError, match=r"Another job.*save again when the other has finished"):
            opt.save(tmp_path, extra=2)
        assert_holds(tmp_path, 0)
        process.kill() if dies else pipe.send("go on")
        process.join()
    assert_holds(tmp_path, 0 if dies else 1)
    opt.save(tmp_path, extra=2)
    assert_holds(tmp_path, 2)
    assert len(os.listdir(tmp_path)) == 2  # the index and one part


def one_rank_never_writes(path, lost):
    model, opt = job(0)
    opt.save(path, extra=0)
    opt.minimize(model(w=1.0))
    if dist.get_rank() == lost:
        with mock.patch("halfstep._checkpoint.background.start"):
            opt.save(path, extra=1, wait=False)
    else:
        with mock.patch("halfstep._checkpoint.background.default_timeout", return_value=timedelta(seconds=0.05)):
            saving = opt.save(path, extra=1, wait=False)
        with pytest.raises(TimeoutError, match=r"Only 1 of 2 ranks.*died"):
            saving.result()
    dist.barrier()
    assert_holds(path, 0)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_background_save_that_loses_a_rank_fails_and_keeps_the_old_checkpoint(ranks, tmp_path, lost):
    ranks.run(2, one_rank_never_writes, tmp_path, lost)
