"""TRL's trainers with and without halfstep's Trainer, on real ranks. `make test-downstream` runs this."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from downstream import WORDS, assert_same, offline, sentences, settings, start, tokenizer, train
from small import NARROW

NAMES = ("stock", "ours")
KEYS = {"SFT": (), "DPO": ("rewards/margins", "rewards/chosen"), "GRPO": ("kl",)}


def saved_llama(folder):
    """In fp32, so that a reference which is not cast differs from the policy. TRL loads its own from this path."""
    import transformers

    if dist.get_rank() == 0 and not folder.exists():
        torch.manual_seed(0)
        sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
        tokens = dict(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, bos_token_id=None, initializer_range=0.2)
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **tokens)).save_pretrained(folder)
    dist.barrier()
    return transformers.LlamaForCausalLM.from_pretrained(folder)


def early_letters(completions, **_):
    return [float(sum(word < "h" for word in text.split())) for text in completions]


def run(method, ours, folder, name, resume=None, keywords=None, **changes):
    import datasets
    import trl

    kind, keywords = start(getattr(trl, f"{method}Trainer"))[ours], dict(keywords or {})
    columns = {"prompt": sentences(0)} | {
        "SFT": {"completion": sentences(1)},
        "DPO": {"chosen": sentences(1), "rejected": sentences(2)[::-1]},
        "GRPO": {},
    }[method]
    if method == "GRPO":
        changes = dict(beta=0.1, num_generations=2, max_completion_length=48) | changes  # ranks stop apart
        keywords["reward_funcs"] = early_letters
    args = getattr(trl, f"{method}Config")(**settings(folder / name, **changes))
    if dist.get_rank() == 0 and not (folder / "data").exists():  # TRL's ranks share what they precompute beside it
        datasets.Dataset.from_dict(columns).save_to_disk(folder / "data")
    model, data = saved_llama(folder / "llama"), datasets.load_from_disk(folder / "data")
    trainer = kind(model, args=args, train_dataset=data, processing_class=tokenizer(), **keywords)
    return train(trainer, resume, ("loss", "grad_norm", "learning_rate", *KEYS[method]))


def equals_stock(folder, method, stage):
    expected = run(method, False, folder, "stock")
    assert expected["grad_norm"].min() > 0
    assert_same(run(method, True, folder, "ours", keywords={"halfstep_options": {"zero_stage": stage}}), expected)
    resumed = [run(method, ours, folder, "on", folder / name / "checkpoint-2") for ours, name in enumerate(NAMES)]
    assert_same(*resumed)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("method", KEYS)
def test_fp32_equals_trl_also_resumed(ranks, tmp_path, method, stage):
    ranks.run(2, offline, equals_stock, tmp_path, method, stage, timeout=280)


def follows_the_policy(folder):
    sync = dict(sync_ref_model=True, ref_model_sync_steps=1, ref_model_mixup_alpha=0.5, save_strategy="no")
    expected = run("DPO", False, folder, "stock", **sync)
    assert not expected["loss"].equal(run("DPO", False, folder, "still", save_strategy="no")["loss"])
    assert_same(run("DPO", True, folder, "ours", keywords={"halfstep_options": {"zero_stage": 3}}, **sync), expected)


def test_sync_ref_model_equals_trl_at_stage_3(ranks, tmp_path):
    ranks.run(2, offline, follows_the_policy, tmp_path, timeout=280)


def sent_to_vllm(folder, ours, keywords):
    """The weights that a mock of vLLM's client gets before each step, and the run's outcome."""
    sent, client = [], mock.MagicMock()

    def receive(metadata, weights):
        sent.append(received := {})
        for (name, weight), (_, _, shape) in zip(weights, metadata, strict=True):
            assert type(weight) is torch.Tensor and list(weight.shape) == shape
            received[name] = weight.clone()

    def generate(prompts, n, **_):
        completions = [[2 + 9 * copy, 3 + number, 1] for number in range(len(prompts)) for copy in range(n)]
        return {"prompt_ids": prompts, "completion_ids": completions, "logprobs": [[[-2.0]] * 3] * len(completions)}

    client.update_named_params, client.generate = receive, generate
    client.get_server_info.return_value = {"lora_config": None}
    mocks = {"VLLMClient": lambda **_: client, "is_vllm_available": lambda min_version=None: min_version is None}
    vllm = dict(use_vllm=True, vllm_mode="server", vllm_importance_sampling_correction=False, save_strategy="no")
    with mock.patch.multiple("trl.generation.vllm_generation", **mocks):
        return sent, run("GRPO", ours, folder, NAMES[ours], keywords=keywords, **vllm)


def sends_whole_weights(folder, case):
    import peft

    def keywords():
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], use_dora=case == "DoRA")
        return {"peft_config": lora} if case in ("LoRA", "DoRA") else {}

    options = {"zero_stage": 2, "overlap_gather": True} if case == "overlap_gather" else {"zero_stage": 3}
    expected = sent_to_vllm(folder, False, keywords())
    assert_same(sent_to_vllm(folder, True, keywords() | {"halfstep_options": options}), expected)
    if dist.get_rank() == 0:
        first, _, last = (weights["model.layers.0.self_attn.v_proj.weight"] for weights in expected[0])
        assert not first.equal(last)


@pytest.mark.parametrize("case", ["full", "LoRA", "DoRA", "overlap_gather"])
def test_vllm_gets_the_whole_weights_that_it_gets_from_trl(ranks, tmp_path, case):
    ranks.run(2, offline, sends_whole_weights, tmp_path, case, timeout=280)


def tracks(folder):
    expected, got = (run("SFT", ours, folder, name, bf16=True) for ours, name in enumerate(NAMES))
    torch.testing.assert_close(got["loss"], expected["loss"], rtol=0.005, atol=0)
    resumed = run("SFT", True, folder, "on", folder / "ours" / "checkpoint-2", bf16=True)
    torch.testing.assert_close(resumed, got, rtol=0, atol=0)


def test_sft_in_bf16_tracks_and_resumes_exactly(ranks, tmp_path):
    ranks.run(2, offline, tracks, tmp_path, timeout=280)


def no_margin(folder, case):
    import peft

    changes = {
        "default": {},
        "reference": {"keywords": {"halfstep_options": NARROW}},
        "precomputed": {"keywords": {"halfstep_options": NARROW}, "precompute_ref_log_probs": True},
        "stage 3": {"keywords": {"halfstep_options": NARROW | {"zero_stage": 3}}},
        "without autocast": {"keywords": {"halfstep_options": {"autocast": False}}},
        "LoRA": {"keywords": {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])}},
    }[case]
    got = run("DPO", True, folder, "ours", bf16=True, learning_rate=0.0, save_strategy="no", **changes)
    assert got["rewards/margins"].tolist() == got["rewards/chosen"].tolist() == [0, 0, 0]
    assert got["loss"].tolist() == pytest.approx([math.log(2)] * 3, rel=1e-6)
    assert got["grad_norm"].min() > 0
    if case != "LoRA":
        before = saved_llama(folder / "llama").state_dict()
        torch.testing.assert_close({key: got[key] for key in before}, dict(before), rtol=0, atol=0)


@pytest.mark.parametrize("case", ["default", "reference", "precomputed", "stage 3", "without autocast", "LoRA"])
def test_dpo_in_bf16_gives_equal_models_a_margin_of_exactly_0(ranks, tmp_path, case):
    ranks.run(2, offline, no_margin, tmp_path, case, timeout=280)


def no_divergence(folder):
    """Completions are short: TRL trims the padding of longer ones for the policy alone, so kernels round apart."""
    got = run(
        "GRPO",
        True,
        folder,
        "ours",
        keywords={"halfstep_options": NARROW},
        bf16=True,
        save_strategy="no",
        max_completion_length=4,
    )
    first, *later = got["kl"].tolist()
    assert first == 0 and min(later) > 0


def test_grpo_in_bf16_starts_with_a_kl_term_of_exactly_0(ranks, tmp_path):
    ranks.run(2, offline, no_divergence, tmp_path, timeout=280)
