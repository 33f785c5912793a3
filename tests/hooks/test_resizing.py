"""A vocabulary that grows in the middle of a run."""

import pytest
import torch
from reference import assert_equal
from small import sgd
from torch import nn


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_weight_resized_after_unwrap_trains_while_the_old_wrapper_lives(precision):
    model = nn.Embedding(4, 8)
    opt = sgd(model, precision=precision)
    opt.minimize(model(torch.arange(4)).sum())
    opt.unwrap()
    model.weight.data = torch.ones(6, 8)
    again = sgd(model, precision=precision)
    again.minimize(model(torch.arange(6)).sum())
    assert_equal(again.full_param(model.weight), torch.zeros(6, 8))


def test_resize_token_embeddings_is_named_and_the_run_goes_on_after_unwrap():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=4, n_positions=8, n_embd=4, n_layer=1, n_head=1)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.arange(6)[None]
    opt = sgd(model, lr=1e-4, precision="bf16")
    opt.minimize(model(tokens[:, :4]).logits.square().sum())
    kept = opt.full_param(model.transformer.wpe.weight)
    model.resize_token_embeddings(6, mean_resizing=False)
    with pytest.raises(RuntimeError, match=r"'transformer.wte.weight' changed after wrapping.*unwrap"):
        opt.minimize(model(tokens).logits.square().sum())
    opt.unwrap()
    assert_equal(model.transformer.wpe.weight.data, kept)
    before = model.lm_head.weight.detach().clone()
    again = sgd(model, precision="bf16")
    again.minimize(model(tokens).logits.square().sum())
    assert (again.full_param(model.lm_head.weight) != before).any(dim=1).all()
