"""TRL's own script, alone and under the manual's lines. `make test-downstream` runs this."""

import sys

import pytest
import yaml
from commands import free_port, from_the_manual, launch, outcome, prepare, saved_weights
from downstream import assert_same

SETTINGS = (
    dict(
        model_name_or_path="llama", dataset_name="data", use_cpu=True, bf16=False, ddp_backend="gloo", report_to="none"
    )
    | dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=4, logging_steps=1)
    | dict(learning_rate=1e-2, adam_epsilon=1e-4, max_grad_norm=0.5)
)


@pytest.mark.timeout(900)
def test_the_manuals_script_equals_trl_sft_at_stage_3(tmp_path):
    prepare(tmp_path)
    (tmp_path / "sft.py").write_text(from_the_manual("TRL", "python"))
    for name, program in {"stock": ["-m", "trl.scripts.sft"], "ours": ["sft.py"]}.items():
        (tmp_path / "sft.yaml").write_text(yaml.safe_dump(SETTINGS | {"output_dir": name}))
        ranks = [
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        ]
        output = launch(tmp_path, sys.executable, "-m", *ranks, *program, "--config", "sft.yaml")
    assert output.count("halfstep is on") == 1 and "zero_stage 3" in output
    assert_same(*(outcome(tmp_path / name / "checkpoint-4") for name in ("ours", "stock")))
    assert_same(*(saved_weights(tmp_path / name) for name in ("ours", "stock")))
