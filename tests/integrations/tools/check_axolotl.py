"""`axolotl train` with and without the plugin. `make test-tools` runs this in axolotl's environment."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from commands import assert_pins_are_kept, free_port, from_the_manual, launch, outcome, prepare, saved_weights
from downstream import assert_same
from probes import says

pytestmark = pytest.mark.timeout(1200)
MANUALS = yaml.safe_load(from_the_manual("axolotl", "yaml"))
LORA = dict(adapter="lora", lora_r=2, lora_alpha=4, lora_dropout=0.0, lora_target_linear=True, lora_mlp_kernel=False)
BASE = (
    dict(base_model="llama", datasets=[{"path": "data/train.jsonl", "type": "completion"}], dataset_num_proc=1)
    | dict(sequence_len=16, pad_to_sequence_len=False, bf16=False, fp16=False, ddp_backend=None, seed=0)
    | dict(micro_batch_size=2, gradient_accumulation_steps=2, max_steps=4, save_steps=2, logging_steps=1)
    | dict(optimizer="adamw_torch", learning_rate=1e-2, adam_epsilon=1e-4, weight_decay=0.1, max_grad_norm=0.5)
    | dict(warmup_steps=1, dataloader_num_workers=0)
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("axolotl"))


def train(folder, name, world, fails=False, variables=None, **settings):
    """With a `halfstep` block, the plugin is on."""
    plugins = ["on_a_cpu.Plugin", *MANUALS["plugins"] * ("halfstep" in settings)]
    settings |= {"plugins": plugins, "output_dir": name} | ({"ddp_backend": "gloo"} if world > 1 else {})
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(BASE | settings))
    ranks = ["torchrun", "--", f"--nproc-per-node={world}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = ["axolotl", "train", f"{name}.yaml", "--launcher", *(ranks if world > 1 else ["python"])]
    # axolotl resets Accelerate's state, which without this variable would take each CPU rank for a job of its own.
    variables = {"ACCELERATE_USE_CPU": "true", "PYTHONPATH": str(Path(__file__).parent)} | (variables or {})
    return launch(folder, *command, fails=fails, **variables)


def test_installing_halfstep_changed_no_pin():
    assert_pins_are_kept()


@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize("world", [1, 2])
def test_fp32_equals_stock_axolotl_also_resumed(folder, world, tuning):
    stock, ours, resumed = (f"{name}-{world}-{tuning}" for name in ("stock", "ours", "resumed"))
    settings, options = LORA if tuning == "lora" else {}, {"zero_stage": 3} if world > 1 else None
    assert "halfstep is on" not in train(folder, stock, world, **settings)
    output = train(folder, ours, world, halfstep=options, **settings)
    assert output.count("halfstep is on") == 1 and ("zero_stage 3" in output) == (world > 1)
    got = outcome(folder / ours / "checkpoint-4")
    assert_same(got, outcome(folder / stock / "checkpoint-4"))
    assert_same(saved_weights(folder / ours), saved_weights(folder / stock))
    train(folder, resumed, world, halfstep=options, resume_from_checkpoint=f"{ours}/checkpoint-2", **settings)
    torch.testing.assert_close(outcome(folder / resumed / "checkpoint-4"), got, rtol=0, atol=0)


def test_the_manuals_lines_survive_ctrl_c_and_a_forgotten_line(folder):
    settings = dict(halfstep=MANUALS["halfstep"] | {"save_dtype": "bf16", "muon": True}, save_steps=4)
    assert "stays sharded" in train(folder, "unbroken", 2, variables={"NO_ROOM": "1"}, **settings)
    assert_same(saved_weights(folder / "unbroken"), saved_weights(folder / "unbroken" / "checkpoint-4"))
    assert "Muon" in launch(folder, "halfstep", "inspect", "unbroken/checkpoint-4/halfstep")
    variables = {"CTRL_C": "1", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "200"}
    train(folder, "cut", 2, fails=True, variables=variables, **settings)  # torchrun reports the signal
    assert [path.name for path in folder.glob("cut/checkpoint-*")] == ["checkpoint-3"]
    final = saved_weights(folder / "cut")
    torch.testing.assert_close(final, saved_weights(folder / "cut" / "checkpoint-3"), rtol=0, atol=0)
    assert {value.dtype for value in final.values()} == {torch.bfloat16}
    assert json.loads((folder / "cut" / "config.json").read_text())["dtype"] == "bfloat16"

    output = train(folder, "forgotten", 1, fails=True, resume_from_checkpoint="cut/checkpoint-3")
    assert "halfstep wrote this checkpoint" in output

    train(folder, "cut", 2, auto_resume_from_checkpoints=True, **settings)
    torch.testing.assert_close(
        *(outcome(folder / name / "checkpoint-4") for name in ("cut", "unbroken")), rtol=0, atol=0
    )


def test_the_command_refuses_before_it_looks_for_the_model(folder):
    output = train(folder, "wrong", 1, fails=True, base_model="./absent", halfstep={"zero_stage": 4})
    assert "zero_stage must be one of" in output


@pytest.fixture
def plugin():
    with mock.patch.dict(os.environ, AXOLOTL_DO_NOT_TRACK="1", HF_HUB_OFFLINE="1"):
        from halfstep.integrations.axolotl import Plugin

        yield Plugin()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("deepspeed: zero3.json", "honour deepspeed"),
        ("fsdp: [full_shard]", "honour fsdp"),
        ("fsdp_config: {offload_params: false}", "honour fsdp_config"),
        ("rl: dpo", "honour rl"),
        ("reward_model: true", "honour reward_model"),
        ("process_reward_model: true", "honour process_reward_model"),
        ("trainer_cls: my.Trainer", "honour trainer_cls"),
        ("relora: true", "honour relora"),
        ("context_parallel_size: 2", "honour context_parallel_size"),
        ("{layer_offloading: true, halfstep: {zero_stage: 3}}", "honour layer_offloading"),
        ("halfstep: 3", "must be a dict"),
        ("halfstep: {stage: 3}", "'stage' is not"),
        ("halfstep: {moments: small}", "moments must"),
        ("halfstep: {save_dtype: int8}", "save_dtype must"),
        ("halfstep: {muon: {adjust_lr_fn: big}}", "adjust_lr_fn"),
        ("halfstep: {keep_fp32: [3]}", "keep_fp32 must"),
        ("halfstep: {shard_units: ['*.mlp']}", "zero_stage=3"),
    ],
)
def test_the_file_is_refused_by_name(plugin, text, words):
    with says(words, error=(TypeError, ValueError)):
        plugin.register(yaml.safe_load(text))


def test_patterns_wait_for_the_model(plugin):
    options = {"zero_stage": 3, "keep_fp32": ["*lm_head"], "shard_units": ["*.mlp"], "reduce_dtype": "fp32"}
    plugin.register(cfg := {"halfstep": options, "tensor_parallel_size": 1})
    assert plugin.get_trainer_cls(cfg).halfstep_options == options


def test_another_trainer_is_refused_before_the_model_loads(plugin):
    from axolotl.integrations.base import PluginManager
    from axolotl.integrations.kd import KDPlugin
    from axolotl.utils.dict import DictDefault

    with mock.patch.dict(PluginManager.get_instance().plugins, {"ours": plugin, "the.KDPlugin": KDPlugin()}):
        plugin.pre_model_load(DictDefault())
        with says("honour the.KDPlugin", error=ValueError):
            plugin.pre_model_load(DictDefault(kd_trainer=True))
        with says("mamba", error=ValueError):
            plugin.pre_model_load(DictDefault(model_config_type="mamba"))
