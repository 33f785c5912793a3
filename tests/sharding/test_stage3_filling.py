"""A model on the meta device, and what fills it: `init_weights`, `load_weights` and `load`."""

import copy
import json
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from reference import assert_close, assert_equal, masters, weights
from safetensors.torch import load_file, save_file
from sharded_models import Net, Twins, adamw, build, llama, lora, loss_of, on_first_rank
from small import NARROW, rank_and_world
from torch import nn

import halfstep

WORLDS = [(0, 3), (2, 1), (3, 3)]  # and stages


def on_meta(make=Net):
    with torch.device("meta"):
        return make()


def wrap(model, rule=adamw, **settings):
    return halfstep.Optimizer(
        model, rule(model.parameters()), **NARROW | {"precision": "bf16", "zero_stage": 3} | settings
    )


def initialise(model):
    """With what DTensors get wrong or lack: random draws, indexing, a second visit, orthogonal_ and `.data`."""
    for p in model.parameters():
        nn.init.normal_(p, std=0.3)
    row = model.embed.weight[9]
    nn.init.orthogonal_(model.blocks[0].up.weight)
    row.zero_()
    model.blocks[1].up.weight.copy_(model.blocks[0].down.weight.T)
    model.row.data = torch.rand_like(model.row)


def initialised(stage):
    plain, rank = Net(), rank_and_world()[0]
    torch.manual_seed(0)
    with torch.no_grad():
        initialise(plain)
    torch.manual_seed(rank)
    own = torch.get_rng_state()
    opt = wrap(model := on_meta(), zero_stage=stage, init_weights=initialise)
    assert_equal(masters(opt, model), weights(plain))
    assert model.head.weight is model.embed.weight
    assert torch.equal(torch.get_rng_state(), own) == (rank > 0 and stage == 3)
    torch.manual_seed(0)
    Twins(on_meta(), torch.optim.Adagrad, plain=plain, zero_stage=stage, init_weights=initialise).step()


@pytest.mark.parametrize(("world", "stage"), WORLDS)
def test_init_weights_gives_the_model_of_one_process(ranks, world, stage):
    ranks.run(world, initialised, stage)


def left_unfilled(stage):
    def make():
        net = Net()
        net.register_buffer("table", torch.arange(3), persistent=False)
        return net

    def partly(model):
        for name, p in model.named_parameters():
            (p[:-1] if name == "blocks.1.up.bias" else p).fill_(0.5)

    opt = wrap(model := on_meta(make), zero_stage=stage, init_weights=partly)
    with pytest.raises(RuntimeError, match=r"nothing has filled 'table', 'blocks.1.up.bias'\. .*load_weights"):
        loss_of(model, 0)
    model.table = torch.arange(3)
    model.load_state_dict(build().state_dict())
    assert not opt.minimize(loss_of(model, 0)).skipped

    with pytest.raises(ValueError, match="init_weights is for a model on the meta device"):
        wrap(Net(), init_weights=partly)
    if dist.is_initialized():
        with pytest.raises(ValueError, match=r"Ranks disagree .* on the meta device on rank"):
            wrap(on_meta() if dist.get_rank() else Net(), zero_stage=stage)


@pytest.mark.parametrize(("world", "stage"), WORLDS)
def test_what_is_unfilled_at_the_first_forward_is_named(ranks, world, stage):
    ranks.run(world, left_unfilled, stage)


def tied_by_data(stage):
    def initialise(model):
        for p in model.parameters():
            nn.init.normal_(p)
        model.blocks[1].up.weight.data = model.blocks[0].up.weight.data

    with pytest.raises(ValueError, match=r"blocks.1.up.weight.*(tie weights before wrapping|Assign one Parameter)"):
        wrap(on_meta(), zero_stage=stage, init_weights=initialise)


@pytest.mark.parametrize(("world", "stage"), [(2, 1), (2, 3)])
def test_init_weights_cannot_put_two_weights_on_one_memory(ranks, world, stage):
    ranks.run(world, tied_by_data, stage)


def from_folders(stage, path):
    plain = build("llama")
    for folder, (dtype, size) in enumerate([(torch.float64, "1GB"), (torch.bfloat16, "1KB"), (torch.float16, "1KB")]):
        saved, where = copy.deepcopy(plain).to(dtype), path / str(folder)
        on_first_rank(lambda: saved.save_pretrained(where, max_shard_size=size))  # noqa: B023
        assert (where / "model.safetensors.index.json").exists() == (size == "1KB")
        opt = wrap(model := on_meta(llama), zero_stage=stage)
        opt.load_weights(where)
        assert_equal(masters(opt, model), weights(saved.float()))

    twins = Twins(on_meta(llama), plain=plain, zero_stage=min(stage, 2))
    twins.opt.load_weights(str(path / "0" / "model.safetensors"))
    twins.validate().step()

    adapted = lora(build("llama"), modules_to_save=["norm"])
    adapters = {name: p for name, p in adapted.named_parameters() if "lora_" in name}

    def set_adapters(model):
        for name, values in adapters.items():
            model.get_parameter(name).copy_(values)

    model = lora(on_meta(llama), modules_to_save=["norm"])
    twins = Twins(model, plain=adapted, zero_stage=stage, init_weights=set_adapters)
    twins.opt.load_weights(path / "0")
    twins.validate().step()


@pytest.mark.parametrize(("world", "stage"), [(0, 1), (2, 3)])
def test_load_weights_reads_hugging_faces_folders(ranks, tmp_path, world, stage):
    ranks.run(world, from_folders, stage, tmp_path)


def test_load_weights_finds_names_as_from_pretrained_does(tmp_path):
    import transformers as hf

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = hf.BertConfig(vocab_size=13, max_position_embeddings=4, **sizes)
    whole = hf.BertForPreTraining(config)
    old = {k.replace("Norm.weight", "Norm.gamma"): v.clone() for k, v in whole.state_dict().items()}
    save_file(old, tmp_path / "old.safetensors")
    opt = wrap(base := on_meta(lambda: hf.BertModel(config)), precision="fp32")
    with pytest.warns(UserWarning, match="no place for 'cls.predictions.bias'"):
        opt.load_weights(tmp_path)
    ids = torch.tensor([[1, 2, 3]])
    assert_equal(base.eval()(ids).pooler_output, whole.bert.eval()(ids).pooler_output)

    plain = build("llama")
    plain.model.save_pretrained(tmp_path / "base")
    opt = wrap(model := on_meta(llama))
    opt.load_weights(tmp_path / "base")
    assert_equal(masters(opt, model), weights(plain))


def with_experts(path):
    """The files hold each expert's three matrices, and the model two stacks of them, under other names."""
    import transformers as hf

    sizes = {"hidden_size": 4, "intermediate_size": 3, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = hf.MixtralConfig(vocab_size=13, num_hidden_layers=1, num_local_experts=11, **sizes)
    torch.manual_seed(0)
    plain = hf.MixtralForCausalLM(config)
    on_first_rank(lambda: plain.save_pretrained(path))
    tensors = load_file(path / "model.safetensors")
    opt = wrap(model := on_meta(lambda: hf.MixtralForCausalLM(config)))
    opt.load_weights(path)
    assert_equal(masters(opt, model), weights(plain))

    tensors["model.layers.0.block_sparse_moe.experts.10.w3.weight"] = torch.zeros(2, 4)
    on_first_rank(lambda: save_file(tensors, path / "bad.safetensors"))
    with pytest.raises(ValueError, match=r"experts.10.w3.weight' in .* comes to shape \(2, 4\)"):
        opt.load_weights(path / "bad.safetensors")


@pytest.mark.parametrize("world", [0, 3])
def test_load_weights_joins_experts_as_from_pretrained_does(ranks, tmp_path, world):
    ranks.run(world, with_experts, tmp_path)


def spoil(folder, how):
    index = folder / "model.safetensors.index.json"
    name = "model.layers.1.mlp.up_proj.weight"
    file = folder / json.loads(index.read_text())["weight_map"][name]
    tensors = load_file(file)
    changed = {
        "missing": {key: value for key, value in tensors.items() if key != name},
        "misshapen": tensors | {name: torch.zeros(13, 9)},
        "integers": tensors | {name: torch.zeros(13, 10, dtype=torch.int8)},
    }
    if how in changed:
        save_file(changed[how], file.with_suffix(".new"))
        file.with_suffix(".new").replace(file)
    elif how == "truncated":
        file.write_bytes(file.read_bytes()[:-4])
    elif how == "zeroed":
        file.write_bytes(bytes(64))
    elif how == "absent":
        file.unlink()
    elif how == "pointer":
        file.write_text("version https://git-lfs.github.com/spec/v1\n")
    elif how == "index":
        index.write_text(index.read_text()[:-9])
    elif how == "unindexed":
        index.unlink()
    elif how in ("scaled", "untied"):
        whole = {key: value.clone() for key, value in build("llama").state_dict().items()}
        more = {name: whole[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1)}
        save_file(
            whole | (more if how == "scaled" else {"lm_head.weight": torch.ones(13, 10)}), folder / "model.safetensors"
        )
        index.unlink()
    else:
        shutil.rmtree(folder)


FAULTS = {
    "missing": r"lacks 'model.layers.1.mlp.up_proj.weight'\. Build",
    "misshapen": r"up_proj.weight' in .* has shape \(13, 9\), but the model's .* has \(13, 10\)",
    "integers": "up_proj.weight' in .* is quantised to I8",
    "scaled": "up_proj.weight' in .* is quantised to F8_E4M3",
    "untied": "ties 'model.embed_tokens.weight' to 'lm_head.weight', but they differ",
    "truncated": r"is truncated at \d+ bytes, within 'model.layers.1.mlp.up_proj.weight'",
    "absent": "lacks model-.*safetensors, which holds 'model.layers.1",
    "zeroed": "Download it again",
    "pointer": "Git LFS pointer",
    "index": "is not an index",
    "unindexed": "but no model.safetensors.index.json",
    "nowhere": "snapshot_download",
}


def from_bad_folders(path):
    """Only one rank's copy is bad, as on a host whose download was cut short."""
    twins, rank = Twins(build("llama")).step(), dist.get_rank()
    on_first_rank(lambda: build("llama", seed=1).save_pretrained(path / "good", max_shard_size=600))
    for how, message in FAULTS.items():
        if rank:
            spoil(shutil.copytree(path / "good", path / how), how)
        with pytest.raises((ValueError, OSError), match=message):
            twins.opt.load_weights(path / (how if rank else "good"))
    twins.check()
    twins.opt.save(path / "checkpoint")
    with pytest.raises(ValueError, match=r"opt\.load\(path\)"):
        twins.opt.load_weights(path / "checkpoint")
    twins.opt.load(path / "checkpoint")
    twins.check()
    twins.opt.backward(loss_of(twins.model, 0))
    with pytest.raises(RuntimeError, match=r"load_weights.*zero_grad"):
        twins.opt.load_weights(path / "good")
    twins.opt.zero_grad()

    from halfstep._checkpoint.format.pretrained import Saved

    with mock.patch.object(Saved, "read_into", autospec=True, side_effect=Saved.read_into) as read:
        twins.opt.load_weights(path / "good")
    held = sum(p.to_local().numel() for p in twins.model.parameters())
    assert sum(call.args[1].values.numel() for call in read.call_args_list) == 2 * held  # to check, and to load
    twins.plain.load_state_dict(build("llama", seed=1).state_dict())
    for how in ("truncated", "absent", "zeroed", "pointer", "index", "unindexed"):  # fetched again
        if rank:
            shutil.copytree(path / "good", path / how, dirs_exist_ok=True)
        twins.opt.load_weights(path / (how if rank else "good"))
        twins.check()
    twins.step()  # with the momentum that it had


def test_a_bad_folder_is_named_on_every_rank_and_changes_nothing(ranks, tmp_path):
    ranks.run(2, from_bad_folders, tmp_path)


def resumed(stage, name, path, steps):
    """Loads what the job before has saved, takes a step, and saves."""
    plain = build(name)
    twins = Twins(on_meta(lambda: build(name)) if steps else build(name), adamw, plain=plain, zero_stage=stage)
    if steps:
        assert twins.opt.load(path / "ours") == steps
        state = torch.load(path / "plain")
        plain.load_state_dict(state["model"])
        twins.stock.load_state_dict(state["stock"])
    twins.step().opt.save(path / "ours", extra=steps + 1)
    state = {"model": plain.state_dict(), "stock": twins.stock.state_dict()}
    on_first_rank(lambda: torch.save(state, path / "plain"))


LEGS = {"net": [(3, 3), (2, 3), (2, 2), (3, 3), (0, 0)], "lora": [(2, 3), (0, 1), (2, 3)]}  # worlds and stages


@pytest.mark.parametrize("name", LEGS)
def test_checkpoints_move_between_stage_3_and_other_stages_and_worlds(ranks, tmp_path, name):
    for steps, (world, stage) in enumerate(LEGS[name]):
        ranks.run(world, resumed, stage, name, tmp_path, steps)


def through_torchs_checkpoint(path):
    twins = Twins(rule=adamw).step()
    dcp.save({"model": twins.model.state_dict(), "opt": twins.opt}, checkpoint_id=path)
    for stage in (3, 1):
        opt = wrap(model := build(seed=1), precision="fp32", zero_stage=stage)
        dcp.load({"model": model.state_dict(), "opt": opt}, checkpoint_id=path)
        assert_equal(masters(opt, model), masters(twins.opt, twins.model))
        for p, expected in zip(model.parameters(), twins.plain.parameters()):
            assert_close(opt.full_state(p), twins.stock.state[expected])


def test_torchs_distributed_checkpoint_takes_the_shards(ranks, tmp_path):
    ranks.run(2, through_torchs_checkpoint, tmp_path)
