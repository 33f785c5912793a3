"""Advice about ZeRO stage 3, the meta device and Hugging Face's folders."""

import shutil

import pytest
import torch
from following import says
from reference import assert_equal, masters, weights
from safetensors.torch import load_file, save_file
from sharded_models import Block, Net, Twins, adamw, build, llama, loss_of
from small import NARROW
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

import halfstep


def mesh_of(name="dp"):
    return init_device_mesh("cpu", (2,), mesh_dim_names=(name,))


def settings():
    adafactor = {"rule": torch.optim.Adafactor}
    for advice, wrong, ways in (
        ("Use a lower stage, or an element-wise optimizer", adafactor, [adafactor | {"zero_stage": 2}, {}]),
        ("Leave fuse_wgrad out", {"fuse_wgrad": True}, [{}]),
        ("Pass that too, or leave it out", {"shard_units": [Block], "zero_stage": 2},
         [{"shard_units": [Block]}, {"zero_stage": 2}]),
        ("Use zero_stage=1 or 2 there", {"mesh": mesh_of("ep")}, [{"mesh": mesh_of("ep"), "zero_stage": 1}]),
        ("Pass the one that the model lies on", {"mesh": [mesh_of(), mesh_of()]}, [{"mesh": mesh_of()}]),
    ):  # fmt: skip
        for way in ways:
            with says(advice):
                Twins(model := build(), **wrong)
            Twins(model, **way).step()


def sharded(units=lambda model: [], **options):
    """FSDP2 takes no scalar, so these models have no blocks."""
    return {"model": Net(depth=0), "prepare": lambda model: shard([*units(model), model], **options)}


def shard(units, **options):
    for unit in units:
        fully_shard(unit, mesh=mesh_of(), **options)


def given_to_fully_shard():
    half, offloaded = MixedPrecisionPolicy(torch.float16), CPUOffloadPolicy(pin_memory=False)
    for advice, wrong, right in (
        ("Leave zero_stage out", lambda: sharded() | {"zero_stage": 1}, {"zero_stage": None}),
        ("Leave that out, and pass offload=True", lambda: sharded(offload_policy=offloaded), {"offload": True}),
        ("or leave param_dtype out", lambda: sharded(mp_policy=half), {}),
    ):
        torch.manual_seed(0)
        with says(advice):
            Twins(**wrong())
        Twins(**sharded() | right).step()

    if torch.__version__ >= "2.13":  # 2.11 keeps no trace of the tie
        with says("Keep the users of a tied weight in one unit"):
            Twins(**sharded(lambda model: [model.embed]))
    twins = Twins(**sharded()).step()
    with says("Build another, on the meta device"):
        halfstep.estimate(twins.model)
    with torch.device("meta"):
        assert halfstep.estimate(Net(depth=0)) == halfstep.estimate(twins.plain)


class Penalised(Net):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs) + self.row.square().sum()


def penalties():
    torch.manual_seed(0)
    twins = Twins(Penalised())
    with says("Use the weight there, as for a penalty on it"):
        twins.opt.backward(twins.model.row.square().sum())
    twins.opt.zero_grad()
    twins.step()

    def penalty(model):
        (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return gradient.square().sum()

    x = torch.ones(7, requires_grad=True)
    twins = Twins(Block())
    with says("Wrap this model with zero_stage=2"):
        penalty(twins.model)
    twins.opt.zero_grad()
    twins = Twins(twins.opt.unwrap()[0], zero_stage=2)
    twins.opt.backward(penalty(twins.model))
    penalty(twins.plain).backward()
    twins.finish()


@pytest.mark.parametrize("case", [settings, given_to_fully_shard, penalties])
def test_two_ranks_follow_the_advice(ranks, case):
    ranks.run(2, case, timeout=90)


def on_meta(make=llama, **settings):
    with torch.device("meta"):
        model = make()
    return model, halfstep.Optimizer(model, adamw(model.parameters()), precision="bf16", **NARROW | settings)


def loads(path, want, make=llama):
    model, opt = on_meta(make)
    opt.load_weights(path)
    assert_equal(masters(opt, model), weights(want))
    assert not opt.minimize(loss_of(model, 0)).skipped


def refuses(path, *advice):
    with says(*advice):
        on_meta()[1].load_weights(path)


def test_the_right_file_of_a_folder_is_named_or_fetched_again(tmp_path):
    plain, whole, parts = build("llama"), tmp_path / "whole", tmp_path / "parts"
    plain.save_pretrained(whole)
    plain.save_pretrained(parts, max_shard_size="1KB")
    copy, index = shutil.copytree(parts, tmp_path / "copy"), "model.safetensors.index.json"
    shard = min(parts.glob("*.safetensors")).name
    for name, content, advice in (
        (index, None, "Download that too"),
        (index, b"{", "Download it again"),
        (shard, None, "Download it again"),
        (shard, b"\0" * 64, "Download it again"),
        (shard, (parts / shard).read_bytes()[:-1], "Download or copy it again"),
    ):
        (copy / name).unlink() if content is None else (copy / name).write_bytes(content)
        refuses(copy, advice)
        shutil.copy(parts / name, copy)
        loads(copy, plain)
    shutil.copy(whole / "model.safetensors", copy)
    refuses(copy, "Pass the one to read")
    loads(copy / index, plain)
    loads(copy / "model.safetensors", plain)


def test_pickled_weights_are_converted(tmp_path):
    (plain := build("llama")).config.save_pretrained(tmp_path)
    torch.save(plain.state_dict(), tmp_path / "pytorch_model.bin")
    refuses(tmp_path, "loading them with from_pretrained and calling save_pretrained")
    type(plain).from_pretrained(tmp_path).save_pretrained(tmp_path)
    loads(tmp_path, plain)


def test_the_model_is_built_as_it_was_saved(tmp_path):
    for changes, advice in (
        ({"tie_word_embeddings": False}, "Build it untied, as with tie_word_embeddings=False"),
        ({"intermediate_size": 4}, "from the folder's own config"),
    ):
        (plain := llama(**changes)).save_pretrained(tmp_path)
        refuses(tmp_path, advice)
        loads(tmp_path, plain, lambda plain=plain: type(plain)(type(plain.config).from_pretrained(tmp_path)))


def test_a_new_head_comes_from_from_pretrained(tmp_path):
    import transformers as hf

    (plain := build("llama")).save_pretrained(tmp_path)
    with says("use from_pretrained, in the host's memory, and wrap that"):
        on_meta(lambda: hf.LlamaForTokenClassification(plain.config))[1].load_weights(tmp_path)
    model = hf.LlamaForTokenClassification.from_pretrained(tmp_path)
    opt = halfstep.Optimizer(model, adamw(model.parameters()), precision="bf16", storage="master", zero_stage=3)
    assert_equal(opt.full_param(model.model.embed_tokens.weight), plain.lm_head.weight.detach())


def test_a_checkpoint_is_read_with_load(tmp_path):
    twins = Twins(build("llama"), adamw).step()
    twins.opt.save(tmp_path)
    model, opt = on_meta()
    with says("Read it with opt.load(path)"):
        opt.load_weights(tmp_path)
    opt.load(tmp_path)
    assert_equal(masters(opt, model), masters(twins.opt, twins.model))


def test_what_no_file_holds_is_filled_by_init_weights(tmp_path):
    class Shifted(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.register_buffer("shift", torch.ones(2), persistent=False)

    save_file(Shifted().state_dict(), file := tmp_path / "model.safetensors")
    model, opt = on_meta(Shifted)
    opt.load_weights(file)
    with says("nothing has filled 'shift'", "wrap with init_weights="):
        model(torch.ones(2))
    model, opt = on_meta(Shifted, init_weights=lambda model: model.shift.fill_(1))
    opt.load_weights(file)
    assert_equal(masters(opt, model), load_file(file))
    assert (model(torch.ones(2)) + model.shift).isfinite().all()
