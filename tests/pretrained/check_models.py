"""The job of test_models.py on pretrained weights. It downloads them, so only `make test-pretrained` runs it."""

import pytest
from fine_tuning import PRECISIONS, fine_tune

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
