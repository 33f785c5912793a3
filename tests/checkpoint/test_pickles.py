"""A pickle of a wrapped model is stored data: it opens in every later release."""

import io
import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import harness
import pytest
import torch
from internals import as_on_nccl
from reference import ROUNDOFF, assert_equal
from small import adamw
from torch import nn

import halfstep

# Each is named after the commit that made it, on two ranks.
PICKLES = sorted((Path(__file__).parents[1] / "data" / "pickles").iterdir())


def pickled(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return file


def by_plain_layers(state, x):
    """The pickled model's arithmetic: bf16, but for its second layer. The LSTM's bits depend on the CPU."""
    plain = nn.Sequential(nn.Linear(2, 2).bfloat16(), nn.Linear(2, 2), nn.LSTM(2, 1).bfloat16())
    plain.load_state_dict(state)
    return plain[2](plain[1](plain[0](x.bfloat16()).float()).bfloat16())[0].float()


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: path.stem)
def test_a_wrapped_model_pickled_by_an_earlier_release_still_works(path):
    saved = torch.load(path, weights_only=False)
    model, x = saved["model"], saved["input"]
    state = {key: value.clone() for key, value in model.state_dict().items()}
    output = by_plain_layers(state, x)
    assert_equal(model(x)[0], output)
    # The weights are those that were saved: the outputs differ only by the rounding of gates, which are at most 1.
    assert (output - saved["output"]).abs().max() <= ROUNDOFF["bf16"]
    model.load_state_dict({key: torch.zeros_like(value) for key, value in state.items()})
    assert not torch.equal(model(x)[0], output)
    model.load_state_dict(state)
    again = torch.load(pickled(saved), weights_only=False)
    assert_equal(again["model"](x)[0], output)
    assert again["scale"] == saved["scale"]
    opt = adamw(model, precision="bf16", storage="master", loss_scale=saved["scale"])
    assert not opt.minimize(model(x)[0].square().mean()).skipped
    assert not torch.equal(model(x)[0], output)


def test_a_pickle_opens_in_a_program_that_has_not_imported_halfstep():
    script = "import sys, torch; torch.load(sys.argv[1], weights_only=False)"
    subprocess.run([sys.executable, "-c", script, PICKLES[-1]], check=True, timeout=120)


def modules_named():
    named = set()
    for autocast in (True, False):
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 1, 2, batch_first=True), 1, None, False)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), encoder, nn.LSTM(2, 1)).to(harness.device)
        model.scale = nn.Parameter(torch.ones((), device=harness.device), requires_grad=False)
        settings = {"keep_fp32": ["1"], "fuse_wgrad": True, "overlap_gather": True, "autocast": autocast}
        opt = adamw(model, precision="bf16", loss_scale=(scale := halfstep.LossScale()), **settings)
        archive = zipfile.ZipFile(pickled((model, scale)))
        operations = pickletools.genops(archive.read("archive/data.pkl"))
        named |= {name.split()[0] for op, name, _ in operations if op.name == "GLOBAL" and "halfstep" in name}
        opt.unwrap()
    return named


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_pickle_names_one_module_of_ours(ranks, device):
    job = (as_on_nccl, modules_named) if device == "cuda" else (modules_named,)
    assert ranks.run(2, *job, device=device) == [{"halfstep._pickled"}] * 2
