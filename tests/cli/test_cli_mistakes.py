"""A mistaken command gets one line and changes nothing, and gives the same run once it is mended."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
import torch
from probes import probe, wrap
from reference import assert_equal, twin
from safetensors.torch import load_file

from halfstep._cli import main, record, train
from halfstep._cli.batches import MIN_BYTES

TEXT = "".join(f"Řádek {number} na druhou je {number**2}.\n" for number in range(200))


TRAIN = "train --layers 1 --width 16 --steps 2 --precision fp32 --out out"


LAST = "out/checkpoints/step-000002"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A folder with the text in several forms, and a run on it under `done`."""
    folder, threads = tmp_path_factory.mktemp("commands"), torch.get_num_threads()
    torch.set_num_threads(1)
    (folder / "texts").mkdir()
    for name in ("text.txt", "texts/only.txt"):
        (folder / name).write_bytes(TEXT.encode())
    (folder / "other.txt").write_bytes(TEXT[::-1].encode())
    (folder / "czech.txt").write_bytes(TEXT.encode("cp1250"))
    (folder / "text.gz").write_bytes(gzip.compress(TEXT.encode()))
    (folder / "short.txt").write_bytes(b"x")
    (folder / "empty.txt").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(record, "plot_loss", lambda *args, **kwargs: None)
        patch.setattr(train, "held_out_loss", lambda *args, **kwargs: 1.0)
        patch.setattr(train, "_SAMPLE_BYTES", 1)
        patch.chdir(folder)
        assert main(f"{TRAIN} text.txt --save-every 1 --out done".split()) == 0
        yield folder
    torch.set_num_threads(threads)


@pytest.fixture
def refused(finished, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "work"))

    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    def check(command, *words, status=2):
        before = files()
        capsys.readouterr()
        assert main(command.split()) == status
        lines = capsys.readouterr().err.splitlines()
        assert all(word in lines[-1] for word in words), lines
        assert status != 2 or (len(lines) == 1 and files() == before)

    return check


def losses(out):
    return [json.loads(line)["loss"] for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def trains(flags, out="out"):
    assert main(f"{TRAIN} {flags}".split()) == 0
    assert losses(out) == losses("done")


@pytest.mark.parametrize(
    ("wrong", "advice", "right"),
    [
        ("texts", "is a directory", "texts/only.txt"),
        ("--encoding utf-8", "name one", "--encoding utf-8 text.txt"),
        ("czech.txt --encoding czech", "cp1250", "czech.txt --encoding cp1250"),
        ("czech.txt --encoding utf-8", "with --encoding", "czech.txt --encoding cp1250"),
        ("text.gz", "unpack", "text.txt"),
        ("empty.txt", "file of text", "text.txt"),
        ("text.txt --out other.txt", "not a directory", "text.txt"),
        ("text.txt --out other.txt/run", "cannot write", "text.txt"),
        ("text.txt --pp 2", "raise --layers", "text.txt --pp 1"),
        ("text.txt --pp 2 --layers 2 --zero-stage 3", "--zero-stage 2", "text.txt --zero-stage 3"),
        ("text.txt --tp 3", "4 heads", "text.txt --tp 1"),
    ],
)
def test_mended_flags_give_the_same_run(refused, wrong, advice, right):
    Path("out").mkdir()
    Path("out/metrics.jsonl").write_text("earlier")
    refused(f"{TRAIN} --overwrite {wrong}", advice)
    trains(f"--overwrite {right}")


def test_the_least_text_that_is_asked_for_trains(refused):
    refused(f"{TRAIN} short.txt", f"give at least {MIN_BYTES}")
    Path("short.txt").write_bytes(b"x" * MIN_BYTES)
    assert main(f"{TRAIN} short.txt".split()) == 0
    first, second = losses("out")
    assert second < first


def test_export_is_led_to_a_checkpoint_and_a_file(refused):
    shutil.copytree("done", "out", ignore=shutil.ignore_patterns("checkpoints"))
    refused(f"{TRAIN} text.txt", "pass --overwrite")
    refused("export out w.safetensors", "--overwrite and --save-every")
    trains("text.txt --overwrite --save-every 2")
    refused("export out w.safetensors", f"such as {LAST}")
    refused(f"export w.safetensors {LAST}", "then the file")
    refused(f"export {LAST} new/w.safetensors", "new is not a directory")
    Path("new/w.safetensors").mkdir(parents=True)
    refused(f"export {LAST} new/w.safetensors", "not a plain file")
    refused(f"export {LAST} new/v.safetensors --ema", "leave --ema out")
    assert main(["export", LAST, "new/v.safetensors"]) == 0
    assert main(["export", LAST.replace("out", "done"), "w.safetensors"]) == 0
    assert_equal(load_file("new/v.safetensors"), load_file("w.safetensors"))


def test_export_takes_a_wider_dtype_or_leaves_it_to_torch(refused):
    model = probe()
    model.b.data.fill_(2.0**17)
    (opt := wrap(model)).save("large")
    refused("export large w.safetensors --dtype fp16", "more range")
    assert main(["export", "large", "w.safetensors", "--dtype", "bf16"]) == 0
    assert_equal(load_file("w.safetensors"), dict(opt.export(dtype=torch.bfloat16)))

    model = probe()
    model.register_buffer("phase", torch.ones(2, dtype=torch.complex128))
    want = twin(model).state_dict()
    (opt := wrap(model)).save("complex")
    refused("export complex w.safetensors", "opt.export()")
    torch.save(opt.export(), "w.pt")
    assert_equal(torch.load("w.pt"), want)


def test_a_run_that_could_not_save_is_resumed_once_mended(refused):
    (obstacle := Path(LAST)).parent.mkdir(parents=True)
    obstacle.touch()
    refused(f"{TRAIN} text.txt --save-every 1", "--resume", status=1)
    obstacle.unlink()
    trains("text.txt --save-every 1 --resume")
    assert main(["inspect", LAST]) == 0


def test_another_out_leaves_an_earlier_run_alone(refused):
    shutil.copytree("done", "out")
    wrap(probe()).save("out/checkpoints/step-000003")
    refused(f"{TRAIN} text.txt --resume", "another --out")
    trains("text.txt --resume --out new", "new")
    assert losses("out") == losses("done")
