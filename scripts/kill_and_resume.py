"""Kills a rank of `halfstep train` at random moments, and checks that the run ends as an unbroken one does.

    python scripts/kill_and_resume.py [KILLS]

Two CPU ranks run under `torchrun --max-restarts` and save after every step. It needs Linux.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

RANKS = 2
FLAGS = ["--layers", "1", "--width", "16", "--precision", "bf16", "--save-every", "1", "--resume"]
STEPS_PER_KILL = 3
PATIENCE_SECONDS = 180
# torchrun's own main, with ranks forked from a server that has done the imports, which are most of a restart.
TORCHRUN = """
import multiprocessing, torch.distributed.run
multiprocessing.set_forkserver_preload(
    ["torch.distributed.run", "torch._dynamo", "halfstep._cli", "halfstep._kernels.cpu.kernels"]
)
torch.distributed.run.main()
"""


class Run:
    """One torchrun, and what can be seen of it from outside."""

    def __init__(self, folder: Path, steps: int, restarts: int) -> None:
        self.folder, self.out, self.log = folder, folder / "out", folder / "log"
        folder.mkdir()
        command = [sys.executable, "-c", TORCHRUN, "--standalone", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={RANKS}", f"--max-restarts={restarts}", "--start-method=forkserver"]
        command += ["--run-path", __file__, "rank", str(folder), *FLAGS, "--steps", str(steps), "--out", str(self.out)]
        settings = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        # A rank that waits for a dead peer to join cannot act on SIGTERM, and torchrun would give it 30 seconds.
        settings |= {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1", "TMPDIR": str(folder)}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)

    def wait_until(self, condition: Callable[[], object]) -> None:
        logged, deadline = None, 0.0
        while not condition():
            if logged != (now := self.steps_logged()):
                logged, deadline = now, time.monotonic() + PATIENCE_SECONDS
            if time.monotonic() > deadline:
                self.fail("the run hangs")
            if self.has_ended() and not condition():
                self.fail("the run ended early")
            time.sleep(0.005)

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def finish(self) -> None:
        self.wait_until(self.has_ended)
        if self.process.returncode:
            self.fail("the run failed")

    def fail(self, why: str) -> None:
        sys.exit(f"{self.log.read_text(errors='replace')[-6000:]}\nFAILED: {why}")

    def pid(self, attempt: int, rank: int) -> int | None:
        found = next(self.folder.glob(f"pid-{attempt}-{rank}-*"), None)
        return found and int(found.name.rpartition("-")[2])

    def steps_logged(self) -> int:
        try:
            return (self.out / "metrics.jsonl").read_bytes().count(b"\n")
        except FileNotFoundError:
            return 0

    def is_saving(self) -> bool:
        return any(self.out.glob("checkpoints/*/.unfinished"))

    def kill(self, pid: int) -> None:
        """The descriptor pins the process, so the one that was checked is the one that is killed."""
        descriptor = os.pidfd_open(pid)
        try:
            while pid not in (0, self.process.pid):
                pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
            if pid == 0:
                self.fail("a rank had ended before it was killed")
            signal.pidfd_send_signal(descriptor, signal.SIGKILL)
        finally:
            os.close(descriptor)

    def result(self) -> dict[str, bytes]:
        from halfstep._cli import main

        weights = self.folder / "weights.safetensors"
        with redirect_stdout(None):
            if main(["export", str(max(self.out.glob("checkpoints/*"))), str(weights)]):
                self.fail("the last checkpoint does not export")
        return {"weights": weights.read_bytes(), "metrics": (self.out / "metrics.jsonl").read_bytes()}


@contextmanager
def running(folder: Path, steps: int, restarts: int) -> Iterator[Run]:
    run = Run(folder, steps, restarts)
    try:
        yield run
    finally:
        run.process.terminate()  # torchrun ends its ranks
        run.process.wait()


def kill_once(run: Run, attempt: int, step_seconds: float, start_seconds: float) -> tuple[str, float]:
    """Return what the ranks were doing, and how long they take to reach their first new step."""
    rank = random.randrange(RANKS)
    run.wait_until(lambda: all(run.pid(attempt, each) for each in range(RANKS)))
    began, before = time.monotonic(), run.steps_logged()
    if attempt and random.random() < 0.2:
        deadline = began + random.uniform(0, start_seconds)
    else:
        run.wait_until(lambda: run.steps_logged() > before)
        start_seconds = time.monotonic() - began
        deadline = time.monotonic() + random.uniform(0, 2 * step_seconds)
    # On a host whose speed varies, the run must not use up its steps before the last kill.
    run.wait_until(lambda: time.monotonic() > deadline or run.steps_logged() >= before + STEPS_PER_KILL)
    logged = run.steps_logged()
    phase = "starting" if logged <= before else "saving" if run.is_saving() else "stepping"
    run.kill(run.pid(attempt, rank))
    print(f"kill {attempt + 1}: rank {rank}, {phase}, with {logged} steps logged", flush=True)
    return phase, start_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kills", nargs="?", type=int, default=50, metavar="KILLS", help="default: 50")
    kills = parser.parse_args().kills
    if kills < 1:
        parser.error("KILLS must be 1 or more")
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    steps = STEPS_PER_KILL * kills + 10

    with tempfile.TemporaryDirectory(prefix="halfstep-kills-") as name:
        with running(Path(name, "unbroken"), steps, restarts=0) as unbroken:
            unbroken.wait_until(unbroken.steps_logged)
            began = time.monotonic()
            unbroken.wait_until(lambda: unbroken.steps_logged() == steps)
            step_seconds = (time.monotonic() - began) / (steps - 1)
            unbroken.finish()

        phases, start_seconds = Counter(), 0.0
        # No restart is to spare, so one that fails by itself fails the check.
        with running(Path(name, "broken"), steps, restarts=kills) as broken:
            for attempt in range(kills):
                phase, start_seconds = kill_once(broken, attempt, step_seconds, start_seconds)
                phases[phase] += 1
            broken.finish()

        expected, found = unbroken.result(), broken.result()
        if different := [what for what in expected if found[what] != expected[what]]:
            sys.exit(f"FAILED: the {' and the '.join(different)} differ from the unbroken run's")
    print(f"{kills} kills in {steps} steps ({', '.join(f'{n} while {phase}' for phase, n in phases.items())}):")
    print("the weights and the metrics equal the unbroken run's, bit for bit")


def run_rank(folder: str, *flags: str) -> None:
    from halfstep._cli import main

    Path(folder, f"pid-{os.environ['TORCHELASTIC_RESTART_COUNT']}-{os.environ['RANK']}-{os.getpid()}").touch()
    sys.exit(main(["train", *flags]))


if __name__ == "__main__":
    run_rank(*sys.argv[2:]) if sys.argv[1:2] == ["rank"] else main()
