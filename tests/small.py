"""Short ways to build and read the tiny wrappers of the data-parallel tests."""

import re

import torch
import torch.distributed as dist

import halfstep

STAGES = (0, 1, 2)
NARROW = {"storage": "master"}  # the tiny models are built in fp32, and most tests are about 16-bit weights
TINY_BUCKETS = 1e-4  # 26 fp32 or 52 bf16 elements


def rank_and_world():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def sgd(model, *, lr=1.0, momentum=0.0, precision="fp32", **settings):
    """Plain SGD shows a wrong factor, which Adam would hide."""
    stock = torch.optim.SGD(model.parameters(), lr=lr, momentum=momentum)
    return halfstep.Optimizer(model, stock, precision=precision, **NARROW | settings)


def adamw(model, *, precision="fp32", **settings):
    return halfstep.Optimizer(model, stock_adamw(model), precision=precision, **NARROW | settings)


def stock_adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.1)


def gradients(opt, model):
    return {name: opt.full_grad(p) for name, p in model.named_parameters()}


def summary_rows(opt):
    """The byte counts of `summary()`: those held, and those sent."""

    def rows(text):
        words = [line.split() for line in text.splitlines() if line.endswith(" per parameter")]
        return {" ".join(line[:-4]): int(line[-4].replace(",", "")) for line in words}

    return tuple(map(rows, opt.summary().split("bytes sent")))


def summary_entry(opt, label):
    """What `summary()` says after this label. Tests look for a key word in it, never for a sentence."""
    return re.search(rf"^{label}: (.*)", opt.summary(), re.MULTILINE)[1]


def summary_switch(opt, option):
    return {"on": True, "off": False}[re.match(r"\w+", summary_entry(opt, option))[0]]


def summary_stage(opt):
    return int(re.search(r"zero_stage\W+(\d)", opt.summary())[1])


def summary_trained(opt):
    return int(re.search(r"(\d[\d,]*) parameters", opt.summary())[1].replace(",", ""))


def summary_layers(opt, *words):
    """For each word, how many linear layers `summary()` counts in the clauses that hold it."""
    clauses = summary_entry(opt, "fuse_wgrad").split(";")
    return [sum(int(re.search(r"\d+", clause)[0]) for clause in clauses if word in clause) for word in words]
