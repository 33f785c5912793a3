"""Fine-tunes one of Hugging Face's models on two ranks, against plain fp32 PyTorch in one process."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from reference import DTYPES, ROUNDOFF, assert_equal, masters, stock_step, weights
from torch import nn

import halfstep

PRECISIONS = {"gpt2": "bf16", "t5": "fp16", "llama": "bf16", "lora": "bf16", "resnet": "bf16"}
TEXT = (
    "The river runs past the old mill, and the children watch the boats go by on their way to the sea. In winter "
    "the water freezes, so the miller mends his wheel and waits for the spring. When the ice breaks, farmers bring "
    "their grain down from the hills, and the road is full of carts from morning until night."
)


def tiny(name):
    import transformers as hf

    if name == "gpt2":
        ids = {"bos_token_id": 0, "eos_token_id": 0}
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, n_positions=32, n_embd=16, n_layer=2, n_head=2, **ids))
    if name == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
        return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes))
    if name == "resnet":
        config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
        return hf.ResNetForImageClassification(config)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes))


def build(name, pretrained):
    import transformers as hf

    torch.manual_seed(0)
    model = tiny(name)
    if pretrained:
        model = type(model).from_pretrained(pretrained, dtype=torch.float32)
    if name == "llama":
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    if name == "lora":
        import peft

        config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", init_lora_weights=False)
        model = peft.get_peft_model(model.bfloat16().float(), config)  # as from a bf16 checkpoint
    if name == "resnet":
        model.to(memory_format=torch.channels_last)
    for module in model.modules():  # the reference draws other random numbers
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    if pretrained and name != "resnet":
        return model.train(), hf.AutoTokenizer.from_pretrained(pretrained)(TEXT, return_tensors="pt").input_ids[0]
    return model.train(), torch.randint(2, 50, (60,))


def batch(name, tokens, step, rank):
    if name == "resnet":
        from matplotlib import cbook, image

        photo = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))) / 64 - 2
        photo = photo.permute(2, 0, 1)[:, 10 * step :, 10 * rank :]
        images = torch.stack([photo[:, 40 * i :: 2, 30 * i :: 2][:, :128, :128] for i in range(8)])
        labels = torch.arange(8) // 4
        return {"pixel_values": images.contiguous(memory_format=torch.channels_last), "labels": labels}
    ids = tokens[8 * (2 * step + rank) :][:8].view(1, 8)
    return {"input_ids": ids, "labels": ids}


def distance(tensors, model):
    return math.hypot(*(float((tensors[name] - p.detach()).norm()) for name, p in model.named_parameters()))


def stays_fp32(name):
    return ".wo." in name or ".normalization." in name


class ByHand:
    """16-bit weights with fp32 masters in plain PyTorch: how far that recipe strays from fp32 by itself."""

    def __init__(self, model, dtype, lr, scale):
        self.model, self.masters, self.dtype, self.scale = copy.deepcopy(model), weights(model), dtype, scale
        self.optimizer = torch.optim.SGD(self.masters.values(), lr=lr)

    def step(self, inputs):
        for name, p in self.model.named_parameters():
            p.grad, p.data = None, self.masters[name].to(torch.float32 if stays_fp32(name) else self.dtype)
        with torch.autocast("cpu", self.dtype):
            loss = self.model(**inputs).loss
        (self.scale * loss).backward()
        for name, p in self.model.named_parameters():
            if p.grad is not None:
                self.masters[name].grad = p.grad.float() / (2 * self.scale)
                dist.all_reduce(self.masters[name].grad)
        stock_step(self.optimizer, 1.0)


def fine_tune(name, precision, path, pretrained=None, lr=0.1, steps=3):
    """Returns the error of the update relative to its size: halfstep's, and that of `ByHand`."""
    rank = dist.get_rank()
    model, tokens = build(name, pretrained)
    plain, start = copy.deepcopy(model), weights(model)
    scale = 256 if precision == "fp16" else 1
    peer = None if precision == "fp32" else ByHand(model, DTYPES[precision], lr, scale)
    strides = {key: p.stride() for key, p in model.named_parameters()}
    if name == "lora" and precision == "bf16":
        for p in model.parameters():
            p.data = p.data if p.requires_grad else p.data.bfloat16()
    inner, stock = (torch.optim.SGD(m.parameters(), lr=lr) for m in (model, plain))
    opt = halfstep.Optimizer(
        model, inner, precision=precision, storage="master", max_grad_norm=1.0, loss_scale=scale, fuse_wgrad=True
    )
    tolerance = 1e-4 if precision == "fp32" else 8 * ROUNDOFF[precision]
    for step in range(steps):
        batches = [batch(name, tokens, step, source) for source in (0, 1)]
        report = opt.minimize(model(**batches[rank]).loss)
        loss = sum(plain(**inputs).loss for inputs in batches) / 2
        loss.backward()
        stock_step(stock, 1.0)
        assert not report.skipped
        assert report.loss == pytest.approx(loss.item(), rel=tolerance)
        if peer:
            peer.step(batches[rank])

    opt.check_replicas()
    moved = distance(start, plain)
    errors = distance(masters(opt, model), plain) / moved, distance(peer.masters, plain) / moved if peer else 0
    assert errors[0] <= (2 * errors[1] if peer else 1e-3)
    del start, peer  # a pretrained model's copies add up
    assert {key: p.stride() for key, p in model.named_parameters()} == strides
    kept = {key for key, p in model.named_parameters() if p.dtype == torch.float32}
    if precision != "fp32":
        assert kept == set(filter(stays_fp32, strides))
    check_reloading(name, opt, model, plain, path)
    if name != "resnet":
        check_generating(name, opt, model, plain, batches[0])
    return errors


def check_reloading(name, opt, model, plain, path):
    trained, exported = masters(opt, model), opt.export(rank0_only=False)
    plain.load_state_dict(exported)
    assert distance(trained, plain) == 0

    model.eval()
    if dist.get_rank() == 0:
        model.save_pretrained(path)
        model.save_pretrained(path / "exact", state_dict=exported)
    dist.barrier()
    if name == "lora":
        import peft

        again = peft.PeftModel.from_pretrained(copy.deepcopy(plain).unload(), path)
    else:
        again = type(model).from_pretrained(path, dtype=torch.float32)
    assert distance(again.state_dict(), model) == 0
    if name != "lora":
        assert distance(trained, type(model).from_pretrained(path / "exact", dtype=torch.float32)) == 0
    if name == "gpt2":
        assert model.lm_head.weight is model.transformer.wte.weight


def check_generating(name, opt, model, plain, inputs):
    """Generation reaches past the model's forward, and carries a cache from one call to the next."""
    prompt = inputs["input_ids"][:1]
    options = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    got = model.generate(**options)
    forced = {"input_ids": got.sequences[:, :-1]}
    if name == "t5":
        forced = {"input_ids": prompt, "decoder_input_ids": forced["input_ids"]}
    want = plain.eval()(**forced).logits[0, -3:]
    allowed = max(1e-4, 8 * ROUNDOFF[opt.precision]) * want.norm()
    if opt.precision == "bf16":  # a deep model in bf16 strays further by itself
        allowed = max(allowed, 2 * (plain.bfloat16()(**forced).logits[0, -3:] - want).norm())
    assert (torch.cat(got.logits) - want).norm() <= allowed
    copies = [copy.deepcopy(model)]
    if name != "llama":  # gradient checkpointing adds a hook that does not pickle
        copies.append(pickle.loads(pickle.dumps(model)))
    opt.minimize(model(**inputs).loss)
    for other in copies:
        assert_equal(other.generate(**options).logits, got.logits)
