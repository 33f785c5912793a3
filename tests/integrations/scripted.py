"""Tiny models and data for loops that run under another library and under halfstep."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F


def reset_accelerate():
    """Accelerate reads its world from the environment, once."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if dist.is_initialized():
        rank, world = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world, OMP_NUM_THREADS="1")
        os.environ.update(MASTER_ADDR="127.0.0.1")


def mlp(seed, inputs=4, outputs=1):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(inputs, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, outputs))


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.02, eps=1e-4)


def rows(count):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(1))


def batches(count):
    """This rank's."""
    return list(rows(8 * count).view(count, dist.get_world_size(), -1, 4)[:, dist.get_rank()])


def error(output, x):
    return (output.float() - x.sum(1, keepdim=True)).square().mean()


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.discriminator = mlp(0, outputs=4), mlp(1)

    def optimizers(self):
        return [adamw(self.discriminator.parameters()), torch.optim.SGD(self.generator.parameters(), 0.1, 0.9)]

    def losses(self, generator=None, discriminator=None):
        """The generator's leaves a gradient in the discriminator too."""
        generate, judge = generator or self.generator, discriminator or self.discriminator
        return (
            lambda x: F.softplus(judge(torch.cat([generate(x).detach(), x + 1])).float() * signs(len(x))).mean(),
            lambda x: F.softplus(-judge(generate(x)).float()).mean(),
        )


def signs(count):
    return torch.tensor([[1.0], [-1.0]]).repeat_interleave(count, 0)


class Muddled(nn.Module):
    """One optimizer has the matrices and another the rest, as with Muon."""

    def __init__(self):
        super().__init__()
        self.net = mlp(0)

    def forward(self, x):
        return error(self.net(x), x)

    def optimizers(self):
        matrices, others = ([p for p in self.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
        return [adamw(matrices), torch.optim.SGD(others, 0.02, 0.9)]


def assert_same(got, expected, exactly=False):
    """A resumed run has only the later rows."""
    assert any(key.startswith("loss") for key in got)
    tolerance = dict(rtol=0, atol=0) if exactly else dict(rtol=1e-5, atol=2e-6)
    torch.testing.assert_close(got, {key: expected[key] for key in got}, **tolerance)


def assert_tracks(got, expected):
    """bf16 rounds a weight by up to 0.4%, which a few layers and steps multiply."""
    assert got.keys() == expected.keys()
    for key in got:
        if (tolerance := {"loss": 0.05, "norm": 0.05, "lr": 0}.get(key.split()[0])) is not None:
            torch.testing.assert_close(got[key], expected[key], rtol=tolerance, atol=0, msg=key)


def has_low_bits(weight):
    return weight.dtype == torch.float32 and not torch.equal(weight, weight.bfloat16().float())
