"""Adding the line changes no result: default settings beside a plain twin."""

import copy

import pytest
import torch
from small import rank_and_world
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import halfstep
from sequences import habits
from sequences.running import jobs, play, showing_the_journal
from sequences.twins import Twins, autocast

DEFAULT_SEEDS = "0:20"
HABITS_PER_SEQUENCE = 6
WORLDS = (0, 2, 0, 0, 2, 0, 1, 2, 0, 3)  # 0 is one process with no group


def sequence(t):
    for _ in range(HABITS_PER_SEQUENCE):
        yield habits.draw_habit(t)
    yield habits.step


def place_of(seed):
    return WORLDS[seed % len(WORLDS)], False, "cpu"


@pytest.mark.parametrize(("world", "strict", "device", "seeds"), list(jobs(DEFAULT_SEEDS, place_of)))
def test_default_settings_match_a_plain_twin(ranks, tmp_path, world, strict, device, seeds):
    with showing_the_journal(tmp_path):
        ranks.run(world, play, Twins, sequence, seeds, tmp_path, device=device, strict=strict, timeout=240)


def trained(net, opt):
    rank, _ = rank_and_world()
    generator = torch.Generator().manual_seed(rank)
    for _ in range(30):
        tokens = (torch.randint(50, (4, 1), generator=generator) + 3 * torch.arange(12)) % 50
        with autocast():
            loss = net(input_ids=tokens, labels=tokens).loss
        loss.backward()
        assert nn.utils.clip_grad_norm_(net.parameters(), 0.1) > 0.1
        opt.step()
        opt.zero_grad()
    return nn.utils.parameters_to_vector(net.parameters()).detach()


def llama_runs_freely():
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes))
    twin, start = copy.deepcopy(model), nn.utils.parameters_to_vector(model.parameters()).detach()
    stock, twins = (torch.optim.AdamW(each.parameters(), lr=1e-4) for each in (model, twin))  # a fine-tune's rate
    actual = trained(model, halfstep.Optimizer(model, stock, precision="bf16"))
    expected = trained(DistributedDataParallel(twin) if rank_and_world()[1] > 1 else twin, twins)
    assert (actual - expected).norm() <= 0.01 * (expected - start).norm()


@pytest.mark.parametrize("world", [0, 2])
def test_a_free_run_of_a_llama_stays_with_its_twin(ranks, world):
    ranks.run(world, llama_runs_freely, timeout=240)
