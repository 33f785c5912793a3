"""Tiny models whose sizes divide by no number of ranks, and their training at stage 3 beside one process."""

import copy
from functools import partial

import harness
import pytest
import torch
import torch.distributed as dist
from reference import assert_close, stock_step, weights
from small import NARROW, rank_and_world
from torch import nn
from torch.distributed.tensor import DTensor

import halfstep


class Block(nn.Module):
    def __init__(self, width=7, hidden=11):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return x + self.gain * self.down(self.up(self.norm(x)).tanh())


class Experts(nn.Module):
    """A rank calls only the experts that its tokens chose, and no token may choose the last."""

    def __init__(self, width=7):
        super().__init__()
        self.router = nn.Linear(width, 4, bias=False)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(width, 5), nn.Linear(5, width)) for _ in range(5))

    def forward(self, x):
        share, chosen = self.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            out[chosen == number] = self.experts[number](x[chosen == number]).to(x.dtype)
        return x + share[..., None] * out


class Net(nn.Module):
    """With a tied head, a scalar in each block, and a weight of one row."""

    def __init__(self, block=Block, depth=2, width=7):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(13, width), nn.ModuleList(block(width) for _ in range(depth))
        self.row, self.head = nn.Parameter(torch.randn(1, width)), nn.Linear(width, 13, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, input_ids, labels=None):
        x = self.embed(input_ids) + self.row
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x).float().flatten(0, 1), input_ids.roll(1).flatten())


def llama(**changes):
    import transformers as hf

    sizes = {"vocab_size": 13, "hidden_size": 10, "intermediate_size": 13, "num_hidden_layers": 2, "head_dim": 2}
    heads = {"num_attention_heads": 5, "num_key_value_heads": 1, "tie_word_embeddings": True, "pad_token_id": 9}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes | heads | {"initializer_range": 0.2} | changes))


def lora(base=None, **options):
    import peft

    config = peft.LoraConfig(r=3, task_type="CAUSAL_LM", **{"init_lora_weights": False} | options)
    return peft.get_peft_model(base or llama(), config)


def resnet():
    import transformers as hf

    config = hf.ResNetConfig(embedding_size=5, hidden_sizes=[5, 7], depths=[1, 1], layer_type="basic")
    return hf.ResNetForImageClassification(config).to(memory_format=torch.channels_last)


MODELS = {"net": Net, "experts": partial(Net, Experts), "llama": llama, "lora": lora, "resnet": resnet}


def build(name="net", seed=0):
    torch.manual_seed(seed)
    return MODELS[name]()


def loss_of(model, *key):
    generator, device = torch.Generator().manual_seed(hash(key) % 2**31), next(model.parameters()).device
    if "ResNet" in type(model).__name__:
        images = torch.randn(4, 3, 16, 16, generator=generator).to(device)
        return model(pixel_values=images, labels=torch.tensor([0, 1, 1, 0], device=device)).loss
    ids = torch.randint(13, (1, 3), generator=generator).to(device)
    output = model(input_ids=ids, labels=ids)
    return getattr(output, "loss", output)


def momentum(params):
    """SGD shows a wrong factor, and its decay shows a step of a parameter that no rank used."""
    return torch.optim.SGD(params, lr=0.1, momentum=0.5, weight_decay=0.1)


def adamw(params):
    return torch.optim.AdamW(params, lr=0.01, weight_decay=0.1, eps=1e-3)


def is_shard(param):
    return isinstance(param, DTensor)


class Twins:
    """A wrapped model beside one process with the stock optimizer. `data` is this rank's place, and their number."""

    def __init__(self, model=None, rule=momentum, prepare=None, data=None, plain=None, **settings):
        self.model = build() if model is None else model
        self.plain, self.data = plain or copy.deepcopy(self.model), data or rank_and_world()
        self.stock, self.steps = rule(self.plain.parameters()), 0
        if not any(p.is_meta for p in self.model.parameters()):
            self.model.to(harness.device)
        if prepare:
            prepare(self.model)
        self.settings = {"precision": "fp32", "max_grad_norm": 1.0, "zero_stage": 3} | settings
        self.inner = rule(self.model.parameters())
        self.opt = halfstep.Optimizer(self.model, self.inner, **NARROW | self.settings)

    def step(self, micro_batches=1):
        (rank, ranks), self.steps = self.data, self.steps + 1
        for number in range(micro_batches):
            self.opt.backward(loss_of(self.model, self.steps, number, rank), sync=number == micro_batches - 1)
            for source in range(ranks):
                (loss_of(self.plain, self.steps, number, source) / ranks).backward()
        self.finish()
        return self

    def finish(self):
        self.opt.step()
        norm = stock_step(self.stock, self.settings["max_grad_norm"])
        assert self.opt.last_step.grad_norm == pytest.approx(norm, rel=1e-4)
        self.check()

    def check(self):
        exported = self.opt.export(rank0_only=False)
        for name, expected in weights(self.plain).items():
            assert torch.allclose(exported[name], expected, rtol=1e-5, atol=1e-5), name

    @torch.no_grad()
    def validate(self):
        """In training mode, as running statistics are each rank's own."""
        key = -1, self.data[0]
        assert_close(loss_of(self.model, *key).cpu(), loss_of(self.plain, *key))
        return self


def on_first_rank(action):
    if rank_and_world()[0] == 0:
        action()
    if dist.is_initialized():
        dist.barrier()


def train(name):
    rank, world = rank_and_world()
    twins = Twins(build(name, seed=rank), adamw if world == 3 else momentum, plain=build(name), bucket_mb=4e-4)
    held = sum(p.to_local().numel() if is_shard(p) else p.numel() for p in twins.model.parameters())
    dist.all_reduce(total := torch.tensor(held))
    assert total == sum(p.numel() * (1 if p.ndim else world) for p in twins.plain.parameters())
    twins.validate().step().validate().step(micro_batches=2).validate().step()
    twins.opt.check_replicas()

    model, inner = twins.opt.unwrap()
    assert [type(module) for module in model.modules()] == [type(module) for module in twins.plain.modules()]
    assert [p.stride() for p in model.parameters()] == [p.stride() for p in twins.plain.parameters()]
    assert_close(weights(model), weights(twins.plain))
    assert_close(inner.state_dict()["state"], twins.stock.state_dict()["state"])
    assert_close(loss_of(copy.deepcopy(model), 0), loss_of(twins.plain, 0))
