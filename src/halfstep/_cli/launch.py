"""The three ways into a run: in this process, on ranks that `--nproc` starts, and under torchrun."""

import dataclasses
import json
import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

import halfstep
from halfstep._cli import checkpoints, parallel, record, text
from halfstep._cli.errors import UserError, complain, exit_status, handling, signal_status
from halfstep._cli.model import parameter_count
from halfstep._cli.ranks import Ranks
from halfstep._cli.train import train
from halfstep._cli.train_flags import Settings

# SIGINT is reset before torch is imported, so that an early Ctrl-C ends a rank with no traceback.
_RANK_PROGRAM = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); "
    "from halfstep._cli.launch import run_started_rank; sys.exit(run_started_rank(*sys.argv[1:]))"
)


def start(settings: Settings) -> int:
    """Check the inputs, run `halfstep train`, and return its exit status."""
    with _unwind_on_termination():
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            return _run_under_torchrun(settings)
        nproc = settings.nproc or 1
        parallel.check_sizes(settings, nproc)
        _check_capacity(settings, nproc)
        with text.scratch_directory() as scratch:
            corpus = _check_inputs(settings, scratch, writes_output=True)
            return _run_rank(settings, corpus) if nproc == 1 else _start_ranks(settings, corpus, nproc)


def _unwind_on_termination() -> AbstractContextManager[None]:
    """By default these signals skip all clean-up, which would leave a copy of the text behind."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    return handling(numbers, lambda number, frame: sys.exit(signal_status(number)))


def _check_capacity(settings: Settings, ranks: int) -> None:
    """Refuse a run that `ranks` ranks on this host could not even start."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if 0 < gpus < ranks:
        raise UserError(
            f"{ranks} ranks need a GPU each, and this host has {gpus}: "
            "start fewer, or set CUDA_VISIBLE_DEVICES= to train on the CPU"
        )
    if not hasattr(os, "sysconf"):
        return
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # A lower bound: every rank builds the model on the host, in fp32.
    needed = parameter_count(settings.layers, settings.width) * 4 * ranks
    if needed > memory:
        raise UserError(
            f"the weights of {ranks} rank(s) need {needed // 2**30:,} GiB, and this host has "
            f"{memory // 2**30:,}: lower --width or --layers"
        )


def _check_inputs(settings: Settings, scratch: Path, *, writes_output: bool) -> Path:
    """Return the prepared text. The quick check comes first, and `--out` is made only for a valid run."""
    if writes_output:
        record.check_replaceable(Path(settings.out), settings.overwrite or settings.resume)
    corpus = text.prepare(settings.texts, scratch, settings.encoding)
    if writes_output:
        record.make_directory(Path(settings.out))
    return corpus


@contextmanager
def _joined() -> Iterator[tuple[torch.device, Ranks]]:
    device = halfstep.init()
    try:
        yield device, Ranks()
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _run_rank(settings: Settings, corpus: Path) -> int:
    with _joined() as (device, ranks):
        return train(settings, corpus, device, ranks)


def _start_ranks(settings: Settings, corpus: Path, nproc: int) -> int:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    with record.exclusive(Path(settings.out)):  # The ranks would refuse the same, but later.
        if settings.resume:
            checkpoints.find_start(settings, text.digest(corpus))

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // nproc)))
    # Left alone, gloo listens on whatever address the host's name resolves to.
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    # The launcher logs each signal that it passes on; the ranks and the lines below say what happened.
    logging.disable(logging.ERROR)

    settings_file = corpus.with_name("settings.json")
    settings_file.write_text(json.dumps(dataclasses.asdict(settings)))
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=nproc,
        max_restarts=0,
        run_id="halfstep",
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",  # The system picks a free port.
        rdzv_configs={"is_host": True},
        local_addr="127.0.0.1",
        logs_specs=DefaultLogsSpecs(log_dir=str(corpus.parent)),
    )
    try:
        # -P keeps a user's files in the working directory from shadowing modules.
        elastic_launch(config, sys.executable)("-P", "-c", _RANK_PROGRAM, str(settings_file), str(corpus))
    except SignalException as stopped:
        return signal_status(stopped.sigval)
    except ChildFailedError as failed:
        # A rank that was killed outright, as for lack of memory, is the cause; its peers only follow.
        rank, failure = min(failed.failures.items(), key=lambda item: item[1].exitcode != -9)
        if failure.exitcode in (signal_status(signal.SIGINT), signal_status(signal.SIGTERM)):
            return failure.exitcode
        how = f"status {failure.exitcode}" if failure.exitcode > 0 else failure.signal_name()
        complain(f"rank {rank} ended with {how}")
        return 1
    return 0


def run_started_rank(settings_file: str, corpus: str) -> int:
    """The program of a rank that `--nproc` started, whose inputs are already checked."""
    settings = Settings(**json.loads(Path(settings_file).read_text()))
    return exit_status(lambda: _run_rank(settings, Path(corpus)))


def _run_under_torchrun(settings: Settings) -> int:
    """Hosts need not share a disk: the first rank of each prepares the text for the others there."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if settings.nproc not in (None, local_size):
        raise UserError(f"torchrun started {local_size} rank(s) on this host: leave out --nproc")
    parallel.check_sizes(settings, int(os.environ["WORLD_SIZE"]))
    _check_capacity(settings, local_size)

    with _joined() as (device, ranks), ExitStack() as stack:
        corpus = digest = problem = None
        if local_rank == 0:
            try:
                scratch = stack.enter_context(text.scratch_directory())
                corpus = _check_inputs(settings, scratch, writes_output=ranks.rank == 0)
                if ranks.size > local_size:
                    digest = text.digest(corpus)
            except UserError as error:
                problem = f"on rank {ranks.rank}'s host: {error}" if ranks.size > local_size else str(error)
        if problem := next(filter(None, ranks.gather_objects(problem)), None):
            raise UserError(problem)
        if len(set(filter(None, ranks.gather_objects(digest)))) > 1:
            raise UserError("the hosts have different text: give each a copy of the same files")
        # Each host may keep the text anywhere and in any encoding, and only the first writes.
        shared = dataclasses.replace(settings, texts=[], encoding=None, nproc=None, out="", overwrite=False)
        if any(other != shared for other in ranks.gather_objects(shared)):
            raise UserError("the hosts have different flags: run the same command on each")
        corpus = ranks.gather_objects(corpus)[ranks.rank - local_rank]
        assert corpus is not None
        can_save = ranks.size == local_size or _is_shared(Path(settings.out), ranks)
        if not can_save and (settings.save_every or settings.resume):
            raise UserError("the hosts do not share --out, as checkpoints need: choose a directory that all mount")
        return train(settings, corpus, device, ranks, can_save=can_save)


def _is_shared(out: Path, ranks: Ranks) -> bool:
    with ExitStack() as stack:
        name = ranks.on_first(lambda: Path(stack.enter_context(tempfile.NamedTemporaryFile(dir=out)).name).name)
        return all(ranks.gather_objects(os.path.exists(out / name)))
