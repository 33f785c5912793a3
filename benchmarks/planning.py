"""How planning scales: a 70B-parameter Llama on 1,024 ranks (dp 32 x tp 8 x pp 4), with nothing allocated.

python -m benchmarks.planning

It times one rank's `plan_topology` and `plan_buckets`, from every rank's description of its tensors. Gathering
those descriptions and creating process groups need real ranks, and are not measured.
"""

import math
import pickle
import statistics
import sys
import time
from collections import defaultdict
from typing import NamedTuple

from halfstep._plan.layout import plan_buckets
from halfstep._plan.topology import Held, Mesh, plan_topology

DP, TP, PP = 32, 8, 4
LAYERS, WIDTH, KEYS, HIDDEN, VOCABULARY = 80, 8192, 1024, 28672, 128256
MESH = Mesh(("pp", "dp", "tp"), (PP, DP, TP), tuple(range(DP * TP * PP)))
BUCKET = 50 * 2**20 // 2  # a GPU's default, in bf16 elements
# Bytes for each element with AdamW and bf16 weights: (on every rank, shared out among the data-parallel ranks).
BYTES = {"weights": (2, 0), "gradients": (0, 4), "masters and moments": (0, 10)}
ROUNDS = 5

# Each tensor's whole shape, and the dimension that tp splits. Norms are sequence-parallel.
BLOCK = {
    "attention_norm": ((WIDTH,), None),
    "q": ((WIDTH, WIDTH), 0),
    "k": ((KEYS, WIDTH), 0),
    "v": ((KEYS, WIDTH), 0),
    "o": ((WIDTH, WIDTH), 1),
    "mlp_norm": ((WIDTH,), None),
    "gate": ((HIDDEN, WIDTH), 0),
    "up": ((HIDDEN, WIDTH), 0),
    "down": ((WIDTH, HIDDEN), 1),
}


class Plan(NamedTuple):
    tensors: int  # in the job
    parameters: int
    held: int  # parameters on this rank
    laid_out: int  # ... with padding
    owned: int  # elements that it keeps gradients and state for
    buckets: int


def describe_stage(stage: int, layers: int) -> tuple[Held, ...]:
    tensors = {"embed": ((VOCABULARY, WIDTH), 0)} if stage == 0 else {}
    for layer in range(stage * layers // PP, (stage + 1) * layers // PP):
        tensors |= {f"layers.{layer}.{name}": lying for name, lying in BLOCK.items()}
    if stage == PP - 1:
        tensors |= {"norm": ((WIDTH,), None), "head": ((VOCABULARY, WIDTH), 0)}
    return tuple(
        Held(
            f"{name}.weight",
            "trained",
            tuple(size // TP if dim == cut else size for dim, size in enumerate(shape)),
            order=tuple(range(len(shape))),
            dtype="torch.bfloat16",
            mesh=0,
            split=() if cut is None else (("tp", cut),),
            partial=cut is None,
            rule="AdamW",
        )
        for name, (shape, cut) in tensors.items()
    )


def describe_job(layers: int) -> list[tuple[Held, ...]]:
    """Separate objects for every rank, as a gather delivers them: shared ones would compare faster."""
    stages = [pickle.dumps(describe_stage(stage, layers)) for stage in range(PP)]
    return [pickle.loads(stages[rank // (DP * TP)]) for rank in MESH.ranks]


def plan(job: list[tuple[Held, ...]], rank: int) -> Plan:
    topology = plan_topology([MESH], job, (), rank, sharded=True)
    flats = defaultdict(list)
    for held in job[rank]:
        sharing = topology.roles[held.name].sharing
        flats[sharing.exchange, sharing.summed].append(math.prod(held.shape))
    laid_out = owned = count = 0
    for (exchange, _), sizes in flats.items():
        buckets, at = plan_buckets(sizes, len(exchange), BUCKET), exchange.index(rank)
        laid_out += buckets[-1].stop
        owned += sum(bounds[at + 1] - bounds[at] for bucket in buckets for bounds in bucket.chunks)
        count += len(buckets)
    parameters = sum(math.prod(shape) for _, shape in topology.tensors.values())
    return Plan(len(topology.tensors), parameters, sum(map(sum, flats.values())), laid_out, owned, count)


def seconds(job: list[tuple[Held, ...]], rank: int) -> float:
    begin = time.process_time()
    plan(job, rank)
    return time.process_time() - begin


def main() -> int:
    rank, jobs = MESH.ranks[-1], {layers: describe_job(layers) for layers in (10 * LAYERS, LAYERS)}
    rounds = [[seconds(job, rank) for job in jobs.values()] for _ in range(ROUNDS)]  # in turns, so noise hits both
    times = [statistics.median(column) for column in zip(*rounds)]
    print(f"dp {DP} x tp {TP} x pp {PP}, planned for rank {rank}; median of {ROUNDS}\n")
    print("| layers | parameters | tensors | buckets on the rank | CPU seconds |\n|---|---|---|---|---|")
    for (layers, job), taken in zip(jobs.items(), times):
        planned = plan(job, rank)
        print(f"| {layers} | {planned.parameters / 1e9:.1f}B | {planned.tensors} | {planned.buckets} | {taken:.3f} |")
    print(f"\nTen times the layers take {times[0] / times[1]:.1f} times as long.\n")

    print(f"With {LAYERS} layers the rank holds {planned.held:,} parameters.")
    print("AdamW, bf16 weights with masters (a bf16 model, or storage=master), no accumulator:\n")
    print("| | GiB | bytes per parameter | at best |\n|---|---|---|---|")
    excess = 0.0
    for kind, (everywhere, shared) in BYTES.items():
        size, best = everywhere * planned.laid_out + shared * planned.owned, everywhere + shared / DP
        excess = max(excess, abs(size / planned.held / best - 1))
        print(f"| {kind} | {size / 2**30:.3f} | {size / planned.held:.4f} | {best:.4f} |")
    if excess > 0.01:
        print(f"The plan is {excess:.1%} away from the best layout.", file=sys.stderr)
    return int(excess > 0.01)


if __name__ == "__main__":
    sys.exit(main())
