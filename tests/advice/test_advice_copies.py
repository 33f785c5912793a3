"""Advice about copies that were damaged, never fetched, or have come to differ."""

import shutil

import pytest
import torch
import torch.distributed as dist
from following import Pair, probe, says
from reference import assert_equal, masters, weights
from safetensors.torch import save_file

from halfstep._checkpoint.format.index import INDEX_FILE

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 156\n"


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize("way", ["a copy", "an earlier one"])
@pytest.mark.parametrize(
    ("files", "damage", "why"),
    [
        ("*.distcp", lambda data: data[:-1], "is truncated"),
        ("*.distcp", lambda data: data + b"\0", "is too long"),
        ("*.distcp", lambda data: flip(data, len(data) // 2), "does not match its checksum"),
        (INDEX_FILE, lambda data: flip(data, 0), "does not match its checksum"),
    ],
)
def test_a_damaged_checkpoint_is_restored_or_passed_over(tmp_path, files, damage, why, way):
    pair, earlier, last = Pair().train(), tmp_path / "earlier", tmp_path / "last"
    pair.opt.save(earlier)
    pair.train().opt.save(last)
    copy = shutil.copytree(last, tmp_path / "copy")
    (file,) = last.glob(files)
    file.write_bytes(damage(file.read_bytes()))
    with says(why, "Restore it from a copy, or use an earlier one"):
        pair.restart().load(last)
    if way == "a copy":
        shutil.copytree(copy, last, dirs_exist_ok=True)
        pair.opt.load(last)
    else:
        pair.opt.load(earlier)
        pair.plain, pair.plain_stock, pair.steps = (then := Pair().train()).plain, then.plain_stock, then.steps
    pair.train()


@pytest.mark.parametrize(
    ("write", "advice"),
    [
        (lambda file: file.write_text(POINTER), "is a Git LFS pointer, not the weights. Run git lfs pull"),
        (lambda file: torch.save(weights(probe()), file), "or save it with safetensors"),
    ],
)
def test_weights_take_the_place_of_what_only_has_their_name(tmp_path, write, advice):
    pair = Pair()
    write(file := tmp_path / "model.safetensors")
    with says(advice):
        pair.restart().load_weights(tmp_path)
    save_file(weights(probe()), file)  # git lfs pull, too, puts the file where its pointer was
    pair.opt.load_weights(tmp_path)
    assert_equal(masters(pair.opt, pair.model), weights(probe()))
    pair.train()


@torch.no_grad()
def edits_alike():
    pair = Pair(precision="fp32")
    pair.model.b.fill_(dist.get_rank())
    with says("Edit weights alike on every rank", "b"):
        pair.opt.check_replicas()
    for model in (pair.model, pair.plain):
        model.b.fill_(2)
    pair.opt.check_replicas()
    with torch.enable_grad():
        pair.train()


def test_copies_that_differ_are_edited_alike(ranks):
    ranks.run(2, edits_alike)
