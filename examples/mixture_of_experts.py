"""A mixture of experts, with the experts spread over ranks. Every layout prints the same losses in fp32.

python examples/mixture_of_experts.py
torchrun --nproc-per-node 4 examples/mixture_of_experts.py --ep 2

The model learns to add digits modulo 10. Its all-to-all is its own: halfstep only needs the mesh.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import halfstep

DIGITS, WIDTH, EXPERTS, BATCH = 10, 32, 4, 240


class Exchange(torch.autograd.Function):
    """Sends `sends[r]` rows to rank r, and their gradients back."""

    @staticmethod
    def forward(ctx, rows, sends, receives, group):
        ctx.way_back = receives, sends, group
        received = rows.new_empty(sum(receives), *rows.shape[1:])
        dist.all_to_all_single(received, rows.contiguous(), receives, sends, group=group)
        return received

    @staticmethod
    def backward(ctx, grad):
        return Exchange.apply(grad, *ctx.way_back), None, None, None


class Mixture(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group
        self.ranks, rank = (1, 0) if group is None else (group.size(), group.rank())
        self.router = nn.Linear(WIDTH, EXPERTS)
        # Each expert keeps its name in the whole model. Along "ep", a name that only some ranks hold is an expert.
        experts = [nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH)) for _ in range(EXPERTS)]
        self.experts = nn.ModuleDict({str(i): e for i, e in enumerate(experts) if i * self.ranks // EXPERTS == rank})

    def exchange(self, rows, sends, receives):
        return rows if self.group is None else Exchange.apply(rows, sends, receives, self.group)

    def forward(self, x):
        gate, choice = self.router(x).softmax(-1).max(-1)
        choice, order = choice.sort(stable=True)
        sends = torch.bincount(choice * self.ranks // EXPERTS, minlength=self.ranks)
        receives = self.exchange(sends, [1] * self.ranks, [1] * self.ranks).tolist()
        rows, choice = (self.exchange(t, sends.tolist(), receives) for t in (x[order], choice))

        out = rows * 0  # depends on `rows` even if none came, so that every rank's backward makes the same exchanges
        for name, expert in self.experts.items():
            (mine,) = torch.where(choice == int(name))
            if len(mine):  # an expert that no rank used has no gradient, and is left alone
                out = out.index_add(0, mine, expert(rows[mine]).to(out.dtype))
        return x + gate[:, None] * self.exchange(out, receives, sends.tolist())[order.argsort()]


class Adder(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.embed = nn.Embedding(DIGITS, WIDTH // 2)
        self.mixture = Mixture(group)
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, pairs):
        return self.head(self.mixture(self.embed(pairs).flatten(1)))


def train(device, ep=1, steps=100, precision="fp32"):
    """Yields each step's report."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if ep < 1 or world % ep or EXPERTS % ep:
        raise SystemExit(f"--ep must divide both the {world} ranks and the {EXPERTS} experts.")
    mesh = init_device_mesh(device.type, (world // ep, ep), mesh_dim_names=("dp", "ep")) if world > 1 else None
    torch.manual_seed(0)  # copies along "ep" must start equal
    model = Adder(mesh.get_group("ep") if ep > 1 else None).to(device)
    opt = halfstep.Optimizer(
        model,
        torch.optim.AdamW(model.parameters(), lr=1e-2),
        precision=precision,
        keep_fp32=["*.router"],
        max_grad_norm=1.0,
        mesh=mesh,
    )
    for _ in range(steps):
        pairs = torch.randint(DIGITS, (BATCH, 2)).tensor_split(world)[rank].to(device)
        loss = nn.functional.cross_entropy(model(pairs), pairs.sum(1) % DIGITS)
        yield opt.minimize(loss, weight=len(pairs))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ep", type=int, default=1, help="the number of ranks that share out the experts")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    arguments = parser.parse_args()
    for step, report in enumerate(train(halfstep.init(), **vars(arguments)), 1):
        if step % 10 == 0 and not (dist.is_initialized() and dist.get_rank()):
            print(f"step {step:>4}  loss {report.loss:.4f}  gradient norm {report.grad_norm:.4f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
