"""`halfstep.init`: this rank's device, and the default process group."""

import os
import time
from typing import Any

import torch
import torch.distributed as dist


def init() -> torch.device:
    """Return this rank's device and, under `torchrun`, start the process group that suits it.

    Optional: any initialised process group works, and with none the world is one rank.
    """
    device = torch.device("cpu")
    if torch.cuda.is_available():
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        if torch.cuda.device_count() == 1 and os.environ.get("LOCAL_WORLD_SIZE", "1") == "1":
            index = 0  # the launcher shows each rank only its own card
        if index >= torch.cuda.device_count():
            raise RuntimeError(
                f"Local rank {index} has no GPU: this host shows {torch.cuda.device_count()}. Start one rank "
                'per GPU, or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
            )
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ and not dist.is_initialized():
        store, rank, world = next(dist.rendezvous("env://"))
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=unused_part(store, rank, world), rank=rank, world_size=world)
    return device


def unused_part(store: Any, rank: int, world: int) -> dist.Store:
    """A part of `store` that no earlier start of the job has written to.

    torchrun keeps its store when it restarts ranks, and they would dial their dead peers' addresses. Hosts count
    restarts differently, so the first rank names the part, in reply to a ticket that each other rank draws.
    """
    if rank > 0:
        name = store.get(f"halfstep/reply/{store.add('halfstep/tickets', 1)}").decode()
        store.add(f"{name}/joined", 1)
        return dist.PrefixStore(name, store)
    name, answered = f"halfstep/start/{store.add('halfstep/starts', 1)}", 0
    deadline = time.monotonic() + store.timeout.total_seconds()
    while (joined := 1 + store.add(f"{name}/joined", 0)) < world:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Only {joined} of {world} ranks called halfstep.init(). Has one of them died?")
        for _ in range(store.add("halfstep/tickets", 0) - answered):
            answered += 1
            store.set(f"halfstep/reply/{answered}", name)
        time.sleep(0.005)
    return dist.PrefixStore(name, store)
