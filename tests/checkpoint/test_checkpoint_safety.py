"""A save leaves the old checkpoint or the new one, and a load succeeds whole or changes nothing."""

import errno
import io
import itertools
import json
import os
import pickle
import random
import shutil
import struct
import subprocess
import sys
import threading
import zlib
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from internals import checkpoint_reader
from reference import Probe, assert_equal, exact_gradient, masters
from small import NARROW
from torch import nn

import halfstep
from halfstep._checkpoint.format import values, writer
from halfstep._plan import flat_buffer
from halfstep._utils import regions

SHAPES = {"a": (4, 6), "b": (5,)}


def wrapped(seed=0, steps=0, rule=torch.optim.AdamW, shapes=SHAPES, **settings):
    model = Probe(seed, **shapes)
    opt = halfstep.Optimizer(model, rule(model.parameters(), lr=0.1), **NARROW | {"precision": "bf16"} | settings)
    for step in range(steps):
        opt.minimize(loss_at(model, step))
    return model, opt


def loss_at(model, step):
    return model(**{name: exact_gradient(p.shape, step) for name, p in model.named_parameters()})


@contextmanager
def before_each_file_operation(callback):
    class File(io.FileIO):  # unbuffered, so that each write reaches the disk
        def write(self, data):
            callback("write")
            return super().write(data)

    def watched(name, function):
        return lambda *args, **kwargs: (callback(name), function(*args, **kwargs))[1]

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(writer, "open", watched("open", File), create=True))
        for name in ("fsync", "replace", "unlink", "mkdir"):
            patches.enter_context(mock.patch.object(os, name, watched(name, getattr(os, name))))
        yield


def test_a_kill_at_any_file_operation_leaves_the_old_checkpoint_or_the_new(tmp_path):
    model, opt = wrapped(rule=torch.optim.SGD)
    other, fresh = wrapped(1, rule=torch.optim.SGD)
    path, expected = tmp_path / "run", {}
    for step in range(2):
        opt.minimize(loss_at(model, step))
        expected[step], moments = masters(opt, model), []

        def photograph(operation, moments=moments):
            moments.append((operation, {file.name: file.read_bytes() for file in path.glob("*")}))

        with before_each_file_operation(photograph):
            opt.save(path, extra=step)
        photograph("end")
        found = []
        for number, (_, files) in enumerate(moments):
            (killed := tmp_path / f"{step}-{number}").mkdir()
            for name, data in files.items():
                (killed / name).write_bytes(data)
            found.append(fresh.load(killed) if (killed / ".metadata").is_file() else -1)
            if found[-1] >= 0:
                assert_equal(masters(fresh, other), expected[found[-1]])
        assert [key for key, _ in itertools.groupby(found)] == [step - 1, step]
    # Data, index and directory reach the disk before the switch, and the switch before anything is deleted.
    order = " ".join(operation for operation, _ in moments if operation in ("fsync", "replace", "unlink"))
    assert order == "fsync fsync fsync replace fsync unlink fsync unlink"
    opt.save(half_written := tmp_path / "1-20")
    assert len(os.listdir(half_written)) == 2


def disk_full_at_each_point(path, failing):
    model, opt = wrapped(rule=torch.optim.SGD, shapes={"a": (4, 4)})
    other, fresh = wrapped(1, rule=torch.optim.SGD, shapes={"a": (4, 4)})
    opt.save(path, extra=-1)
    expected, errors = {-1: masters(opt, model)}, 0
    for number in itertools.count():
        opt.minimize(loss_at(model, number))
        expected[number], operations, failed = masters(opt, model), itertools.count(), False

        writes = itertools.count()

        def fail(operation, number=number, operations=operations, writes=writes):
            if operation == "write" and next(writes) % 4:  # a tensor takes some twenty, which all fail alike
                return
            if dist.get_rank() == failing and next(operations) == number:
                raise OSError(errno.ENOSPC, "No space left on device")

        with before_each_file_operation(fail):
            try:
                future = opt.save(path, extra=number, wait=number % 3 > 0)
                if future:
                    future.result()
            except OSError as error:
                assert "No space left" in str(error)
                failed, errors = True, errors + 1
        loaded = fresh.load(path)
        assert loaded == number or (failed and loaded in expected)
        assert_equal(masters(fresh, other), expected[loaded])
        expected = {loaded: expected[loaded]}
        dist.all_reduce(reached := torch.tensor(next(operations)), dist.ReduceOp.MAX)
        if reached <= number:
            return errors, sorted(os.listdir(path))


@pytest.mark.parametrize("failing", [0, 1])
def test_a_full_disk_raises_everywhere_and_loses_nothing(ranks, tmp_path, failing):
    (tmp_path / "notes.txt").write_text("mine")
    (errors, files), second = ranks.run(2, disk_full_at_each_point, tmp_path, failing)
    assert errors > 5 and second == (errors, files)
    assert len(files) == 4 and (tmp_path / "notes.txt").read_text() == "mine"


def in_the_background(path):
    model, opt = wrapped(steps=1, precision="fp32")
    extra, release = {"position": torch.tensor(1)}, threading.Event()
    expected = masters(opt, model)

    def hold_back(operation):
        if operation == "open" and threading.current_thread() is not threading.main_thread():
            assert release.wait(30)

    with before_each_file_operation(hold_back):
        future = opt.save(path / "first", extra=extra, wait=False)
        opt.minimize(loss_at(model, 1))
        extra["position"] += 1
        assert not future.done() and not future.cancel()
        release.set()
        opt.save(path / "second")
        assert future.done()
    other, fresh = wrapped(1)
    assert fresh.load(path / "first") == {"position": 1}
    assert_equal(masters(fresh, other), expected)
    fresh.minimize(loss_at(other, 1))
    assert_equal(masters(fresh, other), masters(opt, model))

    def fail(operation):
        if operation == "write" and dist.get_rank() == 1:
            raise OSError("the disk broke")

    with before_each_file_operation(fail):
        opt.save(path / "third", wait=False)
        with pytest.raises(OSError, match=r"earlier save with wait=False failed.*the disk broke"):
            opt.save(path / "fourth")
    opt.save(path / "fourth")
    assert os.listdir(path / "third") == []


def test_a_background_save_holds_its_moment_and_keeps_its_errors(ranks, tmp_path):
    ranks.run(2, in_the_background, tmp_path, strict=True)


LAST_ACT = """
import os, sys, threading, torch, halfstep
from halfstep._checkpoint.format import writer

def write_part(*args, write=writer.write_part):
    threading.main_thread().join()
    if sys.argv[2] == "fails":
        raise OSError("the disk broke")
    return write(*args)

writer.write_part = write_part
model = torch.nn.Linear(2, 2)
halfstep.Optimizer(model, torch.optim.SGD(model.parameters()), precision="fp32").save(sys.argv[1], wait=False)
"""


@pytest.mark.slow
def test_the_end_of_the_program_waits_for_a_save_and_fails_with_it(tmp_path):
    good, bad = (
        subprocess.Popen([sys.executable, "-c", LAST_ACT, tmp_path / how, how], stderr=subprocess.PIPE, text=True)
        for how in ("works", "fails")
    )
    with good, bad:
        assert "the disk broke" in bad.communicate(timeout=120)[1]
        assert (good.wait(120), bad.returncode) == (0, 1)
    assert (tmp_path / "works/.metadata").is_file() and not (tmp_path / "fails/.metadata").exists()


class Marks:
    """Unpickling it makes a directory."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def edit_index(path, edit, pickled=b""):
    """Rewrite the index as the manual describes it, with a right checksum."""
    data = (path / ".metadata").read_bytes()
    (length,) = struct.unpack("<Q", data[-20:-12])
    edit(index := json.loads(data[-20 - length : -20]))
    text = json.dumps(index).encode()
    body = pickled + text + struct.pack("<Q", len(text))
    (path / ".metadata").write_bytes(body + struct.pack("<I", zlib.crc32(body)) + b"halfstep")


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[int(at * len(data))] ^= 4
    file.write_bytes(data)


def part(path):
    return next(path.glob("*-1.distcp"))


DAMAGE = [
    (lambda path: flip(part(path), 0.5), r"-1\.distcp does not match its checksum"),
    (lambda path: flip(part(path), 0.999), "does not match its checksum"),
    (lambda path: os.truncate(part(path), 100), r"-1\.distcp is truncated"),
    (lambda path: os.truncate(part(path), part(path).stat().st_size + 1), "is too long"),
    (lambda path: part(path).unlink(), r"is missing halfstep-.*-1\.distcp"),
    (lambda path: flip(path / ".metadata", 0.1), r"\.metadata does not match its checksum"),
    (lambda path: os.truncate(path / ".metadata", 100), r"\.metadata is truncated"),
    (lambda path: (path / ".metadata").unlink(), r"\.metadata is missing"),
    (shutil.rmtree, "does not exist"),
    (lambda path: edit_index(path, lambda index: index.update(format=2)), "format 2, newer"),
    (lambda path: edit_index(path, lambda index: index.pop("entries")), "not one that halfstep writes"),
    (lambda path: edit_index(path, lambda index: index["files"][0].update(name="../x")), "not one that halfstep"),
]


def everything(opt):
    state = opt.state_dict()
    tensors = [*state["masters"].values(), *(v for s in state["state"].values() for v in s.values())]
    held = [region.values.tolist() for tensor in tensors for region in getattr(tensor, "regions", ())]
    return held, state["halfstep"], state["param_groups"], str(opt.export(rank0_only=False))


def refused_loads(path):
    model, opt = wrapped(steps=2)
    opt.param_groups[0]["lr"] = 0.5
    opt.save(path / "good")
    _, fresh = wrapped(1, steps=1)
    before = everything(fresh)
    for number, (damage, message) in enumerate(DAMAGE):
        if dist.get_rank() == 0:
            damage(Path(shutil.copytree(path / "good", path / str(number))))
        with pytest.raises((OSError, ValueError), match=message):
            fresh.load(path / str(number))
    fresh.save(path / "other")
    with pytest.raises(ValueError, match="different checkpoints"):
        fresh.load(path / ("good", "other")[dist.get_rank()])
    assert everything(fresh) == before
    for settings, message in [
        ({"shapes": {"a": (4, 6), "b": (6,)}}, r"another model: its 'b' has shape \(5,\), not \(6,\)"),
        ({"shapes": SHAPES | {"c": (1,)}}, "another model: it lacks 'c'"),
        ({"shapes": {"a": (4, 6)}}, "another model: it has 'b'"),
        ({"rule": torch.optim.Adam}, "saved with AdamW, and is now given to Adam"),
    ]:
        _, fresh = wrapped(1, steps=1, **settings)
        before = everything(fresh)
        with pytest.raises(ValueError, match=message):
            fresh.load(path / "good")
        assert everything(fresh) == before

    resumed, fresh = wrapped(1, steps=1)
    for number in range(len(DAMAGE)):
        if dist.get_rank() == 0:
            shutil.copytree(path / "good", path / str(number), dirs_exist_ok=True)
        fresh.load(path / str(number))
        assert everything(fresh) == everything(opt)
    opt.minimize(loss_at(model, 2))
    fresh.minimize(loss_at(resumed, 2))
    assert everything(fresh) == everything(opt)


def test_a_refused_load_names_its_cause_on_every_rank_and_changes_nothing_until_it_is_mended(ranks, tmp_path):
    ranks.run(2, refused_loads, tmp_path)


def load_drops_an_open_window(path):
    model, opt = wrapped(steps=1, bucket_mb=2e-5)
    opt.save(path)
    opt.minimize(loss_at(model, 1))
    expected = masters(opt, model)
    if dist.get_rank() == 1:
        opt.backward(loss_at(model, 7))
    opt.load(path)
    opt.minimize(loss_at(model, 1))
    assert_equal(masters(opt, model), expected)


def test_a_load_rolls_back_a_step_that_was_begun(ranks, tmp_path):
    ranks.run(2, load_drops_an_open_window, tmp_path, strict=True)


def test_extra_state_that_the_model_refuses_changes_nothing(tmp_path):
    class Versioned(nn.Linear):
        def get_extra_state(self):
            return self.note

        def set_extra_state(self, note):
            if note == "bad":
                raise ValueError("wrong version")
            self.note = note

    model = nn.Sequential(Versioned(1, 1), Versioned(1, 1))
    opt = halfstep.Optimizer(model, torch.optim.SGD(model.parameters()), precision="fp32")
    model[0].note, model[1].note = "good", "bad"
    opt.save(tmp_path)
    model[0].note = model[1].note = "mine"
    nn.init.constant_(model[0].weight, 7)
    with pytest.raises(ValueError, match="wrong version"):
        opt.load(tmp_path)
    assert (model[0].note, model[1].note, model[0].weight.item()) == ("mine", "mine", 7)


def test_a_strangers_checkpoint_runs_no_code(tmp_path):
    _, opt = wrapped()
    path, marks = tmp_path / "run", Marks(tmp_path / "ran")
    opt.save(path, extra=1)
    edit_index(path, lambda _: None, pickled=pickle.dumps(marks))
    assert opt.load(path) == 1
    (path / ".metadata").write_bytes(pickle.dumps(marks))
    with pytest.raises(ValueError, match="did not write it"):
        opt.load(path)
    shutil.rmtree(path)
    for planted in (marks, ("__halfstep__", "ndarray", "O", (1,), b"12345678")):
        torch.save(planted, file := io.BytesIO())
        with mock.patch.object(values, "dump_checked", return_value=file.getvalue()):
            opt.save(path)
        with pytest.raises(ValueError, match=r"Refused 'extra\.0'"):
            opt.load(path)
    assert not marks.path.exists()


def test_extra_takes_what_people_put_there(tmp_path):
    _, opt = wrapped()
    schedulers = [torch.optim.lr_scheduler.MultiStepLR(opt, [2, 2]), torch.optim.lr_scheduler.CyclicLR(opt, 0.1, 1)]
    plain = {
        "schedulers": [scheduler.state_dict() for scheduler in schedulers],
        "python": random.getstate(),
        "generator": np.random.default_rng(3).bit_generator.state,
        "containers": [{1, 2}, frozenset("a"), deque([1], 3), range(2, 9), OrderedDict(a=b""), Counter("aab")],
        "more": [defaultdict(list, {(1, 2): [3]}), Path("a/b"), np.float32(0.1), np.int64(3), 1j, b"\xff", -(2**70)],
        "lookalike": ("__halfstep__", "range", 1),
    }
    arrays = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(), "view": torch.arange(10**6)[:2]}
    opt.save(tmp_path, extra=(plain, arrays, np.arange(6).reshape(2, 3).T))
    draws = torch.rand(2), np.random.rand()
    got, arrays, transposed = opt.load(tmp_path)
    assert got == plain and repr(got) == repr(plain)
    torch.set_rng_state(arrays["torch"])
    np.random.set_state(arrays["numpy"])
    assert_equal((torch.rand(2), np.random.rand()), draws)
    assert transposed.tolist() == [[0, 3], [1, 4], [2, 5]] and transposed.flags.writeable
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 10**5
    (loop := []).append(loop)
    for bad in (len, np.array([None]), namedtuple("Pair", "a b")(1, 2), defaultdict(lambda: 0), {object(): 1}, loop):
        with pytest.raises(TypeError, match="extra"):
            opt.save(tmp_path, extra=bad)


def extras_by_rank(path, save):
    _, opt = wrapped()
    if save:
        opt.save(path, extra=dist.get_rank())
    return opt.load(path)


def test_extra_is_per_rank_on_the_same_mesh_and_the_first_ranks_on_another(ranks, tmp_path):
    assert ranks.run(2, extras_by_rank, tmp_path, True) == [0, 1]
    assert ranks.run(3, extras_by_rank, tmp_path, False) == [0, 0, 0]


def grouped(order, **options):
    model = Probe(**SHAPES)
    groups = [{"params": [getattr(model, name) for name in names]} for names in order]
    for key, column in options.items():
        for group, value in zip(groups, column):
            group[key] = value
    return halfstep.Optimizer(model, torch.optim.SGD(groups), precision="bf16", storage="master")


def test_groups_keep_their_own_options_whatever_their_order(tmp_path):
    grouped(["a", "b", ""], lr=[0.1, 0.2, 0.3], max_lr=[1, 2, 3]).save(tmp_path)
    rate = torch.tensor(9.0, dtype=torch.float64)
    opt = grouped(["", "b", "a"], lr=[9.0, rate, 9.0])
    groups = list(opt.param_groups)
    opt.load(tmp_path)
    assert [(float(group["lr"]), group["max_lr"]) for group in groups] == [(0.3, 3), (0.2, 2), (0.1, 1)]
    assert groups[1]["lr"] is rate and all(map(lambda a, b: a is b, groups, opt.param_groups))
    with pytest.raises(ValueError, match="were saved in two"):
        grouped(["ab"]).load(tmp_path)
    grouped(["ab"]).save(tmp_path)
    with pytest.raises(ValueError, match="were saved as one"):
        grouped(["a", "b"]).load(tmp_path)


def test_trainable_only_leaves_frozen_weights_out(tmp_path):
    def adapted(seed, train_base=False):
        model = Probe(seed, base=(200, 200), adapter=(4,))
        model.base.requires_grad_(train_base)
        return model, halfstep.Optimizer(
            model, torch.optim.AdamW(model.parameters()), precision="bf16", storage="master"
        )

    model, opt = adapted(0)
    opt.save(tmp_path, trainable_only=True)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < model.base.nbytes / 4
    other, fresh = adapted(1)
    base = other.base.clone()
    fresh.load(tmp_path)
    assert_equal([fresh.full_param(other.adapter), other.base.data], [opt.full_param(model.adapter), base])
    other, unfrozen = adapted(1, train_base=True)
    with pytest.raises(ValueError, match="lacks 'base'"):
        unfrozen.load(tmp_path)
    opt.save(tmp_path)
    unfrozen.load(tmp_path)
    assert_equal(unfrozen.full_param(other.base), model.base.float())


def test_unusual_tensors_travel_in_small_pieces(tmp_path):
    def unusual(seed):
        model = Probe(seed, trained=(3, 5, 4), frozen=(1, 6, 9))
        model.trained.data = model.trained.data.permute(2, 0, 1).contiguous().permute(1, 2, 0)
        model.frozen.requires_grad_(False)
        model.register_buffer("sparse", (torch.eye(3) * (seed + 1)).to_sparse())
        model.register_buffer("expanded", torch.full((1, 2), seed).expand(9, 2))
        model.register_buffer("complex", torch.full((2,), 1j + seed).conj())
        opt = halfstep.Optimizer(model, torch.optim.AdamW([model.trained]), precision="bf16", storage="master")
        with torch.inference_mode():
            model.register_buffer("late", torch.full((2,), seed + 0.5))
        return model, opt

    (model, opt), (other, fresh) = unusual(0), unusual(1)
    with mock.patch.object(regions, "RUN_LENGTH", 7), mock.patch.object(flat_buffer, "RUN_LENGTH", 7):
        opt.save(tmp_path)
    with checkpoint_reader()(tmp_path) as checkpoint:
        sizes = [np.prod(record.get("size", 0)) for e in checkpoint.entries.values() for record in e["records"]]
    assert max(sizes) == 7
    fresh.load(tmp_path)
    assert_equal(dict(other.state_dict()), dict(model.state_dict()))
    assert_equal(fresh.export(), opt.export())


def save_a_probe(path):
    model = Probe(a=(512,))
    halfstep.Optimizer(model, torch.optim.AdamW(model.parameters()), precision="bf16", storage="master").save(path)


def test_a_load_keeps_few_files_open(ranks, tmp_path):
    ranks.run(4, save_a_probe, tmp_path)
    opened, counts, really_open = [], [], checkpoint_reader()._opened

    def counting(checkpoint, number):
        opened.append(really_open(checkpoint, number))
        counts.append(sum(not file.closed for file in opened))
        return opened[-1]

    model = Probe(1, a=(512,))
    opt = halfstep.Optimizer(model, torch.optim.AdamW(model.parameters()), precision="bf16", storage="master")
    with (
        mock.patch("halfstep._checkpoint.format.reader._MOST_OPEN", 2, create=True),
        mock.patch.object(checkpoint_reader(), "_opened", counting),
    ):
        opt.load(tmp_path)
    assert max(counts) == 2
    assert torch.equal(opt.full_param(model.a), Probe(a=(512,)).a)


def stages_with_a_tied_weight_in_different_groups(path):
    from torch.distributed.device_mesh import init_device_mesh

    names = [["embed"], ["norm", "head"]][dist.get_rank()]
    model = Probe(**{name: (4,) for name in reversed(names)})
    stock = torch.optim.SGD([{"params": [getattr(model, name)]} for name in names])
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("pp",))
    opt = halfstep.Optimizer(model, stock, precision="fp32", mesh=mesh, tied=[("embed", "head")])
    opt.save(path, extra="loaded")
    return opt.load(path)


def test_groups_of_different_stages_are_not_taken_for_one(ranks, tmp_path):
    assert ranks.run(2, stages_with_a_tied_weight_in_different_groups, tmp_path) == ["loaded"] * 2
