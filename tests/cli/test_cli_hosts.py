"""`halfstep train` on hosts whose disks, cards or memory fall short. Each rank plays a host of its own."""

import contextlib
import errno
import functools
import io
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from probes import says
from small import NARROW

import halfstep
from halfstep._cli import main, record, train
from halfstep._cli.batches import BATCH
from halfstep._cli.model import GPT, parameter_count

TEXT = "".join(f"Line {number} squared is {number**2}.\n" for number in range(200))


TRAIN = "train --layers 1 --width 16 --steps 2 --precision fp32"


@pytest.fixture(autouse=True)
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)


def own_disk(folder):
    """A relative path then names another place on each rank."""
    (disk := folder / f"host {dist.get_rank()}").mkdir()
    return contextlib.chdir(disk)


def command(flags):
    with (
        mock.patch.object(dist, "destroy_process_group"),
        mock.patch.object(record, "plot_loss"),
        mock.patch.object(train, "held_out_loss", return_value=1.0),
        mock.patch.object(train, "_SAMPLE_BYTES", 1),
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        return main(f"{TRAIN} {flags}".split()), stderr.getvalue()


def refused(flags, *words, status=2):
    got, said = command(flags)
    assert got == status and all(word in said for word in words), said


def losses(flags, out):
    status, said = command(f"{flags} --out {out}")
    assert status == 0, said
    if dist.is_initialized():
        dist.barrier()
    return [json.loads(line)["loss"] for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def under_torchrun(per_host, **more):
    rank = dist.get_rank()
    place = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": rank % per_host, "LOCAL_WORLD_SIZE": per_host}
    return mock.patch.dict(os.environ, {name: str(value) for name, value in place.items()}, **more)


def trains_on_hosts(folder):
    rank = dist.get_rank()
    with own_disk(folder), under_torchrun(1, CUDA_VISIBLE_DEVICES=""):
        Path("text.txt").write_text(TEXT[rank:])
        refused("text.txt", "different text", "same files")
        shutil.copy(folder / "text.txt", "text.txt")
        refused(f"text.txt --seed {rank}", "different flags", "same command")
        refused("text.txt --nproc 2", "leave out --nproc")
        refused("text.txt --save-every 1 --out out", "do not share --out")
        got = losses("text.txt --save-every 1", "../mounted")
        if rank == 0:
            shutil.rmtree("../mounted/checkpoints/step-000002")
        dist.barrier()
        assert losses("text.txt --resume", "../mounted") == got
        return got


def trains_alone(folder):
    with contextlib.chdir(folder):
        return losses("text.txt", "alone")


def test_hosts_with_the_same_text_flags_and_disk_train_as_one_process(ranks, tmp_path):
    (want,) = ranks.run(0, trains_alone, tmp_path)
    assert ranks.run(2, trains_on_hosts, tmp_path) == [pytest.approx(want, rel=1e-5)] * 2


@contextlib.contextmanager
def one_card():
    """As the driver does, it hides the card where CUDA_VISIBLE_DEVICES is empty."""
    with (
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="0"),
        mock.patch("torch.cuda.is_available", lambda: bool(os.environ["CUDA_VISIBLE_DEVICES"])),
        mock.patch("torch.cuda.device_count", lambda: int(bool(os.environ["CUDA_VISIBLE_DEVICES"]))),
        mock.patch("torch.cuda.current_device", return_value=0),
        mock.patch("torch.cuda.set_device"),
    ):
        yield


def lacks_a_card(folder):
    with one_card(), under_torchrun(2), contextlib.chdir(folder):
        if dist.get_rank() == 0:
            refused("text.txt", "CUDA_VISIBLE_DEVICES=")
        else:
            with says('Start one rank per GPU, or set CUDA_VISIBLE_DEVICES=""'):
                halfstep.init()
        with mock.patch.dict(os.environ, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1"):
            assert halfstep.init() == torch.device("cuda", 0)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert halfstep.init() == torch.device("cpu")
        return losses("text.txt", "out")


def test_ranks_that_outnumber_the_cards_train_on_the_cpu(ranks, tmp_path):
    (want,) = ranks.run(0, trains_alone, tmp_path)
    assert ranks.run(2, lacks_a_card, tmp_path) == [pytest.approx(want, rel=1e-5)] * 2


def shrinks_for_the_host(folder):
    sysconf, pages = os.sysconf, 4 * parameter_count(1, 16) // os.sysconf("SC_PAGE_SIZE") + 1
    want = trains_alone(folder)
    with (
        contextlib.chdir(folder),
        mock.patch("os.sysconf", lambda name: pages if name == "SC_PHYS_PAGES" else sysconf(name)),
    ):
        for out, wrong in (("narrower", "--width 32"), ("shallower", "--layers 2")):
            refused(f"text.txt {wrong} --out {out}", "lower --width")
            assert losses("text.txt", out) == want


def shrinks_after_running_out(folder, error, wrong, advice):
    forward = GPT.forward

    def cramped(model, inputs):
        if len(inputs) * sum(p.numel() for p in model.parameters()) > BATCH // 2 * parameter_count(1, 16):
            raise error
        return forward(model, inputs)

    want = trains_alone(folder)
    with contextlib.chdir(folder), mock.patch.object(GPT, "forward", cramped):
        refused(f"text.txt {wrong} --out out", *advice, status=1)
        refused("text.txt --accumulate 2 --out out", "pass --overwrite")
        assert losses("text.txt --accumulate 2 --overwrite", "out") == pytest.approx(want, rel=1e-5)


def test_a_smaller_model_fits_the_host(ranks, tmp_path):
    ranks.run(0, shrinks_for_the_host, tmp_path)


@pytest.mark.parametrize(
    ("error", "wrong", "advice"),
    [
        (torch.OutOfMemoryError, "--accumulate 1", ["raise --accumulate"]),
        (torch.OutOfMemoryError, "--accumulate 2 --layers 2", ["GPU", "--layers"]),
        (MemoryError, "--accumulate 2 --width 32", ["host", "--width"]),
    ],
)
def test_a_run_that_ran_out_of_memory_starts_again_smaller(ranks, tmp_path, error, wrong, advice):
    ranks.run(0, shrinks_after_running_out, tmp_path, error, wrong, advice)


def packs_after_running_out(folder):
    construct = halfstep.Optimizer.__init__

    @functools.wraps(construct)  # estimate reads its signature
    def cramped(opt, model, stock, **options):
        if halfstep.estimate(model, **NARROW | options).total >= halfstep.estimate(model, precision="fp32").total:
            raise torch.OutOfMemoryError
        construct(opt, model, stock, **options)

    want = trains_alone(folder)
    with contextlib.chdir(folder), mock.patch.object(halfstep.Optimizer, "__init__", cramped):
        refused("text.txt --out out", "--moments packed", status=1)
        assert losses("text.txt --moments packed --overwrite", "out") == pytest.approx(want, rel=1e-5)


def test_a_run_that_ran_out_of_memory_starts_again_packed(ranks, tmp_path):
    ranks.run(0, packs_after_running_out, tmp_path)


def leaves_a_full_disk(folder):
    full, roomy, open_path = folder / "full", folder / "roomy", Path.open

    def no_room(path, *args, **kwargs):
        if full in path.parents:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open_path(path, *args, **kwargs)

    @contextlib.contextmanager
    def tmpdir(disk):
        disk.mkdir()
        with mock.patch.dict(os.environ, TMPDIR=str(disk)), mock.patch("tempfile.tempdir", None):  # read only once
            yield

    want = trains_alone(folder)
    with contextlib.chdir(folder), mock.patch.object(Path, "open", no_room):
        with tmpdir(full):
            refused("text.txt --out out", "set TMPDIR")
        with tmpdir(roomy):
            assert losses("text.txt", "out") == want


def test_the_text_is_copied_to_a_disk_with_room(ranks, tmp_path):
    ranks.run(0, leaves_a_full_disk, tmp_path)


def lacks_ranks(folder):
    with contextlib.chdir(folder):
        refused("text.txt --layers 2 --pp 2 --out out", "under torchrun --nproc-per-node")
        return losses("text.txt --layers 2", "alone")


def has_a_rank_a_stage(folder):
    with contextlib.chdir(folder), under_torchrun(2, CUDA_VISIBLE_DEVICES=""):
        return losses("text.txt --layers 2 --pp 2", "out")


def test_a_pipeline_trains_once_it_has_its_ranks(ranks, tmp_path):
    (want,) = ranks.run(0, lacks_ranks, tmp_path)
    assert ranks.run(2, has_a_rank_a_stage, tmp_path) == [pytest.approx(want, rel=1e-5)] * 2
