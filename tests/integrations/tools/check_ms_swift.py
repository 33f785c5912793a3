"""`swift sft` with and without the manual's lines. `make test-tools` runs this in ms-swift's environment."""

import json

import pytest
import torch
import yaml
from commands import assert_pins_are_kept, free_port, from_the_manual, launch, outcome, prepare, saved_weights
from downstream import assert_same, sentences

pytestmark = pytest.mark.timeout(1200)
LINE = yaml.safe_load(from_the_manual("ms-swift", "yaml"))
BASE = (
    dict(model="llama", model_type="llama", template="chatml", dataset="chats.jsonl", dataset_num_proc=1)
    | dict(use_cpu=True, use_hf=True, check_model=False, torch_dtype="float32", bf16=False, fp16=False)
    | dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=4, save_steps=2, logging_steps=1)
    | dict(learning_rate=1e-2, adam_epsilon=1e-4, max_grad_norm=0.5, lora_rank=2, lora_dropout=0.0)
    | dict(add_version=False, report_to="none", dataloader_num_workers=0)
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = prepare(tmp_path_factory.mktemp("swift"))
    turns = zip(sentences(0, 32), sentences(1, 32))
    chats = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in turns]
    (folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    return folder


def train(folder, name, world, options=None, fails=False, **settings):
    """With `options`, halfstep is on."""
    if options is not None:
        plugin = from_the_manual("ms-swift", "python")
        assert '{"zero_stage": 3}' in plugin
        (folder / LINE["external_plugins"]).write_text(plugin.replace('{"zero_stage": 3}', repr(options)))
        settings |= LINE
    ranks = dict(NPROC_PER_NODE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port()) if world > 1 else {}
    settings |= {"output_dir": name} | ({"ddp_backend": "gloo"} if ranks else {})
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(BASE | settings))
    return launch(folder, "swift", "sft", f"{name}.yaml", fails=fails, **ranks)


def test_installing_halfstep_changed_no_pin():
    assert_pins_are_kept()


@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize("world", [1, 2])
def test_fp32_equals_stock_ms_swift_also_resumed(folder, world, tuning):
    stock, ours, resumed = (f"{name}-{world}-{tuning}" for name in ("stock", "ours", "resumed"))
    options = {"zero_stage": 3} if world > 1 else {}
    assert "halfstep is on" not in train(folder, stock, world, tuner_type=tuning)
    output = train(folder, ours, world, options, tuner_type=tuning)
    assert output.count("halfstep is on") == 1 and ("zero_stage 3" in output) == (world > 1)
    got = outcome(folder / ours / "checkpoint-4")
    assert_same(got, outcome(folder / stock / "checkpoint-4"))
    train(folder, resumed, world, options, tuner_type=tuning, resume_from_checkpoint=f"{ours}/checkpoint-2")
    torch.testing.assert_close(outcome(folder / resumed / "checkpoint-4"), got, rtol=0, atol=0)


def test_muon_follows_the_schedule_and_a_forgotten_line_stops_the_run(folder):
    train(folder, "first", 1, {"muon": True}, tuner_type="full", warmup_steps=1, save_steps=1)
    start, first, last = (
        saved_weights(folder / name) for name in ("llama", "first/checkpoint-1", "first/checkpoint-4")
    )
    torch.testing.assert_close(first, start, rtol=0, atol=0)  # the first rate is 0
    assert not any(value.equal(last[key]) for key, value in start.items())
    assert "Muon" in launch(folder, "halfstep", "inspect", "first/checkpoint-4/halfstep")
    output = train(folder, "forgotten", 1, fails=True, tuner_type="full", resume_from_checkpoint="first/checkpoint-2")
    assert "halfstep wrote this checkpoint" in output
