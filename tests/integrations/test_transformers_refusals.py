"""What the Trainer refuses, and training once that is mended. Imports are slow, so only ranks make them."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from probed import GRADIENTS, as_launched, plainly, room_for
from probes import one_group, probe, says, warns, wrap
from reference import assert_close, weights
from safetensors.torch import load_file


def trained(folder, options=None, changes=None, **settings):
    """`changes` are made after the arguments' own checks, some of which need other packages or a GPU."""
    from accelerate.state import AcceleratorState
    from transformers import TrainingArguments

    from halfstep.integrations.transformers import Trainer

    class Ours(Trainer):
        def compute_loss(self, model, *args, **kwargs):
            return model(**GRADIENTS)

    AcceleratorState._reset_state(reset_partial_state=True)
    fixed = {"use_cpu": True, "max_steps": 2, "lr_scheduler_type": "constant", "remove_unused_columns": False}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": [], "max_grad_norm": 0}
    args = TrainingArguments(str(folder), **fixed | quiet | settings)
    vars(args).update(changes or {})
    model, data = probe(), [{"x": torch.zeros(1)}] * 2
    trainer = Ours(model, args, train_dataset=data, optimizers=(one_group(model), None), halfstep_options=options)
    trainer.train()
    return trainer


def arguments(folder):
    for advice, wrong, right, want in (
        ("{'zero_stage': 2}", {"options": 2}, {"options": {"zero_stage": 2}}, plainly()),
        ("TrainingArguments(max_grad_norm=)", {"options": {"max_grad_norm": 1}}, {"max_grad_norm": 0.1}, plainly(0.1)),
        ("TrainingArguments(bf16=)", {"options": {"precision": "bf16"}}, {"bf16": True}, plainly()),
        ("Keep one", {"options": {"bucket_mb": 1}, "ddp_bucket_cap_mb": 1}, {"ddp_bucket_cap_mb": 1}, plainly()),
        (
            "honour enable_jit_checkpoint",
            {"enable_jit_checkpoint": True},
            {"save_strategy": "steps", "save_steps": 1},
            plainly(),
        ),
    ):
        with says(advice):
            trained(folder, **wrong)
        assert_close(weights(trained(folder, **right).model), want)
    for name, words in {"mesh": "mesh cannot", "zero": "'zero' is not", "zero_stage": "zero_stage must"}.items():
        with says(words, error=(TypeError, ValueError)):
            trained(folder, {name: 4})


def on_ranks(folder):
    def saved(path):
        dist.barrier()
        return load_file(path / "model.safetensors")

    for name, value, way_out in (
        ("deepspeed", "config.json", "zero_stage=3"),
        ("fsdp", True, "zero_stage=3"),
        ("parallelism_config", True, "Leave it out"),
        ("mixed_precision", "fp8", "bf16"),
        ("optim", "lomo", "another"),
        ("save_on_each_node", True, "output_dir"),
    ):
        with says(f"honour {name}", way_out, error=ValueError):
            trained(folder, changes={name: value})
    with says("torchrun"):
        trained(folder, changes={"_n_gpu": 2})
    # One run takes all of that advice.
    with room_for(0), warns("through the trainer"):
        trainer = trained(folder, {"zero_stage": 3}, bf16=True, optim="sgd", save_strategy="steps", save_steps=2)
    assert_close(saved(folder / "checkpoint-2"), plainly())
    trainer.save_model(folder / "model")
    assert_close(saved(folder / "model"), plainly())


def older_trl(folder):
    """Earlier releases of TRL walk `p.data` as it is, or send it from the first rank alone."""
    from halfstep.integrations.transformers import Trainer

    class Sender(Trainer):
        def __init__(self, generation):
            self.vllm_generation = generation
            super().__init__(model, args, halfstep_options={"zero_stage": 3})

    model, args = probe(), trained(folder).args
    with says("shards to vLLM", "Upgrade trl"):
        Sender(SimpleNamespace(sync_weights=None))
    Sender(generation := SimpleNamespace(_iter_named_params=lambda: ((n, p.data) for n, p in model.named_parameters())))
    before, opt = weights(model), wrap(model, precision="fp32", zero_stage=3)
    sent = dict(generation._iter_named_params())
    assert {type(weight) for weight in sent.values()} == {torch.Tensor}
    assert_close(sent, before)
    opt.unwrap()


@pytest.mark.parametrize(("world", "case"), [(0, arguments), (2, on_ranks), (2, older_trl)])
def test_a_refused_trainer_trains_once_mended(ranks, tmp_path, world, case):
    ranks.run(world, as_launched, case, tmp_path, timeout=120)
