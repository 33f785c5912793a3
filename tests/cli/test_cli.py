"""`halfstep train`, in this process and on the suite's ranks."""

import dataclasses
import io
import json
import math
import os
import re
import signal
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from harness import device, no_device_waits
from internals import nccl_branches

import halfstep
from halfstep._cli import main, record, train
from halfstep._cli.batches import BATCH, CONTEXT, MIN_BYTES, WINDOW, Batches
from halfstep._cli.model import GPT, next_byte_loss, parameter_count
from halfstep._cli.ranks import Ranks
from halfstep._cli.train_flags import Settings

CPU = torch.device("cpu")
TINY = ["--layers", "1", "--width", "16", "--steps", "3", "--precision", "fp32"]
TEXT = "".join(f"Line {number} squared is {number**2}, naïvely.\n" for number in range(200))


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_bytes(TEXT.encode())
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On tiny tensors, threads only wait for each other.
    yield
    torch.set_num_threads(threads)


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def test_it_learns_the_built_in_text_and_reports(tmp_path, capsys):
    assert main(["train", "--layers", "1", "--width", "32", "--steps", "60"]) == 0
    printed, progress = capsys.readouterr()
    rows = metrics(tmp_path / "runs/train")
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert all(row["grad_norm"] > 0 and row["skipped"] is False for row in rows)
    assert rows[0]["loss"] == pytest.approx(math.log(256), abs=0.5)

    from pydoc_data.topics import topics

    counts = Counter("".join(topics.values()).encode())
    unigram_loss = -sum(n / counts.total() * math.log(n / counts.total()) for n in counts.values())
    assert float(re.search(r"held-out loss: (\S+)", printed)[1]) < unigram_loss - 0.2
    assert re.search(r"precision: (fp32|bf16|fp16) \(chosen because", printed)
    assert "kernels:" in printed
    assert re.search(r"sample:\n(.|\n){200}", printed)
    assert re.search(r"step 60/60, loss [\d.]+, [\d,]+ tokens/s", progress)
    assert (tmp_path / "runs/train/loss.png").read_bytes().startswith(b"\x89PNG")


def stock_run(corpus, steps, layers=1):
    """The losses and norms of plain PyTorch on whole batches, then its held-out loss."""
    torch.manual_seed(0)
    model = GPT(layers, 16, CONTEXT)
    optimizer = train._adamw(model)
    results = []
    with corpus.open("rb") as file:
        for step in range(1, steps + 1):
            (batch,) = Batches(file, CPU).micro_batches(0, step, 0, 1, 1)
            loss = next_byte_loss(model(batch.inputs), batch.targets)
            loss.backward()
            results += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
            for group in optimizer.param_groups:
                group["lr"] = train.learning_rate(step, steps, 16)
            optimizer.step()
            optimizer.zero_grad()
        return [*results, train.held_out_loss(model, Batches(file, CPU))]


def train_job(folder, stop_at=None, **flags):
    """The status and, on the first rank, the held-out loss. At step `stop_at`, the last rank gets SIGTERM."""
    tiny = {"layers": 1, "width": 16, "steps": 3, "precision": "fp32", "out": str(folder)}
    ranks, learning_rate = Ranks(), train.learning_rate

    def schedule(step, *args):
        if step == stop_at and ranks.rank == ranks.size - 1:
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)  # As from a scheduler, and then from the launcher.
        return learning_rate(step, *args)

    with (
        mock.patch.object(record, "plot_loss") as plot,
        mock.patch.multiple(train, learning_rate=schedule, _SAMPLE_BYTES=2),
    ):
        status = train.train(Settings(**tiny | flags), folder / "text.txt", device, ranks)
    return status, plot.call_args and plot.call_args.args[2]


def results(folder, held_out_loss):
    return [*(value for row in metrics(folder) for value in (row["loss"], row["grad_norm"])), held_out_loss]


@pytest.mark.parametrize(
    ("world", "flags"),
    [
        (0, {"accumulate": 5}),
        (2, {"zero_stage": 0}),
        (3, {"accumulate": 11, "zero_stage": 2}),  # The last rank has only 10 sequences.
        (4, {"tp": 2, "accumulate": 2, "zero_stage": 3}),
        (3, {"pp": 3, "layers": 4, "accumulate": 12}),  # Uneven stages; padding fills a whole micro-batch.
    ],
)
def test_every_layout_follows_plain_pytorch(ranks, tmp_path, world, flags):
    statuses, losses = zip(*ranks.run(world, train_job, tmp_path, **flags))
    assert set(statuses) == {0}
    expected = stock_run(tmp_path / "text.txt", 3, flags.get("layers", 1))
    assert results(tmp_path, losses[0]) == pytest.approx(expected, rel=1e-5)


def test_a_run_stopped_by_a_signal_to_one_rank_resumes_on_any_layout(ranks, tmp_path):
    run = {"layers": 2, "steps": 5}
    legs = [(2, {}), (4, {"tp": 2, "pp": 2}), (4, {"tp": 2, "accumulate": 2}), (4, {"pp": 2, "zero_stage": 2})]
    for step, (world, flags) in enumerate(legs, 1):
        outcomes = ranks.run(world, train_job, tmp_path, stop_at=step, resume=step > 1, **run, **flags)
        assert outcomes == [(128 + signal.SIGTERM, None)] * world
        assert [row["step"] for row in metrics(tmp_path)] == list(range(1, step + 1))
    (status, loss), _ = ranks.run(2, train_job, tmp_path, resume=True, tp=2, **run)
    assert status == 0
    assert results(tmp_path, loss) == pytest.approx(stock_run(tmp_path / "text.txt", 5, layers=2), rel=1e-5)


def test_the_plot_has_the_norm_and_skipped_steps_under_the_loss(tmp_path):
    rows = [(1, 3.0, 0.5, False), (2, None, None, True), (3, 2.0, 0.25, False)]
    lines = [json.dumps(dict(zip(("step", "loss", "grad_norm", "skipped"), row))) + "\n" for row in rows]
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    with mock.patch("matplotlib.figure.Figure.savefig", autospec=True) as save:
        record.plot_loss(tmp_path, "a run", None)
    (loss,), (norm, skipped) = (axes.lines for axes in save.call_args.args[0].axes)
    assert [list(line.get_ydata()[::2]) for line in (loss, norm)] == [[3, 2], [0.5, 0.25]]
    assert list(skipped.get_xdata()) == [2]


def test_without_matplotlib_it_trains_and_says_how_to_get_the_plot(tmp_path, capsys, monkeypatch):
    for name in ["matplotlib", *(name for name in sys.modules if name.startswith("matplotlib."))]:
        monkeypatch.setitem(sys.modules, name, None)
    assert main(["train", "text.txt", *TINY]) == 0
    printed = capsys.readouterr().out
    [advice] = [line for line in printed.splitlines() if "matplotlib" in line]
    assert "pip install '.[plot]'" in advice
    assert "held-out loss" in printed and "loss.png" not in printed
    assert len(metrics(tmp_path / "runs/train")) == 3
    assert not (tmp_path / "runs/train/loss.png").exists()


def gpu_job(folder):
    run_steps = train._run_steps

    def checked_steps(settings, *args):
        outcome = run_steps(settings, *args)
        with no_device_waits():
            run_steps(dataclasses.replace(settings, steps=1), *args)
        return outcome

    with (
        mock.patch.object(train, "_run_steps", checked_steps),
        nccl_branches(),
        mock.patch.object(record, "Recorder"),  # It alone reads results, and is tested on its own.
    ):
        replay = torch.cuda.CUDAGraph.replay
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replays:
            return train_job(folder, accumulate=2)[0], replays.call_count


def test_a_step_on_a_gpu_is_a_graph_and_never_waits_for_it(ranks, tmp_path):
    assert ranks.run(2, gpu_job, tmp_path, device="cuda") == [(0, 2)] * 2


def host_job(folder, second_host):
    """Each rank plays a host of its own."""
    rank = torch.distributed.get_rank()
    flags = second_host if rank else [str(folder / "text.txt")]
    with (
        mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1"),
        mock.patch.object(halfstep, "init", return_value=device),
        mock.patch.object(torch.distributed, "destroy_process_group"),
        mock.patch.object(record, "plot_loss"),
        mock.patch.object(train, "_SAMPLE_BYTES", 2),
        mock.patch.object(sys, "stderr", io.StringIO()) as stderr,
    ):
        return main(["train", *TINY, "--out", str(folder / f"host{rank}"), *flags]), stderr.getvalue()


def test_hosts_need_the_same_text_but_no_shared_disk(ranks, tmp_path):
    copy = tmp_path / "copy.txt"
    copy.write_bytes(TEXT.encode("utf-16"))
    assert [status for status, _ in ranks.run(2, host_job, tmp_path, [str(copy)])] == [0, 0]
    assert len(metrics(tmp_path / "host0")) == 3
    assert not (tmp_path / "host1").exists()


def test_a_file_that_one_host_lacks_is_reported_on_each(ranks, tmp_path):
    for status, stderr in ranks.run(2, host_job, tmp_path, [str(tmp_path / "no")]):
        assert status == 2
        assert "rank 1's host" in stderr


def test_flags_reach_the_optimizer_and_the_model():
    flags = ["--layers", "2", "--width", "8", "--precision", "fp16", "--zero-stage", "2", "--steps", "1"]
    with mock.patch.object(halfstep, "Optimizer", wraps=halfstep.Optimizer) as optimizer:
        assert main(["train", "text.txt", *flags]) == 0
    model = optimizer.call_args.args[0]
    assert optimizer.call_args.kwargs["zero_stage"] == 2
    assert model.head.weight.dtype == torch.float16
    assert sum(p.numel() for p in model.parameters()) == parameter_count(2, 8)


def test_a_run_depends_on_its_seed_but_not_on_the_encoding(tmp_path):
    (tmp_path / "windows.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    with mock.patch.object(record, "plot_loss"):
        for out, flags in {"a": ["text.txt"], "b": ["windows.txt"], "c": ["text.txt", "--seed", "1"]}.items():
            assert main(["train", *flags, *TINY, "--out", out]) == 0
    assert metrics(tmp_path / "a") == metrics(tmp_path / "b") != metrics(tmp_path / "c")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["missing.txt"], "does not exist"),
        (["--steps", "0"], "--steps"),
        (["--nproc", "two"], "--nproc"),
        (["--width", "30"], "multiple of 8"),
        (["--accumulate", str(BATCH + 1)], "--accumulate"),
        (["--seed", "-1"], "--seed"),
        (["--precision", "fp8"], "--precision"),
        (["--zero-stage", "4"], "--zero-stage"),
        (["--tp", "2"], "a multiple of 2 ranks, not 1"),
        (["--nproc", "6", "--tp", "2", "--pp", "2"], "a multiple of 4 ranks, not 6"),
        (["--save-every", "0"], "--save-every"),
        (["--resume"], "not allowed with argument --overwrite"),
    ],
)
def test_a_mistake_gets_one_line_and_costs_nothing(tmp_path, capsys, flags, message):
    (tmp_path / "metrics.jsonl").write_text("earlier")
    assert main(["train", "--out", ".", "--overwrite", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (tmp_path / "metrics.jsonl").read_text() == "earlier"


def test_overwrite_is_needed_and_replaces_only_the_run(tmp_path, capsys):
    (tmp_path / "metrics.jsonl").write_text("earlier")
    assert main(["train", "text.txt", *TINY, "--out", "."]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "metrics.jsonl").read_text() == "earlier"
    assert main(["train", "text.txt", *TINY, "--out", ".", "--overwrite"]) == 0
    assert len(metrics(tmp_path)) == 3
    assert sorted(os.listdir()) == ["loss.png", "metrics.jsonl", "text.txt"]


def test_under_torchrun_one_rank_reports_a_bad_flag(monkeypatch, capsys):
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        monkeypatch.setenv("LOCAL_RANK", rank)
        assert main(["train", "--nproc", "4"]) == (2 if rank == "0" else 0)
    assert capsys.readouterr().err.count("leave out --nproc") == 1


def test_results_are_read_late_and_stay_valid_json(tmp_path):
    overflow = mock.Mock(grad_norm=math.inf, skipped=True, loss_scale=8.0)
    type(overflow).loss = loss = mock.PropertyMock(return_value=math.nan)
    with mock.patch.object(record, "_READ_EVERY_SECONDS", math.inf):
        recorder = record.Recorder(tmp_path, steps=1)
        recorder.add(1, 0.5, overflow)
    loss.assert_not_called()
    recorder.close()
    expected = {"step": 1, "loss": None, "grad_norm": None, "skipped": True, "lr": 0.5, "loss_scale": 8.0}
    assert metrics(tmp_path) == [expected]


def test_training_never_sees_held_out_bytes():
    held = MIN_BYTES // 10
    batches = Batches(io.BytesIO(b"t" * (MIN_BYTES - held) + b"h" * held), CPU)
    for step in range(200):
        (batch,) = batches.micro_batches(0, step, 0, 1, 1)
        assert batch.targets.unique().tolist() == [ord("t")]
    (batch,) = batches.held_out()
    assert batch.inputs.tolist() == [[ord("h")] * (WINDOW - 1)]


def test_a_target_is_the_next_byte_and_the_model_cannot_see_it():
    (batch,) = Batches(io.BytesIO(bytes(range(256)) * 8), CPU).micro_batches(0, 1, 0, 1, 1)
    assert torch.equal(batch.targets, (batch.inputs + 1) % 256)
    model, changed = GPT(2, 16, CONTEXT), batch.inputs.clone()
    changed[:, 10:] = 0
    torch.testing.assert_close(model(changed)[:, :10], model(batch.inputs)[:, :10])


@pytest.mark.parametrize(("flags", "expected"), [({"avx512_bf16": True}, "bf16"), ({"avx2": True}, "fp32")])
def test_the_default_precision_follows_the_cpu(flags, expected):
    with mock.patch.object(torch.cpu, "get_capabilities", return_value=flags, create=True):
        assert train.fastest_precision(CPU)[0] == expected


@pytest.mark.parametrize(("major", "expected"), [(9, "bf16"), (7, "fp16"), (6, "fp32")])
def test_the_default_precision_follows_the_card(major, expected):
    with mock.patch.multiple(
        torch.cuda,
        get_device_name=lambda device: "a card",
        get_device_capability=lambda device: (major, 0),
        is_bf16_supported=lambda including_emulation=True: including_emulation or major >= 8,
    ):
        assert train.fastest_precision(torch.device("cuda:0"))[0] == expected


def test_too_little_host_memory_gets_one_line(capsys):
    with mock.patch.object(halfstep, "Optimizer", side_effect=MemoryError("offload=True needs 9 GiB")):
        assert main(["train", "text.txt", *TINY, "--offload"]) == 1
    assert capsys.readouterr().err == "halfstep: error: offload=True needs 9 GiB\n"


def test_more_ranks_than_gpus_are_refused(capsys):
    with mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 1):
        assert main(["train", "--nproc", "2"]) == 2
    assert "a GPU each" in capsys.readouterr().err
