"""Runs `halfstep train` as two hosts, and times a step beside DDP's over a link of 1 Gbit/s.

    python scripts/two_hosts.py

Each host is a network namespace with a torchrun agent in it. One veth pair joins the two, and nothing leads out
of them. It needs Linux, iproute2 and root.
"""

import argparse
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LINK = "link0"
ADDRESSES = ("10.77.0.1", "10.77.0.2")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TRAIN = ["-m", "halfstep", "train", "--steps", "20"]
SHAPING = ["tbf", "rate", "1gbit", "burst", "256kb", "latency", "50ms"]
CASE, ROUNDS = "1x128", 3
PATIENCE_SECONDS = 600


def ip(*arguments: str) -> str:
    done = subprocess.run(["ip", *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"ip {' '.join(arguments)} failed: {done.stderr.strip()}")
    return done.stdout


@contextmanager
def two_hosts() -> Iterator[list[str]]:
    """The namespaces' names. The link is made inside them, and goes when they do."""
    hosts = [f"halfstep-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as stack:
        for host in hosts:
            ip("netns", "add", host)
            stack.callback(ip, "netns", "delete", host)
        ip("-n", hosts[0], "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", hosts[1])
        for host, address in zip(hosts, ADDRESSES):
            ip("-n", host, "address", "add", f"{address}/30", "dev", LINK)
            ip("-n", host, "link", "set", LINK, "up")
            ip("-n", host, "link", "set", "lo", "up")
        yield hosts


def run_agents(hosts: Sequence[str], programs: Sequence[list[str]], folder: Path) -> None:
    """Two ranks, on one host or on two."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "TMPDIR": str(folder)}
    environment |= {"GLOO_SOCKET_IFNAME": LINK if len(hosts) > 1 else "lo"}
    options = [f"--nnodes={len(hosts)}", f"--nproc-per-node={2 // len(hosts)}", f"--master-addr={ADDRESSES[0]}"]
    with ExitStack() as stack:
        log, agents = stack.enter_context(tempfile.TemporaryFile("w+")), []
        for number, (host, program) in enumerate(zip(hosts, programs)):
            command = ["ip", "netns", "exec", host, *TORCHRUN, *options, f"--node-rank={number}", *program]
            agents.append(stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log)))
            stack.callback(agents[-1].terminate)  # An agent ends its ranks.
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (statuses := [agent.poll() for agent in agents]) != [0] * len(agents):
            if any(statuses) or time.monotonic() > deadline:
                log.seek(0)
                sys.exit(f"{log.read()}\nFAILED: the agents' statuses are {statuses}")
            time.sleep(0.1)


def bytes_sent(host: str) -> int:
    return json.loads(ip("-n", host, "-json", "-stats", "link", "show", LINK))[0]["stats64"]["tx"]["bytes"]


def compare_losses(hosts: Sequence[str], folder: Path) -> None:
    run_agents(hosts[:1], [[*TRAIN, "--out", str(folder / "alone")]], folder)
    run_agents(hosts, [[*TRAIN, "--out", str(folder / host)] for host in hosts], folder)
    one, two = (
        [json.loads(line)["loss"] for line in (folder / out / "metrics.jsonl").read_text().splitlines()]
        for out in ("alone", hosts[0])
    )
    if one != two:
        sys.exit(f"FAILED: the losses differ.\none host:  {one}\ntwo hosts: {two}")
    print(f"Two hosts give the {len(two)} losses of one host, bit for bit: from {two[0]:.4f} to {two[-1]:.4f}.")
    print(f"The hosts sent each other {' and '.join(f'{bytes_sent(host) / 1e6:.0f}' for host in hosts)} MB.")


def compare_step_times(hosts: Sequence[str], folder: Path) -> None:
    for host in hosts:
        command = ["tc", "-n", host, "qdisc", "add", "dev", LINK, "root", *SHAPING]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            print(f"No step times, because this kernel cannot shape traffic. tc says: {done.stderr.strip()}")
            return
    run_agents(hosts, [[__file__, "rank", str(folder / "times")]] * 2, folder)
    print((folder / "times").read_text())


def run_rank(report: str) -> None:
    """The benchmark's own race, on the ranks of the two hosts."""
    sys.path.insert(0, str(ROOT))
    import torch
    import torch.distributed as dist

    import halfstep
    from benchmarks.ranks import Rank
    from benchmarks.step_time import problems, race
    from benchmarks.work import CASES, DTYPES, count_parameters

    device = halfstep.init()
    rank = Rank(dist.get_rank(), dist.get_world_size(), device)
    probe = torch.zeros(2**23)
    _, seconds = rank.timed(dist.broadcast, probe, 0)
    lines = [
        f"The slowed link carries {probe.nbytes * 8 / seconds / 1e9:.2f} Gbit/s.",
        f"A step of {count_parameters(CASES[CASE]):,} parameters on {CASE} tokens a rank, median of {ROUNDS} (range).",
        "The floor is a bare forward and backward, and halfstep has storage=master.",
    ]
    for precision in DTYPES:
        case = replace(CASES[CASE], precision=precision)
        run = race(rank, case, ["floor", "ddp", "halfstep"], ROUNDS)
        if found := problems([{"label": case.label, "case": asdict(case), **run}]):
            sys.exit("\n".join(found))
        for name, taken in run["seconds"].items():
            lines.append(f"  {precision} {name:8} {statistics.median(taken):.2f} s ({min(taken):.2f}-{max(taken):.2f})")
    if rank.index == 0:
        Path(report).write_text("\n".join(lines))
    rank.barrier()
    dist.destroy_process_group()


def main() -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    if not (shutil.which("ip") and shutil.which("tc")) or os.geteuid() != 0:
        sys.exit("This needs root, and ip and tc from iproute2 on the PATH.")
    for ending in (signal.SIGTERM, signal.SIGHUP):  # By default they would skip the clean-up.
        signal.signal(ending, lambda number, frame: sys.exit(128 + number))
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="halfstep-hosts-") as name, two_hosts() as hosts:
        compare_losses(hosts, Path(name))
        compare_step_times(hosts, Path(name))


if __name__ == "__main__":
    run_rank(sys.argv[2]) if sys.argv[1:2] == ["rank"] else main()
