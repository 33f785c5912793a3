"""Folders of weights that do not fit the model on the meta device, and the way that their errors name."""

import shutil

import torch
from probes import ProbePair, probe, says
from reference import assert_equal, masters, weights
from safetensors.torch import load_file, save_file
from sharded_models import adamw, build, llama, loss_of
from small import NARROW
from torch import nn

import halfstep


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


def test_of_two_sets_of_weights_in_a_folder_one_is_named(tmp_path):
    plain, whole, parts = build("llama"), tmp_path / "whole", tmp_path / "parts"
    plain.save_pretrained(whole)
    plain.save_pretrained(parts, max_shard_size="1KB")
    shutil.copy(whole / "model.safetensors", parts)
    refuses(parts, "one to read")
    loads(parts / "model.safetensors.index.json", plain)
    loads(parts / "model.safetensors", plain)


def test_a_pickle_under_the_name_of_safetensors_is_saved_again(tmp_path):
    pair = ProbePair()
    torch.save(weights(probe()), file := tmp_path / "model.safetensors")
    with says("with safetensors"):
        pair.restart().load_weights(tmp_path)
    save_file(weights(probe()), file)
    pair.opt.load_weights(tmp_path)
    assert_equal(masters(pair.opt, pair.model), weights(probe()))
    pair.train()


def test_pickled_weights_are_converted(tmp_path):
    (plain := build("llama")).config.save_pretrained(tmp_path)
    torch.save(plain.state_dict(), tmp_path / "pytorch_model.bin")
    refuses(tmp_path, "save_pretrained")
    type(plain).from_pretrained(tmp_path).save_pretrained(tmp_path)
    loads(tmp_path, plain)


def test_the_model_is_built_as_it_was_saved(tmp_path):
    for changes, advice in (
        ({"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ({"intermediate_size": 4}, "own config"),
    ):
        (plain := llama(**changes)).save_pretrained(tmp_path)
        refuses(tmp_path, advice)
        loads(tmp_path, plain, lambda plain=plain: type(plain)(type(plain.config).from_pretrained(tmp_path)))


def test_a_new_head_comes_from_from_pretrained(tmp_path):
    import transformers as hf

    (plain := build("llama")).save_pretrained(tmp_path)
    with says("from_pretrained"):
        on_meta(lambda: hf.LlamaForTokenClassification(plain.config))[1].load_weights(tmp_path)
    model = hf.LlamaForTokenClassification.from_pretrained(tmp_path)
    opt = halfstep.Optimizer(model, adamw(model.parameters()), precision="bf16", storage="master", zero_stage=3)
    assert_equal(opt.full_param(model.model.embed_tokens.weight), plain.lm_head.weight.detach())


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
