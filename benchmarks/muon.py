"""`halfstep.Muon` against torch's iteration, both in fp32: the update on one rank, and a whole step on two.

    python -m benchmarks.muon [--rounds 6] [--layers 6]

torch's class casts to bf16, which a CPU may emulate. So here that cast is left out, and the rest is its own code.
"""

import argparse
import copy
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

import halfstep
from benchmarks.contenders import MAX_NORM
from benchmarks.options import Options
from benchmarks.ranks import Rank, launch
from benchmarks.report import describe_machine, spread, table
from benchmarks.work import CASES, Case, make_model, next_token_loss

LR = 1e-4


class Torchs:
    """torch's Muon and fused AdamW, on the parameters that `muon_with_adamw` gives each."""

    def __init__(self, model: nn.Module, ranks: int) -> None:
        muon, adamw = halfstep.muon_with_adamw(model, LR)
        self.model = DistributedDataParallel(model, gradient_as_bucket_view=True) if ranks > 1 else model
        rest = [{key: group[key] for key in ("params", "weight_decay")} for group in adamw.param_groups]
        self.optimizers = torch.optim.Muon(muon.param_groups), torch.optim.AdamW(rest, LR, fused=True)

    def backward(self, batch: torch.Tensor) -> torch.Tensor:
        (loss := next_token_loss(self.model, batch)).backward()
        return loss

    def update(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM, foreach=True)
        with mock.patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor):
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()


class Ours:
    def __init__(self, model: nn.Module, ranks: int) -> None:
        stock = halfstep.muon_with_adamw(model, LR)
        self.model, self.optimizer = model, halfstep.Optimizer(model, stock, precision="fp32", max_grad_norm=MAX_NORM)
        self.update = self.optimizer.step

    def backward(self, batch: torch.Tensor) -> torch.Tensor:
        self.optimizer.backward(loss := next_token_loss(self.model, batch))
        return loss


def race(rank: Rank, case: Case, rounds: int) -> dict[str, Any]:
    """For torch's and then ours: the seconds of each update and step, the last loss, and all ranks' operations."""
    model = make_model(case, rank.device)
    contenders = [kind(copy.deepcopy(model), rank.world) for kind in (Torchs, Ours)]
    found: dict[str, Any] = {"update": [[], []], "step": [[], []], "loss": [0, 0], "flops": [0, 0]}
    for number in range(rounds + 1):
        for at in (0, 1) if number % 2 else (1, 0):
            loss, backward = rank.timed(partial(contenders[at].backward, rank.batches(case, number)[0]))
            found["loss"][at] = rank.mean(loss.item())
            if number == 0:  # which also warms up
                with FlopCounterMode(display=False) as counter:
                    contenders[at].update()
                found["flops"][at] = rank.mean(counter.get_total_flops()) * rank.world
                continue
            _, update = rank.timed(contenders[at].update)
            found["update"][at].append(update)
            found["step"][at].append(backward + update)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=6, help="timed steps (default: %(default)s)")
    parser.add_argument("--layers", type=int, default=6, help="of the GPT (default: %(default)s)")
    args = parser.parse_args()
    options, rows = Options("cpu", None, None, (), None), []
    for name in ("one-rank-1x128", "1x128"):
        run = launch(options, race, replace(CASES[name], precision="fp32", layers=args.layers), args.rounds)
        speeds = [spread([theirs / ours for theirs, ours in zip(*run[part])]) for part in ("update", "step")]
        losses = " and ".join(f"{loss:.4f}" for loss in run["loss"])
        rows.append([CASES[name].ranks, *speeds, f"{run['flops'][1] / run['flops'][0]:.2f}", losses])
    print(f"How many times as fast as torch's, alone or in DDP (quartiles); {describe_machine(options)}\n")
    print(table(["ranks", "update", "whole step", "share of the arithmetic", "last losses"], rows))


if __name__ == "__main__":
    main()
