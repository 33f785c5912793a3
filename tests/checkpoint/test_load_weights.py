"""`load_weights` beside from_pretrained and PEFT: the same model, or a refusal whose advice works."""

import json

import peft
import pytest
import torch
import transformers as hf
from probes import says
from reference import assert_close, assert_equal, weights
from safetensors.torch import load_file, save_file
from sharded_models import build, llama, on_first_rank
from torch import nn

import halfstep

IDS = torch.tensor([[1, 2, 7, 3]])
LAYERS = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}


def wrap(model, precision="fp32", **settings):
    return halfstep.Optimizer(model, torch.optim.SGD(model.parameters()), precision=precision, **settings)


def adapted(base, config):
    torch.manual_seed(0)
    return peft.get_peft_model(base, config)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    build("llama", seed=1).save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


ANY_BASE = {
    "tied head": lambda: peft.LoraConfig(**LAYERS, modules_to_save=["lm_head"], init_lora_weights=False),
    "tokens": lambda: peft.LoraConfig(**LAYERS, trainable_token_indices=[7, 1, 4]),
    "random tokens": lambda: peft.TrainableTokensConfig(token_indices=[7, 1], init_weights=False),
    "prompt": lambda: peft.PromptTuningConfig(**PROMPT),
    "norms": lambda: peft.LNTuningConfig(target_modules=["norm"]),
}
FROM_THE_BASE = {
    "use_dora": lambda: peft.LoraConfig(**LAYERS, use_dora=True),
    "pissa": lambda: peft.LoraConfig(**LAYERS, r=2, init_lora_weights="pissa"),
    "layer_replication": lambda: peft.LoraConfig(**LAYERS, layer_replication=[(1, 2), (0, 1)]),
    "prompt_tuning_init": lambda: peft.PromptTuningConfig(**PROMPT, prompt_tuning_init="SAMPLE_VOCAB"),
    "OSF": lambda: peft.OSFConfig(**LAYERS),
}


def under_adapters(base, name, stage):
    model = adapted(build("llama"), ANY_BASE[name]())
    want = adapted(hf.LlamaForCausalLM.from_pretrained(base), ANY_BASE[name]())
    (opt := wrap(model, zero_stage=stage)).load_weights(base)
    assert_equal(opt.export(rank0_only=False), want.state_dict())
    assert_equal(dict(model.named_buffers()), dict(want.named_buffers()))


@pytest.mark.filterwarnings("ignore:.*(tie|Unsupported layer)")
@pytest.mark.parametrize("name", ANY_BASE)
def test_a_base_loads_under_an_adapter_as_if_it_had_come_first(base, name):
    under_adapters(base, name, 1)


@pytest.mark.parametrize("name", FROM_THE_BASE)
def test_an_adapter_that_was_made_from_another_base_is_refused(base, name):
    model = adapted(build("llama"), FROM_THE_BASE[name]())
    before, opt = weights(model), wrap(model)
    with says(name, "from_pretrained"):
        opt.load_weights(base)
    assert_equal(weights(model), before)


def saved_adapter(base, folder, config):
    model = adapted(hf.LlamaForCausalLM.from_pretrained(base), config)
    with torch.no_grad():
        for param in filter(lambda param: param.requires_grad, model.parameters()):
            param.add_(torch.randn_like(param) / 4)
    on_first_rank(lambda: model.save_pretrained(folder))
    return logits(peft.PeftModel.from_pretrained(hf.LlamaForCausalLM.from_pretrained(base), folder))


def from_two_folders(base, folder, name, stage):
    config = (ANY_BASE | FROM_THE_BASE)[name]
    want = saved_adapter(base, folder, config())
    with torch.device("meta"):
        model = peft.get_peft_model(llama(), config(), adapter_name="mine")
    if hasattr(model, "prompt_tokens"):  # a plain attribute
        model.prompt_tokens["mine"] = torch.arange(2)
    opt = wrap(model, zero_stage=stage)
    opt.load_weights(base)
    opt.load_weights(folder)
    assert_close(logits(model), want)


@pytest.mark.filterwarnings("ignore:.*(tie|Unsupported layer)")
@pytest.mark.parametrize("name", ["tied head", "tokens", "prompt", "use_dora"])
def test_an_adapters_folder_follows_its_base(base, tmp_path, name):
    from_two_folders(base, tmp_path, name, 1)


def test_an_adapter_of_another_config_is_refused(base, tmp_path):
    want = saved_adapter(base, tmp_path, peft.LoraConfig(**LAYERS, lora_alpha=32))
    for options, problem in (
        (LAYERS, "lora_alpha=32"),
        ({"target_modules": ["q_proj"], "lora_alpha": 32}, "v_proj.lora_A"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"], "lora_alpha": 32}, "k_proj.lora_A"),
    ):
        with says(problem, "PeftModel.from_pretrained"):
            wrap(adapted(llama(), peft.LoraConfig(**options))).load_weights(tmp_path)
    with says("get_peft_model"):
        wrap(llama()).load_weights(tmp_path)
    model = hf.LlamaForCausalLM.from_pretrained(base)
    model.add_adapter(peft.LoraConfig(**LAYERS, lora_alpha=32))
    (opt := wrap(model)).load_weights(tmp_path)
    assert_close(logits(model), want)
    (tmp_path / "adapter_config.json").write_text("[]")
    with says("adapter_config.json", "again"):
        opt.load_weights(tmp_path)


def marian(folder, stage):
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 4}
    sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
    tokens = {"vocab_size": 9, "pad_token_id": 0, "decoder_start_token_id": 0, "max_position_embeddings": 5}
    config = hf.MarianConfig(d_model=4, init_std=0.5, **sizes, **tokens)
    on_first_rank(lambda: hf.MarianMTModel(config).save_pretrained(folder))
    assert not any("positions" in key for key in load_file(folder / "model.safetensors"))
    with torch.device("meta"):
        model = hf.MarianMTModel(config)
    (opt := wrap(model, zero_stage=stage)).load_weights(folder)
    assert_equal(opt.export(rank0_only=False), hf.MarianMTModel.from_pretrained(folder).state_dict())


def test_what_a_model_never_saves_is_computed(tmp_path):
    marian(tmp_path, 1)


def test_what_a_model_would_draw_at_random_is_missing(base, monkeypatch):
    monkeypatch.setattr(hf.LlamaForTokenClassification, "_keys_to_ignore_on_load_missing", ["score"])
    with says("lacks 'score.weight'."):
        wrap(hf.LlamaForTokenClassification(llama().config)).load_weights(base)


def on_shards(base, folder):
    under_adapters(base, "tokens", 3)
    from_two_folders(base, folder / "adapter", "use_dora", 3)
    marian(folder / "marian", 3)
    opt = wrap(model := nn.Linear(2, 4, bias=False), zero_stage=3)
    before, values = opt.full_param(model.weight), torch.ones(4, 2)
    values[-1, -1] = torch.nan  # in one rank's rows
    on_first_rank(lambda: save_file({"weight": values}, folder / "model.safetensors"))
    with says("'weight' in", "holds a NaN"):
        opt.load_weights(folder)
    assert_equal(opt.full_param(model.weight), before)


def test_at_stage_3(ranks, base, tmp_path):
    ranks.run(2, on_shards, base, tmp_path)


@pytest.mark.parametrize("size", ["1GB", "1KB"])
def test_a_variant_is_read_if_it_is_all_there_is(tmp_path, size):
    opt = wrap(model := llama())
    (half := build("llama").half()).save_pretrained(tmp_path, variant="fp16", max_shard_size=size)
    opt.load_weights(tmp_path)
    assert_equal(weights(model), weights(half.float()))
    (plain := build("llama", seed=1)).save_pretrained(tmp_path / "plain")
    (tmp_path / "plain/model.safetensors").rename(tmp_path / "diffusion_pytorch_model.safetensors")
    opt.load_weights(tmp_path)
    assert_equal(weights(model), weights(plain))


def loaded(folder, dtype, values, frozen=False, **others):
    model = nn.Linear(2, 1).to(dtype)
    model.weight.requires_grad_(not frozen)
    save_file({"weight": values.view(1, 2), "bias": torch.zeros(1), **others}, folder / "model.safetensors")
    (opt := wrap(model, dtype)).load_weights(folder)
    return opt.full_param(model.weight).flatten().tolist()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_8_bit_floats_are_refused_whatever_their_scale_is_called(tmp_path, dtype):
    with says("'weight' in", "F8_E", "unquantised"):
        loaded(tmp_path, torch.bfloat16, torch.full((2,), 96.0).to(dtype), scale=torch.tensor(1 / 96))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_value_that_the_models_type_cannot_hold_is_refused(tmp_path, frozen):
    with says("'weight' in", "-98304", "float16", "precision='bf16'"):
        loaded(tmp_path, torch.float16, torch.tensor([1, -98304.0]), frozen)
    assert loaded(tmp_path, torch.bfloat16, torch.tensor([1, -98304.0]), frozen) == [1, -98304]
    assert loaded(tmp_path, torch.float16, torch.tensor([65504, -torch.inf]), frozen) == [65504, -torch.inf]
    with says("'weight' in", "1e+300"):
        loaded(tmp_path, torch.float32, torch.tensor([1, 1e300], dtype=torch.float64), frozen)


def test_json_may_come_from_a_windows_editor(base, tmp_path):
    want = saved_adapter(base, tmp_path, peft.LoraConfig(**LAYERS))
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text())), encoding="utf-16")
    opt = wrap(model := adapted(llama(), peft.LoraConfig(**LAYERS)))
    opt.load_weights(base)
    opt.load_weights(tmp_path)
    assert_close(logits(model), want)


def test_a_config_that_names_its_own_file_of_weights_is_not_passed_over(tmp_path):
    (tmp_path / "config.json").write_text('{"transformers_weights": "newer.safetensors"}')
    for name, value in (("model", 1.0), ("newer", 2.0)):
        save_file({"weight": torch.full((1, 1), value)}, tmp_path / f"{name}.safetensors")
    opt = wrap(model := nn.Linear(1, 1, bias=False))
    with pytest.raises(ValueError, match="transformers_weights"):
        opt.load_weights(tmp_path)
    opt.load_weights(tmp_path / "newer.safetensors")
    assert model.weight.item() == 2
