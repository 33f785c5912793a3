"""`--save-every`, `--resume`, `halfstep export` and `halfstep inspect`, in this process."""

import errno
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import halfstep
from halfstep._cli import main, record, train

TEXT = "".join(f"Line {number} squared is {number**2}.\n" for number in range(200))
TRAIN = ["train", "text.txt", "--layers", "1", "--width", "8", "--steps", "7", "--out", "run"]
AS_SAVED = ["--precision", "fp16", "--save-every", "2"]
NEWEST = "run/checkpoints/step-000007"


@pytest.fixture(scope="module", autouse=True)
def quick():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with mock.patch.object(record, "plot_loss"), mock.patch.object(train, "_SAMPLE_BYTES", 2):
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, quick):
    folder = tmp_path_factory.mktemp("unbroken")
    (folder / "text.txt").write_text(TEXT)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main([*TRAIN, "--precision", "fp16", "--save-every", "2"]) == 0
    return folder


@pytest.fixture(autouse=True)
def workspace(tmp_path, unbroken, monkeypatch):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def files(folder="."):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def saved_steps():
    return sorted(int(name.removeprefix("step-")) for name in os.listdir("run/checkpoints"))


def outcome():
    assert main(["export", NEWEST, "weights.safetensors"]) == 0
    return Path("weights.safetensors").read_bytes(), Path("run/metrics.jsonl").read_text()


def resumes_to_the_same_end(*flags):
    expected = outcome()
    shutil.rmtree(NEWEST)
    assert main([*TRAIN, *AS_SAVED, "--resume", *flags]) == 0
    assert outcome() == expected


def refusal(capsys, *command, status=2):
    """The one line that a command fails with, having changed nothing."""
    before = files()
    capsys.readouterr()
    assert main(command) == status
    assert files() == before
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_the_last_three_checkpoints_are_kept_and_one_is_of_the_end():
    assert saved_steps() == [4, 6, 7]


def test_a_resume_drops_what_a_kill_left_and_equals_the_unbroken_run():
    expected = outcome()
    shutil.rmtree(NEWEST)
    Path("run/checkpoints/step-000006/.metadata").unlink()
    Path("run/checkpoints/step-000006/.unfinished").touch()
    Path("run/metrics.jsonl").write_text(expected[1][:-30])
    assert main([*TRAIN, "--resume"]) == 0  # The precision comes from the checkpoint.
    assert outcome() == expected
    assert saved_steps() == [4, 7]


def test_the_memory_flags_reach_the_optimizer_resume_exactly_and_may_change():
    def options(*flags):
        with mock.patch.object(halfstep, "Optimizer", wraps=halfstep.Optimizer) as optimizer:
            assert main([*TRAIN, "--precision", "bf16", "--accumulate", "2", "--save-every", "4", *flags]) == 0
        return [optimizer.call_args.kwargs[name] for name in ("storage", "moments", "grad_dtype", "offload")]

    lean = ["--storage", "stochastic", "--moments", "packed", "--grad-dtype", "bf16", "--offload"]
    assert options(*lean, "--overwrite") == ["stochastic", "packed", torch.bfloat16, True]
    expected = outcome()
    shutil.rmtree(NEWEST)
    options(*lean, "--resume")
    assert outcome() == expected

    shutil.rmtree(NEWEST)
    assert options("--resume") == ["master", "fp32", None, False]
    assert outcome() != expected
    options(*lean, "--resume", "--steps", "8")
    assert saved_steps() == [4, 7, 8]


def test_a_failed_save_loses_no_step(capsys):
    expected, replace = outcome(), os.replace

    def fill_the_disk(source, target):
        if "step-000004" in str(target):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    shutil.rmtree("run/checkpoints")
    command = [*TRAIN, "--precision", "fp16", "--save-every", "2", "--resume"]
    with mock.patch.object(os, "replace", fill_the_disk):
        assert main(command) == 1
    printed, errors = capsys.readouterr()
    assert "starting afresh" in printed
    assert "cannot save step 4" in errors.splitlines()[-1]
    assert main(command) == 0
    assert "resuming from run/checkpoints/step-000002" in capsys.readouterr().out
    assert outcome() == expected


def test_the_metrics_are_on_disk_before_their_checkpoint():
    save, lines = halfstep.Optimizer.save, []

    def counting_save(*args, **kwargs):
        lines.append(Path("run/metrics.jsonl").read_text().count("\n"))
        save(*args, **kwargs)

    with mock.patch.object(halfstep.Optimizer, "save", counting_save):
        assert main([*TRAIN, "--resume", "--steps", "9", "--save-every", "1"]) == 0
    assert lines == [8, 9]


def test_resuming_a_finished_run_changes_nothing(capsys):
    before = files()
    assert main([*TRAIN, "--resume"]) == 0
    assert "held-out loss" in capsys.readouterr().out
    assert files() == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--width", "16", "--layers", "2"], "--layers 1 --width 8, not --layers 2 --width 16"),
        (["--seed", "1"], "--seed 0, not --seed 1"),
        (["--steps", "6"], "--steps 7, not --steps 6"),
        (["--seed", "1", "--nproc", "2"], "--seed 0, not --seed 1"),
    ],
)
def test_a_flag_that_contradicts_the_checkpoint_is_refused(capsys, flags, message):
    assert message in refusal(capsys, *TRAIN, "--resume", *flags)
    resumes_to_the_same_end("--seed", "0")


def test_other_text_is_refused(capsys):
    Path("text.txt").write_text(TEXT.replace("Line", "Lime", 1))
    assert "other text" in refusal(capsys, *TRAIN, "--resume")
    Path("text.txt").write_text(TEXT)
    resumes_to_the_same_end()


def test_an_earlier_run_is_resumed_or_replaced(capsys):
    assert "--resume or --overwrite" in refusal(capsys, *TRAIN)
    resumes_to_the_same_end()
    expected = outcome()
    assert main([*TRAIN, *AS_SAVED, "--overwrite"]) == 0
    assert outcome() == expected


def test_a_second_run_is_kept_out(capsys):
    with record.exclusive(Path("run")):
        assert "another run" in refusal(capsys, *TRAIN, "--overwrite")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("*.distcp", flip_a_bit, "checksum"),
        ("*.distcp", lambda path: os.truncate(path, 100), "truncated"),
        ("*.distcp", os.unlink, "missing"),
        (".metadata", flip_a_bit, "checksum"),
        (".metadata", os.unlink, "missing"),
    ],
)
def test_every_command_reports_damage(capsys, name, damage, cause):
    expected = outcome()
    damage(next(Path(NEWEST).glob(name)))
    for command in (["inspect", NEWEST], ["export", NEWEST, "a.safetensors"], [*TRAIN, "--resume"]):
        assert cause in (line := refusal(capsys, *command))
    assert "step-000006" in line and f"move {NEWEST}" in line
    Path(NEWEST).rename("damaged")
    assert main([*TRAIN, *AS_SAVED, "--resume"]) == 0
    assert outcome() == expected


def test_a_run_whose_only_checkpoint_is_damaged_starts_afresh(capsys):
    expected = outcome()
    for step in saved_steps()[:-1]:
        shutil.rmtree(f"run/checkpoints/step-{step:06}")
    os.truncate(next(Path(NEWEST).glob("*.distcp")), 100)
    assert "start afresh" in refusal(capsys, *TRAIN, "--resume")
    Path(NEWEST).rename("damaged")
    assert main([*TRAIN, *AS_SAVED, "--resume"]) == 0
    assert outcome() == expected


def test_overwrite_removes_checkpoints_and_nothing_beside_them(capsys):
    Path("run/metrics.jsonl").unlink()
    assert "--resume or --overwrite" in refusal(capsys, *TRAIN)
    shutil.copytree(NEWEST, "run/checkpoints/best")
    Path("run/checkpoints/step-000001").mkdir()
    own = [f"{NEWEST}/notes.txt", "run/checkpoints/step-000001/.metadata"]
    for name in own:
        Path(name).write_text("mine")
    own += files("run/checkpoints/best")
    assert main([*TRAIN, "--steps", "1", "--overwrite"]) == 0
    assert files("run").keys() == {*own, "run/metrics.jsonl"}


def tied_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5, bias=False))
    model[2].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    model[1].weight.detach().fill_(1e5)
    return model


@pytest.fixture
def tied():
    """Saves another model than the command's, and returns its state dict as stock PyTorch trains it."""
    stock, model = tied_model(), tied_model()
    stock(torch.arange(5)).mean().backward()
    torch.optim.SGD(stock.parameters(), lr=0.1).step()
    optimizer = halfstep.Optimizer(model, torch.optim.SGD(model.parameters(), lr=0.1), precision="fp32")
    optimizer.minimize(model(torch.arange(5)).mean())
    optimizer.save("tied", extra={"epoch": 12})
    return stock.state_dict()


def test_an_export_loads_strictly_with_tied_names_and_replaces_only_its_target(tied, capsys):
    before = files()
    assert main(["export", "tied", "a.safetensors"]) == 0
    torch.testing.assert_close(weights := load_file("a.safetensors"), dict(tied))
    tied_model().load_state_dict(weights, strict=True)
    assert os.stat("a.safetensors").st_mode == os.stat("text.txt").st_mode

    assert main(["export", "tied", "a.safetensors", "--dtype", "bf16"]) == 0
    assert "replaced a.safetensors" in capsys.readouterr().out
    parameters = ("0.weight", "1.weight", "1.bias", "2.weight")
    expected = {name: value.bfloat16() if name in parameters else value for name, value in weights.items()}
    torch.testing.assert_close(load_file("a.safetensors"), expected, rtol=0, atol=0)
    assert files().keys() == {*before, "a.safetensors"}


def test_a_failed_export_leaves_the_old_file(tied, capsys):
    Path("a.safetensors").write_text("old")
    assert "too large for fp16" in refusal(capsys, "export", "tied", "a.safetensors", "--dtype", "fp16")
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left")):
        assert "No space left" in refusal(capsys, "export", "tied", "a.safetensors", status=1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["export", NEWEST, f"{NEWEST}/.metadata"], "does not end in .safetensors"),
        (["export", "nothing", "a.safetensors"], "does not exist"),
        (["inspect", "text.txt"], "it is a file"),
        (["inspect", "run"], f"such as {NEWEST}"),
        (["inspect", "run/checkpoints"], f"such as {NEWEST}"),
    ],
)
def test_a_wrong_path_gets_one_line(capsys, command, message):
    assert message in refusal(capsys, *command)


def test_inspect_prints_what_a_checkpoint_holds(tied, capsys):
    assert main(["inspect", "tied"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for fact in (
        "2.weight float32 [5, 4] tied to 0.weight",
        "1.num_batches_tracked int64 [] buffer",
        "steps: 1 ",
        "SGD",
        "trained: 2 tensor(s), 24 elements",
        "frozen: 1 tensor(s), 4 elements",
        "{'epoch': 12}",
        "verified",
    ):
        assert fact in printed


def test_muon_trains_and_resumes_only_as_muon(capsys):
    assert "--optimizer adamw, not --optimizer muon" in refusal(capsys, *TRAIN, "--resume", "--optimizer", "muon")
    with_adamw = outcome()
    assert main([*TRAIN, *AS_SAVED, "--overwrite", "--optimizer", "muon"]) == 0
    assert "Muon, fused" in capsys.readouterr().out and outcome() != with_adamw
    resumes_to_the_same_end("--optimizer", "muon")
