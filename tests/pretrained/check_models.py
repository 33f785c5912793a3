"""The job of test_models.py on pretrained weights. It downloads them, so only `make test-pretrained` runs it."""

import pytest
import torch
import torch.distributed as dist
from fine_tuning import PRECISIONS, TEXT, fine_tune
from reference import ROUNDOFF, assert_equal, stock_step

import halfstep

CHECKPOINTS = {
    "gpt2": "distilbert/distilgpt2",
    "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "lora": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "resnet": "microsoft/resnet-50",
    "t5": "google-t5/t5-small",  # slow: most CPUs emulate fp16
}


# Batch norm makes this ResNet's bf16 gradients mostly noise, under plain autocast too. In fp32 the check has teeth.
@pytest.mark.parametrize("name, precision", [("resnet", "fp32"), *((name, PRECISIONS[name]) for name in CHECKPOINTS)])
@pytest.mark.timeout(1000)
def test_a_pretrained_model_tracks_plain_fp32_and_reloads(ranks, tmp_path, name, precision):
    errors, _ = ranks.run(2, fine_tune, name, precision, tmp_path, CHECKPOINTS[name], lr=0.01, steps=2, timeout=900)
    print("the update's relative error: {:.4f}, and {:.4f} with masters kept by hand".format(*errors))


def from_the_hub_at_stage_3(folder, out):
    """Rank 0 also trains the whole model in plain PyTorch, under autocast."""
    import transformers as hf

    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder))
    stock = torch.optim.AdamW(model.parameters(), lr=1e-4)
    opt = halfstep.Optimizer(model, stock, precision="bf16", storage="master", max_grad_norm=1.0, zero_stage=3)
    opt.load_weights(folder)
    assert 2 * sum(p.to_local().numel() for p in model.parameters()) == model.num_parameters()
    ids = hf.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids[0, :32].view(2, 16)
    start, own = opt.export(), ids[dist.get_rank()][None]
    losses = [opt.minimize(model(own, labels=own).loss).loss for _ in range(3)]
    with torch.no_grad():
        last = model(ids, labels=ids).loss.item()
    trained = opt.export()
    if dist.get_rank():
        return None
    plain = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_equal(start, dict(plain.state_dict()))
    stock, expected = torch.optim.AdamW(plain.parameters(), lr=1e-4), []
    for _ in range(3):
        with torch.autocast("cpu", torch.bfloat16):
            loss = plain(ids, labels=ids).loss
        loss.backward()
        stock_step(stock, 1.0)
        expected.append(loss.item())
    assert losses == pytest.approx(expected, abs=8 * ROUNDOFF["bf16"] * expected[0])
    assert last < losses[0] / 2

    model.save_pretrained(out, state_dict=dict(trained))
    again = hf.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    assert_equal(dict(again.state_dict()), trained)
    assert again.config.architectures == ["LlamaForCausalLM"]
    assert again.bfloat16()(ids, labels=ids).loss.item() == pytest.approx(last, abs=8 * ROUNDOFF["bf16"] * expected[0])
    return losses, expected, last


@pytest.mark.timeout(1000)
def test_stage_3_loads_a_hub_folder_and_exports_what_from_pretrained_reads(ranks, tmp_path):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(CHECKPOINTS["llama"], allow_patterns=["*.json", "*.txt", "*.safetensors"])
    results, _ = ranks.run(2, from_the_hub_at_stage_3, folder, tmp_path, timeout=900)
    print("losses: {}, in plain PyTorch: {}, and at the end: {}".format(*results))
